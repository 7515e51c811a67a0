//! What a device runs on, and how an engine keeps it safe: pausing its submits, and reporting its loss.

use std::fmt::Display;

use super::Device;
use crate::gpu::{DeviceOptions, ShaderCompiler, SubmitPause};
use torch_plan::{FastPath, FastPaths, Target};

impl Device {
    /// Keeps other threads from submitting tensor work until the result is dropped. It waits for the
    /// submits that have begun, and not for the GPU.
    ///
    /// wgpu fails `Surface::configure` if anything is submitted meanwhile. So an engine that resizes
    /// its window on one thread and runs scopes on another holds this around that call.
    ///
    /// ```
    /// # fn resize(device: &torch::Device, surface: &torch::wgpu::Surface, config: &torch::wgpu::SurfaceConfiguration) {
    /// let _pause = device.pause_submits();
    /// surface.configure(device.wgpu_device(), config);
    /// # }
    /// ```
    pub fn pause_submits(&self) -> SubmitPause<'_> {
        self.executor().gpu.stop_gathering();
        self.executor().gpu.gate.pause()
    }

    /// Tells a shared device that it is lost. From then on all its work and tensors give
    /// [`Error::Device`](crate::Error::Device), and wgpu is not polled again.
    ///
    /// Call it from the engine's `set_device_lost_callback`. Without that, the loss shows only at the
    /// next read, wait or compilation. It takes no lock and makes no wgpu call.
    pub fn report_lost(&self, message: impl Display) {
        self.executor().gpu.fail(format!("it was lost: {message}"));
    }

    /// Whether the device still works. If not, this is the error that all its work gives: make a new
    /// one, and make the tensors again.
    pub fn check(&self) -> crate::Result<()> {
        self.executor().gpu.check_for_loss()
    }

    /// The fast paths that it has and that are not turned off.
    pub fn fast_paths(&self) -> Vec<FastPath> {
        self.executor().target().fast_paths.iter().collect()
    }

    /// What compiles its kernels.
    pub fn shader_compiler(&self) -> ShaderCompiler {
        self.executor().gpu.compiler
    }

    /// Another device on the same queue, with a pool, plans and profilers of its own, and with none
    /// of the fast paths `without`.
    pub(crate) fn sibling(&self, without: FastPaths) -> Self {
        self.sibling_for(self.executor().target().without(without))
    }

    /// A sibling that uses the matrix units, though this device has yet to try them.
    pub(crate) fn sibling_on_matrix_units(&self) -> Self {
        self.sibling_for(self.executor().target_once_proven())
    }

    fn sibling_for(&self, target: Target) -> Self {
        let options = DeviceOptions {
            without: FastPaths(!target.fast_paths.0),
            ..DeviceOptions::default()
                .fusion(target.passes.fuse)
                .bounds_checks(target.bounds_checks)
                .force_matrix_units(target.kind_of_matrix_units.is_for_tests())
                .poison(true)
        };
        let sibling = Self::on(self.executor().gpu.clone(), &options);
        sibling.executor().set_unproven(FastPaths::NONE);
        sibling
    }
}
