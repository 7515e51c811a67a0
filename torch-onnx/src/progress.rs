//! A run that has begun: its values so far, and what follows each stage and each read. The ways of waiting for those
//! are in `run` and `job`.

use std::collections::HashMap;
use std::sync::Arc;

use torch::__private::{dismiss_faults, rehearses_a_wait};
use torch::Tensor;

use crate::element::Number;
use crate::feed::{Form, Given};
use crate::input::sealed::{self, Value, Work};
use crate::lowering::{End, Lowered, Pause};
use crate::outputs::names;
use crate::values::{Array, Id};
use crate::widening::{OVERFLOW, Pass, is_overflow};
use crate::{Error, Model, Outputs, Port, Result};

pub(crate) struct Progress<V> {
    pub(crate) model: Model,
    /// What was given, in the order of the model's inputs.
    signature: Vec<Given>,
    /// The tensors among that.
    inputs: Vec<(Id, V)>,
    pass: Pass,
    /// The inputs and the results of earlier stages that are still needed.
    values: HashMap<Id, V>,
    /// Those that are kept until the run ends.
    held: HashMap<Id, V>,
    /// What the stages so far have reported, and in a survey, the label of each number in that.
    reports: Vec<Tensor>,
    surveyed: Vec<Arc<str>>,
}

/// What a run has to do next.
pub(crate) enum State<V> {
    Ready(Lowered),
    /// It waits for these tensors to be read.
    Waiting(Wait<V>, Vec<Tensor>),
    Done(Outputs<V>),
}

pub(crate) enum Wait<V> {
    /// For what the pause wants. These are the stage's other results, which are stored with the read, and so not
    /// computed twice.
    Values(Box<Pause>, Vec<Tensor>),
    /// For the stages' reports, before it gives these outputs.
    Reports(Outputs<V>),
}

/// The elements of each tensor that a run waited for.
pub(crate) type Arrival = torch::Result<Vec<Vec<Number>>>;

impl<V: Value> Progress<V> {
    /// Checks the inputs, and lowers the first stage. `cannot_wait` tells whether the caller could never be watched.
    pub(crate) fn start<I: sealed::Input<Value = V>>(
        model: &Model,
        given: impl IntoIterator<Item = (impl AsRef<str>, I)>,
        pass: Pass,
        cannot_wait: bool,
    ) -> Result<(Self, State<V>)> {
        let (ports, device) = (&model.0.inputs, &model.0.device);
        let (mut forms, mut is_given) = (Vec::new(), vec![false; ports.len()]);
        for (name, input) in given {
            let (name, form) = (name.as_ref(), input.into_feed().0);
            let own =
                if let Form::Tensor(tensor) = &form { tensor.describe().2 } else { device.clone() };
            let reason = match ports.iter().position(|port| port.name == name) {
                None => format!("is not among the model's, which are {:?}", names(ports)),
                Some(at) if is_given[at] && !ports[at].is_sequence => "is given twice".to_owned(),
                Some(at) if own == *device => {
                    is_given[at] = true;
                    forms.push((at, form));
                    continue;
                }
                Some(_) => {
                    own.check().and(device.check())?;
                    format!("is on {own:?}, and the model on {device:?}")
                }
            };
            return Err(Error::Input { name: name.to_owned(), reason });
        }
        forms.sort_by_key(|&(at, _)| at);
        let is_missing = |(port, is_given): &(&Port, bool)| !is_given && !port.is_sequence;
        if let Some((port, _)) = model.inputs().iter().zip(is_given).find(is_missing) {
            let reason = format!("is missing; it must be {}", port.signature());
            return Err(Error::Input { name: port.name.clone(), reason });
        }
        let (mut signature, mut inputs) = (Vec::with_capacity(forms.len()), Vec::new());
        for (id, (at, form)) in (1..).zip(forms) {
            let refuse = |reason| Error::Input { name: ports[at].name.clone(), reason };
            let (given, tensor) = form.checked(at, &ports[at]).map_err(refuse)?;
            signature.push(given);
            inputs.extend(tensor.map(|tensor| (id, tensor)));
        }

        if model.0.widening.hear(device, cannot_wait) {
            model.0.known_stages().clear();
        }
        let (values, held, reports, surveyed) = Default::default();
        let mut progress =
            Self { model: model.clone(), signature, inputs, pass, values, held, reports, surveyed };
        let state = progress.rewind()?;
        Ok((progress, state))
    }

    /// Goes back to the first stage.
    pub(crate) fn rewind(&mut self) -> Result<State<V>> {
        self.values = self.inputs.iter().cloned().collect();
        (self.held, self.reports, self.surveyed) = Default::default();
        self.model.0.first_stage(&self.signature, self.pass).map(State::Ready)
    }

    fn value(&self, id: &Id) -> &V {
        self.values.get(id).unwrap_or_else(|| &self.held[id])
    }

    /// Goes on, once `tensors` have been read.
    pub(crate) fn resume(
        &mut self,
        wait: Wait<V>,
        tensors: &[Tensor],
        arrival: Arrival,
    ) -> Result<State<V>> {
        let model = &self.model.0;
        match (wait, arrival) {
            (wait, Err(error)) if is_overflow(&error) && self.pass != Pass::Survey => {
                drop(wait);
                // The products after the first that overflowed have raised the fault too.
                dismiss_faults(&model.device, OVERFLOW);
                self.pass = Pass::Survey;
                self.rewind()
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
                model.device.with(|| pause.resume(model, arrays)).map(State::Ready)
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

    /// Records a stage, which may write into a cache's `buffers`. One that `joins` is part of any scope that is open.
    pub(crate) fn run(
        &mut self,
        Lowered { stage, end }: Lowered,
        buffers: &mut [Tensor],
        joins: bool,
    ) -> Result<State<V>> {
        let model = &*self.model.0;
        if stage.may_overflow() && rehearses_a_wait() {
            self.pass = Pass::Watched;
        }
        let taken: Vec<V> = stage.takes.iter().map(|id| self.value(id).clone()).collect();
        let anchor = self.inputs.first().map(|(_, input)| input);
        let work = Work { model, stage: &stage, pass: self.pass, buffers, joins };
        let mut values = V::run(work, anchor, &taken)?;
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

impl Lowered {
    /// Itself, unless it ends in a read and none can be made.
    pub(crate) fn unless_it_must_read(self, can_read: bool) -> Result<Self> {
        match &self.end {
            End::Pause(pause) if !can_read => Err(Error::MustRead {
                node: pause.node.label.to_string(),
                op: pause.node.op.clone(),
            }),
            _ => Ok(self),
        }
    }
}
