//! The shared, mutable tensor that learns.

pub(crate) mod shadows;
mod state;

use std::fmt;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;

use torch_shaders::DType;

use self::state::State;
use super::operand::Arg;
use super::{Operand, Scope, Temp, Tensor};
use crate::replay::assumptions::{self, Assumption};
use crate::scope::{Call, Learner, Parts, SetAside, Undo, Value, rehearsal, with_stack};
use crate::shape::{Int, Shape};
use crate::util::lock;

/// A tensor that learns and holds its gradient. Clones are the same parameter, so a model and its
/// optimiser can both hold it.
///
/// It has no math of its own: in a scope, use `&param` as an operand, or `lift!(param)`.
///
/// ```
/// use torch::prelude::*;
///
/// let weight = Param::new(torch::full([2], 3.0));
/// scope!({ lift!(weight).square().sum().backward() });
/// assert_eq!(weight.grad().unwrap().to_vec::<f32>(), [6.0, 6.0]);
/// ```
#[derive(Clone)]
pub struct Param(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    shape: Shape,
    /// What it was made with. A float may have been converted since.
    first_dtype: DType,
    is_converted: AtomicBool,
    keeps_dtype: AtomicBool,
    is_buffer: bool,
    /// Whether a capture computed its first value. Each replay makes that again, so nothing stands in for it.
    is_part_of_capture: bool,
    requires_grad: AtomicBool,
    state: Mutex<State>,
    /// Told when a replay has put its results in `state`.
    replayed: Condvar,
    /// For a capture to keep it by.
    this: Weak<Self>,
}

impl Param {
    /// A parameter that starts at `value`.
    ///
    /// # Panics
    /// If `value` does not hold floats.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        assert!(
            value.dtype().is_floating_point(),
            "a `Param` learns floats, not {}; use `Param::buffer`",
            value.dtype()
        );
        Self::with(value, false, false)
    }

    /// State that is saved with a module but never learns, such as a running mean.
    pub fn buffer(value: Tensor) -> Self {
        Self::with(value, true, false)
    }

    /// A buffer of a quantised weight. Unlike other state, such a weight can be made and used within one capture.
    pub(crate) fn plane(value: Tensor) -> Self {
        let has_contents = value.0.outcome().is_some_and(|it| it.is_ok_and(|it| !it.is_stand_in()));
        Self::with(value, true, crate::gpu::is_capturing() && !has_contents).keep_dtype()
    }

    fn with(value: Tensor, is_buffer: bool, is_part_of_capture: bool) -> Self {
        let (shape, dtype, requires_grad) =
            (value.shape(), value.dtype(), AtomicBool::new(!is_buffer));
        Self(Arc::new_cyclic(|this| Shared {
            shape,
            first_dtype: dtype,
            is_converted: AtomicBool::new(false),
            keeps_dtype: AtomicBool::new(false),
            is_buffer,
            is_part_of_capture,
            requires_grad,
            state: Mutex::new(State::new(value, None)),
            replayed: Condvar::new(),
            this: this.clone(),
        }))
    }

    /// The sizes of its dimensions.
    pub fn shape(&self) -> Shape {
        self.0.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        match (self.0.first_dtype, self.0.is_converted.load(Relaxed)) {
            (DType::F32, true) => DType::F16,
            (DType::F16, true) => DType::F32,
            (dtype, _) => dtype,
        }
    }

    /// Converts its value and its gradient, for every clone. A capture that uses it then has to be made again.
    ///
    /// # Panics
    /// Unless both dtypes are floats, or inside a scope or a capture, which could not undo it.
    #[track_caller]
    pub fn set_dtype(&self, dtype: DType) {
        let (own, value) = (self.dtype(), self.tensor());
        if dtype == own {
            return;
        }
        let are_floats = own.is_floating_point() && dtype.is_floating_point();
        assert!(are_floats, "set_dtype: it converts between floats, not from {own} to {dtype}");
        let device = value.device();
        let is_plain = !device.is_in_scope() && device.can_read() && !crate::gpu::is_capturing();
        assert!(
            is_plain,
            "set_dtype: it cannot be in a scope, a capture, a job, a dry run or `record`"
        );
        let (value, grad) = (value.to_dtype(dtype), self.grad().map(|grad| grad.to_dtype(dtype)));
        let _old = self.0.with(|state| {
            self.0.is_converted.store(dtype != self.0.first_dtype, Relaxed);
            (std::mem::replace(&mut state.value, value), state.replace_grad(grad))
        });
    }

    /// Makes a module's `half()` leave it as it is, as statistics and scales need.
    #[must_use]
    pub fn keep_dtype(self) -> Self {
        self.0.keeps_dtype.store(true, Relaxed);
        self
    }

    /// Whether [`keep_dtype`](Self::keep_dtype) was called.
    pub fn keeps_dtype(&self) -> bool {
        self.0.keeps_dtype.load(Relaxed)
    }

    /// Whether it was made by [`Param::buffer`].
    pub fn is_buffer(&self) -> bool {
        self.0.is_buffer
    }

    /// Whether `backward` gives it a gradient.
    pub fn requires_grad(&self) -> bool {
        let learns = self.0.requires_grad.load(Relaxed);
        assumptions::assume(self.address(), || {
            let this = self.clone();
            let check = move || {
                (this.0.requires_grad.load(Relaxed) != learns).then(|| {
                    format!("`requires_grad` of {this:?} was {learns} when it was captured")
                })
            };
            Assumption::new(check).for_gradients()
        });
        learns
    }

    fn address(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    /// Freezes or thaws it. A buffer stays frozen.
    pub fn set_requires_grad(&self, requires_grad: bool) {
        assumptions::decide(self.address(), self.clone());
        self.0.requires_grad.store(requires_grad && !self.is_buffer(), Relaxed);
    }

    /// Its value now. While that is held, the next update has to copy.
    ///
    /// No gradient passes through a `Tensor`. Inside a scope this is therefore a cut, as `escape!` is, and a
    /// backward pass that meets it panics unless it was detached.
    #[track_caller]
    pub fn tensor(&self) -> Tensor {
        let value = self.value();
        if !self.0.requires_grad.load(Relaxed)
            || !with_stack(|stack| stack.could_differentiate(&value.0))
        {
            return value;
        }
        let _call = crate::scope::Call::enter("tensor");
        let guard = super::guard::Guard::for_op(value.device());
        guard.finish_op(self.leaf_in(guard.scope()))
    }

    fn value(&self) -> Tensor {
        self.0.with(|state| state.value.clone())
    }

    /// Writes its value, as [`Tensor::assign`] does.
    #[track_caller]
    pub fn assign<'s>(&self, values: impl Operand<'s>) {
        let _call = Call::enter("assign");
        self.write(values.arg(), |value, values| value.assign(values));
    }

    /// Writes part of its value, as [`Tensor::assign_at`] does.
    #[track_caller]
    pub fn assign_at<'s>(&self, dim: impl Int, start: impl Int, values: impl Operand<'s>) {
        let _call = Call::enter("assign_at");
        self.write(values.arg(), |value, values| value.assign_at(dim, start, values));
    }

    #[track_caller]
    fn write(&self, values: Arg, write: impl FnOnce(&mut Tensor, Temp)) {
        let old = self.value();
        let guard = super::guard::Guard::for_op(old.device());
        // Either of these may need this parameter's lock, so they come before it is taken.
        let values = guard.scope().bring_as(values, self.dtype());
        with_stack(|stack| stack.await_outside(guard.scope().id, &old.0));
        drop(old);
        self.0.with(|state| write(&mut state.value, values));
        crate::error::or_panic(guard.finish(()));
    }

    /// The sum of its gradients since they were last cleared, from every thread.
    #[track_caller]
    pub fn grad(&self) -> Option<Tensor> {
        let mut all: Parts =
            self.0.with_grad(|state| state.grad_parts().map(|part| part.0.clone()).collect());
        if all.len() > 1 {
            // Those whose scopes fail drop out.
            all.retain(|part| part.block().is_ok() || !part.has_failed());
        }
        all.into_iter().map(Tensor::of).reduce(|sum, part| sum + part)
    }

    /// Replaces its gradient. `None` clears it. If the scope around this fails, or its work is
    /// dropped, the old one is back.
    ///
    /// # Panics
    /// If the gradient's shape or dtype is not the parameter's.
    #[track_caller]
    pub fn set_grad(&self, grad: Option<Tensor>) {
        if let Some(grad) = grad
            .as_ref()
            .filter(|grad| (grad.shape(), grad.dtype()) != (self.shape(), self.dtype()))
        {
            panic!("set_grad: {grad:?} is no gradient for {self:?}");
        }
        let (parts, has_older, device) = self.0.with_grad(|state| {
            (state.replace_grad(grad.clone()), !state.set_aside.is_empty(), state.value.device())
        });
        // What a capture changes is not the parameter's own state.
        if !crate::gpu::is_capturing() && (grad.is_some() || !parts.is_empty() || has_older) {
            let learner =
                self.0.rehearsed().map_or_else(|| self.0.clone() as _, |it| it.state.clone() as _);
            let undo = Undo { learner, parts, is_replaced: grad.is_some(), has_older };
            with_stack(|stack| {
                stack.replace_grad(&device, undo, grad.as_ref().map(|grad| &*grad.0))
            });
        }
    }

    /// Its value in `scope`, with gradients flowing back here.
    #[track_caller]
    pub(crate) fn leaf_in<'s>(&self, scope: Scope<'s>) -> Temp<'s> {
        let value = scope.bring(Arg::Tensor(&self.value())).as_weight();
        // State that was assigned from a value with a gradient is a cut. A parameter starts anew.
        let value = if self.is_buffer() { value } else { value.detach() };
        match crate::autograd::is_grad_enabled() && self.requires_grad() {
            true => Temp::new(with_stack(|stack| stack.join(value.handle, self.0.clone()))),
            false => value,
        }
    }
}

impl Shared {
    /// The state, once no other thread's replay is writing to it.
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        let is_busy = |state: &mut State| {
            let is_busy = state.replayer.is_some_and(|it| it != thread::current().id());
            state.is_awaited |= is_busy;
            is_busy
        };
        self.replayed.wait_while(lock(&self.state), is_busy).unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets other threads see the state again.
    pub(crate) fn end_replay(&self) {
        let mut state = lock(&self.state);
        if state.replayer.take_if(|it| *it == thread::current().id()).is_some()
            && std::mem::take(&mut state.is_awaited)
        {
            self.replayed.notify_all();
        }
    }

    /// Uses the state, or in a capture the one that stands in for it there.
    fn with<R>(&self, f: impl FnOnce(&mut State) -> R) -> R {
        let has_shadow = crate::gpu::is_capturing() && !self.is_part_of_capture;
        match has_shadow.then(|| self.this.upgrade()).flatten() {
            Some(this) => f(&mut shadows::shadow_of(Param(this)).borrow_mut()),
            None => f(&mut self.lock()),
        }
    }

    /// Like [`Self::with`], for the gradient, which a dry run has a stand-in for too.
    #[track_caller]
    fn with_grad<R>(&self, f: impl FnOnce(&mut State) -> R) -> R {
        match self.rehearsed() {
            Some(rehearsed) => f(&mut lock(&rehearsed.state)),
            None => self.with(f),
        }
    }

    /// What this thread's dry run has in place of the gradient, if it is in one.
    #[track_caller]
    fn rehearsed(&self) -> Option<Rc<Rehearsed>> {
        let rehearsal = rehearsal()?;
        let mut all = rehearsal.gradients.borrow_mut();
        let own = all.entry(std::ptr::from_ref(self) as usize).or_insert_with(|| {
            let (_call, mut real) = (Call::enter("grad"), self.lock());
            let like = |it: &Tensor| {
                let block = rehearsal.stand_in(&it.0.device);
                Tensor::of(Value::ready(it.device(), it.shape(), it.dtype(), Ok(block)))
            };
            let state = State::new(like(&real.value), real.grad().map(|grad| like(grad)));
            Rc::new(Rehearsed { state: Arc::new(Mutex::new(state)), _param: self.this.clone() })
        });
        own.clone().downcast().ok()
    }

    /// Adds to a part of the gradient that can be had without waiting, or else makes a new one.
    #[track_caller]
    pub(crate) fn accumulate(&self, grad: Temp) {
        // A part from another thread's scope may fail at any moment, so having an outcome is not enough.
        let is_at_hand = |part: &&mut Tensor| {
            matches!(part.0.outcome(), Some(Ok(_)))
                || with_stack(|stack| stack.is_pending_in(grad.scope().id, &part.0))
        };
        self.with_grad(|state| {
            if let Some(part) = state.grad_parts().find(is_at_hand) {
                return part.assign(grad + &*part);
            }
            let part = super::Escape::escape(grad);
            match state.grad {
                Some(_) => state.more_grads.push(part),
                None => state.grad = Some(part),
            }
        });
    }
}

/// A parameter's gradient in a dry run. Its value is not used.
struct Rehearsed {
    state: Arc<Mutex<State>>,
    /// It keeps the parameter's address from being used again.
    _param: Weak<Shared>,
}

impl Learner for Shared {
    fn restore_grad(&self, parts: Parts) {
        self.lock().replace_grad(parts.into_iter().map(Tensor::of));
    }

    fn set_aside(&self, old: Option<Arc<SetAside>>) {
        self.lock().set_aside(old);
    }
}

/// Two parameters are equal when they are the same one.
impl PartialEq for Param {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Param {}

impl std::hash::Hash for Param {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Param").field("shape", &self.shape()).field("dtype", &self.dtype()).finish()
    }
}

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensor().fmt(f)
    }
}
