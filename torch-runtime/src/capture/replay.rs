//! Binds a capture to its inputs and to its parameters as they are now, and stores what it gives.

use std::sync::Arc;

use super::{Capture, Input, ParamUse, TensorUse};
use crate::error::{Error, Result};
use crate::gpu::is_capturing;
use crate::memory::{Block, Hold, Purpose};
use crate::replay::assumptions::Assumption;
use crate::replay::{Budget, CapturedRuns, Register, Sink};
use crate::scope::{Call, SetAside, Value, with_stack};
use crate::tensor::Tensor;

impl Capture {
    /// Does the captured work on new inputs, given in the order that [`capture`](crate::capture) had
    /// them, and gives its results. It does not wait for the GPU.
    ///
    /// As a scope does, it goes to the queue, into the engine's encoder inside
    /// [`Device::record`](crate::Device::record), or into a [`job`](crate::job). Its kernels are charged to
    /// the span around it, and its memory to the budget of the scope around it.
    ///
    /// The next replay writes its results into the same memory, unless a clone has kept them.
    ///
    /// # Errors
    /// Those of a `try` scope. [`Error::Capture`] if an input has another shape, dtype or device, or
    /// if the plain call would now do something else, as it would after `eval()` or with a gradient
    /// that has come or gone. After an error nothing was done.
    #[track_caller]
    pub fn replay(&mut self, inputs: &[&Tensor]) -> Result<&[Tensor]> {
        let sink = with_stack(|stack| stack.sink.on(&self.runs.device));
        if is_capturing() {
            return Err(Error::capture("one cannot be replayed inside another"));
        }
        self.check(inputs)?;
        let _call = Call::enter("replay");
        if sink.is_dry_run() {
            return self.rehearse(&sink);
        }
        let Self { runs, inputs: expected, params, outputs, output_registers, rehearsed, .. } =
            self;
        let replay = InFlight { runs, params };
        rehearsed.clear();
        replay.runs.device.executor().settle();

        for (&input, expected) in inputs.iter().zip(&*expected) {
            replay.runs.registers[expected.register].block =
                Some(bindable(input, &replay.runs.registers)?);
        }
        let hold = sink.hold(&replay.runs.device);
        let stakes = Stakes {
            may_be_dropped: hold.is_some(),
            is_at_risk: hold.is_some() && replay.is_at_risk(),
        };
        replay.params.iter().try_for_each(|used| used.load(&mut replay.runs.registers, stakes))?;
        for (output, &at) in outputs.iter_mut().zip(&*output_registers) {
            let register = &mut replay.runs.registers[at];
            offer(output, register);
            register.is_to_be_read =
                register.is_new && !register.is_overwritten && output.0.foretells_read();
        }

        with_budget(replay.runs, |runs, budget| runs.replay(&sink, budget))?;

        replay.params.iter().for_each(|used| used.store(replay.runs, hold.as_ref()));
        for (output, &at) in outputs.iter_mut().zip(&*output_registers) {
            output.0.repoint(filled(replay.runs, at), false);
            output.0.keep_copy(replay.runs.registers[at].copy.take());
        }
        drop(replay);
        Ok(outputs)
    }

    /// A replay in a dry run. The results of the last real one are kept.
    #[track_caller]
    fn rehearse(&mut self, sink: &Sink) -> Result<&[Tensor]> {
        let registers = with_budget(&mut self.runs, |runs, budget| runs.rehearse(sink, budget))?;
        let tensor = |shape, dtype, at: usize| {
            Tensor::of(Value::ready(
                self.runs.device.clone(),
                shape,
                dtype,
                Ok(registers[at].clone()),
            ))
        };
        for ParamUse { param, grad, clears_grad, .. } in &self.params {
            if grad.store.is_some() || *clears_grad {
                param.set_grad(grad.store.map(|at| tensor(param.shape(), param.dtype(), at)));
            }
        }
        let outputs = self.outputs.iter().zip(&self.output_registers);
        self.rehearsed =
            outputs.map(|(like, &at)| tensor(like.shape(), like.dtype(), at)).collect();
        Ok(&self.rehearsed)
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<()> {
        if let Some(change) = self.assumptions.iter().find_map(Assumption::broken) {
            return Err(Error::capture(change));
        }
        if inputs.len() != self.inputs.len() {
            let names: Vec<_> = self.inputs.iter().map(|input| &input.name).collect();
            return Err(Error::capture(format!(
                "it takes the inputs {names:?}, and was given {}",
                inputs.len()
            )));
        }
        for (given, Input { name, shape, dtype, .. }) in inputs.iter().zip(&self.inputs) {
            let Value { shape: given_shape, dtype: given_dtype, device, .. } = &*given.0;
            if (given_shape, given_dtype) != (shape, dtype) {
                return Err(Error::capture(format!(
                    "the input {name:?} must be {dtype}{shape}, not {given_dtype}{given_shape}"
                )));
            }
            if *device != self.runs.device {
                device.check()?;
                return Err(Error::capture(format!(
                    "the input {name:?} is on {device:?}, not {:?}",
                    self.runs.device
                )));
            }
        }
        Ok(())
    }
}

/// Gives `f` the budget of the scope around this replay, if there is one.
fn with_budget<R>(
    runs: &mut CapturedRuns,
    f: impl FnOnce(&mut CapturedRuns, &mut Budget) -> R,
) -> R {
    let swap = |budget: &mut Budget, runs: &CapturedRuns| {
        with_stack(|stack| stack.budget(&runs.device).map(|outer| std::mem::swap(outer, budget)));
    };
    let mut budget = Budget::default();
    swap(&mut budget, runs);
    let result = f(runs, &mut budget);
    swap(&mut budget, runs);
    result
}

/// Ends a replay, however it is left.
struct InFlight<'a> {
    runs: &'a mut CapturedRuns,
    params: &'a [ParamUse],
}

/// What could go wrong with a replay after it has been made.
#[derive(Clone, Copy)]
struct Stakes {
    /// It is in an encoder or a job.
    may_be_dropped: bool,
    /// It uses what an earlier encoder makes, which could be dropped alone.
    is_at_risk: bool,
}

impl InFlight<'_> {
    fn is_at_risk(&self) -> bool {
        let executor = self.runs.device.executor();
        let of_param = |used: &ParamUse| {
            let state = used.param.0.lock();
            let mut tensors = state.grad.iter().chain([&state.value]);
            tensors.any(|it| {
                executor.is_at_risk(it.0.outcome().iter().flatten().map(|block| &**block))
            })
        };
        executor.is_at_risk(self.runs.registers.iter().filter_map(|it| it.block.as_deref()))
            || (executor.has_earlier_encoders() && self.params.iter().any(of_param))
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.runs.unload();
        self.params.iter().filter(|used| used.writes()).for_each(|used| used.param.0.end_replay());
    }
}

impl ParamUse {
    fn writes(&self) -> bool {
        self.value.store.is_some() || self.grad.store.is_some() || self.clears_grad
    }

    fn load(&self, registers: &mut [Register], stakes: Stakes) -> Result<()> {
        let mut state = self.param.0.lock();
        state.grad();
        if state.value.dtype() != self.dtype {
            return Err(Error::capture(format!(
                "{:?} was {} when it was captured",
                self.param, self.dtype
            )));
        }
        if !state.more_grads.is_empty() {
            drop(state);
            self.param.set_grad(self.param.grad());
            state = self.param.0.lock();
        }
        if let Some(needed) = self.needs_grad.filter(|&needed| needed != state.grad().is_some()) {
            let [then, now] = if needed { ["a", "none"] } else { ["no", "one"] };
            return Err(Error::capture(format!(
                "{:?} had {then} gradient when it was captured, and now has {now}",
                self.param
            )));
        }
        if self.writes() {
            state.replayer = Some(std::thread::current().id());
        }
        let value = self.value.load_own(&mut state.value, registers, stakes);
        let grad = state.grad().and_then(|grad| self.grad.load_own(grad, registers, stakes));
        drop(state);
        // These are shared or still pending, and may take work of their own.
        for (tensor, at) in [value, grad].into_iter().flatten() {
            let has_value = tensor.0.block().is_ok_and(|block| !block.is_unwritten());
            registers[at].block = Some(match registers[at].is_overwritten {
                _ if !has_value && !registers[at].needs_contents && registers[at].is_read => {
                    Arc::new(tensor.device().executor().allocate(tensor.0.bytes, Purpose::Tensor)?)
                }
                true => tensor.duplicate()?.0.block()?,
                false => bindable(&tensor, registers)?,
            });
        }
        Ok(())
    }

    /// `hold` stands for the replay, unless that has been submitted.
    fn store(&self, runs: &mut CapturedRuns, hold: Option<&Arc<Hold>>) {
        if !self.writes() {
            return;
        }
        let mut state = self.param.0.lock();
        self.value.store(&mut state.value, runs, hold.is_some());
        match (&mut state.grad, self.grad.store) {
            (Some(grad), Some(_)) => self.grad.store(grad, runs, hold.is_some()),
            (grad, Some(at)) => {
                let (shape, dtype, block) =
                    (self.param.shape(), self.param.dtype(), filled(runs, at));
                *grad =
                    Some(Tensor::of(Value::ready(runs.device.clone(), shape, dtype, Ok(block))));
            }
            (_, None) if self.clears_grad => {
                let parts = state.replace_grad(None);
                if !parts.is_empty() || hold.is_none() {
                    state.set_aside(
                        hold.map(|hold| SetAside::new(&runs.device, hold.clone(), parts, false)),
                    );
                }
            }
            (_, None) => {}
        }
    }
}

impl TensorUse {
    /// Loads a tensor that nothing else holds. Any other is given back, with its register.
    fn load_own(
        self,
        tensor: &mut Tensor,
        registers: &mut [Register],
        stakes: Stakes,
    ) -> Option<(Tensor, usize)> {
        let Some(at) = self.load else {
            // If the replay is dropped, the tensor needs its old memory back.
            let store = self.store.filter(|_| !stakes.may_be_dropped);
            store.into_iter().for_each(|at| offer(tensor, &mut registers[at]));
            return None;
        };
        let register = &mut registers[at];
        let is_at_risk = stakes.is_at_risk && register.is_overwritten;
        register.block = tensor.0.own_block().filter(|block| block.may_be_staked(is_at_risk));
        register.block.is_none().then(|| (tensor.clone(), at))
    }

    fn store(self, tensor: &mut Tensor, runs: &mut CapturedRuns, may_be_dropped: bool) {
        let Some(at) = self.store else { return };
        let old = tensor.0.repoint(filled(runs, at), may_be_dropped);
        // The old value was needed beside the new, so the two take turns.
        if (self.load.is_some() || may_be_dropped) && runs.registers[at].is_new {
            runs.registers[at].spare = old;
        }
    }
}

/// Lets a result go into the memory of the tensor that it replaces, if nothing else holds that.
fn offer(tensor: &mut Tensor, register: &mut Register) {
    if register.is_new && register.block.is_none() {
        register.block = tensor.0.own_block().filter(|block| !block.is_kept_by_a_job());
    }
}

/// A register is empty only if it stands for a tensor of another capture, which has no value.
fn filled(runs: &CapturedRuns, at: usize) -> Arc<Block> {
    runs.registers[at]
        .block
        .clone()
        .unwrap_or_else(|| Block::stand_in(&runs.device.executor().memory))
}

/// A tensor's memory, or a copy if a register has that already: no kernel may bind a range twice.
fn bindable(tensor: &Tensor, registers: &[Register]) -> Result<Arc<Block>> {
    let block = tensor.0.block()?;
    let is_loaded =
        registers.iter().filter_map(|it| it.block.as_ref()).any(|it| Arc::ptr_eq(it, &block));
    if is_loaded { tensor.duplicate()?.0.block() } else { Ok(block) }
}
