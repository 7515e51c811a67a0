//! Orders cut nodes into passes. A pass computes some *targets* a strip at a time, each from values that are whole.
//!
//! A node is a target if something needs all of it: the caller, a node that is not cut along with it, or its own sum. What
//! needs that comes in a later pass, which computes again whatever it shares with an earlier one and was not kept.

use std::collections::BTreeMap;

use super::Users;
use super::axis::{Cuts, is_memory};
use super::cut::Way;
use crate::graph::Graph;
use crate::ir::NodeId;
use crate::prims::Prim;

/// The most nodes in all passes, as a multiple of the graph's.
const MAX_REPEATS: usize = 16;

pub(super) struct Passes<'a> {
    pub(super) cuts: &'a Cuts,
    /// In the order in which they run.
    pub(super) stages: Vec<Stage>,
}

pub(super) enum Stage {
    Whole(NodeId),
    Pass(Pass),
}

#[derive(Default)]
pub(super) struct Pass {
    /// Each node in the graph's order, with whether it is a target.
    pub(super) nodes: Vec<(NodeId, bool)>,
    /// The size of the largest value that would be stored on the way to the targets.
    pub(super) largest: u64,
}

impl<'a> Passes<'a> {
    /// The sizes of the values that could be kept whole between passes.
    pub(super) fn keepable(graph: &Graph, users: &Users, cuts: &Cuts) -> Vec<u64> {
        let keepable = graph.order().iter().filter(|&&id| is_keepable(graph, users, cuts, id));
        let mut sizes: Vec<_> = keepable.map(|&id| graph.bytes(id)).collect();
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    /// Keeps those of up to `kept_bytes`. `None` if the passes would repeat too much.
    pub(super) fn new(
        graph: &Graph,
        users: &Users,
        cuts: &'a Cuts,
        kept_bytes: u64,
    ) -> Option<Self> {
        let is_kept =
            |id: NodeId| graph.bytes(id) <= kept_bytes && is_keepable(graph, users, cuts, id);
        // For each node: how many passes must come before it, whether it is kept, and whether it is a target.
        let (mut levels, mut kept, mut is_target) =
            (vec![0; graph.len()], vec![false; graph.len()], vec![false; graph.len()]);
        let (mut positions, mut joined) = (vec![0; graph.len()], Vec::from_iter(0..graph.len()));
        for (position, &id) in graph.order().iter().enumerate() {
            let own = id as usize;
            (positions[own], kept[own]) = (position, is_kept(id));
            for (at, operand) in graph.operands(id).iter().enumerate() {
                let (source, is_cut) = (operand.node as usize, cuts.of(operand.node).is_some());
                let is_strip = cuts.follows(graph, id, at) && !kept[source];
                levels[own] = levels[own].max(levels[source] + usize::from(is_cut && !is_strip));
                is_target[source] |= is_cut && !is_strip;
                if is_strip {
                    let [a, b] = [own, source].map(|it| root(&mut joined, it));
                    joined[a] = b;
                }
            }
            is_target[own] |= cuts.of(id).is_some() && graph.is_output(id);
        }

        // Whole nodes come before the passes of their level.
        let mut stages = BTreeMap::<_, Vec<NodeId>>::new();
        for &id in graph.order() {
            let own = id as usize;
            match cuts.of(id) {
                None => stages.entry((levels[own], None)).or_default().push(id),
                Some(_) if !is_target[own] => {}
                Some(_) if is_memory(graph, id) || matches!(graph.prim(id), Prim::Sort(_)) => {
                    return None;
                }
                Some(_) => {
                    stages.entry((levels[own], Some(root(&mut joined, own)))).or_default().push(id)
                }
            }
        }
        let (mut all, mut met_in, mut room) =
            (Vec::new(), vec![usize::MAX; graph.len()], MAX_REPEATS * graph.order().len());
        for (number, ((level, family), mut nodes)) in stages.into_iter().enumerate() {
            if family.is_none() {
                all.extend(nodes.into_iter().map(Stage::Whole));
                continue;
            }
            nodes.iter().for_each(|&id| met_in[id as usize] = number);
            let (mut next, mut largest) = (0, 0);
            while let Some(&id) = nodes.get(next) {
                next += 1;
                for (at, operand) in graph.operands(id).iter().enumerate() {
                    let source = operand.node as usize;
                    if !cuts.follows(graph, id, at) || (is_target[source] && levels[source] < level)
                    {
                        continue;
                    }
                    let is_fused = matches!(graph.prim(id), Prim::Map(_) | Prim::Check(_))
                        && graph.is_whole(*operand);
                    if !is_fused
                        || users.of(operand.node).len() > 1
                        || matches!(graph.prim(operand.node), Prim::Attention(_))
                    {
                        largest = largest.max(graph.bytes(operand.node));
                    }
                    nodes.extend(
                        (std::mem::replace(&mut met_in[source], number) != number)
                            .then_some(operand.node),
                    );
                }
            }
            room = room.checked_sub(nodes.len())?;
            nodes.sort_unstable_by_key(|&id| positions[id as usize]);
            let nodes = nodes.into_iter().map(|id| (id, is_target[id as usize])).collect();
            all.push(Stage::Pass(Pass { nodes, largest }));
        }
        Some(Self { cuts, stages: all })
    }

    pub(super) fn passes(&self) -> impl Iterator<Item = &Pass> {
        self.stages
            .iter()
            .filter_map(|stage| if let Stage::Pass(pass) = stage { Some(pass) } else { None })
    }
}

/// Whether keeping a value whole would save work: the halos of a window that reads it, or computing it for a sum and again
/// after that sum.
fn is_keepable(graph: &Graph, users: &Users, cuts: &Cuts, id: NodeId) -> bool {
    let saves = |&(user, position): &(NodeId, usize)| {
        cuts.follows(graph, user, position)
            && cuts.of(user).is_some_and(|it| !it.is_even() || matches!(it.way, Way::Terms(_)))
    };
    users.of(id).iter().any(saves)
}

fn root(joined: &mut [usize], mut at: usize) -> usize {
    while joined[at] != at {
        joined[at] = joined[joined[at]];
        at = joined[at];
    }
    at
}
