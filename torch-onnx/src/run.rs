//! Runs a model stage by stage. The reads in between block, are awaited, or in a rehearsal are made up.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use torch::__private::{can_read_later, is_dry_run, read_uncounted};
use torch::Tensor;

use crate::element::Number;
use crate::input::sealed;
use crate::progress::{Progress, State, Wait};
use crate::readings::{Readings, numbers, read_now};
use crate::widening::Pass;
use crate::{Error, Input, Model, Outputs, Result};

impl Model {
    /// Runs it on `inputs`, given by name. A sequence's items each have its name, and one that is not named is empty.
    /// Inside a scope it joins that scope.
    ///
    /// Most models only record, and do not wait for the GPU. One whose shapes or branches depend on its
    /// data blocks while it reads them; [`start`](Self::start) and [`job`](Self::job) do not.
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
        self.run_on(inputs, &mut [])
    }

    /// `buffers` are those of the cache that has given some of the inputs.
    pub(crate) fn run_on<I: Input>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
        buffers: &mut [Tensor],
    ) -> Result<Outputs<I::Value>> {
        let (device, can_read) = (&self.0.device, self.0.device.can_read());
        let can_wait = can_read && !cfg!(target_family = "wasm");
        let pass = Pass::watched_if(can_wait && self.0.widening.is_worth_blocking(device));
        let (mut progress, mut state) = Progress::start(self, inputs, pass, !can_wait)?;
        loop {
            state = match state {
                State::Done(outputs) => return Ok(outputs),
                State::Ready(stage) => {
                    progress.run(stage.unless_it_must_read(can_read)?, buffers, true)?
                }
                State::Waiting(wait, tensors) => {
                    let read = |tensor| match wait {
                        Wait::Values(..) => read_now(tensor),
                        // If this counted as the program's own read, two models would keep each other waiting for ever.
                        Wait::Reports(_) => read_uncounted(tensor).map(numbers),
                    };
                    let arrival = tensors.iter().map(read).collect();
                    progress.resume(wait, &tensors, arrival)?
                }
            };
        }
    }

    /// Like [`run`](Self::run), and never blocks. Await the result, or ask it once a frame. Inside
    /// [`Device::record`](torch::Device::record), its work and its reads ride in the engine's encoder.
    ///
    /// Outside `record`, if its halves could overflow, it always sees that they did not before it gives the result.
    pub fn start<I: Input + sealed::Input<Value = Tensor>>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
    ) -> Run {
        let can_wait = self.0.device.can_read();
        let started = Progress::start(self, inputs, Pass::watched_if(can_wait), !can_wait);
        let (started, mut readings) = (started.and_then(Run::record), Readings::default());
        if let Ok((_, State::Waiting(_, tensors))) = &started {
            readings.start(tensors);
        }
        Run { state: Some(started), readings }
    }

    /// Plans a run inside a [`warm_up`](torch::warm_up) or a [`dry_run`](torch::dry_run), where nothing can be read.
    /// `answers` stand for the elements that the run reads back, in order: such as a count, a length, or 1 for a
    /// condition that holds. It plans what [`run`](Self::run), [`start`](Self::start) and [`job`](Self::job) would do.
    ///
    /// ```no_run
    /// # let voice = torch_onnx::Model::open("voice.onnx")?;
    /// // This model reads one number: the length of its speech.
    /// torch::warm_up(1..=500, |frames| voice.rehearse([("input", torch::full([1, 128], 0))], [frames as f64])).finish()?;
    /// # Ok::<(), torch_onnx::Error>(())
    /// ```
    ///
    /// # Errors
    /// Outside a dry run, or if there are too few answers or too many. With too few, it names the node that reads.
    pub fn rehearse<I: Input>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
        answers: impl IntoIterator<Item = f64>,
    ) -> Result<Outputs<I::Value>> {
        let refuse = |reason: &str| {
            Err(Error::File { name: self.0.name.to_string(), reason: reason.to_owned() })
        };
        if !is_dry_run() {
            return refuse("`rehearse` is for the function of a warm-up or a dry run");
        }
        let (mut progress, mut state) = Progress::start(self, inputs, Pass::Unwatched, true)?;
        let mut answers = answers.into_iter();
        loop {
            state = match state {
                State::Done(_) if answers.next().is_some() => {
                    return refuse("its rehearsal has more answers than it reads");
                }
                State::Done(outputs) => return Ok(outputs),
                State::Ready(stage) => progress.run(stage, &mut [], true)?,
                State::Waiting(wait, tensors) => {
                    let Wait::Values(pause, _) = &wait else {
                        state = progress.resume(wait, &tensors, Err(torch::Error::DryRun))?;
                        continue;
                    };
                    let mut arrival = Vec::new();
                    for (tensor, &(_, ty)) in tensors.iter().zip(&pause.wanted) {
                        let own = answers
                            .by_ref()
                            .take(tensor.numel())
                            .map(|it| Number::Float(it).to(ty));
                        arrival.push(Vec::from_iter(own));
                        if arrival[arrival.len() - 1].len() < tensor.numel() {
                            let reason = format!(
                                "it reads {ty}{}, and the rehearsal has too few answers",
                                tensor.shape()
                            );
                            return Err(pause.node.error(reason));
                        }
                        // In a scope, this plans what the real read would run.
                        drop(read_now(tensor));
                    }
                    progress.resume(wait, &tensors, Ok(arrival))?
                }
            };
        }
    }
}

type Started = (Progress<Tensor>, State<Tensor>);

/// A run on its way, from [`Model::start`]: a future that works under any executor.
#[must_use = "a run goes on only while it is awaited or asked"]
pub struct Run {
    /// `None` once the result has been taken.
    state: Option<Result<Started>>,
    readings: Readings,
}

impl Run {
    /// Goes on as far as it can without waiting, and gives the result once: `None` before the last stage
    /// has been recorded, and after the result was taken.
    pub fn try_take(&mut self) -> Option<Result<Outputs>> {
        self.advance(None).transpose()
    }

    /// Records the next stage, if one is ready.
    fn record((mut progress, state): Started) -> Result<Started> {
        let State::Ready(stage) = state else { return Ok((progress, state)) };
        let stage = stage.unless_it_must_read(can_read_later(&progress.model.0.device))?;
        let state = progress.run(stage, &mut [], true)?;
        Ok((progress, state))
    }

    fn advance(&mut self, mut task: Option<&mut Context>) -> Result<Option<Outputs>> {
        while let Some((mut progress, state)) = self.state.take().transpose()? {
            let state = match state {
                State::Done(outputs) => return Ok(Some(outputs)),
                State::Waiting(wait, tensors) => {
                    match self.readings.poll(&tensors, task.as_deref_mut()) {
                        Poll::Ready(arrival) => progress.resume(wait, &tensors, arrival)?,
                        Poll::Pending => {
                            self.state = Some(Ok((progress, State::Waiting(wait, tensors))));
                            break;
                        }
                    }
                }
                ready @ State::Ready(_) => ready,
            };
            self.state = Some(Self::record((progress, state)));
        }
        Ok(None)
    }
}

impl Future for Run {
    type Output = Result<Outputs>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        assert!(self.state.is_some(), "this run has already given its result");
        self.advance(Some(task)).transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").finish_non_exhaustive()
    }
}
