//! Records scopes once, to replay them without running their bodies.

mod replay;

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use crate::autocast::is_autocast_enabled;
use crate::autograd::is_grad_enabled;
use crate::device::{Choice, Device};
use crate::error::{Error, Result};
use crate::gpu::{is_capturing, start_capturing};
use crate::replay::assumptions::{self, Assumption};
use crate::replay::{CapturedRuns, Sink};
use crate::scope::with_sink;
use crate::tensor::guard::Guard;
use crate::tensor::param::shadows::{Shadows, stand_in};
use crate::tensor::{Param, Tensor};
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

/// Records the scopes and ops in `f` on the default device, and compiles them. It runs none of them,
/// and changes nothing. Each [`replay`](Capture::replay) then does what a call of `f` would, bit for
/// bit, in little more of the host's time than wgpu takes to dispatch the kernels.
///
/// `f` gets a tensor for each of `inputs`, of which only the name, the shape and the dtype matter.
///
/// - [`Param`]s, their gradients and random numbers advance on each replay. Keep any other state that
///   `f` writes in a [`Param::buffer`].
/// - A draw comes from the [`Generator`](crate::Generator) that `f` chose for it, or else from the one around the replay,
///   the one around this call, or the device.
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

    struct End;
    impl Drop for End {
        fn drop(&mut self) {
            drop(assumptions::take(false));
        }
    }
    let (_end, shadows) = (End, Shadows::start(runs.clone()));
    let outputs: Vec<Tensor> = with_sink(Sink::Capture(runs.clone()), || {
        // Only a generator that `f` itself chooses is fixed for every replay.
        let _unchosen = Choice::of(None);
        let (_capturing, guard) = (start_capturing(), Guard::for_job(device.clone()));
        guard.finish(f(&stand_ins).into_iter().collect())
    })?;
    let shadows = shadows.finish();
    let has_gradients = shadows.iter().any(|(_, it)| it.state.borrow().grad_was_read.is_some());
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
