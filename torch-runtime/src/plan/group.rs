//! Whether a set of nodes can be one kernel, and if so of which kind.

use torch_shaders::Level;

use super::dependencies::{Bond, Claimed, Dependencies};
use crate::graph::{Link, Node, NodeId, Op};

/// Bounds on one kernel. They keep compile times short and arguments within `MAX_ARG_BYTES`.
const MAX_NODES: usize = 64;
const MAX_NODES_OF_PARTS: usize = 128;
const MAX_STRIDED: usize = 32;

/// The nodes of one kernel.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    /// In trace order.
    pub(crate) nodes: Vec<NodeId>,
    /// The level of each node.
    pub(super) levels: Vec<Level>,
    /// The user's kernel, the matrix product or the first reduction, or else the last node.
    /// With several parts, that of the first.
    pub(crate) anchor: NodeId,
    /// Empty, unless it is several groups that each keep a program of their own.
    parts: Vec<Group>,
}

impl Group {
    pub(super) fn single(nodes: &[Node], id: NodeId) -> Self {
        let reduces = matches!(nodes[id as usize].op, Op::Reduce { .. });
        Self {
            nodes: vec![id],
            levels: vec![if reduces { Level::Row } else { Level::Element }],
            anchor: id,
            parts: Vec::new(),
        }
    }

    /// Adds a node that comes after all the others, and is no work of its own.
    pub(super) fn push(&mut self, id: NodeId) {
        self.nodes.push(id);
        self.levels.push(Level::Element);
    }

    /// Both groups as one kernel, if that is possible.
    pub(super) fn union(
        &self,
        other: &Self,
        nodes: &[Node],
        graph: &Dependencies,
        max_bindings: u32,
    ) -> Option<Self> {
        if self.nodes.len() + other.nodes.len() > MAX_NODES {
            return None;
        }
        let mut members = [&self.nodes[..], &other.nodes[..]].concat();
        members.sort_unstable();
        let anchor = anchor(&members, nodes)?;
        let levels = levels(&members, anchor, nodes, graph)?;
        let group = Self { levels, nodes: members, anchor, parts: Vec::new() };
        group.fits(nodes, graph, max_bindings).then_some(group)
    }

    /// Both groups as parts of one kernel, if that is within the bounds.
    pub(super) fn beside(
        &self,
        other: &Self,
        nodes: &[Node],
        graph: &Dependencies,
        max_bindings: u32,
    ) -> Option<Self> {
        let mut members: Vec<_> = self.members().chain(other.members()).collect();
        members.sort_unstable_by_key(|&(id, _)| id);
        let (members, levels): (Vec<_>, _) = members.into_iter().unzip();
        let parts = [self.parts(), other.parts()].concat();
        let group = Self { nodes: members, levels, anchor: self.anchor, parts };
        (group.nodes.len() <= MAX_NODES_OF_PARTS && group.fits(nodes, graph, max_bindings))
            .then_some(group)
    }

    /// One for each of the kernel's programs: a product and then the producer of its vector, or
    /// independent elementwise groups, or else this one.
    pub(super) fn parts(&self) -> &[Self] {
        if self.parts.is_empty() { std::slice::from_ref(self) } else { &self.parts }
    }

    pub(super) fn contains(&self, id: NodeId) -> bool {
        self.nodes.binary_search(&id).is_ok()
    }

    /// Each node with its level.
    pub(super) fn members(&self) -> impl Iterator<Item = (NodeId, Level)> {
        self.nodes.iter().copied().zip(self.levels.iter().copied())
    }

    /// Whether a member's value must reach memory.
    pub(super) fn stores(&self, id: NodeId, nodes: &[Node], graph: &Dependencies) -> bool {
        nodes[id as usize].output
            || graph.users[id as usize].iter().any(|&user| !self.contains(user))
    }

    fn fits(&self, nodes: &[Node], graph: &Dependencies, max_bindings: u32) -> bool {
        let edges = || self.nodes.iter().flat_map(|&id| &nodes[id as usize].operands);
        let in_memory = |&id: &NodeId| !matches!(nodes[id as usize].op, Op::Const | Op::Iota);
        let memory = |id: NodeId| match graph.claims[id as usize] {
            Some(Claimed::InPlace) => nodes[id as usize].operands[0].node,
            _ => id,
        };
        let loaded = edges().map(|edge| edge.node).filter(|&id| !self.contains(id));
        let loaded = loaded.filter(in_memory).map(memory);
        // A write's memory is counted already, as its first operand.
        let stored =
            self.nodes.iter().copied().filter(|&id| !matches!(nodes[id as usize].op, Op::Write(_)));
        let mut bound: Vec<_> =
            loaded.chain(stored.filter(|&id| self.stores(id, nodes, graph))).collect();
        bound.sort_unstable();
        bound.dedup();
        let scratch = matches!(nodes[self.anchor as usize].op, Op::Reduce { split: true, .. });
        let pages: u32 = bound.iter().map(|&id| u32::from(nodes[id as usize].pages)).sum();
        pages + u32::from(scratch) <= max_bindings
            && edges().filter(|edge| edge.link != Link::Same).count() <= MAX_STRIDED
    }
}

/// One product, one split reduction, or any number of whole reductions of one frame.
fn anchor(members: &[NodeId], nodes: &[Node]) -> Option<NodeId> {
    let op = |id: NodeId| nodes[id as usize].op;
    let mut heavy =
        members.iter().copied().filter(|&id| op(id).has_epilogue() || op(id).reduces_rows());
    let Some(first) = heavy.next() else { return members.last().copied() };
    let agrees = |id| op(id).whole_frame().is_some_and(|own| op(first).whole_frame() == Some(own));
    heavy.all(agrees).then_some(first)
}

/// Decides which members exist once per row. `None` if their edges contradict each other.
fn levels(
    members: &[NodeId],
    anchor: NodeId,
    nodes: &[Node],
    graph: &Dependencies,
) -> Option<Vec<Level>> {
    let reduces = |at: usize| matches!(nodes[members[at] as usize].op, Op::Reduce { .. });
    let mut frame = match nodes[anchor as usize].op {
        Op::Reduce { frame, .. } | Op::Standardise { frame, .. } => Some(frame),
        _ => None,
    };
    let op = nodes[anchor as usize].op;
    let spreads = !op.has_epilogue() && !matches!(op, Op::Reduce { split: true, .. });
    let mut known: Vec<_> =
        (0..members.len()).filter(|&at| reduces(at)).map(|at| (at, Level::Row)).collect();
    let mut equal = Vec::new();
    for (from, &id) in members.iter().enumerate() {
        if let Op::Standardise { .. } = nodes[id as usize].op {
            known.push((from, Level::Element));
        }
        for &(next, bond) in &graph.later[id as usize] {
            let Ok(to) = members.binary_search(&next) else { continue };
            match bond {
                Bond::Same if reduces(to) => known.push((from, Level::Element)),
                Bond::Same => equal.push((from, to)),
                Bond::Spread(own)
                    if spreads && !reduces(to) && *frame.get_or_insert(own) == own =>
                {
                    known.extend([(from, Level::Row), (to, Level::Element)]);
                }
                // All lanes of a team read a row value, so none of them may overwrite it.
                Bond::Overwrite => known.extend([(from, Level::Element), (to, Level::Element)]),
                // Only in an epilogue is the number of elements sure to be the operand's.
                Bond::Range if op.has_epilogue() => {}
                Bond::Spread(_) | Bond::Range | Bond::None => return None,
            }
        }
    }
    let mut levels = vec![None; members.len()];
    while let Some((at, level)) = known.pop() {
        match levels[at].replace(level) {
            Some(before) if before != level => return None,
            Some(_) => {}
            None => {
                let neighbours = equal.iter().filter(|&&(a, b)| a == at || b == at);
                known.extend(neighbours.map(|&(a, b)| (a + b - at, level)));
            }
        }
    }
    Some(levels.into_iter().map(|level| level.unwrap_or(Level::Element)).collect())
}
