//! Runs a model stage by stage, and reads from the GPU in between.

use std::collections::HashMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use torch::__private::{dismiss_faults, read_uncounted, rehearses_a_wait};
use torch::{Read, Tensor};

use crate::element::Number;
use crate::input::sealed::{self, Value, Work};
use crate::lowering::{End, Lowered, Pause};
use crate::outputs::names;
use crate::stage::Stage;
use crate::values::{Array, Id};
use crate::widening::{OVERFLOW, Pass, is_overflow};
use crate::{Error, Input, Model, Outputs, Port, Result};

/// A run that has begun.
struct Progress<V> {
    model: Model,
    /// What was given, in the order of the model's inputs, and each with its input's position.
    inputs: Vec<(usize, V)>,
    pass: Pass,
    /// The inputs and the results of earlier stages that are still needed.
    values: HashMap<Id, V>,
    /// Those that are kept until the run ends.
    held: HashMap<Id, V>,
    /// What the stages so far have reported, and in a survey, the label of each number in that.
    reports: Vec<Tensor>,
    surveyed: Vec<Arc<str>>,
}

/// Where a stage has left a run.
enum State<V> {
    Done(Outputs<V>),
    /// It waits for these tensors to be read.
    Waiting(Wait<V>, Vec<Tensor>),
}

enum Wait<V> {
    /// For what the pause wants. These are the stage's other results, which are stored with the read, and so not
    /// computed twice.
    Values(Box<Pause>, Vec<Tensor>),
    /// For the stages' reports, before it gives these outputs.
    Reports(Outputs<V>),
}

/// The elements of each tensor that a run waited for.
type Arrival = torch::Result<Vec<Vec<Number>>>;

impl<V: Value> Progress<V> {
    /// `watches` tells whether the caller would wait to hear of an overflow.
    fn start<I: sealed::Input<Value = V>>(
        model: &Model,
        given: impl IntoIterator<Item = (impl AsRef<str>, I)>,
        watches: bool,
    ) -> Result<(Self, State<V>)> {
        let (ports, device) = (&model.0.inputs, &model.0.device);
        let (mut inputs, mut is_given) = (Vec::new(), vec![false; ports.len()]);
        for (name, input) in given {
            let (name, value) = (name.as_ref(), input.into_value());
            let (at, own) = (ports.iter().position(|port| port.name == name), value.describe().2);
            let reason = match at {
                None => format!("is not among the model's, which are {:?}", names(ports)),
                Some(at) if is_given[at] && !ports[at].is_sequence => "is given twice".to_owned(),
                Some(at) if own == *device => {
                    is_given[at] = true;
                    inputs.push((at, value));
                    continue;
                }
                Some(_) => {
                    own.check().and(device.check())?;
                    format!("is on {own:?}, and the model on {device:?}")
                }
            };
            return Err(Error::Input { name: name.to_owned(), reason });
        }
        inputs.sort_by_key(|&(at, _)| at);
        let is_missing = |(port, is_given): &(&Port, bool)| !is_given && !port.is_sequence;
        if let Some((port, _)) = model.inputs().iter().zip(is_given).find(is_missing) {
            let reason = format!("is missing; it must be {}", port.signature());
            return Err(Error::Input { name: port.name.clone(), reason });
        }

        let pass = if watches && device.can_read() { Pass::Watched } else { Pass::Unwatched };
        let cannot_wait = !device.can_read() || (cfg!(target_family = "wasm") && !watches);
        if model.0.widening.hear(device, cannot_wait) {
            model.0.known_stages().clear();
        }
        let (values, held, reports, surveyed) = Default::default();
        let mut progress =
            Self { model: model.clone(), inputs, pass, values, held, reports, surveyed };
        let state = progress.run_from_the_start()?;
        Ok((progress, state))
    }

    fn run_from_the_start(&mut self) -> Result<State<V>> {
        let described = self.inputs.iter().map(|(at, input)| {
            let (dtype, shape, _) = input.describe();
            (*at, dtype, shape)
        });
        let Lowered { stage, end } = &*self.model.0.first_stage(described, self.pass)?;
        if stage.may_overflow() && rehearses_a_wait() {
            self.pass = Pass::Watched;
        }
        self.values = (1..).zip(self.inputs.iter().map(|(_, input)| input.clone())).collect();
        (self.held, self.reports) = Default::default();
        self.run(stage, end.clone())
    }

    fn value(&self, id: &Id) -> &V {
        self.values.get(id).unwrap_or_else(|| &self.held[id])
    }

    /// Goes on, once `tensors` have been read.
    fn resume(&mut self, wait: Wait<V>, tensors: &[Tensor], arrival: Arrival) -> Result<State<V>> {
        let model = &self.model.0;
        match (wait, arrival) {
            (wait, Err(error)) if is_overflow(&error) && self.pass != Pass::Survey => {
                drop(wait);
                // The products after the first that overflowed have raised the fault too.
                dismiss_faults(&model.device, OVERFLOW);
                self.pass = Pass::Survey;
                self.run_from_the_start()
            }
            (Wait::Values(pause, _stored), arrival) => {
                let arrays = pause.wanted.iter().zip(tensors).zip(arrival?);
                let arrays = arrays
                    .map(|((&(_, ty), tensor), numbers)| Array {
                        ty,
                        shape: tensor.shape(),
                        numbers,
                    })
                    .collect();
                let Lowered { stage, end } = model.device.with(|| pause.resume(model, arrays))?;
                self.run(&stage, end)
            }
            (Wait::Reports(outputs), Err(torch::Error::DryRun)) => Ok(State::Done(outputs)),
            (Wait::Reports(outputs), arrival) => {
                let numbers = match arrival {
                    // Any other fault is an error only for the outputs that depend on it.
                    Err(torch::Error::Fault(_)) => Vec::new(),
                    arrival => arrival?,
                };
                let peaks = numbers.into_iter().flatten().map(Number::float);
                if model.widening.learn(self.surveyed.drain(..).zip(peaks)) {
                    model.known_stages().clear();
                }
                model.widening.note_watch(&model.device);
                Ok(State::Done(outputs))
            }
        }
    }

    fn run(&mut self, stage: &Stage, end: End) -> Result<State<V>> {
        let model = &*self.model.0;
        if let End::Pause(pause) = &end
            && !model.device.can_read()
        {
            let node = &pause.node;
            return Err(Error::MustRead { node: node.label.to_string(), op: node.op.clone() });
        }
        let taken: Vec<V> = stage.takes.iter().map(|id| self.value(id).clone()).collect();
        let anchor = self.inputs.first().map(|(_, input)| input);
        let mut values = V::run(Work(model, stage, self.pass), anchor, &taken)?;
        self.reports.extend(values.drain(stage.gives.len()..).map(|report| report.to_tensor()));
        self.surveyed.extend_from_slice(&stage.surveyed);
        let pause = match end {
            End::Pause(pause) => pause,
            End::Outputs(places) => {
                (self.values, self.held) = Default::default();
                let outputs = Outputs { ports: model.outputs.clone(), places, values };
                return Ok(match std::mem::take(&mut self.reports) {
                    reports if reports.is_empty() => State::Done(outputs),
                    reports => State::Waiting(Wait::Reports(outputs), reports),
                });
            }
        };
        self.values.extend(stage.gives.iter().copied().zip(values));
        self.held.extend(pause.held.iter().filter_map(|id| self.values.remove_entry(id)));
        self.values.retain(|id, _| pause.live.contains(id));
        let wanted = pause.wanted.iter().map(|(id, _)| self.value(id).to_tensor()).collect();
        let stored = stage.gives.iter().map(|id| self.value(id).to_tensor()).collect();
        Ok(State::Waiting(Wait::Values(pause, stored), wanted))
    }
}

/// Elements on their way from the GPU.
enum Reading {
    Floats(Read<f64>),
    Ints(Read<i64>),
    Arrived(Vec<Number>),
}

fn numbers<N: Into<Number>>(elements: Vec<N>) -> Vec<Number> {
    elements.into_iter().map(Into::into).collect()
}

fn read_now(tensor: &Tensor) -> torch::Result<Vec<Number>> {
    match tensor.dtype().is_floating_point() {
        true => tensor.try_to_vec::<f64>().map(numbers),
        false => tensor.try_to_vec::<i64>().map(numbers),
    }
}

impl Model {
    /// Runs it on `inputs`, given by name. A sequence's items each have its name, and one that is not named is empty.
    /// Inside a scope it joins that scope.
    ///
    /// Most models only record, and do not wait for the GPU. One whose shapes or branches depend on its
    /// data blocks while it reads them; [`start`](Self::start) does not.
    ///
    /// One whose halves could overflow blocks to see whether they did, and if so works again in `F32`. It blocks only
    /// in its first run, after a fault, or outside a scope if the program has itself blocked in a read since its last run.
    ///
    /// Inside a scope, gradients reach the weights that [learn](crate::Options::learn) whether the inputs are
    /// `Temp`s or `Tensor`s. Lift a result to go on with it.
    pub fn run<I: Input>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
    ) -> Result<Outputs<I::Value>> {
        let watches =
            !cfg!(target_family = "wasm") && self.0.widening.is_worth_blocking(&self.0.device);
        let (mut progress, mut state) = Progress::start(self, inputs, watches)?;
        loop {
            let (wait, tensors) = match state {
                State::Done(outputs) => return Ok(outputs),
                State::Waiting(wait, tensors) => (wait, tensors),
            };
            let read = |tensor| match wait {
                Wait::Values(..) => read_now(tensor),
                // If this counted as the program's own read, two models would keep each other waiting for ever.
                Wait::Reports(_) => read_uncounted(tensor).map(numbers),
            };
            let arrival = tensors.iter().map(read).collect();
            state = progress.resume(wait, &tensors, arrival)?;
        }
    }

    /// Like [`run`](Self::run), and never blocks. Await the result, or ask it once a frame.
    ///
    /// If its halves could overflow, it always sees that they did not before it gives the result.
    pub fn start<I: Input + sealed::Input<Value = Tensor>>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
    ) -> Run {
        Run { state: Some(Progress::start(self, inputs, true)), readings: Vec::new() }
    }
}

/// A run on its way, from [`Model::start`]: a future that works under any executor.
#[must_use = "a run goes on only while it is awaited or asked"]
pub struct Run {
    /// `None` once the result has been taken.
    state: Option<Result<(Progress<Tensor>, State<Tensor>)>>,
    readings: Vec<Reading>,
}

impl Run {
    /// Goes on as far as it can without waiting, and gives the result once: `None` before the last stage
    /// has been recorded, and after the result was taken.
    pub fn try_take(&mut self) -> Option<Result<Outputs>> {
        self.advance(&mut Context::from_waker(Waker::noop())).transpose()
    }

    fn advance(&mut self, task: &mut Context) -> Result<Option<Outputs>> {
        while let Some((mut progress, state)) = self.state.take().transpose()? {
            let (wait, tensors) = match state {
                State::Done(outputs) => return Ok(Some(outputs)),
                State::Waiting(wait, tensors) => (wait, tensors),
            };
            let Poll::Ready(outcome) = self.poll_readings(&tensors, task) else {
                self.state = Some(Ok((progress, State::Waiting(wait, tensors))));
                break;
            };
            let elements = self.readings.drain(..).filter_map(|reading| match reading {
                Reading::Arrived(numbers) => Some(numbers),
                _ => None,
            });
            let state = progress.resume(wait, &tensors, outcome.map(|()| elements.collect()))?;
            self.state = Some(Ok((progress, state)));
        }
        Ok(None)
    }

    /// It is ready once all have arrived, or one has failed.
    fn poll_readings(&mut self, tensors: &[Tensor], task: &mut Context) -> Poll<torch::Result<()>> {
        let start = |tensor: &Tensor| match tensor.dtype().is_floating_point() {
            true => Reading::Floats(tensor.read()),
            false => Reading::Ints(tensor.read()),
        };
        self.readings.extend(tensors[self.readings.len()..].iter().map(start));
        for reading in &mut self.readings {
            let polled = match reading {
                Reading::Floats(read) => Pin::new(read).poll(task).map_ok(numbers),
                Reading::Ints(read) => Pin::new(read).poll(task).map_ok(numbers),
                Reading::Arrived(_) => continue,
            };
            *reading = Reading::Arrived(ready!(polled)?);
        }
        Poll::Ready(Ok(()))
    }
}

impl Future for Run {
    type Output = Result<Outputs>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        assert!(self.state.is_some(), "this run has already given its result");
        self.advance(task).transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").finish_non_exhaustive()
    }
}
