//! Runs a model stage by stage, and reads from the GPU in between.

use std::collections::HashMap;
use std::fmt;
use std::ops::Index;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use torch::__private::in_open_scope;
use torch::{DType, Device, Escape, Read, Shape, Temp, Tensor, escape, scope, try_scope};

use crate::element::Number;
use crate::lowering::{Lowered, Pause};
use crate::model::Loaded;
use crate::stage::Stage;
use crate::values::{Array, Id};
use crate::{ElementType, Error, Model, Port, Result};

/// What a model takes: `Tensor`s, which give `Tensor`s, or `Temp`s, which give `Temp`s of their scope.
pub trait Input: sealed::Input {}

mod sealed {
    use super::{DType, Device, Loaded, Result, Shape, Stage, Tensor};

    pub trait Input {
        type Value: Value;

        fn into_value(self) -> Self::Value;
    }

    /// Hides the crate's own types from the signatures of a public trait.
    pub struct Work<'a>(pub(super) &'a Loaded, pub(super) &'a Stage);

    pub trait Value: Clone {
        fn describe(&self) -> (DType, Shape, Device);
        fn to_tensor(&self) -> Tensor;
        /// `anchor` is any input of the run.
        fn run(work: Work, anchor: Option<&Self>, taken: &[Self]) -> Result<Vec<Self>>;
    }
}
use sealed::{Value, Work};

macro_rules! inputs {
    ($($input:ty => $value:ty;)*) => {$(
        #[allow(clippy::extra_unused_lifetimes)]
        impl<'s> Input for $input {}
        #[allow(clippy::extra_unused_lifetimes)]
        impl<'s> sealed::Input for $input {
            type Value = $value;

            fn into_value(self) -> $value {
                <$value>::clone(&self)
            }
        }
    )*};
}

inputs! {
    Tensor => Tensor;
    &Tensor => Tensor;
    Temp<'s> => Temp<'s>;
    &Temp<'s> => Temp<'s>;
}

impl Value for Tensor {
    fn describe(&self) -> (DType, Shape, Device) {
        (self.dtype(), self.shape(), self.device())
    }

    fn to_tensor(&self) -> Tensor {
        self.clone()
    }

    fn run(Work(model, stage): Work, _: Option<&Self>, taken: &[Self]) -> Result<Vec<Self>> {
        fn record<'s>(stage: &Stage, scope: torch::Scope<'s>, taken: &[Tensor]) -> Vec<Temp<'s>> {
            let taken: Vec<_> = taken.iter().map(|tensor| scope.lift(tensor)).collect();
            stage.record(scope, &taken)
        }
        let device = &model.device;
        if !model.params.is_empty()
            && let Some(results) = in_open_scope(device, |scope| record(stage, scope, taken))
        {
            return Ok(results);
        }
        // A plain scope joins the one around it, which then reports any failure.
        torch::labelled(&model.name, || match device.is_in_scope() {
            true => Ok(scope!(device = device, {
                escape!(record(stage, torch::zeros([]).scope(), taken))
            })),
            false => Ok(try_scope!(device = device, {
                escape!(torch::no_grad(|| record(stage, torch::zeros([]).scope(), taken)))
            })?),
        })
    }
}

impl Value for Temp<'_> {
    fn describe(&self) -> (DType, Shape, Device) {
        (self.dtype(), self.shape(), self.device())
    }

    fn to_tensor(&self) -> Tensor {
        self.escape()
    }

    fn run(Work(model, stage): Work, anchor: Option<&Self>, taken: &[Self]) -> Result<Vec<Self>> {
        let reason =
            "it has no inputs, so it cannot tell which scope to give `Temp`s of".to_owned();
        let anchor = anchor.ok_or(Error::File { name: model.name.to_string(), reason })?;
        Ok(stage.record(anchor.scope(), taken))
    }
}

/// A model's results, in the order of [`Model::outputs`]. Index it by name or by position.
#[derive(Clone, Debug)]
pub struct Outputs<T = Tensor> {
    ports: Arc<[Port]>,
    values: Vec<T>,
}

impl<T> Outputs<T> {
    /// The output of this name.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter().find(|&(known, _)| known == name).map(|(_, value)| value)
    }

    /// Each output, with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.ports.iter().map(|port| port.name.as_str()).zip(&self.values)
    }
}

impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &str) -> &T {
        match self.get(name) {
            Some(value) => value,
            None => panic!("there is no output {name:?} among {:?}", names(&self.ports)),
        }
    }
}

impl<T> Index<usize> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, at: usize) -> &T {
        &self.values[at]
    }
}

impl<T> IntoIterator for Outputs<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.into_iter()
    }
}

impl<T: Escape> Escape for Outputs<T> {
    type Owned = Outputs<T::Owned>;

    fn escape(self) -> Self::Owned {
        Outputs { ports: self.ports, values: self.values.escape() }
    }
}

fn names(ports: &[Port]) -> Vec<&str> {
    ports.iter().map(|port| port.name.as_str()).collect()
}

/// A run that has begun.
struct Progress<V> {
    model: Model,
    anchor: Option<V>,
    /// The inputs and the results of earlier stages that are still needed.
    values: HashMap<Id, V>,
    /// Those that are kept until the run ends.
    held: HashMap<Id, V>,
}

/// Where a stage has left a run.
enum State<V> {
    Done(Outputs<V>),
    /// It waits for these tensors to be read, which are what the pause wants.
    Paused(Box<Pause>, Vec<Tensor>),
}

impl<V: Value> Progress<V> {
    fn start<I: sealed::Input<Value = V>>(
        model: &Model,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
    ) -> Result<(Self, State<V>)> {
        let (ports, device) = (&model.0.inputs, &model.0.device);
        let mut values = HashMap::new();
        for (name, input) in inputs {
            let (name, value) = (name.as_ref(), input.into_value());
            let (at, own) = (ports.iter().position(|port| port.name == name), value.describe().2);
            let reason = match at.map(|at| values.insert(at + 1, value)) {
                None => format!("is not among the model's, which are {:?}", names(ports)),
                Some(Some(_)) => "is given twice".to_owned(),
                Some(None) if own == *device => continue,
                Some(None) => {
                    own.check().and(device.check())?;
                    format!("is on {own:?}, and the model on {device:?}")
                }
            };
            return Err(Error::Input { name: name.to_owned(), reason });
        }
        if let Some((_, port)) = (1..).zip(model.inputs()).find(|(id, _)| !values.contains_key(id))
        {
            let reason = format!("is missing; it must be {}", port.signature());
            return Err(Error::Input { name: port.name.clone(), reason });
        }

        let described = (1..=ports.len()).map(|id| values.get(&id).map(V::describe));
        let Lowered { stage, pause } = &*model
            .0
            .first_stage(described.map(|it| it.map(|(dtype, shape, _)| (dtype, shape))))?;
        let anchor = (1..=ports.len()).find_map(|id| values.get(&id).cloned());
        let mut progress = Self { model: model.clone(), anchor, values, held: HashMap::new() };
        let state = progress.run(stage, pause.clone())?;
        Ok((progress, state))
    }

    fn value(&self, id: &Id) -> &V {
        self.values.get(id).unwrap_or_else(|| &self.held[id])
    }

    fn resume(&mut self, pause: Pause, arrays: Vec<Array>) -> Result<State<V>> {
        let model = &self.model.0;
        let Lowered { stage, pause } = model.device.with(|| pause.resume(model, arrays))?;
        self.run(&stage, pause)
    }

    fn run(&mut self, stage: &Stage, pause: Option<Pause>) -> Result<State<V>> {
        let model = &*self.model.0;
        if let Some(Pause { node, .. }) = pause.as_ref().filter(|_| !model.device.can_read()) {
            return Err(Error::MustRead { node: node.label.to_string(), op: node.op.clone() });
        }
        let taken: Vec<V> = stage.takes.iter().map(|id| self.value(id).clone()).collect();
        let values = V::run(Work(model, stage), self.anchor.as_ref(), &taken)?;
        let Some(pause) = pause else {
            (self.values, self.held) = Default::default();
            return Ok(State::Done(Outputs { ports: model.outputs.clone(), values }));
        };
        self.values.extend(stage.gives.iter().copied().zip(values));
        self.held.extend(pause.held.iter().filter_map(|id| self.values.remove_entry(id)));
        self.values.retain(|id, _| pause.live.contains(id));
        // The stage's other results come last. They are stored with the read, and so not computed twice.
        let wanted = pause.wanted.iter().map(|(id, _)| id).chain(&stage.gives);
        let tensors = wanted.map(|id| self.value(id).to_tensor()).collect();
        Ok(State::Paused(pause.into(), tensors))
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

fn arrays(
    pause: &Pause,
    tensors: &[Tensor],
    elements: impl Iterator<Item = Vec<Number>>,
) -> Vec<Array> {
    let array = |((&(_, ty), tensor), numbers): ((&(Id, ElementType), &Tensor), _)| Array {
        ty,
        shape: tensor.shape(),
        numbers,
    };
    pause.wanted.iter().zip(tensors).zip(elements).map(array).collect()
}

impl Model {
    /// Runs it on `inputs`, given by name. Inside a scope it joins that scope.
    ///
    /// Most models only record, and do not wait for the GPU. One whose shapes or branches depend on its
    /// data blocks while it reads them; [`start`](Self::start) does not.
    ///
    /// Inside a scope, gradients reach the weights that [learn](crate::Options::learn) whether the inputs are
    /// `Temp`s or `Tensor`s. Lift a result to go on with it.
    pub fn run<I: Input>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
    ) -> Result<Outputs<I::Value>> {
        let (mut progress, mut state) = Progress::start(self, inputs)?;
        loop {
            let (pause, tensors) = match state {
                State::Done(outputs) => return Ok(outputs),
                State::Paused(pause, tensors) => (pause, tensors),
            };
            let read = |tensor: &Tensor| match tensor.dtype().is_floating_point() {
                true => tensor.try_to_vec::<f64>().map(numbers),
                false => tensor.try_to_vec::<i64>().map(numbers),
            };
            let elements: Vec<_> =
                tensors[..pause.wanted.len()].iter().map(read).collect::<torch::Result<_>>()?;
            let arrays = arrays(&pause, &tensors, elements.into_iter());
            state = progress.resume(*pause, arrays)?;
        }
    }

    /// Like [`run`](Self::run), and never blocks. Await the result, or ask it once a frame.
    pub fn start<I: Input + sealed::Input<Value = Tensor>>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
    ) -> Run {
        Run { state: Some(Progress::start(self, inputs)), readings: Vec::new() }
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
            let (pause, tensors) = match state {
                State::Done(outputs) => return Ok(Some(outputs)),
                State::Paused(pause, tensors) => (pause, tensors),
            };
            if !self.poll_readings(&tensors[..pause.wanted.len()], task)? {
                self.state = Some(Ok((progress, State::Paused(pause, tensors))));
                break;
            }
            let elements = self.readings.drain(..).filter_map(|reading| match reading {
                Reading::Arrived(numbers) => Some(numbers),
                _ => None,
            });
            let arrays = arrays(&pause, &tensors, elements);
            let state = progress.resume(*pause, arrays)?;
            self.state = Some(Ok((progress, state)));
        }
        Ok(None)
    }

    /// Whether all have arrived.
    fn poll_readings(&mut self, tensors: &[Tensor], task: &mut Context) -> Result<bool> {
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
            let Poll::Ready(numbers) = polled else { return Ok(false) };
            *reading = Reading::Arrived(numbers?);
        }
        Ok(true)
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
