//! How a device's failure is noticed, and kept from reaching the engine's error handler.

use wgpu::ErrorFilter;

use super::{Gpu, IN_BROWSER};
use crate::error::{Error, Result};

impl Gpu {
    pub(crate) fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |reason| Err(Error::Device { reason: reason.clone() }))
    }

    /// Stops all further work. The first reason given stands.
    pub(crate) fn fail(&self, reason: String) -> Error {
        Error::Device { reason: self.fault.get_or_init(|| reason).clone() }
    }

    /// Like [`Self::check`], and also asks wgpu whether the device is lost. Only its owner gets a
    /// callback for that.
    pub(crate) fn check_for_loss(&self) -> Result<()> {
        self.check()?;
        let is_ours = self.request.is_some();
        match IN_BROWSER || is_ours || self.is_alive() {
            true => Ok(()),
            false => Err(self.fail("it was lost".to_owned())),
        }
    }

    /// A lost device reports no errors, so it shows by accepting a sampler that is not valid.
    pub(super) fn is_alive(&self) -> bool {
        let invalid = wgpu::SamplerDescriptor { lod_min_clamp: -1.0, ..Default::default() };
        self.catch(|| self.device.create_sampler(&invalid)).is_err()
    }

    /// Makes wgpu calls, and gives the first validation error among them in place of reporting it.
    /// They must not submit or poll, which would run the engine's callbacks.
    pub(crate) fn catch<R>(&self, calls: impl FnOnce() -> R) -> Result<R, wgpu::Error> {
        self.catch_kind(ErrorFilter::Validation, calls)
    }

    pub(super) fn catch_kind<R>(
        &self,
        kind: ErrorFilter,
        calls: impl FnOnce() -> R,
    ) -> Result<R, wgpu::Error> {
        let scope = self.device.push_error_scope(kind);
        let result = calls();
        self.caught(scope).map_or(Ok(result), Err)
    }

    /// Like [`Self::catch`], for calls that are valid unless the device has failed.
    pub(crate) fn guard<R>(&self, calls: impl FnOnce() -> R) -> Result<R> {
        // A browser reports no errors after a loss.
        if IN_BROWSER {
            return Ok(calls());
        }
        self.catch(calls).map_err(|error| match self.check_for_loss() {
            Ok(()) => self.fail(error.to_string()),
            Err(lost) => lost,
        })
    }

    /// Makes a pipeline, or says why not. A backend's compiler refuses with an internal error, and a
    /// Vulkan driver by losing the device.
    pub(crate) fn compile<R>(&self, make: impl FnOnce() -> R) -> Result<R, String> {
        let internal = || self.catch_kind(ErrorFilter::Internal, make);
        let made = self.catch(|| self.catch_kind(ErrorFilter::OutOfMemory, internal));
        match self.check_for_loss() {
            Ok(()) => made.and_then(|made| made?).map_err(|error| error.to_string()),
            Err(_) => Err("the driver gave up the device while compiling it".to_owned()),
        }
    }
}
