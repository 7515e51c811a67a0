//! The accounts that users see.

use std::fmt;

/// One device's memory, from [`memory_stats`](crate::memory_stats). It prints as
/// [`memory_summary`](crate::memory_summary) does.
///
/// The device holds `active_bytes + pooled_bytes + slack_bytes + transfer_bytes` in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held by live tensors and by work that has run in open scopes, each rounded up to 256 bytes.
    pub active_bytes: u64,
    /// Idle and held for reuse. [`empty_cache`](crate::empty_cache) takes it to 0.
    pub pooled_bytes: u64,
    /// The part of `pooled_bytes` that keeps what was computed from weights and constants alone, such as packed weights.
    pub derived_bytes: u64,
    /// The unused parts of buffers that hold something active.
    pub slack_bytes: u64,
    /// The buffers that carry kernel arguments, timestamps and reads.
    pub transfer_bytes: u64,
    /// The highest `active_bytes + pooled_bytes` since the last reset.
    pub peak_bytes: u64,
    /// The highest `active_bytes` since the last reset.
    pub peak_active_bytes: u64,
    /// The limit from [`Device::set_budget`](crate::Device::set_budget), which is on `active_bytes + pooled_bytes + slack_bytes`.
    pub budget_bytes: Option<u64>,
    /// Live owned values. Clones of a tensor count once.
    pub num_tensors: u64,
    /// The exact size of their data.
    pub num_bytes: u64,
    /// Requests served, from the pool or not.
    pub total_allocs: u64,
    /// wgpu buffers created. Flat once a loop is warm.
    pub device_allocs: u64,
}

impl fmt::Display for MemoryStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rule = "-".repeat(28);
        writeln!(f, "GPU Memory Summary\n{rule}")?;
        let rows = [
            ("Active Memory:", self.active_bytes),
            ("Pooled Memory:", self.pooled_bytes),
            ("Slack Memory:", self.slack_bytes),
            ("Transfers:", self.transfer_bytes),
            ("Peak Memory:", self.peak_bytes),
        ];
        for (label, bytes) in rows {
            writeln!(f, "{label:<15}{:>10.2} MB", bytes as f64 / 1_048_576.0)?;
        }
        write!(f, "{:<15}{:>10}\n{rule}", "Total Allocs:", self.total_allocs)
    }
}
