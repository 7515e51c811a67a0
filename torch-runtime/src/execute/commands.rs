//! Where commands go: into an encoder of ours, which is submitted at once, or into the host's.

use super::Executor;
use super::arguments::Arguments;
use super::encoder::Encoder;
use super::timestamps::Stopwatch;
use crate::error::Result;
use crate::gpu::Submission;
use crate::memory::{Access, Block};
use crate::util::lock;

/// An encoder, with what its commands share.
pub(super) struct Commands {
    pub(super) encoder: Encoder,
    pub(super) kit: Kit,
}

/// What one encoder has to itself until it is submitted. So no lock is held over a submit.
#[derive(Default)]
pub(super) struct Kit {
    pub(super) number: usize,
    pub(super) arguments: Arguments,
    pub(super) stopwatch: Option<Stopwatch>,
    /// Room for one launch's immediate arguments.
    pub(super) immediates: Vec<u32>,
    /// For a host's encoder: what stands in its place while we have it.
    pub(super) stand_in: Option<wgpu::CommandEncoder>,
    /// For a host's encoder: the buffer whose mapping tells that it was submitted.
    pub(super) marker: Option<wgpu::Buffer>,
}

#[derive(Default)]
pub(super) struct Kits {
    /// The lowest number last, so that a loop binds the same buffers each time round.
    idle: Vec<Kit>,
    made: usize,
}

impl Kits {
    pub(super) fn take(&mut self) -> Kit {
        self.idle.pop().unwrap_or_else(|| {
            self.made += 1;
            Kit { number: self.made - 1, ..Kit::default() }
        })
    }

    pub(super) fn give_back(&mut self, kit: Kit) {
        let at = self.idle.partition_point(|idle| idle.number > kit.number);
        self.idle.insert(at, kit);
    }

    fn take_with_waiting_times(&mut self) -> Option<Kit> {
        let waits = |kit: &Kit| kit.stopwatch.as_ref().is_some_and(Stopwatch::has_waiting_results);
        self.idle.iter().position(waits).map(|at| self.idle.remove(at))
    }
}

impl Executor {
    /// Lets `encode` add commands in order with this thread's other work. It must fail before it
    /// adds any. The submission is `None` if they are in a host's encoder.
    pub(super) fn encode<R>(
        &self,
        encode: impl FnOnce(&mut Commands) -> Result<R>,
    ) -> Result<(R, Submission)> {
        self.gpu.check()?;
        if self.gpu.is_recording() {
            return Ok((self.encode_for_host(encode)?, None));
        }
        // A read has to count the receipts of an encoder that has only just been seen submitted.
        if self.has_unsubmitted() {
            self.reclaim();
        }
        let kit = lock(&self.kits).take();
        self.submit(kit, encode)
    }

    fn submit<R>(
        &self,
        kit: Kit,
        encode: impl FnOnce(&mut Commands) -> Result<R>,
    ) -> Result<(R, Submission)> {
        let mut commands = Commands { encoder: Encoder::new(self.gpu.encoder()), kit };
        commands.send_earlier_timings(self);
        let result = encode(&mut commands);
        let Commands { encoder, mut kit } = commands;
        let outcome =
            kit.arguments.upload(self).and(result).and_then(|result| {
                self.submit_encoder(encoder).map(|submission| (result, submission))
            });
        if let (Err(_), Some(stopwatch)) = (&outcome, &mut kit.stopwatch) {
            stopwatch.give_up();
        }
        lock(&self.kits).give_back(kit);
        outcome
    }

    fn submit_encoder(&self, mut encoder: Encoder) -> Result<Submission> {
        encoder.sign(&self.gpu);
        let receipts = encoder.receipts;
        self.gpu.submit(encoder.into_raw(), receipts)
    }

    /// Adds commands of the caller's own, which use these blocks, in order with this thread's work:
    /// in the host's encoder if there is one, or else in a submission of their own.
    pub(crate) fn record(
        &self,
        reads: &[&Block],
        writes: &[&Block],
        encode: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<()> {
        let reads = reads.iter().map(|&block| (block, Access::Read));
        let uses = reads.chain(writes.iter().map(|&block| (block, Access::Write)));
        self.check_order(uses.clone(), None)?;
        self.encode(|commands| {
            encode(commands.encoder.commands());
            Ok(())
        })?;
        self.keep(uses);
        Ok(())
    }

    /// Starts the timestamps that were waiting for later runs on their way. If that fails, they are missing.
    pub(crate) fn send_timings(&self) {
        let _on_the_queue = self.gpu.set_recording(false);
        let next = || lock(&self.kits).take_with_waiting_times();
        while let Some(kit) = next() {
            let _ = self.submit(kit, |commands| {
                commands.send_timings(self);
                Ok(())
            });
        }
    }
}

impl Commands {
    /// Submits what our own encoder has so far, and goes on in a new one.
    pub(super) fn submit_so_far(&mut self, executor: &Executor) -> Result<()> {
        self.kit.arguments.upload(executor)?;
        let next = Encoder::new(executor.gpu.encoder());
        executor.submit_encoder(std::mem::replace(&mut self.encoder, next)).map(drop)
    }

    /// Copies out the timestamps that have been written. On Apple's GPUs those of the same submit
    /// may be stale, so there they wait for the next.
    pub(super) fn send_timings(&mut self, executor: &Executor) {
        if !executor.gpu.metal_rules {
            self.kit.stopwatch.iter_mut().for_each(|it| it.close(executor, &mut self.encoder));
        }
    }

    /// Copies out the timestamps that were left for this submit. It comes before all its commands.
    pub(super) fn send_earlier_timings(&mut self, executor: &Executor) {
        if executor.gpu.metal_rules {
            self.kit.stopwatch.iter_mut().for_each(|it| it.close(executor, &mut self.encoder));
        }
    }
}
