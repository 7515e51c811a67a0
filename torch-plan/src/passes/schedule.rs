//! The part of a plan that holds for any sizes: the kernels, and which values share memory.

use std::sync::OnceLock;

use torch_shaders::Level;

use super::combine::combine;
use super::dependencies::{Dependencies, NotInPlace};
use super::derived::fixed_work;
use super::fuse::fuse;
use super::group::Group;
use super::order::{Flow, LEAST_SAVING};
use super::reach::Reach;
use super::repeats::Patterns;
use crate::Target;
use crate::ir::{Class, Link, Node, NodeId, Trace};

/// A position in [`Schedule::slots`].
pub type SlotId = u32;

/// A trace's kernels in order, and the memory between them.
pub struct Schedule {
    /// A group for each step.
    pub groups: Vec<Group>,
    pub slots: Vec<Slot>,
    /// Where each node's value lies, unless it is fused away.
    pub slot_of: Vec<Option<SlotId>>,
    /// The slot of each output, in trace order.
    pub outputs: Vec<SlotId>,
    /// The writes that take new memory, in order, each with the reason.
    pub not_in_place: Vec<(NodeId, NotInPlace)>,
    /// The nodes that can raise a fault, in order.
    pub checks: Vec<NodeId>,
    /// Whether each step, and each slot, depends only on weights and constants.
    pub(super) fixed_steps: Vec<bool>,
    pub(super) fixed_slots: Vec<bool>,
    reach: OnceLock<Reach>,
    flow: OnceLock<Flow>,
    patterns: OnceLock<Patterns>,
}

/// What a schedule can do to take less memory, once sizes are known.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct Savings {
    /// The schedule's steps in a better order.
    order: Option<Vec<usize>>,
    /// The large outputs, whose memory can hold an intermediate until they are computed.
    lenders: Vec<NodeId>,
}

/// Memory that holds one value, or several in turn that each overwrite the last.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub home: Home,
    /// A node with the slot's size.
    pub node: NodeId,
    /// The first and the last step that use the slot.
    pub first: u32,
    pub last: u32,
}

/// Who provides a slot's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// The caller: the input with this position among the trace's inputs.
    Input(u32),
    /// The pool, apart from the arena, since the value outlives the run.
    Output,
    /// The arena.
    Arena,
}

impl Schedule {
    pub fn new(nodes: &[Node], target: &Target) -> Self {
        let graph = Dependencies::of(nodes);
        let mut groups = fuse(nodes, &graph, target);
        if target.passes.combine {
            groups = combine(groups, nodes, &graph, target.max_bindings);
        }
        Self::of_groups(groups, nodes, &graph, target.passes.reuse_slots.then_some(&[]))
    }

    /// How the schedule could keep less alive with these sizes.
    pub(crate) fn savings(&self, trace: &Trace, target: &Target) -> Savings {
        let in_arena = self.slots.iter().filter(|slot| slot.is_in_arena());
        if in_arena.map(|slot| trace.bytes(slot.node)).sum::<u64>() < LEAST_SAVING {
            return Savings::default();
        }
        let outputs =
            self.slots.iter().filter(|slot| slot.home == Home::Output).map(|slot| slot.node);
        let lenders = outputs.filter(|&id| trace.bytes(id) >= LEAST_SAVING).collect();
        Savings {
            order: target.passes.reorder.then(|| self.leaner_order(trace)).flatten(),
            lenders,
        }
    }

    fn leaner_order(&self, trace: &Trace) -> Option<Vec<usize>> {
        let flow = self.flow.get_or_init(|| {
            let graph = Dependencies::of(&trace.nodes);
            Flow::of(
                &Self::of_groups(self.groups.clone(), &trace.nodes, &graph, None),
                &trace.nodes,
                &graph,
            )
        });
        flow.leaner_order(trace)
    }

    pub(crate) fn with(
        &self,
        Savings { order, lenders }: &Savings,
        nodes: &[Node],
        target: &Target,
    ) -> Self {
        let reordered =
            |order: &Vec<usize>| order.iter().map(|&step| self.groups[step].clone()).collect();
        let groups = order.as_ref().map_or_else(|| self.groups.clone(), reordered);
        Self::of_groups(
            groups,
            nodes,
            &Dependencies::of(nodes),
            target.passes.reuse_slots.then_some(lenders),
        )
    }

    /// Without a list of `lenders`, no slot is reused.
    fn of_groups(
        groups: Vec<Group>,
        nodes: &[Node],
        graph: &Dependencies,
        lenders: Option<&[NodeId]>,
    ) -> Self {
        let refused = |(id, node): (NodeId, &Node)| {
            let writes = matches!(node.class(), Class::Write | Class::ResultOf);
            Some((id, graph.claims[writes.then(|| node.operand(0))? as usize]?.err()?))
        };
        let not_in_place = (0..).zip(nodes).filter_map(refused).collect();
        let mut schedule = Self {
            groups,
            slots: Vec::new(),
            slot_of: vec![None; nodes.len()],
            outputs: Vec::new(),
            not_in_place,
            checks: (0..)
                .zip(nodes)
                .filter(|(_, node)| node.op.raises())
                .map(|(id, _)| id)
                .collect(),
            fixed_steps: Vec::new(),
            fixed_slots: Vec::new(),
            reach: OnceLock::new(),
            flow: OnceLock::new(),
            patterns: OnceLock::new(),
        };
        schedule.assign_slots(nodes, graph);
        schedule.find_live_ranges(nodes);
        if let Some(lenders) = lenders {
            schedule.overwrite_dying_values(nodes, lenders);
        }
        let outputs = nodes.iter().zip(&schedule.slot_of).filter(|(node, _)| node.output);
        schedule.outputs = outputs.map(|(_, slot)| slot.expect("an output is stored")).collect();
        (schedule.fixed_steps, schedule.fixed_slots) = fixed_work(&schedule, nodes);
        schedule
    }

    /// Whether a step depends only on weights and constants.
    pub(crate) fn is_fixed(&self, step: usize) -> bool {
        self.fixed_steps[step]
    }

    /// Which outputs are computed from each input and check. `nodes` are those that the schedule was made for.
    pub fn reach(&self, nodes: &[Node]) -> &Reach {
        self.reach.get_or_init(|| Reach::new(nodes, &self.checks))
    }

    pub(super) fn patterns(&self, nodes: &[Node]) -> &Patterns {
        self.patterns.get_or_init(|| Patterns::of(self, nodes))
    }

    /// The first step that changes the memory of an input.
    pub fn first_write_to_an_input(&self, nodes: &[Node]) -> Option<usize> {
        let writes = |&id: &NodeId| {
            let home = self.slot_of[id as usize].map(|slot| self.slots[slot as usize].home);
            matches!(nodes[id as usize].class(), Class::Write | Class::Draw | Class::ResultOf)
                && matches!(home, Some(Home::Input(_)))
        };
        self.groups.iter().position(|group| group.nodes.iter().any(writes))
    }

    /// If the node is a write that takes new memory, the reason.
    pub fn why_not_in_place(&self, id: NodeId) -> Option<NotInPlace> {
        let at = self.not_in_place.binary_search_by_key(&id, |&(write, _)| write).ok()?;
        Some(self.not_in_place[at].1)
    }

    fn assign_slots(&mut self, nodes: &[Node], graph: &Dependencies) {
        let mut stored = vec![false; nodes.len()];
        for group in &self.groups {
            group.nodes.iter().for_each(|&id| stored[id as usize] = group.stores(id, nodes, graph));
        }
        let mut inputs = 0..;
        for (id, node) in nodes.iter().enumerate() {
            let in_place = matches!(node.class(), Class::Write | Class::Draw | Class::ResultOf)
                || graph.is_in_place(id as NodeId);
            let slot = if in_place {
                self.slot_of[node.operands[0].node as usize].expect("what is overwritten is stored")
            } else {
                let home = match node.class() {
                    Class::Input { .. } => Home::Input(inputs.next().unwrap_or_default()),
                    Class::Empty | Class::Claim { .. } => Home::Arena,
                    _ if stored[id] => Home::Arena,
                    _ => continue,
                };
                self.slots.push(Slot { home, node: id as NodeId, first: u32::MAX, last: 0 });
                self.slots.len() as SlotId - 1
            };
            self.slot_of[id] = Some(slot);
            let home = &mut self.slots[slot as usize].home;
            if node.output && *home == Home::Arena {
                *home = Home::Output;
            }
        }
    }

    fn find_live_ranges(&mut self, nodes: &[Node]) {
        for (step, group) in (0..).zip(&self.groups) {
            let operands = group.nodes.iter().flat_map(|&id| &nodes[id as usize].operands);
            for id in operands.map(|edge| edge.node).chain(group.nodes.iter().copied()) {
                if let Some(slot) = self.slot_of[id as usize] {
                    let slot = &mut self.slots[slot as usize];
                    (slot.first, slot.last) = (slot.first.min(step), step);
                }
            }
        }
    }

    /// Puts a kernel's result where one of its operands dies, when each thread overwrites only
    /// what it has read itself. If that result is one of the `lenders`, the operand lies in its memory from the start.
    fn overwrite_dying_values(&mut self, nodes: &[Node], lenders: &[NodeId]) {
        let mut moved: Vec<SlotId> = (0..self.slots.len() as SlotId).collect();
        for (step, group) in (0..).zip(&self.groups) {
            let slot_of =
                |moved: &[SlotId], id: NodeId| Some(latest(moved, self.slot_of[id as usize]?));
            let members = || {
                let parts = group.parts().iter().enumerate();
                parts.flat_map(|(at, part)| part.members().map(move |(id, level)| (at, id, level)))
            };
            // Each slot that is read, with the part that reads it if that does so in step with its stores.
            let mut reads = Vec::new();
            for (at, id, level) in members() {
                let node = &nodes[id as usize];
                let elementwise = match node.class() {
                    Class::Pointwise { indexes: false } => level == Level::Element,
                    class => matches!(class, Class::Rows(_)),
                };
                let loaded = node.operands.iter().filter(|edge| !group.contains(edge.node));
                reads.extend(loaded.filter_map(|edge| {
                    let in_step = elementwise && edge.link == Link::Same;
                    Some((slot_of(&moved, edge.node)?, in_step.then_some(at)))
                }));
            }
            let mut taken = Vec::new();
            for (at, id, level) in members() {
                let Some(new) = slot_of(&moved, id) else { continue };
                let slot = self.slots[new as usize];
                let may_move = slot.home == Home::Arena || lenders.binary_search(&id).is_ok();
                if level == Level::Row || !may_move || slot.node != id {
                    continue;
                }
                let dying = reads.iter().map(|&(old, _)| old).find(|old| {
                    let Slot { home, node, last, .. } = self.slots[*old as usize];
                    home == Home::Arena
                        && last == step
                        && nodes[node as usize].dtype == nodes[id as usize].dtype
                        && !taken.contains(old)
                        && reads.iter().all(|&(read, part)| read != *old || part == Some(at))
                });
                if let Some(old) = dying {
                    taken.push(old);
                    let (kept, given_up) =
                        if slot.home == Home::Output { (new, old) } else { (old, new) };
                    moved[given_up as usize] = kept;
                    let first = self.slots[old as usize].first;
                    self.slots[kept as usize] =
                        Slot { first, last: slot.last, ..self.slots[kept as usize] };
                    self.slots[given_up as usize].first = u32::MAX;
                }
            }
        }
        self.slot_of.iter_mut().flatten().for_each(|slot| *slot = latest(&moved, *slot));
    }
}

/// Where a slot's values lie once `moved` has been followed. Only an output's slot absorbs a slot that has absorbed
/// others.
fn latest(moved: &[SlotId], slot: SlotId) -> SlotId {
    moved[moved[slot as usize] as usize]
}

impl Slot {
    /// Whether the slot needs room in the arena.
    pub fn is_in_arena(&self) -> bool {
        self.home == Home::Arena && self.first <= self.last
    }
}
