//! Streams of keys for random ops. An op takes one key on the host, and its kernel makes all its numbers from that.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A SplitMix64 sequence. Clones are the same stream.
#[derive(Clone)]
pub(crate) struct Stream(Arc<AtomicU64>);

thread_local! {
    /// The stream that this thread draws from, in place of its device's.
    static CHOSEN: RefCell<Option<Stream>> = const { RefCell::new(None) };
}

impl Stream {
    /// A seed is simply a state to start from.
    pub(crate) fn new(state: u64) -> Self {
        Self(Arc::new(AtomicU64::new(state)))
    }

    pub(crate) fn state(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn set_state(&self, state: u64) {
        self.0.store(state, Relaxed);
    }

    pub(crate) fn next_key(&self) -> u64 {
        const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut key = self.0.fetch_add(STEP, Relaxed).wrapping_add(STEP);
        key = (key ^ (key >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        key = (key ^ (key >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        key ^ (key >> 31)
    }

    /// The stream that this thread has chosen, if it has.
    pub(crate) fn chosen() -> Option<Self> {
        // A destructor may draw as its thread ends.
        CHOSEN.try_with(|chosen| chosen.borrow().clone()).ok().flatten()
    }
}

/// Has this thread draw from a stream, or from its device's, until this is dropped.
pub(crate) struct Choice(Option<Stream>);

impl Choice {
    pub(crate) fn of(stream: Option<Stream>) -> Self {
        Self(CHOSEN.try_with(|chosen| chosen.replace(stream)).ok().flatten())
    }
}

impl Drop for Choice {
    fn drop(&mut self) {
        drop(CHOSEN.try_with(|chosen| chosen.replace(self.0.take())));
    }
}
