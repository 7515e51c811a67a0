//! A changed graph as a trace, which every later call can run with its own numbers and offsets.

use super::conditions::Condition;
use super::{Graph, LiveEnds, Value};
use crate::ir::{Class, Invocations, Link, NewNode, NodeId, Pairing, Trace, TraceBuilder, View};
use crate::lower::live::LiveRows;
use crate::prims::Prim;
use crate::{Passes, Shape, Target};

/// What runs in place of a recorded trace. It has the same inputs in the same order, and the same outputs in any order.
pub struct Rewritten {
    /// The new trace, with the run-time values of the call that it was made for.
    pub trace: Trace,
    /// For each node, the recorded node that it does the work of, and its own shape.
    pub origins: Vec<(NodeId, Shape)>,
    followers: Vec<Follower>,
    conditions: Vec<Condition>,
}

/// A run-time value that is a recorded one plus `distance`.
struct Follower {
    at: u32,
    recorded: u32,
    distance: u32,
}

impl Follower {
    #[inline]
    fn value(&self, recorded: &Trace) -> u32 {
        recorded.values[self.recorded as usize].wrapping_add(self.distance)
    }
}

impl Rewritten {
    /// Whether this rewrite's conditions hold for `recorded`, which has the structure and geometry that it was made
    /// for.
    #[inline]
    pub fn suits(&self, recorded: &Trace) -> bool {
        self.conditions.iter().all(|condition| condition.holds(&recorded.values))
    }

    /// Whether [`Self::trace`] has the run-time values of `recorded` already.
    #[inline]
    pub fn has_values_of(&self, recorded: &Trace) -> bool {
        self.followers.iter().all(|it| self.trace.values[it.at as usize] == it.value(recorded))
    }

    /// Gives a copy of [`Self::trace`] the run-time values of `recorded`.
    #[inline]
    pub fn follow(&self, recorded: &Trace, copy: &mut Trace) {
        for it in &self.followers {
            copy.values[it.at as usize] = it.value(recorded);
        }
    }
}

impl Graph<'_> {
    /// `rules` are those that fired, each with how many nodes it changed.
    pub(crate) fn finish(
        mut self,
        rules: Vec<(&'static str, u32)>,
        invocations: &Invocations,
    ) -> Rewritten {
        // The recorded trace is merged already. Nodes that only seem equal here may differ in the next call.
        let target =
            Target { passes: Passes { merge: false, ..self.target.passes }, ..*self.target };
        let strides = self.recorded.geometry.strides.len() + self.len() - self.recorded.nodes.len();
        let mut builder = TraceBuilder::with_capacity(self.order.len(), strides);
        let (recorded, mut ids) = (&self.recorded.values, vec![0; self.len()]);
        let mut followers = Vec::with_capacity(recorded.len());
        let mut conditions = std::mem::take(&mut self.conditions);
        conditions.reserve(recorded.len());
        let (mut views, mut origins) = (Vec::new(), Vec::with_capacity(self.order.len()));
        for &old in &self.order {
            let (node, operands) = (self.node(old), self.operands(old));
            views.clear();
            for operand in operands {
                views.push(self.view(operand, &ids));
            }
            let (prim, dtype, numel, output) = (&node.prim, node.dtype, node.numel, node.output);
            let id = builder.push(
                NewNode { prim, dtype, numel, output, operands: &views },
                &target,
                invocations,
            );
            ids[old as usize] = id;
            origins.push((node.origin, node.shape));
            if matches!(prim, Prim::Input(_))
                && self.recorded.node(node.origin).class() == (Class::Input { donated: true })
            {
                builder.donate(id);
            }

            let trace = builder.trace();
            let mut follow = |at: usize, from: u32| {
                let distance = trace.values[at].wrapping_sub(recorded[from as usize]);
                followers.push(Follower { at: at as u32, recorded: from, distance });
            };
            for (position, (value, edge)) in
                operands.iter().zip(&trace.node(id).operands).enumerate()
            {
                let Some(from) = value.follows else { continue };
                // The bits of the offset that the new structure or geometry depends on.
                let mask = match (edge.link, trace.strides(id, position).first()) {
                    (Link::Strided | Link::Range, Some(strides)) => {
                        strides.alignment().saturating_sub(1)
                    }
                    _ if matches!(self.prim(value.node), Prim::Constant(_)) => 0,
                    _ => u32::MAX,
                };
                conditions
                    .extend((mask > 0).then(|| Condition::keeping(recorded, from, None, mask)));
                if edge.parts > 0 {
                    follow(trace.offset_at(id, position), from);
                }
            }
            if let Some(first) = node.values {
                (trace.values_at(id)..trace.values.len())
                    .zip(first..)
                    .for_each(|(at, from)| follow(at, from));
            }
        }
        conditions.sort_unstable();
        conditions.dedup();
        let roles = self.order.iter().map(|&id| self.node(id).role);
        let mut trace = builder.finish();
        trace.roles = self.has_copies.then(|| roles.collect());
        for LiveEnds { rows, count, scatters } in &self.live_ends {
            let nodes = self.needed_by_rows(scatters, 1..3, *rows);
            let mut nodes: Vec<_> =
                nodes.iter().chain(scatters).map(|&id| ids[id as usize]).collect();
            nodes.sort_unstable();
            nodes.iter().for_each(|&id| trace.nodes[id as usize].stops_at_a_count = true);
            let (rows, count) = (*rows as u32, ids[*count as usize]);
            trace.geometry.live_rows.push(LiveRows { rows, count, nodes });
        }
        for (origin, trial) in self.trials {
            let own = (0..).zip(&origins).filter(|(_, it)| it.0 == origin);
            trace.selections.extend(own.map(|(id, _)| (id, trial.clone())));
        }
        (trace.geometry.mlps, trace.rules) = (self.mlps, rules);
        trace.geometry.row_programs = self.row_programs;
        Rewritten { trace, origins, followers, conditions }
    }

    /// `ids` has each node's id in the trace.
    #[inline]
    fn view<'a>(&self, value: &'a Value, ids: &[NodeId]) -> View<'a> {
        // Selection may have spelt the product out.
        let pairing = value
            .pairing
            .filter(|&it| it == Pairing::Apart || matches!(self.prim(value.node), Prim::Matmul(_)));
        debug_assert!(!value.is_known_whole || value.layout.covers(self.node(value.node).numel));
        View {
            node: ids[value.node as usize],
            layout: &value.layout,
            is_whole: value.is_known_whole,
            pairing,
        }
    }
}
