//! For a library that does its work again in another way after a fault, as `torch-onnx` does when halves overflow.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::Device;
use crate::error::Result;
use crate::tensor::Tensor;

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
