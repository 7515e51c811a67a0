//! Finds the steps that do the same work on other values, as the layers of a network do.
//!
//! Only the first of those is lowered. The others share its kernels and pipelines, so a size that changes on every call
//! costs one layer's planning.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::{DType, Level};

use super::{Group, Schedule, SlotId};
use crate::ir::{Edge, Node, NodeId, Trace};
use crate::lower::Step;
use crate::prims::Op;

/// A step is compared with this many earlier steps of its pattern.
const RECENT: usize = 8;

/// The patterns of a schedule's steps.
pub(crate) struct Patterns {
    steps: Vec<Pattern>,
    /// How many distinct patterns there are.
    count: usize,
}

struct Pattern {
    /// Steps with one number differ only in their sizes, and in which nodes they name. Users' kernels and steps that
    /// can raise a fault have none, since they carry more of their own.
    number: Option<usize>,
    /// The group's members, and then the other nodes that they read.
    nodes: Vec<NodeId>,
}

/// A part of all that lowering sees of a group's structure. Nodes are positions in [`Pattern::nodes`].
#[derive(PartialEq, Eq, Hash)]
enum Token {
    /// `memory` is the first node that has the same slot.
    Node {
        op: Op,
        dtype: DType,
        pages: u8,
        memory: Option<usize>,
    },
    Edge(Edge),
    Group {
        anchor: usize,
    },
    Member(usize, Level),
}

impl Patterns {
    pub(super) fn of(schedule: &Schedule, nodes: &[Node]) -> Self {
        let mut numbers = FxHashMap::default();
        let pattern = |group: &Group| {
            let mut named = group.nodes.clone();
            for source in group.nodes.iter().flat_map(|&id| nodes[id as usize].sources()) {
                if !named.contains(&source) {
                    named.push(source);
                }
            }
            let is_custom = matches!(nodes[group.anchor as usize].op, Op::Custom(_));
            let next = numbers.len();
            let number = (!is_custom && !group.raises(nodes))
                .then(|| *numbers.entry(tokens(group, &named, schedule, nodes)).or_insert(next));
            Pattern { number, nodes: named }
        };
        let steps = schedule.groups.iter().map(pattern).collect();
        Self { steps, count: numbers.len() }
    }
}

fn tokens(group: &Group, named: &[NodeId], schedule: &Schedule, nodes: &[Node]) -> Vec<Token> {
    let position = |id: NodeId| named.iter().position(|&it| it == id).expect("it is named");
    let slot = |id: NodeId| schedule.slot_of[id as usize];
    let mut tokens = Vec::new();
    for &id in named {
        let Node { op, dtype, pages, ref operands, .. } = nodes[id as usize];
        let memory = slot(id).and(named.iter().position(|&other| slot(other) == slot(id)));
        tokens.push(Token::Node { op, dtype, pages, memory });
        if group.contains(id) {
            let local = |edge: &Edge| Edge { node: position(edge.node) as NodeId, ..*edge };
            tokens.extend(operands.iter().map(local).map(Token::Edge));
        }
    }
    for part in [group].into_iter().chain(group.parts()) {
        tokens.push(Token::Group { anchor: position(part.anchor) });
        tokens.extend(part.members().map(|(id, level)| Token::Member(position(id), level)));
    }
    tokens
}

/// The steps that were lowered for one plan, by their patterns.
pub(crate) struct Repeats<'a> {
    schedule: &'a Schedule,
    patterns: &'a Patterns,
    trace: &'a Trace,
    lowered: Vec<SmallVec<[u32; RECENT]>>,
}

impl<'a> Repeats<'a> {
    pub(crate) fn new(schedule: &'a Schedule, trace: &'a Trace) -> Self {
        let patterns = schedule.patterns(&trace.nodes);
        Self { schedule, patterns, trace, lowered: vec![SmallVec::new(); patterns.count] }
    }

    /// The earlier step that the step `at` repeats. If there is none, the caller lowers `at`, for later steps to repeat.
    pub(crate) fn original_of(&mut self, at: usize) -> Option<usize> {
        let lowered = &mut self.lowered[self.patterns.steps[at].number?];
        let (groups, geometry) = (&self.schedule.groups, &self.trace.geometry);
        let original = lowered.iter().map(|&it| it as usize).find(|&other| {
            let mut pairs = groups[at].nodes.iter().zip(&groups[other].nodes);
            pairs.all(|(&a, &b)| geometry.has_sizes_of(a, geometry, b))
        });
        if original.is_none() {
            lowered.truncate(RECENT - 1);
            lowered.insert(0, at as u32);
        }
        original
    }

    /// The step `at`, made from `step`, which is its `original`.
    pub(crate) fn repeat(&self, step: &Step, original: usize, at: usize) -> Step {
        let [from, to] = [original, at].map(|it| &self.patterns.steps[it].nodes);
        let pairs = || from.iter().copied().zip(to.iter().copied());
        let slot_of = |id: NodeId| self.schedule.slot_of[id as usize];
        let slot = |old: SlotId| {
            let twin = pairs().find(|&(id, _)| slot_of(id) == Some(old));
            twin.and_then(|(_, id)| slot_of(id)).expect("a step binds the nodes that it names")
        };
        let value = |old: u32| {
            let twin = pairs().find(|&(id, _)| self.trace.values_of(id).contains(&old));
            let (a, b) = twin.expect("a step reads the values of the nodes that it names");
            old - self.trace.values_of(a).start + self.trace.values_of(b).start
        };
        step.repeated(slot, value)
    }
}
