//! Fusion: gathers nodes into kernels, and puts the kernels in order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::dependencies::{Bond, Dependencies};
use super::group::Group;
use super::ranks::Ranks;
use crate::Target;
use crate::ir::{Class, Link, Node, NodeId, Rows};

/// The kernels of a trace, each after those that it waits for.
pub(super) fn fuse(nodes: &[Node], graph: &Dependencies, target: &Target) -> Vec<Group> {
    // A value of several pages, long terms, or the components of a vector can fill a group's bindings before the group
    // has absorbed the nodes that free them. So first try with more bindings than the device has.
    if (0..).zip(nodes).any(|(id, node)| {
        node.pages > 1
            || has_long_terms(nodes, id)
            || (matches!(node.class(), Class::Write | Class::Draw) && node.operands.len() > 3)
    }) {
        const ATTEMPTS: usize = 3;
        /// No kernel has more nodes.
        const MOST_TERMS: usize = 256;
        let mut is_hopeful = vec![true; nodes.len()];
        for _ in 0..ATTEMPTS {
            let groups = fuse_within(nodes, graph, target, &is_hopeful);
            let unfit =
                groups.iter().filter(|group| !group.fits(nodes, graph, target.max_bindings));
            let unfit: Vec<_> = unfit.flat_map(|group| group.nodes.iter().copied()).collect();
            if unfit.is_empty() {
                return groups;
            }
            // The next attempt holds these nodes to the real limit, but for long terms, which could not come together.
            let terms: Vec<_> = unfit
                .iter()
                .filter(|&&id| has_long_terms(nodes, id))
                .flat_map(|&id| terms(nodes, id, MOST_TERMS))
                .collect();
            unfit.iter().for_each(|&id| is_hopeful[id as usize] = terms.contains(&id));
        }
    }
    fuse_within(nodes, graph, target, &[])
}

/// A group of nodes that are all `hopeful` may have more bindings than the device has.
fn fuse_within(
    nodes: &[Node],
    graph: &Dependencies,
    target: &Target,
    is_hopeful: &[bool],
) -> Vec<Group> {
    let ids = 0..nodes.len() as NodeId;
    let mut partition = Partition {
        nodes,
        graph,
        max_bindings: target.max_bindings,
        is_hopeful,
        heavy_before: (nodes.iter())
            .scan(0, |count, node| {
                *count += u32::from(matches!(node.class(), Class::Epilogue { .. }));
                Some(*count)
            })
            .collect(),
        waiting: ids.clone().filter(|&id| has_long_terms(nodes, id)).collect(),
        owner: ids.clone().collect(),
        groups: ids
            .clone()
            .map(|id| graph.computes(nodes, id).then(|| Group::single(nodes, id)))
            .collect(),
    };
    // What an opaque kernel writes is part of that kernel.
    for (id, node) in (0..).zip(nodes).filter(|(_, node)| node.class() == Class::ResultOf) {
        let producer = node.operand(1);
        partition.owner[id as usize] = producer;
        partition.groups[producer as usize].iter_mut().for_each(|group| group.push(id));
    }
    if target.passes.fuse {
        // First the merges that leave a value out of memory altogether. There can be more of those once a reduction is
        // with the work that its result is spread over.
        partition.merge_with_sole_successors();
        let is_spread = |&id: &NodeId| {
            let is_apart = |next| partition.owner(next) != partition.owner(id);
            graph.later[id as usize]
                .iter()
                .any(|&(next, bond)| matches!(bond, Bond::Spread(_)) && is_apart(next))
        };
        let spread: Vec<_> = ids.clone().filter(is_spread).collect();
        if !spread.is_empty() {
            partition.merge_with_users(spread.into_iter());
            partition.merge_with_sole_successors();
        }
        // Then the merges that store a value for others, but save a load and a dispatch.
        partition.merge_with_users(ids);
        let waiting = std::mem::take(&mut partition.waiting);
        if !waiting.is_empty() {
            partition.merge_with_users(waiting.into_iter());
        }
    }
    let order = partition.order();
    let groups = order.iter().filter_map(|&id| partition.groups[id as usize].take()).collect();
    assert!(partition.groups.iter().all(Option::is_none), "fusion made a cycle");
    groups
}

/// Whether `id` is a large reduction whose terms take much of a kernel, as the corners of a grid do.
fn has_long_terms(nodes: &[Node], id: NodeId) -> bool {
    const LONG: usize = 24;
    matches!(nodes[id as usize].class(), Class::Rows(rows) if rows.is_large)
        && terms(nodes, id, LONG).len() > LONG
}

/// A reduction and the pointwise work that gives its terms, or any more than `enough` of those nodes.
fn terms(nodes: &[Node], id: NodeId, enough: usize) -> Vec<NodeId> {
    let (mut work, mut next) = (vec![id], 0);
    while let Some(&user) = work.get(next).filter(|_| work.len() <= enough) {
        next += 1;
        for edge in nodes[user as usize].operands.iter().filter(|edge| edge.link == Link::Same) {
            let is_pointwise = matches!(nodes[edge.node as usize].class(), Class::Pointwise { .. });
            if is_pointwise && !work.contains(&edge.node) {
                work.push(edge.node);
            }
        }
    }
    work
}

/// Groups, each under the id of one of its nodes.
struct Partition<'a> {
    nodes: &'a [Node],
    graph: &'a Dependencies,
    max_bindings: u32,
    is_hopeful: &'a [bool],
    /// For each node, how many kernels with an epilogue come before it.
    heavy_before: Vec<u32>,
    /// The reductions with long terms, in order. They join their users last: two in one kernel could leave no room for
    /// their terms, which are far larger than their results.
    waiting: Vec<NodeId>,
    owner: Vec<NodeId>,
    groups: Vec<Option<Group>>,
}

impl Partition<'_> {
    fn owner(&self, id: NodeId) -> NodeId {
        self.owner[id as usize]
    }

    fn merge_with_sole_successors(&mut self) {
        for id in (0..self.nodes.len() as NodeId).rev() {
            if let Some(sole) = self.sole_successor(self.owner(id)) {
                self.merge_along(id, |_, other| other == sole);
            }
        }
    }

    fn merge_with_users(&mut self, ids: impl Iterator<Item = NodeId>) {
        let mut ranks = vec![0; self.nodes.len()];
        (0..).zip(self.order()).for_each(|(rank, group)| ranks[group as usize] = rank);
        let mut ranks = Ranks::new(ranks);
        for id in ids {
            self.merge_along(id, |partition, other| {
                !partition.could_be_a_prologue(other)
                    && partition.clear_the_way(partition.owner(id), other, &mut ranks)
            });
        }
    }

    /// The other groups that wait for `group`, once for each edge.
    fn successors(&self, group: NodeId) -> impl Iterator<Item = NodeId> {
        let members = self.groups[group as usize].iter().flat_map(|group| &group.nodes);
        let edges = members.flat_map(|&id| &self.graph.later[id as usize]);
        edges.map(|&(next, _)| self.owner(next)).filter(move |&other| other != group)
    }

    fn sole_successor(&self, group: NodeId) -> Option<NodeId> {
        let mut all = self.successors(group);
        all.next().filter(|&first| all.all(|other| other == first))
    }

    /// Whether a group reduces one row for a product that could do so itself. Whatever else it stored would prevent
    /// that, and would be computed by its one workgroup.
    fn could_be_a_prologue(&self, group: NodeId) -> bool {
        let class = |group: NodeId| {
            self.groups[group as usize].as_ref().map(|it| self.nodes[it.anchor as usize].class())
        };
        matches!(class(group), Some(Class::Rows(Rows { one_row: true, split: false, .. })))
            && matches!(
                self.sole_successor(group).and_then(class),
                Some(Class::Epilogue { prologue: true, .. })
            )
    }

    /// Puts the other groups that wait for `from` after `to`. That fails if such a group lies on a path between the
    /// two, which then cannot be one kernel.
    fn clear_the_way(&self, from: NodeId, to: NodeId, ranks: &mut Ranks) -> bool {
        let others = self.successors(from).filter(|&next| next != to);
        ranks.try_raise(others, ranks.of(to), |group| self.successors(group), |group| group == to)
    }

    /// Whether one kernel for both would hold back a large reduction, and so keep its operand alive, while products or
    /// convolutions make the other's. An example is a bias's gradient, summed over several parts of a batch.
    fn would_wait_long(&self, groups: [&Group; 2]) -> bool {
        let is_large = |group: &Group| matches!(self.nodes[group.anchor as usize].class(), Class::Rows(rows) if rows.is_large);
        let [a, b] = groups.map(|group| self.heavy_before[group.anchor as usize]);
        a != b && groups.into_iter().all(is_large)
    }

    /// Merges a node's group with each of its users' groups that is `allowed` and fits.
    fn merge_along(&mut self, id: NodeId, mut allowed: impl FnMut(&Self, NodeId) -> bool) {
        if self.waiting.binary_search(&id).is_ok() {
            return;
        }
        for &(next, bond) in &self.graph.later[id as usize] {
            let (own, other) = (self.owner(id), self.owner(next));
            if own == other || matches!(bond, Bond::Overwrite | Bond::None) {
                continue;
            }
            let (Some(a), Some(b)) = (&self.groups[own as usize], &self.groups[other as usize])
            else {
                continue;
            };
            if self.would_wait_long([a, b]) {
                continue;
            }
            let is_hopeful = |&id: &NodeId| self.is_hopeful.get(id as usize) == Some(&true);
            let slack = if a.nodes.iter().chain(&b.nodes).all(is_hopeful) { 4 } else { 1 };
            let union = a.union(b, self.nodes, self.graph, slack * self.max_bindings);
            if let Some(union) = union.filter(|_| allowed(self, other)) {
                union.nodes.iter().for_each(|&member| self.owner[member as usize] = other);
                self.groups[own as usize] = None;
                self.groups[other as usize] = Some(union);
            }
        }
    }

    /// A topological order that stays as near to the program's own as it can.
    fn order(&self) -> Vec<NodeId> {
        let ids = 0..self.nodes.len() as NodeId;
        let mut waiting = vec![0u32; self.nodes.len()];
        ids.clone().flat_map(|id| self.successors(id)).for_each(|next| waiting[next as usize] += 1);
        let entry = |groups: &[Option<Group>], id: NodeId| {
            Some(Reverse((groups[id as usize].as_ref()?.anchor, id)))
        };
        let mut ready: BinaryHeap<_> = ids
            .filter(|&id| waiting[id as usize] == 0)
            .filter_map(|id| entry(&self.groups, id))
            .collect();
        let mut order = Vec::new();
        while let Some(Reverse((_, id))) = ready.pop() {
            for next in self.successors(id) {
                waiting[next as usize] -= 1;
                if waiting[next as usize] == 0 {
                    ready.extend(entry(&self.groups, next));
                }
            }
            order.push(id);
        }
        order
    }
}
