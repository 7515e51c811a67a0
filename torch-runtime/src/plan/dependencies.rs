//! What must run before what, and which of those edges may lie inside one kernel.
//!
//! A write in place adds edges of its own: whatever reads the old contents goes first.

use smallvec::SmallVec;

use crate::graph::{Link, Node, NodeId, Op};

/// How two dependent nodes could share a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bond {
    /// The later one uses the earlier one's value at its own index.
    Same,
    /// The later one uses the earlier one's value for its row of this frame.
    Spread(u32),
    /// The later one writes a range of the earlier one's values.
    Range,
    /// The later one overwrites the element that the earlier one has just read.
    Overwrite,
    /// They cannot.
    None,
}

/// What a [`Op::Claim`] turns out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claimed {
    /// Its operand's own memory.
    InPlace,
    /// A copy of its operand.
    Copy,
    /// New memory, since all of it is about to be written.
    Fresh,
}

type Edges = SmallVec<[(NodeId, Bond); 3]>;

pub(super) struct Dependencies {
    /// For each node, the kernel nodes that must wait for it.
    pub(super) later: Vec<Edges>,
    /// For each node, the nodes that use its value.
    pub(super) users: Vec<SmallVec<[NodeId; 3]>>,
    pub(super) claims: Vec<Option<Claimed>>,
}

impl Dependencies {
    pub(super) fn of(nodes: &[Node]) -> Self {
        let mut graph = Self {
            later: vec![Edges::new(); nodes.len()],
            users: vec![SmallVec::new(); nodes.len()],
            claims: vec![None; nodes.len()],
        };
        for (id, node) in (0..).zip(nodes) {
            for (position, edge) in node.operands.iter().enumerate() {
                let bond = bond(nodes[edge.node as usize].op, node.op, position, edge.link);
                graph.later[edge.node as usize].push((id, bond));
                graph.users[edge.node as usize].push(id);
            }
        }
        // Backwards, so that the last of several writes to one value is the one made in place.
        for (id, node) in nodes.iter().enumerate().rev() {
            if let Op::Claim { keep } = node.op {
                let otherwise = if keep { Claimed::Copy } else { Claimed::Fresh };
                let in_place = graph.order_readers_first(nodes, id as NodeId);
                graph.claims[id] = Some(if in_place { Claimed::InPlace } else { otherwise });
            }
        }
        graph.bypass_claims(nodes);
        graph
    }

    /// Whether the node is work for a kernel.
    pub(super) fn computes(&self, nodes: &[Node], id: NodeId) -> bool {
        match nodes[id as usize].op {
            Op::Input { .. } | Op::Const | Op::Iota | Op::Empty | Op::Written => false,
            Op::Claim { .. } => self.claims[id as usize] == Some(Claimed::Copy),
            Op::Map(_) | Op::Gather | Op::Reduce { .. } | Op::Standardise { .. } => true,
            Op::Write(_) => true,
            Op::Matmul { .. } | Op::Conv | Op::Attention | Op::Custom { .. } => true,
        }
    }

    /// Makes the claim's write wait for every reader of the old value, if that is possible.
    fn order_readers_first(&mut self, nodes: &[Node], claim: NodeId) -> bool {
        let old = nodes[claim as usize].operands[0].node;
        let write = self.users[claim as usize][0];
        let whole = nodes[write as usize].operands[0].link == Link::Same;
        let same_element = |reader: NodeId| {
            let reader = &nodes[reader as usize];
            whole
                && matches!(reader.op, Op::Map(_) | Op::Write(_))
                && reader.operands.iter().all(|edge| edge.node != old || edge.link == Link::Same)
        };
        if nodes[old as usize].output || nodes[old as usize].op == (Op::Input { donated: false }) {
            return false;
        }
        let mut readers = Vec::new();
        for &user in self.users[old as usize].iter().filter(|&&user| user != claim) {
            match nodes[user as usize].op {
                _ if self.claims[user as usize] == Some(Claimed::InPlace) => return false,
                Op::Claim { keep: false } => {}
                _ if user == write && !same_element(user) => return false,
                _ if user == write => {}
                _ => readers.push(user),
            }
        }
        if !readers.is_empty() && self.reaches(write, &readers) {
            return false;
        }
        for reader in readers {
            let bond = if same_element(reader) { Bond::Overwrite } else { Bond::None };
            self.later[reader as usize].push((write, bond));
        }
        true
    }

    fn reaches(&self, from: NodeId, targets: &[NodeId]) -> bool {
        let mut seen = vec![false; self.later.len()];
        let mut stack = vec![from];
        while let Some(node) = stack.pop() {
            for &(next, _) in &self.later[node as usize] {
                if !std::mem::replace(&mut seen[next as usize], true) {
                    stack.push(next);
                }
            }
        }
        targets.iter().any(|&target| seen[target as usize])
    }

    /// A claim that copies nothing is no work, so edges into it move on to its write.
    fn bypass_claims(&mut self, nodes: &[Node]) {
        for (id, node) in (0..).zip(nodes) {
            if matches!(self.claims[id as usize], Some(Claimed::InPlace | Claimed::Fresh)) {
                let write = self.users[id as usize][0];
                let edges = &mut self.later[node.operands[0].node as usize];
                edges
                    .iter_mut()
                    .filter(|(next, _)| *next == id)
                    .for_each(|(next, _)| *next = write);
            }
        }
    }
}

fn bond(producer: Op, user: Op, position: usize, link: Link) -> Bond {
    let in_register = matches!(producer, Op::Map(_) | Op::Gather)
        || producer.reduces_rows()
        || producer.has_epilogue();
    let takes_register = match user {
        Op::Map(_) => true,
        Op::Gather | Op::Write(_) => position > 0,
        _ => user.reduces_rows(),
    };
    match link {
        Link::Same if in_register && takes_register => Bond::Same,
        Link::Spread(frame) if in_register && takes_register => Bond::Spread(frame),
        Link::Range if in_register => Bond::Range,
        _ => Bond::None,
    }
}
