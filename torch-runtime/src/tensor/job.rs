//! Long work that takes a set amount of GPU time in each frame.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::guard::Guard;
use crate::device::Device;
use crate::error::Result;
use crate::replay::{JobQueue, Sink};
use crate::scope::{rehearsal, with_sink, with_stack};

/// Calls `f` now, but leaves the GPU work of its scopes and ops for [`Job::advance`] to dispatch, a
/// slice at a time. The results are those that `f` alone would give, bit for bit.
///
/// The job sees tensors as they are now, whatever is assigned to them later. It takes a copy of a
/// [buffer of the engine's](crate::Tensor::from_buffer) for that. The tensors that `f` makes or writes
/// give [`Error::Unfinished`](crate::Error::Unfinished) until it ends, though a
/// [`read`](crate::Tensor::read) of one just takes longer. So `f` cannot block on its own results.
///
/// This call plans the work on the default device, compiles what is missing and allocates the
/// results; it fails as a `try` scope would.
///
/// ```
/// let x = torch::eye(8);
/// let mut job = torch::job(|| x.matmul(&x).sum())?;
/// let sum = loop {
///     // Once a frame:
///     if let Some(sum) = job.advance(std::time::Duration::from_millis(1))? {
///         break sum;
///     }
/// };
/// assert_eq!(sum.item::<f32>(), 8.0);
/// # Ok::<(), torch::Error>(())
/// ```
#[track_caller]
pub fn job<R>(f: impl FnOnce() -> R) -> Result<Job<R>> {
    let queue = JobQueue::new(Device::current()?, Location::caller());
    let sink = match with_stack(|stack| stack.sink.clone()) {
        dry_run @ Sink::DryRun(_) => dry_run,
        _ => Sink::Job(queue.clone()),
    };
    let result = with_sink(sink, || {
        let guard = Guard::for_job(queue.device.clone());
        guard.finish(f())
    })?;
    Ok(Job { steps: queue.steps_left(), queue, result: Some(result) })
}

/// Work that runs over several frames, from [`job`].
///
/// Dropping it cancels it and frees its memory. The tensors that it was to write are then as they were,
/// and those that it was to make give [`Error::Cancelled`](crate::Error::Cancelled). But one that has
/// begun to write in place is finished instead, so its writes all happen or none does.
#[must_use = "a job runs only when it is advanced, and is cancelled when it is dropped"]
pub struct Job<R> {
    queue: Arc<JobQueue>,
    steps: usize,
    result: Option<R>,
}

impl<R> Job<R> {
    /// Dispatches about `budget` of GPU time, on the queue or inside [`Device::record`]. With the last
    /// slice it gives what the job's function returned, once. It does not wait for the GPU.
    ///
    /// The device learns each kernel's time from timestamps, for this job and later ones. Until then,
    /// or if it has none, it assumes a slow GPU. A slice may stop between the workgroups of a kernel,
    /// unless that is a [`Kernel`](crate::Kernel) of yours, and always dispatches something.
    ///
    /// A slice whose encoder is dropped is dispatched again. After an error, such as a lack of memory for the arena, it can be tried again.
    pub fn advance(&mut self, mut budget: Duration) -> Result<Option<R>> {
        self.dispatch(&mut budget)
    }

    /// Like [`advance`](Self::advance), for a budget that several jobs share. It takes the time that it has dispatched
    /// off `budget`, and dispatches nothing if that is already zero. So give it to the most urgent job first.
    ///
    /// ```
    /// let x = torch::eye(8);
    /// let (mut urgent, mut later) = (torch::job(|| x.sum())?, torch::job(|| x.exp())?);
    /// // Once a frame:
    /// let mut budget = std::time::Duration::from_millis(1);
    /// let sum = urgent.advance_within(&mut budget)?;
    /// let powers = later.advance_within(&mut budget)?;
    /// # Ok::<(), torch::Error>(())
    /// ```
    pub fn advance_within(&mut self, budget: &mut Duration) -> Result<Option<R>> {
        if budget.is_zero() { Ok(None) } else { self.dispatch(budget) }
    }

    fn dispatch(&mut self, budget: &mut Duration) -> Result<Option<R>> {
        if rehearsal().is_some() && self.queue.steps_left() > 0 {
            return Ok(None);
        }
        let finished = self.queue.advance(budget)?;
        Ok(self.result.take_if(|_| finished))
    }

    /// The share of its kernels that have been dispatched, from 0 to 1.
    pub fn progress(&self) -> f32 {
        1.0 - self.queue.steps_left() as f32 / self.steps.max(1) as f32
    }

    /// Drops the job.
    pub fn cancel(self) {}

    /// Drops the job, and dispatches no more of it even if it has begun to write in place. Each of those writes may then
    /// have been made, or not, or in part. This is for writes that nothing counts on yet, such as new rows of a cache.
    pub fn abandon(self) {
        self.queue.abandon();
    }
}

impl<R> fmt::Debug for Job<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("progress", &self.progress()).finish_non_exhaustive()
    }
}
