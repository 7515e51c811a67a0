//! A profiler's tie to its device.

use crate::device::Device;
use crate::diagnostics::kernels::Detail;
use crate::diagnostics::session::{Listener, Progress};

/// Keeps a listener on its device until it is dropped.
#[derive(Debug)]
pub(super) struct Subscription {
    pub(super) device: Device,
    id: u64,
}

impl Subscription {
    pub(super) fn new(device: Device, detail: Detail, listener: impl Listener) -> Self {
        // Work from before belongs to no profile. If it fails, its own scope says so.
        let _ = device.run_pending();
        Self { id: device.sessions().subscribe(detail, listener), device }
    }

    /// With `false`, spans and runs are timed only if another profiler wants them.
    pub(super) fn ask_for_events(&self, wants: bool) {
        self.device.sessions().ask_for_events(self.id, wants);
    }

    /// Sends for the times that were waiting for later runs, and looks for arrivals. It never waits.
    pub(super) fn fetch_times(&self) {
        self.device.executor().send_timings();
        let _ = self.device.executor().gpu.tick();
    }

    /// Lends the listener, which has been given all the times that have arrived.
    pub(super) fn with<L: Listener, R>(&self, f: impl FnOnce(&mut L, Progress) -> R) -> R {
        self.device.sessions().with(self.id, f)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.device.sessions().unsubscribe(self.id);
    }
}
