//! What must run before what, and which of those edges may lie inside one kernel.
//!
//! A write in place adds edges of its own: whatever reads the old contents goes first.

use std::fmt;

use smallvec::SmallVec;

use super::ranks::Ranks;
use crate::ir::{Class, Link, Node, NodeId};

/// How two dependent nodes could share a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bond {
    /// The later node uses the earlier node's value at its own index, or at the other index of its pair.
    Same,
    /// The later node uses the earlier node's value for its row of the reduction with this number.
    Spread(u32),
    /// The later node writes a range of the earlier node's values.
    Range,
    /// The later node has an element for each two of the earlier node's values.
    Half,
    /// The later node overwrites the element that the earlier node has just read.
    Overwrite,
    /// The nodes cannot share a kernel.
    None,
}

/// Why a write did not go into the memory of the value that it replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NotInPlace {
    /// A clone of the tensor, a read, a `Temp` of an open scope, unsubmitted work or the engine still
    /// holds the old value.
    Shared,
    /// The old value is escaped too.
    Escaped,
    /// A later write to the same value took its memory.
    WrittenTwice,
    /// The new values are other elements of the old ones, as in `x.assign(x.flip(0))`.
    ReadsItself,
    /// Work that needs the new value, or that comes much later, reads the old one.
    ReadLater,
}

impl fmt::Display for NotInPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shared => "something else still holds the old value",
            Self::Escaped => "the old value is escaped too",
            Self::WrittenTwice => "a later write to the same value took its memory",
            Self::ReadsItself => "it reads other elements of the old value",
            Self::ReadLater => "the old value is read after it",
        })
    }
}

type Edges = SmallVec<[(NodeId, Bond); 3]>;

pub(super) struct Dependencies {
    /// For each node, the kernel nodes that must wait for it, in order.
    pub(super) later: Vec<Edges>,
    /// For each node, the nodes that use its value.
    pub(super) users: Vec<SmallVec<[NodeId; 3]>>,
    /// For each claim, whether it is its operand's own memory.
    pub(super) claims: Vec<Option<Result<(), NotInPlace>>>,
    /// For each node, whether an output needs it. Merging can leave nodes that no output needs.
    is_live: Vec<bool>,
}

impl Dependencies {
    pub(super) fn of(nodes: &[Node]) -> Self {
        let mut graph = Self {
            later: vec![Edges::new(); nodes.len()],
            users: vec![SmallVec::new(); nodes.len()],
            claims: vec![None; nodes.len()],
            is_live: liveness(nodes),
        };
        for (id, node) in (0..).zip(nodes).filter(|&(id, _)| graph.is_live[id as usize]) {
            for (position, edge) in node.operands.iter().enumerate() {
                let bond =
                    bond(nodes[edge.node as usize].class(), node.class(), position, edge.link);
                graph.later[edge.node as usize].push((id, bond));
                graph.users[edge.node as usize].push(id);
            }
        }
        // Goes backwards, so that the last of several writes to one value is the one made in place.
        let mut ranks = Ranks::new((0..nodes.len() as u32).collect());
        let mut is_taken = vec![false; nodes.len()];
        for (id, node) in nodes.iter().enumerate().rev() {
            if let Class::Claim { .. } = node.class() {
                let is_taken = &mut is_taken[node.operand(0) as usize];
                let outcome = match *is_taken {
                    true => Err(NotInPlace::WrittenTwice),
                    false => graph.order_readers_first(nodes, id as NodeId, &mut ranks),
                };
                *is_taken |= outcome.is_ok();
                graph.claims[id] = Some(outcome);
            }
        }
        graph.bypass_claims(nodes);
        graph
    }

    pub(super) fn is_in_place(&self, id: NodeId) -> bool {
        self.claims[id as usize] == Some(Ok(()))
    }

    /// Whether the node is work for a kernel.
    pub(super) fn computes(&self, nodes: &[Node], id: NodeId) -> bool {
        match nodes[id as usize].class() {
            Class::Input { .. } | Class::Virtual | Class::Empty | Class::ResultOf => false,
            Class::Claim { keep } => keep && !self.is_in_place(id),
            _ => self.is_live[id as usize],
        }
    }

    /// The edges from `id` to any of `members`, which are in order, each with its position there.
    pub(super) fn edges_into<'a>(
        &'a self,
        id: NodeId,
        members: &'a [NodeId],
    ) -> SmallVec<[(usize, Bond); 4]> {
        let all = &self.later[id as usize];
        if all.len() <= members.len() {
            let inside = |&(next, bond)| Some((members.binary_search(&next).ok()?, bond));
            return all.iter().filter_map(inside).collect();
        }
        let to = |(at, &member): (usize, &NodeId)| {
            let from_there = &all[all.partition_point(|&(next, _)| next < member)..];
            from_there.iter().take_while(move |edge| edge.0 == member).map(move |edge| (at, edge.1))
        };
        members.iter().enumerate().flat_map(to).collect()
    }

    /// Makes the claim's write wait for every reader of the old value, if that is possible.
    fn order_readers_first(
        &mut self,
        nodes: &[Node],
        claim: NodeId,
        ranks: &mut Ranks,
    ) -> Result<(), NotInPlace> {
        let (old, write) = (nodes[claim as usize].operand(0), self.users[claim as usize][0]);
        let whole = nodes[write as usize].operands[0].link == Link::Same;
        let same_element = |reader: NodeId| {
            let reader = &nodes[reader as usize];
            whole
                && matches!(reader.class(), Class::Pointwise { indexes: false } | Class::Write)
                && reader.operands.iter().all(|edge| edge.node != old || edge.link == Link::Same)
        };
        if nodes[old as usize].output {
            return Err(NotInPlace::Escaped);
        }
        if nodes[old as usize].class() == (Class::Input { donated: false }) {
            return Err(NotInPlace::Shared);
        }
        let mut readers = Vec::new();
        for &user in self.users[old as usize].iter().filter(|&&user| user != claim) {
            match nodes[user as usize].class() {
                Class::Claim { keep: false } => {}
                _ if user == write && !same_element(user) => return Err(NotInPlace::ReadsItself),
                _ if user == write => {}
                _ => readers.push(user),
            }
        }
        if let Some(limit) = readers.iter().map(|&reader| ranks.of(reader)).max() {
            let successors = |id: NodeId| self.later[id as usize].iter().map(|&(next, _)| next);
            let is_reader = |id| readers.binary_search(&id).is_ok();
            if !ranks.try_raise(std::iter::once(write), limit, successors, is_reader) {
                return Err(NotInPlace::ReadLater);
            }
        }
        for reader in readers {
            let bond = if same_element(reader) { Bond::Overwrite } else { Bond::None };
            self.later[reader as usize].push((write, bond));
        }
        Ok(())
    }

    /// A claim that copies nothing is no work, so edges into it move on to its write.
    fn bypass_claims(&mut self, nodes: &[Node]) {
        let mut later = std::mem::take(&mut self.later);
        for edges in &mut later {
            for (next, _) in edges.iter_mut() {
                if self.claims[*next as usize].is_some() && !self.computes(nodes, *next) {
                    *next = self.users[*next as usize][0];
                }
            }
            edges.sort_by_key(|&(next, _)| next);
        }
        self.later = later;
    }
}

/// Only pointwise nodes can be left over from merging.
fn liveness(nodes: &[Node]) -> Vec<bool> {
    let is_root = |node: &Node| node.output || !matches!(node.class(), Class::Pointwise { .. });
    let mut is_live: Vec<_> = nodes.iter().map(is_root).collect();
    for (id, node) in nodes.iter().enumerate().rev() {
        if is_live[id] {
            node.operands.iter().for_each(|edge| is_live[edge.node as usize] = true);
        }
    }
    is_live
}

fn bond(producer: Class, user: Class, position: usize, link: Link) -> Bond {
    let in_register = producer.gives_registers();
    match link {
        Link::Same | Link::Partner if in_register && user.takes_register(position) => Bond::Same,
        Link::Half { .. } if user.takes_register(position) => Bond::Half,
        Link::Spread(shape) if in_register && user.takes_register(position) => Bond::Spread(shape),
        Link::Range if in_register => Bond::Range,
        _ => Bond::None,
    }
}
