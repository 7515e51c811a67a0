//! The functions that act on the default device.

use super::Device;
use crate::diagnostics::Arenas;
use crate::error::or_panic;
use crate::gpu::Counters;
use crate::memory::{MemorySnapshot, MemoryStats};

/// The default device, for calls that have no `try` form.
#[track_caller]
pub(crate) fn current() -> Device {
    or_panic(Device::current())
}

/// The default device's memory accounts. It does not touch the GPU.
#[track_caller]
pub fn memory_stats() -> MemoryStats {
    current().memory_stats()
}

/// The main figures of [`memory_stats`], as a small table.
#[track_caller]
pub fn memory_summary() -> String {
    current().memory_summary()
}

/// The default device's live tensors, each with the line that made or escaped it.
#[track_caller]
pub fn memory_snapshot() -> MemorySnapshot {
    current().memory_snapshot()
}

/// Describes each scope that has run on the default device: where each of its values lay, and how
/// large its arena was. A scope that reads midway runs in parts, and its last part is described.
#[track_caller]
pub fn arenas() -> Arenas {
    current().arenas()
}

/// Runs `f`, and panics if it leaves more tensors on the default device than there were, listing them
/// by line. Replacing a tensor with one like it is no leak.
///
/// It sees every thread's tensors, so a test that runs beside others needs a [`Device`] of its own.
#[track_caller]
pub fn assert_no_leaks(f: impl FnOnce()) {
    let device = current();
    let before = device.memory_snapshot();
    f();
    let leaked = &device.memory_snapshot() - &before;
    assert!(leaked.tensors().len() == 0, "tensors were leaked:\n{leaked}");
}

/// Gives the default device's idle memory back to the driver. Nothing active is touched.
#[track_caller]
pub fn empty_cache() {
    current().empty_cache();
}

/// Sets both of the default device's peaks to their current values.
#[track_caller]
pub fn reset_peak_memory_stats() {
    current().reset_peak_memory_stats();
}

/// Seeds the default device's random numbers. The same seed and calls give the same tensors.
#[track_caller]
pub fn manual_seed(seed: u64) {
    current().manual_seed(seed);
}

/// The seed that makes the default device's random numbers go on from where they are now.
#[track_caller]
pub fn get_rng_state() -> u64 {
    current().get_rng_state()
}

/// The default device's running totals.
#[track_caller]
pub fn counters() -> Counters {
    current().counters()
}
