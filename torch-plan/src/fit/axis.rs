//! Follows one axis of a large value through the graph, to every node that can be cut along it.

use super::cut::{Cut, Way};
use super::views::{planes_along, planes_of};
use super::{Users, gcd};
use crate::graph::Graph;
use crate::ir::NodeId;
use crate::prims::Prim;

/// For each node, how it is cut.
#[derive(Clone)]
pub(super) struct Cuts(Vec<Option<Cut>>);

/// A value that is this many times smaller than the largest is not worth a cut of its own.
const SMALL: u64 = 64;
/// The most values that cuts start from.
const SEEDS: usize = 8;

impl Cuts {
    /// One set of cuts for each axis of the largest value, with whether that is its last. Large values that those leave whole
    /// get their own likeliest axis.
    pub(super) fn all(graph: &Graph, users: &Users) -> Vec<(Self, bool)> {
        let can_start = |&id: &NodeId| !is_memory(graph, id) && ways(graph, id).next().is_some();
        let mut seeds: Vec<_> = graph.order().iter().copied().filter(can_start).collect();
        seeds.sort_by_key(|&id| std::cmp::Reverse(graph.bytes(id)));
        let Some(&largest) = seeds.first() else { return Vec::new() };
        let small = graph.bytes(largest) / SMALL;

        let finished = |first: Cut| {
            let is_last_axis = first.plane() == graph.node(largest).shape.last().copied();
            let mut cuts = Self(vec![None; graph.len()]);
            cuts.spread(graph, users, largest, first);
            for _ in 1..SEEDS {
                let Some(&id) =
                    seeds.iter().find(|&&id| cuts.of(id).is_none() && graph.bytes(id) > 4 * small)
                else {
                    break;
                };
                let grown = |cut| {
                    let mut grown = cuts.clone();
                    let bytes = grown.spread(graph, users, id, cut);
                    (std::cmp::Reverse(bytes), grown)
                };
                cuts =
                    ways(graph, id).map(grown).min_by_key(|it| it.0).expect("a seed has a way").1;
            }
            cuts.tidy(graph, users, small);
            (cuts, is_last_axis)
        };
        ways(graph, largest).map(finished).collect()
    }

    pub(super) fn of(&self, id: NodeId) -> Option<&Cut> {
        self.0[id as usize].as_ref()
    }

    /// Whether a strip of `id` needs only a strip of its operand at `position`.
    pub(super) fn follows(&self, graph: &Graph, id: NodeId, position: usize) -> bool {
        let needed = self.of(id).and_then(|cut| cut.readings[position]?.source_plane);
        needed.is_some()
            && needed == self.of(graph.operands(id)[position].node).and_then(Cut::plane)
    }

    /// Cuts `seed`, and then whatever is next to a cut node and can go along. Gives the size of all those.
    fn spread(&mut self, graph: &Graph, users: &Users, seed: NodeId, cut: Cut) -> u64 {
        self.0[seed as usize] = Some(cut);
        let (mut reached, mut next) = (vec![seed], 0);
        while let Some(&id) = reached.get(next) {
            next += 1;
            let cut = self.of(id).expect("it was reached").clone();
            let mut offer = |other: NodeId, cut: &dyn Fn() -> Option<Cut>| {
                if self.0[other as usize].is_none() {
                    self.0[other as usize] = cut().inspect(|_| reached.push(other));
                }
            };
            for (operand, reading) in graph.operands(id).iter().zip(&cut.readings) {
                offer(operand.node, &|| {
                    Cut::of(graph, operand.node, Way::Result((*reading)?.source_plane?))
                });
            }
            for &(user, position) in users.of(id) {
                offer(user, &|| going_along(graph, user, position, cut.plane()?));
            }
        }
        reached.iter().map(|&id| graph.bytes(id)).sum()
    }

    /// Leaves small work whole if it needs no strip, and gives elementwise work the steps of the work that it can fuse with.
    fn tidy(&mut self, graph: &Graph, users: &Users, small: u64) {
        // A write and its memory are cut alike, or not at all.
        for &id in graph.order().iter().filter(|&&id| is_memory(graph, id)) {
            if let &[(write, position)] = users.of(id) {
                if self.follows(graph, write, position) && position == 0 {
                    let len = [id, write]
                        .iter()
                        .filter_map(|&it| self.of(it))
                        .fold(0, |len, cut| gcd(len, cut.len));
                    self.0[write as usize].iter_mut().for_each(|cut| cut.len = len);
                } else {
                    (self.0[id as usize], self.0[write as usize]) = (None, None);
                }
            }
        }
        for &id in graph.order() {
            let operands = graph.operands(id).iter().enumerate();
            let followed: Vec<_> =
                operands.filter(|&(position, _)| self.follows(graph, id, position)).collect();
            let is_tied = is_memory(graph, id)
                || matches!(graph.prim(id), Prim::Sort(_) | Prim::ResultOf(_) | Prim::Write(_));
            if followed.is_empty() && graph.bytes(id) <= small && !is_tied {
                self.0[id as usize] = None;
            }
            let is_pointwise =
                matches!(graph.prim(id), Prim::Map(_) | Prim::Check(_) | Prim::Gather(_));
            let fused = followed.iter().filter(|it| is_pointwise && graph.is_whole(*it.1));
            let len =
                fused.filter_map(|it| self.of(it.1.node)).fold(0, |len, cut| gcd(len, cut.len));
            if let Some(cut) =
                self.0[id as usize].as_mut().filter(|cut| cut.is_even() && gcd(cut.len, len) > 1)
            {
                cut.len = gcd(cut.len, len);
            }
        }
    }
}

/// Whether a node only stands for memory that another fills.
pub(super) fn is_memory(graph: &Graph, id: NodeId) -> bool {
    matches!(graph.prim(id), Prim::Empty(_) | Prim::Claim(_))
}

/// The cuts of a node along each axis of its result.
fn ways<'a>(graph: &'a Graph, id: NodeId) -> impl Iterator<Item = Cut> + 'a {
    planes_of(graph.node(id).shape).filter_map(move |plane| Cut::of(graph, id, Way::Result(plane)))
}

/// The cut of `id` whose strips need only strips of its operand at `position`, which is cut in these planes.
fn going_along(graph: &Graph, id: NodeId, position: usize, source_plane: usize) -> Option<Cut> {
    let (node, view) = (graph.node(id), graph.operands(id)[position]);
    let planes = planes_along(&view.layout, source_plane);
    let scaled =
        planes.iter().flat_map(|&plane| [plane * node.numel as usize / view.numel().max(1), plane]);
    let columns = if let (Prim::Matmul(it), 1) = (node.prim, position) {
        it.columns(view.shape()).max(1)
    } else {
        1
    };
    let terms = planes.iter().map(|plane| Way::Terms(plane / columns));
    let mut cuts = scaled
        .chain(planes_of(node.shape))
        .map(Way::Result)
        .chain(terms)
        .filter_map(|way| Cut::of(graph, id, way));
    cuts.find(|cut| cut.readings[position].is_some_and(|it| it.source_plane == Some(source_plane)))
}
