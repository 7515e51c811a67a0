//! Foresees reads, so that their copies ride in the submission that computes the values.
//!
//! A loop that read an escape or a capture's result last time round will likely read it again. Each read pays for one
//! such guess, so a value that is seldom read is seldom copied in vain.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Value;
use crate::device::Device;
use crate::device::EscapeSite;
use crate::execute::Readback;
use crate::util::lock;
use torch_plan::NodeId;

/// Past this size, a copy in vain would cost more than a submit.
const MAX_BYTES: u64 = 1 << 20;

/// Those of a run's escapes that are expected to be read, each with its node in the trace.
/// `outputs` has the recorded node behind each of the trace's outputs, and that output.
pub(super) fn take_expected<'a>(
    device: &Device,
    live: &'a [(Arc<Value>, u32)],
    outputs: impl Iterator<Item = (u32, NodeId)> + Clone,
) -> SmallVec<[(&'a Value, NodeId); 1]> {
    let expected = device.expected_reads();
    // In an engine's encoder a read costs no submit.
    if expected.is_empty() || device.executor().gpu.is_recording() {
        return SmallVec::new();
    }
    let find = |(value, node): &'a (Arc<Value>, u32)| {
        value.escape().filter(|&escape| expected.remove(escape))?;
        Some((&**value, outputs.clone().find(|(recorded, _)| recorded == node)?.1))
    };
    live.iter().filter_map(find).collect()
}

impl Value {
    fn escape(&self) -> Option<EscapeSite> {
        self.pending.filter(|_| self.bytes <= MAX_BYTES).map(|ticket| (self.origin, ticket.number))
    }

    /// Notes that it is being read. That also counts for this value, if it is still pending.
    pub(crate) fn expect_read(&self) {
        self.was_read.store(true, Relaxed);
        if let Some(escape) = self.escape() {
            self.device.expected_reads().add(escape);
        }
    }

    /// Whether the result that takes its place in the next replay is worth copying out at once.
    pub(crate) fn foretells_read(&self) -> bool {
        self.was_read.load(Relaxed)
            && self.bytes <= MAX_BYTES
            && !self.device.executor().gpu.is_recording()
    }

    pub(crate) fn keep_copy(&self, copy: Option<Readback>) {
        *lock(&self.copy) = copy;
    }

    /// The copy that was made along with it, now on its way to the host.
    pub(crate) fn take_copy(&self) -> Option<Readback> {
        let copy = lock(&self.copy).take();
        copy.map(Readback::fetch)
    }
}
