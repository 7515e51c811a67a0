//! Reads that nobody waits for. Each hands its bytes to a function, in whichever later call finds them arrived.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::{Executor, Readback};
use crate::error::{Error, Fault};
use crate::gpu::{expect_callbacks, is_capturing, is_formatting};
use crate::memory::{Block, Fate, Hold, Route, Use};
use crate::util::lock;

/// Past this many deliveries on their way, or this many bytes, the oldest are given up.
const MOST: usize = 1024;
const MOST_BYTES: u64 = 256 << 20;

/// What is to become of the start of a block.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub(crate) bytes: u64,
    pub(crate) receiver: Arc<Receiver>,
}

/// Gets the bytes, and the fault that they were computed through if there is one.
type Receiver = dyn Fn(&[u8], Option<Fault>) + Send + Sync;

enum Stage {
    /// The block's job has not ended.
    InJob(Arc<Block>, Arc<Hold>),
    Copying(Readback),
}

#[derive(Default)]
pub(super) struct Deliveries {
    /// The oldest first.
    on_their_way: Mutex<Vec<(Stage, Delivery)>>,
    /// Whether there may be any, which saves a lock in each run.
    is_busy: AtomicBool,
    has_warned: AtomicBool,
}

impl Deliveries {
    fn add(&self, stage: Stage, delivery: Delivery) {
        let mut all = lock(&self.on_their_way);
        all.push((stage, delivery));
        self.is_busy.store(true, Relaxed);
        let mut bytes = 0;
        let fits = |(_, delivery): &&(Stage, Delivery)| {
            bytes += delivery.bytes;
            bytes <= MOST_BYTES
        };
        let excess = all.len() - all.iter().rev().take(MOST).take_while(fits).count();
        let given_up: Vec<_> = all.drain(..excess).collect();
        drop(all);
        if !given_up.is_empty() && !self.has_warned.swap(true, Relaxed) {
            let _callbacks = expect_callbacks();
            log::warn!(target: "torch", "torch-scope: too many watched or printed values are on their way, so the oldest are lost");
        }
    }

    /// Takes some out of the list, since no lock may be held while they are copied or received.
    fn take(&self, is_wanted: impl Fn(&Stage) -> bool) -> Vec<(Stage, Delivery)> {
        if !self.is_busy.load(Relaxed) {
            return Vec::new();
        }
        let mut all = lock(&self.on_their_way);
        let taken = all.extract_if(.., |(stage, _)| is_wanted(stage)).collect();
        self.is_busy.store(!all.is_empty(), Relaxed);
        taken
    }

    /// Hands over what has arrived. Work that failed or was dropped delivers nothing.
    pub(super) fn collect(&self) {
        if is_formatting() {
            return;
        }
        let is_over = |stage: &Stage| match stage {
            Stage::InJob(_, job) => job.fate().is_some_and(|fate| fate != Fate::Submitted),
            Stage::Copying(copy) => copy.has_arrived(),
        };
        for (stage, Delivery { receiver, .. }) in self.take(is_over) {
            if let Stage::Copying(copy) = stage {
                let _callbacks = expect_callbacks();
                let _ = copy.wait_despite_faults(|bytes, fault| receiver(bytes, fault));
            }
        }
    }
}

impl Executor {
    /// Starts to copy a block that this thread's work has just written, or notes that its `job` has yet to.
    pub(crate) fn deliver(&self, block: Arc<Block>, delivery: Delivery, job: Option<&Arc<Hold>>) {
        let stage = match job {
            Some(job) => Some(Stage::InJob(block, job.clone())),
            None => self.read(&block, delivery.bytes).ok().map(Stage::Copying),
        };
        stage.into_iter().for_each(|stage| self.deliveries.add(stage, delivery.clone()));
    }

    /// Starts the copies of the jobs that have ended. Inside `record` that is only the one `just_ended`, since a copy
    /// would make this encoder rely on those that another job was in.
    pub(crate) fn deliver_from_jobs(&self, just_ended: Option<&Arc<Hold>>) {
        let recording = self.gpu.is_recording();
        let is_ready = |stage: &Stage| {
            let Stage::InJob(block, job) = stage else { return false };
            let must_wait = || {
                let admission = block.admit(Use::Read, Route { recording, job: None });
                matches!(admission, Err(Error::NotSubmitted { .. } | Error::Unfinished { .. }))
            };
            let is_own = just_ended.is_some_and(|own| Arc::ptr_eq(own, job));
            (is_own || !recording) && !is_capturing() && !must_wait()
        };
        for (stage, delivery) in self.deliveries.take(is_ready) {
            if let Stage::InJob(block, _) = stage {
                self.deliver(block, delivery, None);
            }
        }
    }

    /// Hands over what has arrived, and sends for what jobs have left. It never waits.
    pub(crate) fn look_for_deliveries(&self) {
        if self.deliveries.is_busy.load(Relaxed) && !self.gpu.is_recording() {
            // A failed device says so at its next call.
            let _ = self.gpu.tick();
            self.deliver_from_jobs(None);
        }
        self.deliveries.collect();
    }
}
