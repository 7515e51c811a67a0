//! Where commands go: into an encoder of ours, which is submitted at once or [gathered](crate::gpu::Gpu::gather), or into the engine's.

use super::Executor;
use super::arguments::Arguments;
use super::encode::Slice;
use super::encoder::Encoder;
use super::timestamps::{Stopwatch, Timed};
use crate::error::{Error, Result};
use crate::gpu::{Submission, Unsent, is_capturing};
use crate::memory::{Block, Use};
use crate::util::lock;

/// An encoder, with what its commands share.
pub(super) struct Commands {
    pub(super) encoder: Encoder,
    pub(super) resources: EncoderResources,
}

impl Unsent for Commands {
    fn into_encoder(self: Box<Self>) -> wgpu::CommandEncoder {
        self.encoder.into_raw()
    }
}

/// What one encoder has to itself until it is submitted. So no lock is held over a submit.
#[derive(Default)]
pub(super) struct EncoderResources {
    pub(super) number: usize,
    pub(super) arguments: Arguments,
    pub(super) stopwatch: Option<Stopwatch>,
    /// Room for one launch's immediate arguments.
    pub(super) immediates: Vec<u32>,
    /// For an engine's encoder: what stands in its place while we have it.
    pub(super) stand_in: Option<wgpu::CommandEncoder>,
    /// For an engine's encoder: the buffer whose mapping tells that it was submitted.
    pub(super) marker: Option<wgpu::Buffer>,
}

#[derive(Default)]
pub(super) struct EncoderResourcePool {
    /// The lowest number last, so that a loop binds the same buffers each time round.
    idle: Vec<EncoderResources>,
    made: usize,
}

impl EncoderResourcePool {
    pub(super) fn take(&mut self) -> EncoderResources {
        self.idle.pop().unwrap_or_else(|| {
            self.made += 1;
            EncoderResources { number: self.made - 1, ..EncoderResources::default() }
        })
    }

    pub(super) fn give_back(&mut self, resources: EncoderResources) {
        let at = self.idle.partition_point(|idle| idle.number > resources.number);
        self.idle.insert(at, resources);
    }

    fn take_with_waiting_times(&mut self) -> Option<EncoderResources> {
        let waits = |resources: &EncoderResources| {
            resources.stopwatch.as_ref().is_some_and(Stopwatch::has_waiting_results)
        };
        self.idle.iter().position(waits).map(|at| self.idle.remove(at))
    }
}

pub(crate) fn refuse_in_a_capture() -> Result<()> {
    match is_capturing() {
        true => Err(Error::capture(
            "a replay runs only the scopes of one device, so a read, a job or a copy to or from the \
             engine cannot be inside; do that with the result of `replay`",
        )),
        false => Ok(()),
    }
}

impl Executor {
    /// Lets `encode` add commands in order with this thread's other work. It must fail before it
    /// adds any. The submission is `None` if they are in an engine's encoder.
    pub(super) fn encode<R>(
        &self,
        encode: impl FnOnce(&mut Commands) -> Result<R>,
    ) -> Result<(R, Submission)> {
        self.gpu.check()?;
        refuse_in_a_capture()?;
        if self.gpu.is_recording() {
            return Ok((self.encode_for_engine(encode)?, None));
        }
        // A read has to count the receipts of an encoder that has only just been seen submitted.
        if self.has_unsubmitted() {
            self.reclaim();
        }
        let resources = lock(&self.encoder_resources).take();
        self.submit(resources, encode)
    }

    /// Adds a run to those that wait for a busy GPU. It must have no arguments to upload, and need no submit of its own.
    pub(super) fn gather(&self, slice: &Slice) -> Result<()> {
        refuse_in_a_capture()?;
        let new = || Commands {
            encoder: Encoder::new(self.gpu.encoder()),
            resources: Default::default(),
        };
        self.gpu.gather(slice.compiled.submits.load, new, |commands| {
            commands.dispatch(self, slice, Timed::default())?;
            let encoder = &mut commands.encoder;
            self.faults.audit_if_due(encoder, None);
            encoder.sign(&self.gpu);
            // Whatever is submitted from now on comes after this run.
            self.gpu.receipts.add_submitted(std::mem::take(&mut encoder.receipts));
            Ok(())
        })
    }

    fn submit<R>(
        &self,
        resources: EncoderResources,
        encode: impl FnOnce(&mut Commands) -> Result<R>,
    ) -> Result<(R, Submission)> {
        let mut commands = Commands { encoder: Encoder::new(self.gpu.encoder()), resources };
        commands.send_earlier_timings(self);
        let result = encode(&mut commands);
        if result.is_ok() {
            self.faults.audit_if_due(&mut commands.encoder, None);
        }
        let Commands { encoder, mut resources } = commands;
        let outcome =
            resources.arguments.upload(self).and(result).and_then(|result| {
                self.submit_encoder(encoder).map(|submission| (result, submission))
            });
        if let (Err(_), Some(stopwatch)) = (&outcome, &mut resources.stopwatch) {
            stopwatch.give_up();
        }
        lock(&self.encoder_resources).give_back(resources);
        outcome
    }

    fn submit_encoder(&self, mut encoder: Encoder) -> Result<Submission> {
        encoder.sign(&self.gpu);
        let receipts = encoder.receipts;
        self.gpu.submit(encoder.into_raw(), receipts)
    }

    /// Adds commands of the caller's own, which use these blocks, in order with this thread's work:
    /// in the engine's encoder if there is one, or else in a submission of their own.
    pub(crate) fn record(
        &self,
        reads: &[&Block],
        writes: &[&Block],
        encode: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<()> {
        refuse_in_a_capture()?;
        let reads = reads.iter().map(|&block| (block, Use::Read));
        let uses = reads.chain(writes.iter().map(|&block| (block, Use::Write)));
        self.check_order(uses.clone(), None)?;
        self.encode(|commands| {
            encode(commands.encoder.commands());
            Ok(())
        })?;
        writes.iter().for_each(|block| block.note_change());
        self.keep(uses);
        Ok(())
    }

    /// Starts the timestamps that were waiting for later runs on their way. If that fails, they are missing.
    pub(crate) fn send_timings(&self) {
        let _on_the_queue = self.gpu.set_recording(false);
        let next = || lock(&self.encoder_resources).take_with_waiting_times();
        while let Some(resources) = next() {
            let _ = self.submit(resources, |commands| {
                commands.send_timings(self);
                Ok(())
            });
        }
    }
}

impl Commands {
    /// Submits what our own encoder has so far, and goes on in a new one.
    pub(super) fn submit_so_far(&mut self, executor: &Executor) -> Result<()> {
        self.resources.arguments.upload(executor)?;
        let mut next = Encoder::new(executor.gpu.encoder());
        next.pass_label = self.encoder.pass_label.clone();
        executor.submit_encoder(std::mem::replace(&mut self.encoder, next)).map(drop)
    }

    /// Copies out the timestamps that have been written. On Apple's GPUs those of the same submit
    /// may be stale, so there they wait for the next.
    pub(super) fn send_timings(&mut self, executor: &Executor) {
        if !executor.gpu.metal_rules {
            self.resources
                .stopwatch
                .iter_mut()
                .for_each(|it| it.close(executor, &mut self.encoder));
        }
    }

    /// Copies out the timestamps that were left for this submit. It comes before all its commands.
    pub(super) fn send_earlier_timings(&mut self, executor: &Executor) {
        if executor.gpu.metal_rules {
            self.resources
                .stopwatch
                .iter_mut()
                .for_each(|it| it.close(executor, &mut self.encoder));
        }
    }
}
