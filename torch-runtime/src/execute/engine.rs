//! Work in the engine's encoder, and how we learn what became of it.
//!
//! wgpu has no callback for a submit. But it maps a buffer on request when an encoder is submitted,
//! and one that no command uses is mapped by the very next poll, however busy the GPU is. If the
//! encoder is dropped instead, so is the callback.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use wgpu::BufferUsages;

use super::Executor;
use super::commands::{Commands, EncoderResources};
use super::encoder::Encoder;
use crate::error::{Error, Result};
use crate::gpu::{IN_BROWSER, Restore, is_known_unmapped};
use crate::memory::{Block, Fate, Hold, Route, Sources, Use};
use crate::util::lock;

/// Another thread's poll may have taken the news of a submit and not yet passed it on. So work that
/// seems too early is refused only after this many pauses of a millisecond.
const GRACE: u32 = 200;

/// Metal loses the device at 4,096 unsubmitted command buffers. The rest are left for the engine.
const METAL_COMMAND_BUFFERS: u32 = 3584;

/// An encoder of the engine's that has our work, and was not yet seen to be submitted.
pub(super) struct Unsubmitted {
    hold: Arc<Hold>,
    resources: EncoderResources,
    receipts: u32,
    command_buffers: u32,
}

struct Lent {
    hold: Arc<Hold>,
    /// `None` while commands are being added.
    commands: Option<Commands>,
    /// Whether its fate will be reported.
    watched: bool,
}

thread_local! {
    /// The encoders that this thread has been lent, the innermost last.
    static LENT: RefCell<Vec<Lent>> = const { RefCell::new(Vec::new()) };
}

fn innermost<R>(f: impl FnOnce(&mut Lent) -> R) -> R {
    LENT.with_borrow_mut(|lent| f(lent.last_mut().expect("a thread that records has an encoder")))
}

/// Sends this thread's work into the engine's encoder, and gives that back when it is dropped.
pub(crate) struct Borrowed<'a> {
    executor: &'a Executor,
    home: &'a mut wgpu::CommandEncoder,
    _recording: Restore,
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        let executor = self.executor;
        let Some(Lent { hold, commands: Some(mut commands), watched }) =
            LENT.with_borrow_mut(Vec::pop)
        else {
            return;
        };
        if watched {
            executor.faults.audit_if_due(&mut commands.encoder, Some(&hold));
            commands.encoder.sign(&executor.gpu);
            commands.send_timings(executor);
        }
        let Commands { encoder, mut resources } = commands;
        let Encoder { receipts, command_buffers, .. } = encoder;
        resources.stand_in = Some(std::mem::replace(self.home, encoder.into_raw()));
        // Only a failed device refuses this, and it says so at the next call.
        let _ = resources.arguments.upload(executor);
        if watched {
            executor.held_command_buffers.fetch_add(command_buffers, Relaxed);
            lock(&executor.unsubmitted).push(Unsubmitted {
                hold,
                resources,
                receipts,
                command_buffers,
            });
            executor.has_unsubmitted.store(true, Relaxed);
        } else {
            lock(&executor.encoder_resources).give_back(resources);
        }
    }
}

/// Reports that the encoder was discarded, unless it has reported otherwise.
struct SubmitCallback(Arc<Hold>);

impl SubmitCallback {
    fn report(self, mapped: Result<(), wgpu::BufferAsyncError>) {
        self.0.report(mapped.is_ok());
    }
}

impl Drop for SubmitCallback {
    fn drop(&mut self) {
        self.0.report(false);
    }
}

impl Executor {
    pub(crate) fn borrow<'a>(
        &'a self,
        home: &'a mut wgpu::CommandEncoder,
        location: &'static Location<'static>,
    ) -> Borrowed<'a> {
        self.settle();
        let mut resources = lock(&self.encoder_resources).take();
        let stand_in = resources.stand_in.take().unwrap_or_else(|| self.gpu.encoder());
        let hold = Hold::encoder(home, location);
        let encoder = Encoder::new(std::mem::replace(home, stand_in));
        let commands = Some(Commands { encoder, resources });
        LENT.with_borrow_mut(|lent| lent.push(Lent { hold, commands, watched: false }));
        Borrowed { executor: self, home, _recording: self.gpu.set_recording(true) }
    }

    /// The hold of the engine's encoder, if this thread's work goes into one.
    pub(crate) fn hold(&self) -> Option<Arc<Hold>> {
        self.gpu.is_recording().then(|| innermost(|lent| lent.hold.clone()))
    }

    pub(super) fn encode_for_engine<R>(
        &self,
        encode: impl FnOnce(&mut Commands) -> Result<R>,
    ) -> Result<R> {
        /// Puts the engine's encoder back even after a panic.
        struct InUse(Option<Commands>);
        impl Drop for InUse {
            fn drop(&mut self) {
                innermost(|lent| lent.commands = self.0.take());
            }
        }
        self.watch()?;
        let mut in_use = InUse(innermost(|lent| lent.commands.take()));
        let commands = in_use.0.as_mut().expect("commands are added by one caller at a time");
        let held = self.held_command_buffers.load(Relaxed) + commands.encoder.command_buffers;
        if self.gpu.metal_rules && held >= METAL_COMMAND_BUFFERS {
            return Err(Error::EncoderFull { limit: METAL_COMMAND_BUFFERS });
        }
        encode(commands)
    }

    /// Asks to hear what becomes of the engine's encoder.
    fn watch(&self) -> Result<()> {
        innermost(|Lent { hold, commands, watched }| {
            let Some(commands) = commands.as_mut().filter(|_| !*watched) else { return Ok(()) };
            let marker = match &mut commands.resources.marker {
                Some(marker) => marker,
                none => none.insert(self.gpu.create_buffer(
                    "torch-scope marker",
                    wgpu::MAP_ALIGNMENT,
                    BufferUsages::MAP_READ,
                )?),
            };
            let callback = SubmitCallback(hold.clone());
            commands.encoder.raw().map_buffer_on_submit(
                marker,
                wgpu::MapMode::Read,
                ..,
                |mapped| {
                    callback.report(mapped);
                },
            );
            *watched = true;
            commands.send_earlier_timings(self);
            Ok(())
        })
    }

    /// Learns which encoders the engine has submitted, and takes back what they held. It never waits.
    pub(crate) fn settle(&self) {
        if self.has_unsubmitted.load(Relaxed) {
            if !self.gpu.is_recording() {
                // A failed device says so at the next call.
                let _ = self.gpu.tick();
            }
            self.reclaim();
        }
        self.finish_orphans();
        self.faults.collect();
        self.deliveries.collect();
    }

    /// Takes back what the encoders that are known to be gone held.
    pub(crate) fn reclaim(&self) {
        let mut unsubmitted = lock(&self.unsubmitted);
        // A failed device reports nothing more.
        let has_failed = self.gpu.check().is_err();
        let is_gone = |it: &mut Unsubmitted| it.hold.fate().is_some() || has_failed;
        let gone: Vec<_> = unsubmitted.extract_if(.., is_gone).collect();
        for Unsubmitted { hold, receipts, .. } in &gone {
            hold.settle(Fate::Discarded);
            if hold.fate() != Some(Fate::Discarded) {
                self.gpu.receipts.add_submitted(*receipts);
            }
        }
        self.has_unsubmitted.store(!unsubmitted.is_empty(), Relaxed);
        drop(unsubmitted);
        if !gone.is_empty() {
            lock(&self.orphans).retain(|job| job.hold.fate().is_none());
            self.memory.review();
        }
        for Unsubmitted { hold, mut resources, command_buffers, .. } in gone {
            self.held_command_buffers.fetch_sub(command_buffers, Relaxed);
            if hold.fate() != Some(Fate::Discarded) {
                resources.marker.take_if(|marker| self.gpu.guard(|| marker.unmap()).is_err());
            } else {
                resources.marker = None;
                resources.stopwatch.iter_mut().for_each(|stopwatch| stopwatch.give_up());
            }
            lock(&self.encoder_resources).give_back(resources);
        }
    }

    /// Whether any of our work is in an encoder that the engine has not submitted, as far as is known.
    pub(crate) fn has_unsubmitted(&self) -> bool {
        self.has_unsubmitted.load(Relaxed) || LENT.with_borrow(|lent| !lent.is_empty())
    }

    /// Whether any encoder that `matters` is known not to have been submitted, in a browser. That reports
    /// a submit only some frames later, but is asked to map the encoder's marker at once.
    fn awaits_unsent(&self, matters: impl Fn(&Arc<Hold>) -> bool) -> bool {
        let is_unsent =
            |it: &Unsubmitted| it.resources.marker.as_ref().is_some_and(is_known_unmapped);
        lock(&self.unsubmitted).iter().any(|it| matters(&it.hold) && is_unsent(it))
            || LENT.with_borrow(|lent| lent.iter().any(|it| matters(&it.hold)))
    }

    /// Checks that this thread's next commands, as part of `job`, may use these blocks.
    pub(super) fn check_order<'a>(
        &self,
        uses: impl Iterator<Item = (&'a Block, Use)>,
        job: Option<&Arc<Hold>>,
    ) -> Result<()> {
        self.gpu.check()?;
        let route = Route { recording: self.gpu.is_recording(), job };
        let (mut pauses, mut has_finished_jobs) = (0, false);
        for (block, access) in uses {
            while let Err(error) = block.admit(access, route) {
                match error {
                    Error::NotSubmitted { .. } if IN_BROWSER => {
                        match self.awaits_unsent(|hold| block.is_held_by(hold)) {
                            true => return Err(error),
                            false => break,
                        }
                    }
                    Error::NotSubmitted { .. }
                        if pauses < GRACE && LENT.with_borrow(Vec::is_empty) =>
                    {
                        std::thread::sleep(Duration::from_millis(pauses.min(1).into()));
                        pauses += 1;
                        self.gpu.tick()?;
                    }
                    // It may be waiting for the rest of a job that was cancelled or cut short.
                    Error::Unfinished { .. }
                        if !std::mem::replace(&mut has_finished_jobs, true) =>
                    {
                        self.finish_orphans();
                    }
                    // On a lost device, an encoder that was submitted looks as if it was dropped.
                    error @ Error::Discarded { .. } => {
                        return self.gpu.check_for_loss().and(Err(error));
                    }
                    error => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// Keeps the blocks of commands that have just been added, if they are in an engine's encoder.
    /// It gives the earlier encoders that those commands rely on.
    pub(super) fn keep<'a>(&self, uses: impl Iterator<Item = (&'a Block, Use)> + Clone) -> Sources {
        let Some(hold) = self.hold() else { return Sources::default() };
        let sources = self.sources(uses.clone().map(|(block, _)| block));
        sources.iter().for_each(|earlier| hold.follow(earlier, false));
        for (block, access) in uses {
            block.hold(&hold, access);
            if access != Use::Read {
                block.derive_from(&sources);
            }
        }
        sources
    }

    /// The unsubmitted encoders, other than this thread's, without which these blocks have no contents.
    pub(super) fn sources<'a>(&self, blocks: impl Iterator<Item = &'a Block>) -> Sources {
        let (own, mut sources) = (self.hold(), Sources::default());
        blocks.for_each(|block| block.find_sources(own.as_ref(), &mut sources));
        sources
    }

    /// Whether work on these inputs, if it is submitted, may run on memory that was never written: an
    /// earlier encoder makes one of them, and could yet be dropped. Such work should not write in place.
    pub(crate) fn is_at_risk<'a>(&self, inputs: impl Iterator<Item = &'a Block>) -> bool {
        let sources =
            if self.has_earlier_encoders() { self.sources(inputs) } else { return false };
        let own = self.hold();
        let mut others =
            sources.iter().filter(|it| own.as_ref().is_none_or(|own| !own.shares_encoder(it)));
        others.any(|other| !IN_BROWSER || self.awaits_unsent(|hold| Arc::ptr_eq(hold, other)))
    }

    /// Whether an encoder that has been given back to the engine is not known to be submitted.
    pub(crate) fn has_earlier_encoders(&self) -> bool {
        self.has_unsubmitted.load(Relaxed)
    }

    /// Makes room for this many bytes of arguments in this thread's next commands.
    pub(super) fn reserve_arguments(&self, bytes: u64) -> Result<()> {
        if self.gpu.is_recording() {
            return self
                .encode_for_engine(|commands| commands.resources.arguments.reserve(self, bytes));
        }
        let mut resources = lock(&self.encoder_resources).take();
        let outcome = resources.arguments.reserve(self, bytes);
        lock(&self.encoder_resources).give_back(resources);
        outcome
    }
}
