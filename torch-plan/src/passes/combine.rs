//! Saves dispatches that fusion cannot, by putting whole groups side by side in one kernel.

use torch_shaders::Level;

use super::dependencies::Dependencies;
use super::group::Group;
use crate::ir::{Class, Node, NodeId, Rows, Sharing};

/// Each reduction in a prologue takes workgroup memory, and a product leaves room for this many.
pub(crate) const PROLOGUE_REDUCTIONS: u32 = 4;
const BUNDLE_PARTS: usize = 16;
/// The most products or convolutions that share a kernel: as many as attention has projections.
const PRODUCT_PARTS: usize = 3;
/// A convolution joins one of this many before it.
const RECENT_BRANCHES: usize = 16;

/// Takes groups in the order of their steps, and gives fewer groups that are in order too.
pub(super) fn combine(
    groups: Vec<Group>,
    nodes: &[Node],
    graph: &Dependencies,
    max_bindings: u32,
) -> Vec<Group> {
    let combiner = Combiner { nodes, graph, max_bindings };
    combiner.bundle(combiner.add_prologues(combiner.join_products(groups)))
}

struct Combiner<'a> {
    nodes: &'a [Node],
    graph: &'a Dependencies,
    max_bindings: u32,
}

impl Combiner<'_> {
    fn class(&self, id: NodeId) -> Class {
        self.nodes[id as usize].class()
    }

    /// The nodes outside `group` that wait for it, once for each edge.
    fn waiting(&self, group: &Group) -> impl Iterator<Item = NodeId> {
        let edges = group.nodes.iter().flat_map(|&id| &self.graph.later[id as usize]);
        edges.map(|&(next, _)| next).filter(|&next| !group.contains(next))
    }

    fn joined(&self, first: &Group, second: &Group) -> Option<Group> {
        // A grid can end early only if its workgroups all go through the same rows.
        let stops = |group: &Group| self.nodes[group.anchor as usize].stops_at_a_count;
        (!stops(first) && !stops(second)).then_some(())?;
        first.beside(second, self.nodes, self.graph, self.max_bindings)
    }

    /// Lets the matrix-vector products of each kernel compute their own vector, where nothing else needs that.
    fn add_prologues(&self, groups: Vec<Group>) -> Vec<Group> {
        let mut position = vec![None; self.nodes.len()];
        let mut combined: Vec<Option<Group>> = Vec::with_capacity(groups.len());
        for mut group in groups {
            let products = || group.parts().iter().map(|part| part.anchor);
            if products().all(|id| matches!(self.class(id), Class::Epilogue { prologue: true, .. }))
                && let Some(at) =
                    position[self.nodes[group.anchor as usize].operands[0].node as usize]
                && let Some(Some(producer)) = combined.get::<usize>(at)
                && self.is_prologue(producer, &group)
                && let Some(both) = self.joined(&group, producer)
            {
                (combined[at], group) = (None, both);
            }
            group.nodes.iter().for_each(|&id| position[id as usize] = Some(combined.len()));
            combined.push(Some(group));
        }
        combined.into_iter().flatten().collect()
    }

    fn is_prologue(&self, producer: &Group, products: &Group) -> bool {
        let mut reductions = 0;
        let fits_a_workgroup = producer.nodes.iter().all(|&id| match self.class(id) {
            Class::Pointwise { .. } => true,
            Class::Rows(Rows { one_row: true, split: false, reductions: own, .. }) => {
                reductions += u32::from(own);
                reductions <= PROLOGUE_REDUCTIONS
            }
            _ => false,
        });
        fits_a_workgroup
            && (reductions > 0 || !producer.levels.contains(&Level::Row))
            && producer.nodes.iter().all(|&id| !self.nodes[id as usize].output)
            && self.waiting(producer).count() == products.parts().len()
            && products
                .parts()
                .iter()
                .all(|part| self.waiting(producer).any(|id| id == part.anchor))
    }

    /// Makes one kernel of small products of the same input, or of small convolutions, where the later ones wait for
    /// nothing after the first.
    fn join_products(&self, groups: Vec<Group>) -> Vec<Group> {
        // For each node, how many groups must run before it. For each input, the group of its latest product.
        let (mut ready_after, mut latest) =
            (vec![0; self.nodes.len()], vec![None; self.nodes.len()]);
        let mut joined: Vec<Group> = Vec::with_capacity(groups.len());
        let mut branches: Vec<(usize, Sharing)> = Vec::new();
        for group in groups {
            let sharing = match self.class(group.anchor) {
                Class::Epilogue { sharing, .. } => sharing,
                _ => Sharing::Never,
            };
            let input = matches!(sharing, Sharing::Leads | Sharing::Follows)
                .then(|| self.nodes[group.anchor as usize].operand(0) as usize);
            let leader = input.filter(|_| sharing == Sharing::Follows).and_then(|it| latest[it]);
            let recent = &branches[branches.len().saturating_sub(RECENT_BRANCHES)..];
            let alike = recent.iter().filter(|it| it.1 == sharing).map(|it| it.0);
            let can_take_it = |&at: &usize| {
                joined[at].parts().len() < PRODUCT_PARTS
                    && group.nodes.iter().all(|&id| ready_after[id as usize] <= at)
            };
            let mut earlier = leader.into_iter().chain(alike).filter(can_take_it);
            let both = earlier.find_map(|at| Some((at, self.joined(&joined[at], &group)?)));
            if both.is_none() && matches!(sharing, Sharing::Branch(_)) {
                branches.push((joined.len(), sharing));
            }
            let at = both.as_ref().map_or(joined.len(), |&(at, _)| at);
            for next in self.waiting(&group) {
                ready_after[next as usize] = ready_after[next as usize].max(at + 1);
            }
            input.inspect(|&input| latest[input] = Some(at));
            match both {
                Some((_, both)) => joined[at] = both,
                None => joined.push(group),
            }
        }
        joined
    }

    /// Makes one kernel of neighbouring elementwise groups that do not wait for each other, such as
    /// an optimiser's updates.
    fn bundle(&self, groups: Vec<Group>) -> Vec<Group> {
        let is_elementwise = |group: &Group| {
            matches!(
                self.class(group.anchor),
                Class::Pointwise { .. } | Class::Write | Class::Claim { .. }
            ) && !group.levels.contains(&Level::Row)
        };
        let mut bundles: Vec<Group> = Vec::with_capacity(groups.len());
        for group in groups {
            if let Some(last) = bundles.last_mut()
                && is_elementwise(last)
                && is_elementwise(&group)
                && last.parts().len() < BUNDLE_PARTS
                && last.nodes.iter().all(|&id| self.graph.edges_into(id, &group.nodes).is_empty())
                && let Some(both) = self.joined(last, &group)
            {
                *last = both;
            } else {
                bundles.push(group);
            }
        }
        bundles
    }
}
