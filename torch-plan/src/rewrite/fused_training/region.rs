//! Chooses the work that one kernel does. The kernel must not wait for any node that waits for it.

use std::ops::Range;

use super::work::{Batch, Work};
use crate::graph::{Graph, Value};
use crate::ir::NodeId;

pub(super) struct Region<'a> {
    pub(super) batch: &'a Batch,
    /// The nodes whose work the kernel does, in order.
    pub(super) members: Vec<NodeId>,
    /// The members that the kernel's results replace: sums, and values that other nodes use.
    pub(super) ends: Vec<NodeId>,
    is_member: Vec<bool>,
    /// For each node, whether the kernel waits for it.
    is_before: Vec<bool>,
}

impl<'a> Region<'a> {
    /// The products over rows among the `connected` nodes, all that they need of those, and what else can join them.
    pub(super) fn within(graph: &Graph, batch: &'a Batch, connected: &[bool]) -> Self {
        let order = graph.order();
        let work = |id: NodeId| batch.work(id).filter(|_| connected[id as usize]);
        let with_their_inputs = |mut chosen: Vec<bool>, may_be: &[bool]| {
            for &id in order.iter().rev() {
                let inputs =
                    work(id).filter(|_| chosen[id as usize]).into_iter().flat_map(Work::inputs);
                for input in inputs.filter(|&it| batch.passes(graph, it)) {
                    chosen[input.node as usize] = may_be[input.node as usize];
                }
            }
            chosen
        };
        let is_product = |id| matches!(work(id as NodeId), Some(Work::Sum { left: Some(_), .. }));
        let is_member = with_their_inputs((0..graph.len()).map(is_product).collect(), connected);
        let mut region = Self {
            batch,
            members: Vec::new(),
            ends: Vec::new(),
            is_member,
            is_before: vec![false; graph.len()],
        };

        // Other work joins unless it reads from memory something that was computed from a member.
        let mut follows = vec![false; graph.len()];
        for &id in order {
            let can_join = |work| region.loads(graph, work).all(|it| !follows[it as usize]);
            region.is_member[id as usize] |= work(id).is_some_and(can_join);
            follows[id as usize] = region.is_member[id as usize]
                || graph.operands(id).iter().any(|it| follows[it.node as usize]);
        }

        let mut is_used_outside = vec![false; graph.len()];
        for &id in order.iter().rev() {
            let own = work(id).filter(|_| region.is_member[id as usize]);
            let loads: Vec<_> = own.into_iter().flat_map(|it| region.loads(graph, it)).collect();
            loads.into_iter().for_each(|it| region.is_before[it as usize] = true);
            for operand in graph.operands(id) {
                region.is_before[operand.node as usize] |= region.is_before[id as usize];
                is_used_outside[operand.node as usize] |= own.is_none();
            }
        }
        let is_end = |id: usize| {
            region.is_member[id]
                && !region.is_before[id]
                && (is_used_outside[id] || graph.is_output(id as NodeId))
        };
        let is_end: Vec<_> = (0..graph.len()).map(is_end).collect();
        let those =
            |chosen: &[bool]| order.iter().copied().filter(|&id| chosen[id as usize]).collect();
        region.ends = those(&is_end);
        region.is_member = with_their_inputs(is_end, &region.is_member);
        region.members = those(&region.is_member);
        region
    }

    /// Whether the kernel computes a member's input itself.
    pub(super) fn computes(&self, graph: &Graph, input: Value) -> bool {
        self.is_member[input.node as usize] && self.batch.passes(graph, input)
    }

    /// Whether a member is computed outside the kernel too, for the sake of one of the kernel's operands.
    pub(super) fn stays(&self, id: NodeId) -> bool {
        self.is_before[id as usize]
    }

    /// The nodes that the kernel would read from memory for some work.
    fn loads(&self, graph: &Graph, work: &Work) -> impl Iterator<Item = NodeId> {
        let weight = if let Work::Layer { weight, .. } = work { Some(*weight) } else { None };
        let inputs = work.inputs().into_iter().filter(|&it| !self.computes(graph, it));
        inputs.chain(weight).map(|it| it.node)
    }

    /// The graph's order, with the `new` nodes just after the last that they wait for, or where the first end was. What
    /// waits for them is put off until then.
    pub(super) fn order_with(&self, graph: &Graph, new: Range<NodeId>) -> Vec<NodeId> {
        let order = graph.order();
        let last_needed = order.iter().rposition(|&id| self.is_before[id as usize]);
        let first_end = order.iter().position(|id| self.ends.contains(id));
        let (early, late) =
            order.split_at(last_needed.map(|at| at + 1).max(first_end).unwrap_or(0));
        let mut waits = vec![false; graph.len()];
        new.clone().for_each(|id| waits[id as usize] = true);
        for &id in early {
            waits[id as usize] = graph.operands(id).iter().any(|it| waits[it.node as usize]);
        }
        let (put_off, kept): (Vec<_>, Vec<_>) = early.iter().partition(|&&id| waits[id as usize]);
        kept.into_iter().chain(new).chain(put_off).chain(late.iter().copied()).collect()
    }
}
