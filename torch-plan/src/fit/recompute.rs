//! Computes values again where they are needed much later, as a backward pass needs a layer's activations.

use rustc_hash::FxHashMap;

use super::{Role, Users};
use crate::graph::{Graph, Shaped, Value};
use crate::ir::{NodeId, Pairing};
use crate::prims::Prim;

/// A value that is this many times smaller than the largest is kept.
const SMALL: u64 = 32;

/// Whether a copy of the node gives the same result, and changes nothing.
fn can_repeat(graph: &Graph, id: NodeId) -> bool {
    use Prim::{Claim, Custom, Empty, Input, ResultOf, Sort, Stack, Write};
    let prim = graph.prim(id);
    let has_memory = matches!(
        prim,
        Input(_) | Empty(_) | Claim(_) | Write(_) | Stack(_) | ResultOf(_) | Custom(_) | Sort(_)
    );
    !has_memory && !prim.is_virtual() && !graph.is_output(id)
}

/// Has each node that `is_late` read copies of the nodes that are `dropped`, which are made just before their first use.
fn repeat(graph: &mut Graph, dropped: &[bool], is_late: impl Fn(NodeId) -> bool) {
    let mut copies = FxHashMap::<NodeId, NodeId>::default();
    graph.visit(|graph, id| {
        for position in (0..graph.operands(id).len()).filter(|_| is_late(id)) {
            let operand = graph.operands(id)[position];
            let is_missing = |it: &Value, copies: &FxHashMap<_, _>| {
                dropped[it.node as usize] && !copies.contains_key(&it.node)
            };
            let mut path = Vec::from_iter(is_missing(&operand, &copies).then_some(operand.node));
            while let Some(&next) = path.last() {
                if let Some(missing) =
                    graph.operands(next).iter().find(|it| is_missing(it, &copies))
                {
                    path.push(missing.node);
                    continue;
                }
                let mut operands = graph.operands_of(next);
                for operand in &mut operands {
                    // Otherwise fusion would compute the copy where its operand is made, and keep it from then on.
                    let kept = || operand.paired(Pairing::Apart);
                    *operand =
                        copies.get(&operand.node).map_or_else(kept, |&copy| operand.of(copy));
                }
                let (prim, dtype, shape) =
                    (graph.prim(next), graph.node(next).dtype, graph.node(next).shape);
                graph.work_for(next, Role::Again);
                copies.insert(next, graph.push_like(next, prim, dtype, shape, &operands).node);
                path.pop();
            }
            if let Some(&node) = copies.get(&operand.node) {
                graph.set_operand(id, position, operand.of(node));
            }
        }
    });
}

/// Drops what lies within the stretches that the user has marked, for gradients to compute again. No rule has run yet.
pub(crate) fn marked_stretches(
    graph: &mut Graph,
    stretches: &[std::ops::Range<NodeId>],
    shaped: &impl Shaped,
) {
    let (users, mut dropped) = (Users::new(graph), vec![false; graph.len()]);
    for stretch in stretches {
        for id in stretch.clone() {
            let is_inside =
                |&(user, _): &(NodeId, usize)| stretch.contains(&user) || shaped.is_backward(user);
            dropped[id as usize] = can_repeat(graph, id)
                && !shaped.is_backward(id)
                && users.of(id).iter().all(is_inside);
        }
    }
    repeat(graph, &dropped, |id| shaped.is_backward(id));
}

/// The values that are alive when most memory is, which can be divided into segments. Each segment but the last then keeps
/// only what later segments start from (Chen and others, 2016).
pub(super) struct Peak {
    /// The position of each node in the graph's order, and that of the peak.
    positions: Vec<usize>,
    peak: usize,
    /// For each position before the peak: the bytes up to there that are needed after the peak, and the bytes that must be kept
    /// if a segment ends there.
    saved: Vec<u64>,
    crossing: Vec<u64>,
    small: u64,
}

impl Peak {
    pub(super) fn of(graph: &Graph, users: &Users) -> Self {
        let (order, mut positions) = (graph.order(), vec![0; graph.len()]);
        order.iter().enumerate().for_each(|(at, &id)| positions[id as usize] = at);
        let uses = |id: NodeId| users.of(id).iter().map(|it| positions[it.0 as usize]);
        let computed =
            || order.iter().copied().enumerate().filter(|&(_, id)| can_repeat(graph, id));
        // For each position, the bytes that were made up to there and are used later, by a node up to `end`.
        let alive = |end: usize| {
            let mut changes = vec![0i64; order.len()];
            for (at, id) in computed() {
                let last = uses(id).filter(|&it| it <= end).max().unwrap_or(at);
                changes[at] += graph.bytes(id) as i64;
                changes[last] -= graph.bytes(id) as i64;
            }
            running_sums(changes)
        };
        let peak = (0..)
            .zip(alive(order.len()))
            .max_by_key(|&(at, bytes)| (bytes, std::cmp::Reverse(at)))
            .map_or(0, |it| it.0);
        let mut saved = vec![0; peak];
        for (at, id) in computed().filter(|&(at, id)| at < peak && uses(id).any(|it| it > peak)) {
            saved[at] = graph.bytes(id) as i64;
        }
        let small = saved.iter().max().map_or(0, |&it| it as u64 / SMALL);
        let crossing = alive(peak);
        Self { positions, peak, saved: running_sums(saved), crossing, small }
    }

    /// More segments than this cannot save more.
    pub(super) fn most_segments(&self) -> usize {
        let total = self.saved.last().copied().unwrap_or(0);
        (3 * (total / (SMALL * self.small).max(1)).isqrt() as usize).min(self.peak)
    }

    pub(super) fn in_segments<'a>(
        &self,
        whole: &Graph<'a>,
        users: &Users,
        segments: usize,
    ) -> Graph<'a> {
        let share = self.saved.last().copied().unwrap_or(0) / segments as u64;
        // Each segment ends near its share, where little would have to be kept.
        let end = |number: u64| {
            let near = |bytes: u64| self.saved.partition_point(|&it| it < bytes);
            let window = near(number * share - share / 2)..near(number * share + share / 2);
            window.min_by_key(|&at| (self.crossing[at], self.saved[at].abs_diff(number * share)))
        };
        let ends: Vec<_> = (1..segments as u64).filter_map(end).collect();
        let mut dropped = vec![false; whole.len()];
        for &id in whole.order() {
            let at = self.positions[id as usize];
            let Some(&end) = ends.get(ends.partition_point(|&end| end < at)) else { break };
            let is_passed_on = users
                .of(id)
                .iter()
                .any(|it| (end + 1..=self.peak).contains(&self.positions[it.0 as usize]));
            dropped[id as usize] =
                can_repeat(whole, id) && !is_passed_on && whole.bytes(id) > self.small;
        }
        let mut graph = whole.clone();
        repeat(&mut graph, &dropped, |id| self.positions[id as usize] > self.peak);
        graph.settle();
        graph
    }
}

fn running_sums(changes: Vec<i64>) -> Vec<u64> {
    let mut sum = 0;
    Vec::from_iter(changes.into_iter().map(|change| {
        sum += change;
        sum as u64
    }))
}
