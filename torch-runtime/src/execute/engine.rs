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
use crate::gpu::{IN_BROWSER, Restore};
use crate::memory::{Block, Fate, Hold, Holder, Route, Sources, Use};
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
        if mapped.is_ok() {
            self.0.settle(Fate::Submitted);
        }
    }
}

impl Drop for SubmitCallback {
    fn drop(&mut self) {
        self.0.settle(Fate::Discarded);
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
        let encoder = Encoder::new(std::mem::replace(home, stand_in));
        let commands = Some(Commands { encoder, resources });
        let hold = Hold::new(Holder::Encoder, location);
        LENT.with_borrow_mut(|lent| lent.push(Lent { hold, commands, watched: false }));
        Borrowed { executor: self, home, _recording: self.gpu.set_recording(true) }
    }

    /// The hold of the engine's encoder, if this thread's work goes into one.
    pub(super) fn hold(&self) -> Option<Arc<Hold>> {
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
        self.faults.collect();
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
            if hold.fate() == Some(Fate::Submitted) {
                self.gpu.receipts.add_submitted(*receipts);
            }
        }
        self.has_unsubmitted.store(!unsubmitted.is_empty(), Relaxed);
        drop(unsubmitted);
        if !gone.is_empty() {
            self.memory.unpark();
        }
        for Unsubmitted { hold, mut resources, command_buffers, .. } in gone {
            self.held_command_buffers.fetch_sub(command_buffers, Relaxed);
            if hold.fate() == Some(Fate::Submitted) {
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

    /// Checks that this thread's next commands, as part of `job`, may use these blocks.
    pub(super) fn check_order<'a>(
        &self,
        uses: impl Iterator<Item = (&'a Block, Use)>,
        job: Option<&Arc<Hold>>,
    ) -> Result<()> {
        self.gpu.check()?;
        let route = Route { recording: self.gpu.is_recording(), job };
        let mut pauses = 0;
        for (block, access) in uses {
            while let Err(error) = block.admit(access, route) {
                match error {
                    // A browser reports a submit only after this task, so we trust the engine.
                    Error::NotSubmitted { .. } if IN_BROWSER => break,
                    Error::NotSubmitted { .. }
                        if pauses < GRACE && LENT.with_borrow(Vec::is_empty) =>
                    {
                        std::thread::sleep(Duration::from_millis(pauses.min(1).into()));
                        pauses += 1;
                        self.gpu.tick()?;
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
        let mut sources = Sources::default();
        let Some(hold) = self.hold() else { return sources };
        uses.clone().for_each(|(block, _)| block.find_sources(&hold, &mut sources));
        for (block, access) in uses {
            block.hold(&hold, access);
            if access == Use::Write {
                block.derive_from(&sources);
            }
        }
        sources
    }
}
