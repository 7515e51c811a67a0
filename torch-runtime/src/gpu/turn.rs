//! Lets one thread at a time open a device. With two at once wgpu's EGL backend panics, and Wine's Vulkan loader crashes.
//!
//! wgpu logs as it opens a device, and the logger may ask for one too. So a thread can take its own turn again.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard};

use crate::util::lock;

thread_local! {
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
    static OPENINGS: Cell<usize> = const { Cell::new(0) };
}

/// This thread's turn, until the outermost is dropped.
pub(crate) struct Turn(Option<MutexGuard<'static, ()>>);

impl Turn {
    pub(crate) fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        Self((!HAS_TURN.replace(true)).then(|| lock(&TURN)))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.0.is_some() {
            HAS_TURN.set(false);
        }
    }
}

/// A device that this thread is opening, in its turn.
pub(super) struct Opening {
    /// How many others it interrupts, from a logger.
    pub(super) depth: usize,
    _turn: Turn,
}

impl Opening {
    pub(super) fn start() -> Self {
        Self { _turn: Turn::take(), depth: OPENINGS.replace(OPENINGS.get() + 1) }
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        OPENINGS.set(self.depth);
    }
}
