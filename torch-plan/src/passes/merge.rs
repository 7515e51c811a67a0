//! Common subexpression elimination: finds nodes that have the same result on every replay.
//!
//! Numbers, seeds and offsets change between replays, and must not change the plan by happening to
//! agree. So a node that has any of its own is equal to no other, and neither are two constants.
//!
//! ```text
//! a = x.exp();  b = a.sum(1)
//! c = x.exp();  d = c.sum(1)    c is equal to a, so d is b; c is computed only if it has other users
//! ```
//!
//! Equal pointwise nodes stay apart. Computing one again in a register costs less than storing it.

use crate::ir::{Class, Edge, NodeId, Trace};

/// A value with more users than this is compared with only its latest.
const CANDIDATES: usize = 8;
const NONE: NodeId = NodeId::MAX;

#[derive(Default)]
pub(crate) struct Merger(Vec<Entry>);

/// Each node is in a list under the latest of its operands.
#[derive(Clone, Copy)]
struct Entry {
    /// The first node that is equal to this node, which may be itself.
    original: NodeId,
    last_user: NodeId,
    previous: NodeId,
}

impl Merger {
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// Takes in the trace's last node, or gives an earlier one that is to replace it.
    #[inline]
    pub(crate) fn add_last(&mut self, trace: &Trace, class: Class) -> Option<NodeId> {
        let id = self.0.len() as NodeId;
        let mut entry = Entry { original: id, last_user: NONE, previous: NONE };
        let originals = trace.node(id).operands.iter().map(|edge| self.original(edge));
        if let Some(latest) = originals.max().filter(|_| class.gives_registers()) {
            entry.previous = self.0[latest as usize].last_user;
            match self.find_equal(trace, id, entry.previous) {
                // An output needs memory of its own.
                Some(equal) if class.is_anchor() && !trace.node(id).output => return Some(equal),
                Some(equal) => entry.original = equal,
                None => self.0[latest as usize].last_user = id,
            }
        }
        self.0.push(entry);
        None
    }

    #[inline]
    fn original(&self, edge: &Edge) -> NodeId {
        self.0[edge.node as usize].original
    }

    #[inline]
    fn find_equal(&self, trace: &Trace, id: NodeId, mut candidate: NodeId) -> Option<NodeId> {
        for _ in 0..CANDIDATES {
            let previous = self.0.get(candidate as usize)?.previous;
            if trace.node(candidate).op == trace.node(id).op && self.are_equal(trace, candidate, id)
            {
                return Some(candidate);
            }
            candidate = previous;
        }
        None
    }

    fn are_equal(&self, trace: &Trace, earlier: NodeId, last: NodeId) -> bool {
        let [a, b] = [earlier, last].map(|id| (trace.node(id), trace.geometry.extent(id)));
        let used = |edge: &Edge| Edge { node: self.original(edge), ..*edge };
        let has_no_offset = |id, first: u32| {
            trace.values[first as usize..trace.values_at(id)].iter().all(|&offset| offset == 0)
        };
        (a.0.dtype, a.1.numel, a.1.sizes) == (b.0.dtype, b.1.numel, b.1.sizes)
            && a.0.operands.iter().map(used).eq(b.0.operands.iter().map(used))
            && trace.geometry.strides_of(earlier) == trace.geometry.strides_of(last)
            && trace.values_at(last) == trace.values.len()
            && has_no_offset(earlier, a.1.first_value)
            && has_no_offset(last, b.1.first_value)
    }
}
