//! Sends scopes into the engine's command encoder.

use std::panic::Location;

use crate::device::Device;

impl Device {
    /// Runs `f` with this device as the default, and puts the GPU work that it does on this thread
    /// into `encoder`, between the passes that come before and after. The engine submits it as usual.
    ///
    /// Scopes, ops, uploads, [`read`](crate::Tensor::read)s and slices of [jobs](crate::job) all ride
    /// in that one submit. Nothing here submits or waits for the GPU.
    ///
    /// - Until the encoder is submitted, the tensors that `f` made or wrote can be used only inside
    ///   another `record`. Anywhere else they give [`Error::NotSubmitted`](crate::Error::NotSubmitted),
    ///   as does a blocking read inside. In a browser, wgpu 29 gives us no way to tell.
    /// - Encoders that share a tensor must be submitted in the order that they were recorded. If they
    ///   are not, what they compute gives [`Error::OutOfOrder`](crate::Error::OutOfOrder).
    /// - If the encoder is dropped instead, the tensors that `f` wrote are as they were, and those that
    ///   it made give [`Error::Discarded`](crate::Error::Discarded).
    /// - Memory that the work used stays active until the encoder is submitted or dropped.
    #[track_caller]
    pub fn record<R>(&self, encoder: &mut wgpu::CommandEncoder, f: impl FnOnce() -> R) -> R {
        // A scope around this call reports its own failure, so these results are not needed.
        let _ = self.run_pending();
        let _encoder = self.executor().borrow(encoder, Location::caller());
        let result = self.with(f);
        let _ = self.run_pending();
        result
    }
}
