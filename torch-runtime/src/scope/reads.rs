//! Foresees reads, so that their copies ride in the submission that computes the values.
//!
//! A loop that read an escape last time round will likely read it again. Each read pays for one
//! such guess, so a value that is seldom read is seldom copied in vain.

use std::panic::Location;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::Value;
use crate::execute::{Executor, Readback};
use crate::graph::NodeId;
use crate::util::lock;

const REMEMBERED: usize = 32;
/// Past this size, a copy in vain would cost more than a submit.
const MAX_BYTES: u64 = 1 << 20;

/// An escape's line, and its place among the escapes of its recording.
type Escape = (&'static Location<'static>, u64);

/// The escapes that were read since they last ran, the latest last.
#[derive(Default)]
pub(crate) struct ExpectedReads(Mutex<Vec<Escape>>);

impl ExpectedReads {
    /// Those of a run's escapes that are expected to be read, each with its node in the trace.
    /// `recorded` has the recorded node behind each of those.
    pub(super) fn take<'a>(
        &self,
        executor: &Executor,
        live: &'a [(Arc<Value>, u32)],
        recorded: &[u32],
    ) -> SmallVec<[(&'a Value, NodeId); 1]> {
        let mut expected = lock(&self.0);
        // In a host's encoder a read costs no submit.
        if expected.is_empty() || executor.gpu.is_recording() {
            return SmallVec::new();
        }
        let find = |(value, node): &'a (Arc<Value>, u32)| {
            let escape = value.escape()?;
            let at = expected.iter().position(|known| is_same(known, &escape))?;
            expected.remove(at);
            Some((&**value, recorded.iter().position(|at| at == node)? as NodeId))
        };
        live.iter().filter_map(find).collect()
    }
}

fn is_same(a: &Escape, b: &Escape) -> bool {
    std::ptr::eq(a.0, b.0) && a.1 == b.1
}

impl Value {
    fn escape(&self) -> Option<Escape> {
        self.pending.filter(|_| self.bytes <= MAX_BYTES).map(|ticket| (self.origin, ticket.number))
    }

    /// Notes that it is being read. That also counts for this value, if it is still pending.
    pub(crate) fn expect_read(&self) {
        let Some(escape) = self.escape() else { return };
        let mut expected = lock(&self.device.expected_reads().0);
        if !expected.iter().any(|known| is_same(known, &escape)) {
            if expected.len() == REMEMBERED {
                expected.remove(0);
            }
            expected.push(escape);
        }
    }

    /// The copy that was made along with it, now on its way to the host.
    pub(crate) fn take_copy(&self) -> Option<Readback> {
        let copy = lock(&self.copy).take();
        copy.map(Readback::fetch)
    }
}
