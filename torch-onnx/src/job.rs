//! A run that takes a set amount of GPU time in each frame. Each stage is one of the library's jobs.

use std::fmt;
use std::task::Poll;
use std::time::Duration;

use torch::__private::can_read_later;
use torch::Tensor;

use crate::input::sealed;
use crate::progress::{Progress, State};
use crate::readings::Readings;
use crate::widening::Pass;
use crate::{Input, Model, Outputs, Result};

/// A run over several frames, from [`Model::job`]. Dropping it cancels it and frees its memory.
#[must_use = "a job runs only when it is advanced, and is cancelled when it is dropped"]
pub struct Job {
    progress: Progress<Tensor>,
    /// `None` once it has given its outputs, or has failed.
    phase: Option<Phase>,
    readings: Readings,
}

enum Phase {
    Between(State<Tensor>),
    Dispatching(torch::Job<Result<State<Tensor>>>),
}

impl Model {
    /// Like [`torch::job`], for a model that may have to read back: it leaves the work for [`Job::advance`], which
    /// never blocks. This call checks the inputs, and dispatches nothing.
    ///
    /// If its halves could overflow, it always sees that they did not before it gives the result.
    ///
    /// ```no_run
    /// # let (voice, phonemes) = (torch_onnx::Model::open("voice.onnx")?, torch::full([1, 128], 0));
    /// let mut job = voice.job([("input", &phonemes)])?;
    /// let outputs = loop {
    ///     // Once a frame:
    ///     if let Some(outputs) = job.advance(std::time::Duration::from_millis(2))? {
    ///         break outputs;
    ///     }
    /// };
    /// # Ok::<(), torch_onnx::Error>(())
    /// ```
    pub fn job<I: Input + sealed::Input<Value = Tensor>>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
    ) -> Result<Job> {
        let (progress, state) = Progress::start(self, inputs, Pass::Watched, false)?;
        Ok(Job { progress, phase: Some(Phase::Between(state)), readings: Readings::default() })
    }
}

impl Job {
    /// Dispatches about `budget` of GPU time, on the queue or inside [`Device::record`](torch::Device::record), and at
    /// least something unless it waits for a read. With the last slice it gives the outputs, once.
    ///
    /// A read takes a frame or more. If the encoder that holds one is dropped, the run starts again.
    ///
    /// # Errors
    /// After one for the lack of memory for an arena, it can be tried again. After any other it gives only `None`.
    pub fn advance(&mut self, budget: Duration) -> Result<Option<Outputs>> {
        self.advance_within(&mut budget.max(Duration::from_nanos(1)))
    }

    /// Like [`advance`](Self::advance), for a budget that it shares with other jobs, as in
    /// [`torch::Job::advance_within`].
    pub fn advance_within(&mut self, budget: &mut Duration) -> Result<Option<Outputs>> {
        let Self { progress, phase, readings } = self;
        let device = progress.model.0.device.clone();
        while let Some(current) = phase.take() {
            *phase = Some(match current {
                Phase::Between(State::Done(outputs)) => return Ok(Some(outputs)),
                Phase::Between(State::Ready(stage)) => {
                    let stage = stage.unless_it_must_read(can_read_later(&device))?;
                    Phase::Dispatching(
                        device.with(|| torch::job(|| progress.run(stage, &mut [], false)))?,
                    )
                }
                Phase::Dispatching(mut job) => match job.advance_within(budget) {
                    Ok(Some(state)) => Phase::Between(state?),
                    unfinished @ (Ok(None) | Err(torch::Error::OutOfMemory { .. })) => {
                        *phase = Some(Phase::Dispatching(job));
                        return Ok(unfinished.map(|_| None)?);
                    }
                    Err(error) => return Err(error.into()),
                },
                Phase::Between(State::Waiting(wait, tensors)) => {
                    match readings.poll(&tensors, None) {
                        Poll::Ready(Err(error)) if is_lost(&error) => {
                            // An input that is itself lost fails the first stage, so this does not go on for ever.
                            Phase::Between(progress.rewind()?)
                        }
                        Poll::Ready(arrival) => {
                            Phase::Between(progress.resume(wait, &tensors, arrival)?)
                        }
                        Poll::Pending => {
                            *phase = Some(Phase::Between(State::Waiting(wait, tensors)));
                            break;
                        }
                    }
                }
            });
        }
        Ok(None)
    }
}

/// Whether an error only says that earlier work has not run.
fn is_lost(error: &torch::Error) -> bool {
    matches!(error, torch::Error::Discarded { .. } | torch::Error::Cancelled { .. })
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").finish_non_exhaustive()
    }
}
