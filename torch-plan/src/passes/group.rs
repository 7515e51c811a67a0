//! Whether a set of nodes can be one kernel, and if so of which kind.

use torch_shaders::Level;

use super::dependencies::{Bond, Dependencies};
use crate::ir::{Class, Link, Node, NodeId, Rows};

/// Bounds on one kernel. They keep compile times short and arguments within `MAX_ARG_BYTES`.
const MAX_NODES: usize = 64;
/// A kernel of elementwise work alone can have this many times as many nodes, if they are simple.
const SIMPLE_NODES: usize = 4;
const MAX_CONSTANTS: usize = 128;
const MAX_NODES_OF_PARTS: usize = 128;
const MAX_STRIDED: usize = 32;

/// The nodes of one kernel.
#[derive(Clone, Debug)]
pub struct Group {
    /// The members, in trace order.
    pub nodes: Vec<NodeId>,
    /// The level of each node.
    pub(crate) levels: Vec<Level>,
    /// The user's kernel, the matrix product or the first reduction, or else the last node. With several parts, it is
    /// the first part's anchor.
    pub anchor: NodeId,
    /// Empty, unless this group is several groups that each keep a program of their own.
    parts: Vec<Group>,
}

impl Group {
    pub(super) fn single(nodes: &[Node], id: NodeId) -> Self {
        let reduces = nodes[id as usize].class().is_per_row();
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
        let count = self.nodes.len() + other.nodes.len();
        if count > MAX_NODES && !is_short_all_the_same([self, other], nodes) {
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
        let group = self.with_parts_of(other);
        (group.nodes.len() <= MAX_NODES_OF_PARTS && group.fits(nodes, graph, max_bindings))
            .then_some(group)
    }

    pub(crate) fn with_parts_of(&self, other: &Self) -> Self {
        let mut members: Vec<_> = self.members().chain(other.members()).collect();
        members.sort_unstable_by_key(|&(id, _)| id);
        let (nodes, levels) = members.into_iter().unzip();
        Self { nodes, levels, anchor: self.anchor, parts: [self.parts(), other.parts()].concat() }
    }

    /// The groups behind each of the kernel's programs: products and then the producer of their vector, or independent
    /// groups of one kind, or else this group alone.
    pub(crate) fn parts(&self) -> &[Self] {
        if self.parts.is_empty() { std::slice::from_ref(self) } else { &self.parts }
    }

    pub(crate) fn contains(&self, id: NodeId) -> bool {
        self.nodes.binary_search(&id).is_ok()
    }

    /// Whether the group's program has one element for each two results of its product.
    pub(crate) fn is_halved(&self, nodes: &[Node]) -> bool {
        let mut edges = self.nodes.iter().flat_map(|&id| &nodes[id as usize].operands);
        edges.any(|edge| matches!(edge.link, Link::Half { .. }) && self.contains(edge.node))
    }

    /// Whether the group's kernel binds the table of faults.
    pub(crate) fn raises(&self, nodes: &[Node]) -> bool {
        self.nodes.iter().any(|&id| nodes[id as usize].op.raises())
    }

    /// Each node with its level.
    pub(crate) fn members(&self) -> impl Iterator<Item = (NodeId, Level)> {
        self.nodes.iter().copied().zip(self.levels.iter().copied())
    }

    /// Whether a member's value must reach memory.
    pub(super) fn stores(&self, id: NodeId, nodes: &[Node], graph: &Dependencies) -> bool {
        nodes[id as usize].output
            || graph.users[id as usize].iter().any(|&user| !self.contains(user))
    }

    pub(super) fn fits(&self, nodes: &[Node], graph: &Dependencies, max_bindings: u32) -> bool {
        let edges = || self.nodes.iter().flat_map(|&id| &nodes[id as usize].operands);
        let in_memory = |&id: &NodeId| nodes[id as usize].class() != Class::Virtual;
        let memory =
            |id: NodeId| if graph.is_in_place(id) { nodes[id as usize].operand(0) } else { id };
        let loaded = edges().map(|edge| edge.node).filter(|&id| !self.contains(id));
        let loaded = loaded.filter(in_memory).map(memory);
        // A write's memory is counted already, as its first operand.
        let stored = self
            .nodes
            .iter()
            .copied()
            .filter(|&id| !matches!(nodes[id as usize].class(), Class::Write | Class::Draw));
        let mut bound: Vec<_> =
            loaded.chain(stored.filter(|&id| self.stores(id, nodes, graph))).collect();
        bound.sort_unstable();
        bound.dedup();
        let scratch =
            matches!(nodes[self.anchor as usize].class(), Class::Rows(Rows { split: true, .. }));
        let pages: u32 = bound.iter().map(|&id| u32::from(nodes[id as usize].pages)).sum();
        pages + u32::from(scratch) + u32::from(self.raises(nodes)) <= max_bindings
            && edges().filter(|edge| edge.link != Link::Same).count() <= MAX_STRIDED
    }
}

/// Whether groups with many nodes would still make a short kernel. A body with an epilogue repeats the epilogue many
/// times.
fn is_short_all_the_same(groups: [&Group; 2], nodes: &[Node]) -> bool {
    let members = || groups.iter().flat_map(|group| &group.nodes).map(|&id| &nodes[id as usize]);
    let length = |node: &Node| if node.is_simple() { 1 } else { SIMPLE_NODES };
    let operands = members().flat_map(Node::sources);
    let is_elementwise = |class: Class| class == Class::Draw || !class.is_anchor();
    groups.iter().all(|group| is_elementwise(nodes[group.anchor as usize].class()))
        && members().map(length).sum::<usize>() <= SIMPLE_NODES * MAX_NODES
        && operands.filter(|&id| nodes[id as usize].class() == Class::Virtual).count()
            <= MAX_CONSTANTS
}

/// The anchor of some members, which may have one product, one split reduction, or any number of whole reductions of
/// one shape.
fn anchor(members: &[NodeId], nodes: &[Node]) -> Option<NodeId> {
    let class = |id: NodeId| nodes[id as usize].class();
    let mut heavy = members.iter().copied().filter(|&id| class(id).is_anchor());
    let Some(first) = heavy.next() else { return members.last().copied() };
    let agrees =
        |id| class(id).whole_rows().is_some_and(|own| class(first).whole_rows() == Some(own));
    heavy.all(agrees).then_some(first)
}

/// Decides which members exist once per row. `None` if their edges contradict each other.
fn levels(
    members: &[NodeId],
    anchor: NodeId,
    nodes: &[Node],
    graph: &Dependencies,
) -> Option<Vec<Level>> {
    let reduces = |at: usize| nodes[members[at] as usize].class().is_per_row();
    let class = nodes[anchor as usize].class();
    let has_epilogue = matches!(class, Class::Epilogue { .. });
    let (mut shape, spreads) = match class {
        Class::Rows(rows) => (Some(rows.shape), !rows.split),
        _ => (None, !class.is_anchor()),
    };
    let mut known: Vec<_> =
        (0..members.len()).filter(|&at| reduces(at)).map(|at| (at, Level::Row)).collect();
    // A program with half as many elements as its product can neither store the product nor use it in another way.
    let is_only_halved = || {
        let mut uses = graph.later[anchor as usize].iter();
        !nodes[anchor as usize].output
            && uses.all(|(user, bond)| *bond == Bond::Half && members.binary_search(user).is_ok())
    };
    let mut equal = Vec::new();
    for (from, &id) in members.iter().enumerate() {
        if let Class::Rows(Rows { per_row: false, .. }) = nodes[id as usize].class() {
            known.push((from, Level::Element));
        }
        for (to, bond) in graph.edges_into(id, members) {
            match bond {
                Bond::Same if reduces(to) => known.push((from, Level::Element)),
                Bond::Same => equal.push((from, to)),
                Bond::Spread(own)
                    if spreads && !reduces(to) && *shape.get_or_insert(own) == own =>
                {
                    known.extend([(from, Level::Row), (to, Level::Element)]);
                }
                // All lanes of a team read a row value, so none of them may overwrite it.
                Bond::Overwrite => known.extend([(from, Level::Element), (to, Level::Element)]),
                // Only in an epilogue is the number of elements sure to be the operand's.
                Bond::Range if has_epilogue => {}
                Bond::Half if is_only_halved() => {}
                Bond::Spread(_) | Bond::Range | Bond::Half | Bond::None => return None,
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
