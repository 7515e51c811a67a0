//! The shared, mutable tensor that learns.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};

use torch_shaders::DType;

use super::operand::Arg;
use super::{Operand, Scope, Temp, Tensor};
use crate::scope::with_stack;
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
    dtype: DType,
    is_buffer: bool,
    requires_grad: AtomicBool,
    state: Mutex<State>,
    /// Told when a replay has put its results in `state`.
    replayed: Condvar,
    /// For a capture to keep it by.
    this: Weak<Self>,
}

pub(crate) struct State {
    pub(crate) value: Tensor,
    pub(crate) grad: Option<Tensor>,
    /// Whether the first use of the gradient was to read it. A capture needs to know.
    pub(crate) grad_was_read: Option<bool>,
    /// The thread whose replay is writing to it. Others wait, or their clones would change.
    pub(crate) replayer: Option<ThreadId>,
    /// Whether one does. Waking costs a system call even if none does.
    is_awaited: bool,
}

impl State {
    pub(crate) fn new(value: Tensor, grad: Option<Tensor>) -> Self {
        Self { value, grad, grad_was_read: None, replayer: None, is_awaited: false }
    }

    /// A gradient whose scope failed was never made.
    pub(crate) fn grad(&mut self) -> Option<&mut Tensor> {
        self.grad_was_read.get_or_insert(true);
        self.grad.as_mut().filter(|grad| !matches!(grad.0.outcome(), Some(Err(_))))
    }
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
        Self::with(value, false)
    }

    /// State that is saved with a module but never learns, such as a running mean.
    pub fn buffer(value: Tensor) -> Self {
        Self::with(value, true)
    }

    fn with(value: Tensor, is_buffer: bool) -> Self {
        let (shape, dtype, requires_grad) =
            (value.shape(), value.dtype(), AtomicBool::new(!is_buffer));
        Self(Arc::new_cyclic(|this| Shared {
            shape,
            dtype,
            is_buffer,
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
        self.0.dtype
    }

    /// Whether it was made by [`Param::buffer`].
    pub fn is_buffer(&self) -> bool {
        self.0.is_buffer
    }

    /// Whether `backward` gives it a gradient.
    pub fn requires_grad(&self) -> bool {
        self.0.requires_grad.load(Relaxed)
    }

    /// Freezes or thaws it. A buffer stays frozen.
    pub fn set_requires_grad(&self, requires_grad: bool) {
        self.0.requires_grad.store(requires_grad && !self.is_buffer(), Relaxed);
    }

    /// Its value now. While that is held, the next update has to copy.
    pub fn tensor(&self) -> Tensor {
        self.0.with(|state| state.value.clone())
    }

    /// Writes its value, as [`Tensor::assign`] does.
    #[track_caller]
    pub fn assign<'s>(&self, values: impl Operand<'s>) {
        let _call = crate::scope::Call::enter("assign");
        self.write(values.arg(), |value, values| value.assign(values));
    }

    /// Writes part of its value, as [`Tensor::assign_at`] does.
    #[track_caller]
    pub fn assign_at<'s>(&self, dim: impl Int, start: impl Int, values: impl Operand<'s>) {
        let _call = crate::scope::Call::enter("assign_at");
        self.write(values.arg(), |value, values| value.assign_at(dim, start, values));
    }

    #[track_caller]
    fn write(&self, values: Arg, write: impl FnOnce(&mut Tensor, Temp)) {
        let guard = super::guard::Guard::for_op(self.tensor().device());
        // `values` may be this parameter, so it is brought in before the lock is taken.
        let values = guard.scope().bring(values);
        self.0.with(|state| write(&mut state.value, values));
        crate::error::or_panic(guard.finish(()));
    }

    /// The sum of its gradients since they were last cleared.
    pub fn grad(&self) -> Option<Tensor> {
        self.0.grad()
    }

    /// Replaces its gradient. `None` clears it.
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
        self.0.set_grad(grad);
    }

    /// Its value in `scope`, with gradients flowing back here.
    #[track_caller]
    pub(crate) fn leaf_in<'s>(&self, scope: Scope<'s>) -> Temp<'s> {
        let value = scope.bring(Arg::Tensor(&self.tensor())).detach();
        match self.requires_grad() && crate::autograd::is_grad_enabled() {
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
        match crate::gpu::is_capturing().then(|| self.this.upgrade()).flatten() {
            Some(this) => f(&mut super::capture::shadow_of(Param(this)).borrow_mut()),
            None => f(&mut self.lock()),
        }
    }

    fn grad(&self) -> Option<Tensor> {
        self.with(|state| state.grad().cloned())
    }

    fn set_grad(&self, grad: Option<Tensor>) {
        self.with(|state| {
            state.grad_was_read.get_or_insert(false);
            state.grad = grad;
        });
    }

    #[track_caller]
    pub(crate) fn accumulate(&self, grad: Temp) {
        let total = match self.grad() {
            Some(mut total) => {
                total.assign(grad + &total);
                total
            }
            None => super::Escape::escape(grad),
        };
        self.set_grad(Some(total));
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
