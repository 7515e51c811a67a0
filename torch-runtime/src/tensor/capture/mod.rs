//! Records scopes once, to replay them without running their bodies.

mod assumptions;
mod replay;
mod watch;

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub(crate) use self::assumptions::{Assumption, assume, decide, is_decided};
pub(crate) use self::watch::Watch;
use super::guard::Guard;
use super::param::State;
use super::{Param, Tensor};
use crate::autocast::is_autocast_enabled;
use crate::autograd::is_grad_enabled;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::gpu::{is_capturing, start_capturing};
use crate::memory::Block;
use crate::replay::{CapturedRuns, Sink};
use crate::scope::{Call, Value, with_sink};
use crate::{DType, Shape};

/// Scopes that were recorded once, from [`capture`].
pub struct Capture {
    runs: CapturedRuns,
    inputs: Vec<Input>,
    assumptions: Vec<Assumption>,
    /// In the order of their addresses, which is the order that replays lock them in.
    params: Vec<ParamUse>,
    /// The results of the latest replay, and the register of each.
    outputs: Vec<Tensor>,
    output_registers: Vec<usize>,
    /// The results of a replay in a dry run.
    rehearsed: Vec<Tensor>,
}

struct Input {
    name: String,
    shape: Shape,
    dtype: DType,
    register: usize,
}

/// What a replay does with a parameter.
struct ParamUse {
    param: Param,
    /// What it was when it was captured.
    dtype: DType,
    value: TensorUse,
    grad: TensorUse,
    /// Whether it must have a gradient, if that matters.
    needs_grad: Option<bool>,
    clears_grad: bool,
}

/// The register that a tensor is loaded into, if it is used, and the one that replaces it, if any does.
#[derive(Clone, Copy)]
struct TensorUse {
    load: Option<usize>,
    store: Option<usize>,
}

/// What a capture's function sees in place of a parameter's state, with the registers that it began in.
struct Shadow {
    state: Rc<RefCell<State>>,
    value: usize,
    grad: Option<usize>,
}

struct InProgress {
    runs: Rc<RefCell<CapturedRuns>>,
    shadows: FxHashMap<Param, Shadow>,
}

thread_local! {
    static IN_PROGRESS: RefCell<Option<InProgress>> = const { RefCell::new(None) };
}

/// Records the scopes and ops in `f` on the default device, and compiles them. It runs none of them,
/// and changes nothing. Each [`replay`](Capture::replay) then does what a call of `f` would, bit for
/// bit, in little more of the host's time than wgpu takes to dispatch the kernels.
///
/// `f` gets a tensor for each of `inputs`, of which only the name, the shape and the dtype matter.
///
/// - [`Param`]s, their gradients and random numbers advance on each replay. Keep any other state that
///   `f` writes in a [`Param::buffer`].
/// - Learning rates and other [`Setting`](crate::Setting)s are followed.
/// - What `f` does on the host happens once, so plain numbers stay as they are now.
/// - A replay gives an error that names what has changed, if that is a module's mode, whether a
///   parameter learns, a [`Kernel`](crate::Kernel)'s source, or a plain tensor that `f` used.
///
/// ```
/// use torch::prelude::*;
///
/// let total = Param::buffer(torch::zeros([2]));
/// let mut add = torch::capture(&[("x", &torch::zeros([2]))], |inputs| {
///     total.assign(total.tensor() + &inputs[0]);
///     [total.tensor().sum()]
/// })?;
/// add.replay(&[&torch::ones([2])])?;
/// let outputs = add.replay(&[&torch::full([2], 2.0)])?;
/// assert_eq!(outputs[0].item::<f32>(), 6.0);
/// # Ok::<(), torch::Error>(())
/// ```
///
/// # Errors
/// Those of a `try` scope. [`Error::Capture`] if `f` writes a plain tensor from outside, or works on
/// another device; a read inside gives it too.
#[track_caller]
pub fn capture<R: IntoIterator<Item = Tensor>>(
    inputs: &[(&str, &Tensor)],
    f: impl FnOnce(&[Tensor]) -> R,
) -> Result<Capture> {
    if is_capturing() {
        return Err(Error::capture("one cannot be made inside another"));
    }
    let device = Device::current()?;
    device.run_pending()?;
    let runs = Rc::new(RefCell::new(CapturedRuns::new(device.clone())));
    let (mut described, mut stand_ins) = (Vec::new(), Vec::new());
    for &(name, input) in inputs {
        let (tensor, register) = stand_in(input, &runs);
        described.push(Input {
            name: name.to_owned(),
            shape: input.shape(),
            dtype: input.dtype(),
            register,
        });
        stand_ins.push(tensor);
    }

    struct End(Option<InProgress>);
    impl Drop for End {
        fn drop(&mut self) {
            IN_PROGRESS.set(self.0.take());
            drop(assumptions::take(false));
        }
    }
    let _end =
        End(IN_PROGRESS
            .replace(Some(InProgress { runs: runs.clone(), shadows: FxHashMap::default() })));
    let outputs: Vec<Tensor> = with_sink(Sink::Capture(runs.clone()), || {
        let (_capturing, guard) = (start_capturing(), Guard::for_job(device.clone()));
        guard.finish(f(&stand_ins).into_iter().collect())
    })?;
    #[allow(clippy::mutable_key_type, reason = "a `Param` is hashed by its address")]
    let shadows = IN_PROGRESS.take().map(|it| it.shadows).unwrap_or_default();
    let has_gradients = shadows.values().any(|it| it.state.borrow().grad_was_read.is_some());
    let mut assumptions = assumptions::take(has_gradients);
    assumptions.extend(modes(has_gradients));
    let mut runs = runs.replace(CapturedRuns::new(device));

    let output_registers =
        outputs.iter().map(|output| result(output, &mut runs)).collect::<Result<_>>()?;
    let mut params = Vec::new();
    for (param, shadow) in &shadows {
        let state = &mut *shadow.state.borrow_mut();
        let mut stored = |tensor: &Tensor, start: Option<usize>| {
            let is_unchanged = Some(runs.register(&tensor.0.block()?)) == start;
            (!is_unchanged).then(|| result(tensor, &mut runs)).transpose()
        };
        let value = TensorUse {
            load: Some(shadow.value),
            store: stored(&state.value, Some(shadow.value))?,
        };
        let (was_read, was_used) =
            (state.grad_was_read == Some(true), state.grad_was_read.is_some());
        let store = state.grad().map(|grad| stored(grad, shadow.grad)).transpose()?.flatten();
        params.push(ParamUse {
            param: param.clone(),
            dtype: param.dtype(),
            value,
            grad: TensorUse { load: shadow.grad, store },
            needs_grad: was_read.then_some(shadow.grad.is_some()),
            clears_grad: was_used && state.grad().is_none(),
        });
    }
    for used in params.iter_mut().flat_map(|it| [&mut it.value, &mut it.grad]) {
        used.load.take_if(|&mut at| !runs.registers[at].is_read && !runs.registers[at].is_result);
    }
    params.sort_by_key(|it| Arc::as_ptr(&it.param.0));
    Ok(Capture {
        runs,
        inputs: described,
        assumptions,
        params,
        outputs,
        output_registers,
        rehearsed: Vec::new(),
    })
}

/// A capture keeps this thread's modes. A replay cannot take on one that is turned on around it.
fn modes(has_gradients: bool) -> impl Iterator<Item = Assumption> {
    let refuse = |name: &'static str, is_on: fn() -> bool| {
        Assumption::new(move || {
            is_on().then(|| format!("it was captured outside `{name}`, and is replayed inside"))
        })
    };
    let no_grad = has_gradients && is_grad_enabled();
    let no_grad = no_grad.then(|| refuse("no_grad", || !is_grad_enabled()));
    no_grad
        .into_iter()
        .chain((!is_autocast_enabled()).then(|| refuse("autocast", is_autocast_enabled)))
}

/// The register of a tensor that is wanted after each replay.
fn result(tensor: &Tensor, runs: &mut CapturedRuns) -> Result<usize> {
    if tensor.0.device != runs.device {
        return Err(Error::capture("its results must be on its own device"));
    }
    let register = runs.register(&tensor.0.block()?);
    runs.registers[register].is_result = true;
    Ok(register)
}

/// A tensor like `tensor` that has no contents, and its register.
#[track_caller]
fn stand_in(tensor: &Tensor, runs: &RefCell<CapturedRuns>) -> (Tensor, usize) {
    let (_call, device) = (Call::enter("capture"), tensor.device());
    let block = Block::stand_in(&device.executor().memory);
    let register = runs.borrow_mut().register(&block);
    (Tensor::of(Value::ready(device, tensor.shape(), tensor.dtype(), Ok(block))), register)
}

/// The state that stands in for a parameter's in this thread's capture.
pub(super) fn shadow_of(param: Param) -> Rc<RefCell<State>> {
    IN_PROGRESS.with_borrow_mut(|capture| {
        let InProgress { runs, shadows } = capture.as_mut().expect("this thread is capturing");
        let shadow = shadows.entry(param).or_insert_with_key(|param| {
            let mut real = param.0.lock();
            let (tensor, value) = stand_in(&real.value, runs);
            let (grad_tensor, grad) = real.grad().map(|grad| stand_in(grad, runs)).unzip();
            Shadow { state: Rc::new(RefCell::new(State::new(tensor, grad_tensor))), value, grad }
        });
        shadow.state.clone()
    })
}

impl Capture {
    /// The size of the arena that a replay borrows from the pool.
    pub fn arena_bytes(&self) -> u64 {
        self.runs.arena_bytes()
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.inputs.iter().map(|input| &input.name).collect();
        f.debug_struct("Capture").field("inputs", &names).finish_non_exhaustive()
    }
}
