//! Sends small runs to a busy GPU together, since each submit leaves a gap on the GPU and costs the host as much again.
//!
//! While the GPU has enough submits to go on with, further runs share one encoder. That is submitted when the GPU needs
//! work, before anything else reaches the queue, or by a timer once no more runs come. Only a queue that nobody else has can hide this.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use super::{Gpu, Submission, exit, thread, wake_soon};
use crate::error::Result;
use crate::util::lock;

/// With one submit running and another behind it, the GPU does not wait for the host to send a third.
const ENOUGH_IN_FLIGHT: u32 = 2;

/// Commands that later runs can add to.
pub(crate) trait Unsent: Any + Send {
    fn into_encoder(self: Box<Self>) -> wgpu::CommandEncoder;
}

#[derive(Default)]
pub(super) struct Gathering {
    is_on: AtomicBool,
    /// The submits that no poll has yet found done. They are counted only while gathering is on.
    in_flight: Arc<AtomicU32>,
    waiting: Arc<Waiting>,
}

#[derive(Default)]
struct Waiting {
    /// It is locked over a submit, so that nothing can overtake the runs.
    runs: Mutex<Option<Gathered>>,
    /// Set from the first run until all are submitted, which saves other work the lock.
    is_any: AtomicBool,
    /// Whether a run has come since the timer last looked.
    is_growing: AtomicBool,
    is_timed: AtomicBool,
}

struct Gathered {
    commands: Box<dyn Unsent>,
    /// How much of the longest safe submit they are guessed to take.
    load: f64,
    gpu: Arc<Gpu>,
}

impl Waiting {
    fn send(&self, runs: &mut Option<Gathered>) -> Submission {
        let Gathered { commands, gpu, .. } = runs.take()?;
        let _inside = thread::start_gathering();
        // A failed device says so at its next call.
        let submission = gpu.send(commands.into_encoder()).ok().flatten();
        self.is_any.store(false, Ordering::Release);
        submission
    }
}

/// While runs keep coming, each of them looks whether to submit. The timer then keeps out of their way, since waiting for
/// its lock or waking its thread costs more than a run.
impl Wake for Waiting {
    fn wake(self: Arc<Self>) {
        if self.is_growing.swap(false, Ordering::Relaxed) {
            return wake_soon(Waker::from(self));
        }
        let mut runs = lock(&self.runs);
        self.is_timed.store(false, Ordering::Relaxed);
        self.send(&mut runs);
    }
}

impl Gpu {
    pub(super) fn start_gathering(&self) {
        self.gathering.is_on.store(true, Ordering::Relaxed);
    }

    /// From now on, each run is submitted at once. Call this before anyone else gets the queue.
    pub(crate) fn stop_gathering(&self) {
        self.gathering.is_on.store(false, Ordering::Relaxed);
        if !thread::is_gathering() {
            self.gathering.waiting.send(&mut lock(&self.gathering.waiting.runs));
        }
    }

    /// Whether a small run should go to [`Self::gather`], since the GPU was busy when it was last polled.
    pub(crate) fn should_gather(&self) -> bool {
        // At that level wgpu calls the logger before a submit has its place, and a logger may use tensors.
        let is_traced = log::max_level() == log::LevelFilter::Trace;
        let is_wanted =
            self.is_backed_up() || self.gathering.waiting.is_any.load(Ordering::Relaxed);
        is_wanted && !self.has_unsent_uploads() && !thread::is_gathering() && !is_traced
    }

    fn is_backed_up(&self) -> bool {
        let Gathering { is_on, in_flight, .. } = &self.gathering;
        is_on.load(Ordering::Relaxed) && in_flight.load(Ordering::Relaxed) >= ENOUGH_IN_FLIGHT
    }

    /// Lets `add` put a run after those that wait, or into `new` commands. Its `load` is the share of the longest safe
    /// submit that it may take.
    pub(crate) fn gather<C: Unsent>(
        self: &Arc<Self>,
        load: f64,
        new: impl FnOnce() -> C,
        add: impl FnOnce(&mut C) -> Result<()>,
    ) -> Result<()> {
        self.tick()?;
        let waiting = &self.gathering.waiting;
        let mut runs = lock(&waiting.runs);
        if runs.as_ref().is_some_and(|earlier| earlier.load + load > 1.0) {
            waiting.send(&mut runs);
        }
        waiting.is_any.store(true, Ordering::Relaxed);
        waiting.is_growing.store(true, Ordering::Relaxed);
        let inside = thread::start_gathering();
        let start = || Gathered { commands: Box::new(new()), load: 0.0, gpu: self.clone() };
        let gathered = runs.get_or_insert_with(start);
        gathered.load += load;
        let commands: &mut dyn Any = &mut *gathered.commands;
        let outcome = add(commands.downcast_mut().expect("every run has one type of commands"));
        drop(inside);

        let (needs_fence, can_wait) = (self.count_submit(), self.is_backed_up());
        let submission = (needs_fence || !can_wait).then(|| waiting.send(&mut runs));
        let needs_timer = submission.is_none() && !waiting.is_timed.swap(true, Ordering::Relaxed);
        drop(runs);
        exit::finish_before_exit(self);
        if needs_timer {
            wake_soon(Waker::from(waiting.clone()));
        }
        if needs_fence {
            self.advance_fence(submission.flatten())?;
        }
        self.check().and(outcome)
    }

    /// Submits the runs that wait, if there are any.
    pub(crate) fn send_gathered(&self) {
        let waiting = &self.gathering.waiting;
        if waiting.is_any.load(Ordering::Acquire) && !thread::is_gathering() {
            waiting.send(&mut lock(&waiting.runs));
        }
    }

    /// Counts the latest submit as in flight, until a poll finds it done.
    pub(super) fn follow_submit(&self) {
        if self.gathering.is_on.load(Ordering::Relaxed) {
            let in_flight = self.gathering.in_flight.clone();
            in_flight.fetch_add(1, Ordering::Relaxed);
            self.queue
                .on_submitted_work_done(move || _ = in_flight.fetch_sub(1, Ordering::Relaxed));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::{Arc, Barrier};
    use std::task::{Wake, Waker};

    use super::{ENOUGH_IN_FLIGHT, wake_soon};
    use crate::{Device, DeviceOptions, tensor};

    /// Holds up the timer's thread, from one meeting at the barrier to the next.
    struct Stall(Barrier);

    impl Wake for Stall {
        fn wake(self: Arc<Self>) {
            self.0.wait();
            self.0.wait();
        }
    }

    #[test]
    fn nothing_overtakes_gathered_runs_and_a_timer_sends_the_last() {
        let options = DeviceOptions::default().gather(true).portable(false).labels(false);
        let device = Device::with_options(options).unwrap();
        let gathering = &device.executor().gpu.gathering;
        let is_waiting = || gathering.waiting.is_any.load(Relaxed);
        // The GPU seems busy for good.
        gathering.in_flight.fetch_add(ENOUGH_IN_FLIGHT, Relaxed);
        let stall = Arc::new(Stall(Barrier::new(2)));
        wake_soon(Waker::from(stall.clone()));
        stall.0.wait();

        device.with(|| {
            let start = |value: f32| {
                let x = tensor(&[value; 64], [64]);
                device.synchronize();
                let doubled = (&x + 1.0) * 2.0;
                assert!(is_waiting());
                (x, doubled)
            };
            assert_eq!(start(1.0).1.to_vec::<f32>(), [4.0; 64], "a read comes after them");

            let (x, doubled) = start(2.0);
            drop(x);
            let _over_its_memory = [(); 2].map(|()| tensor(&[-1f32; 64], [64]));
            assert_eq!(doubled.to_vec::<f32>(), [6.0; 64], "an upload comes after them");

            let (_, mut sum) = start(3.0);
            (0..100).for_each(|_| sum = &sum + 1.0);
            assert_eq!(sum.to_vec::<f32>(), [108.0; 64], "fences come between them");

            let (x, _) = start(4.0);
            stall.0.wait();
            while is_waiting() {
                std::thread::yield_now();
            }
            drop(&x + 1.0);
            device.wgpu_queue();
            assert!(!is_waiting());
            drop(&x + 1.0);
            assert!(!is_waiting(), "a queue that others have gets each run at once");
        });
    }
}
