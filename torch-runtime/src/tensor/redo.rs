//! For a library whose work depends on what it reads. `torch-onnx` reads shapes, and works again in another way after a
//! fault, when halves overflow.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::Device;
use crate::error::Result;
use crate::gpu::is_capturing;
use crate::replay::Sink;
use crate::scope::with_stack;
use crate::tensor::Tensor;

/// Whether a read that does not block would arrive, of what this thread computes on `device` now. Unlike
/// [`Device::can_read`], this holds inside [`Device::record`].
pub fn can_read_later(device: &Device) -> bool {
    with_stack(|stack| matches!(stack.sink.on(device), Sink::Queue)) && !is_capturing()
}

/// Whether this thread is in a dry run or a warm-up.
pub fn is_dry_run() -> bool {
    with_stack(|stack| stack.sink.is_dry_run())
}

/// Whether the work that was to make `tensor` is known to have failed, or to have been dropped.
pub fn has_failed(tensor: &Tensor) -> bool {
    tensor.device().executor().settle();
    tensor.0.has_failed()
}

/// How often the host has blocked in a read from `device`. A program that does so loses little by one more wait.
pub fn blocking_reads(device: &Device) -> u64 {
    device.executor().gpu.tally.blocking_reads.load(Relaxed)
}

/// A blocking read of floats that [`blocking_reads`] leaves out.
pub fn read_uncounted(tensor: &Tensor) -> Result<Vec<f64>> {
    let elements = tensor.try_to_vec();
    tensor.device().executor().gpu.tally.blocking_reads.fetch_sub(1, Relaxed);
    elements
}

/// How many of the faults that were raised on `device` have reached the host.
pub fn faults_seen(device: &Device) -> u64 {
    device.executor().memory.faults_seen()
}

/// The labels of the faults with this reason that have reached the host since [`faults_seen`] gave `first`.
pub fn labels_of_faults(device: &Device, reason: &str, first: u64) -> Vec<Arc<str>> {
    device.executor().memory.labels_of_faults(reason, first)
}

/// Keeps the waiting faults that have this reason from [`Device::take_faults`].
pub fn dismiss_faults(device: &Device, reason: &'static str) {
    device.executor().memory.dismiss_faults(reason);
}
