//! Takes from a recording the nodes that a run needs, as a trace.
//! The cost follows the number of those nodes, not the length of the recording.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_plan::prims::{Input, ResultOf};
use torch_plan::{Class, Invocations, NewNode, NodeId, Prim, Target, TraceBuilder};

use super::ScopeId;
use super::finite::FiniteChecks;
use super::recording::{Recorded, View};
use crate::execute::RunMemory;
use crate::memory::Block;

/// A trace, with what ties it to its recording.
#[derive(Default)]
pub(super) struct Extraction {
    pub(super) builder: TraceBuilder,
    pub(super) memory: RunMemory,
    /// The recorded nodes that an equal node of the trace stands for.
    pub(super) merged: Vec<u32>,
    /// The recorded node behind each node of the trace.
    pub(super) recorded: Vec<u32>,
    /// For each recorded node, its part in this run. Unmarked between runs.
    marks: Vec<Mark>,
    reached: Vec<u32>,
    inputs_by_block: FxHashMap<usize, NodeId>,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    reached: bool,
    output: bool,
    id: NodeId,
}

/// The recording, as an extraction sees it.
#[derive(Clone, Copy)]
pub(super) struct Recordings<'a> {
    pub(super) nodes: &'a [Recorded],
    pub(super) views: &'a [View],
    pub(super) invocations: &'a Invocations,
    /// Below this node, finished scopes hold no memory.
    pub(super) swept: usize,
    pub(super) target: &'a Target,
    pub(super) is_open: &'a dyn Fn(ScopeId) -> bool,
}

fn address(block: &Arc<Block>) -> usize {
    Arc::as_ptr(block) as usize
}

fn is_result(node: &Recorded) -> bool {
    matches!(node.prim, Prim::ResultOf(ResultOf))
}

impl Extraction {
    /// Finds the nodes that compute `roots`, each of which is to be an output.
    pub(super) fn find(&mut self, from: Recordings, roots: impl Iterator<Item = u32>) {
        self.builder.clear();
        self.merged.clear();
        self.recorded.clear();
        self.inputs_by_block.clear();
        self.marks.resize(from.nodes.len(), Mark::default());
        self.reach(from, roots);
    }

    /// Those nodes, in order.
    pub(super) fn found(&self) -> &[u32] {
        &self.reached
    }

    /// Builds their trace. Each of the `checks` takes the place of its result.
    pub(super) fn build(&mut self, from: Recordings, checks: Option<&FiniteChecks>) {
        let mut reached = std::mem::take(&mut self.reached);
        if let Some(FiniteChecks { order, results, .. }) = checks {
            reached.clone_from(order);
            self.marks.resize(from.nodes.len(), Mark::default());
            for (&check, &result) in results {
                self.marks[check as usize].output =
                    std::mem::take(&mut self.marks[result as usize].output);
            }
        }
        for &at in &reached {
            match &from.nodes[at as usize].stored {
                Some(block) => self.emit_input(&from, at, block),
                None => self.emit(&from, at),
            }
            if let Some(&result) = checks.and_then(|checks| checks.results.get(&at)) {
                self.marks[result as usize].id = self.marks[at as usize].id;
            }
        }

        self.reached = reached;
        self.reached.drain(..).for_each(|at| self.marks[at as usize] = Mark::default());
    }

    /// Tells the trace which of its nodes lie in these stretches of the recording.
    pub(super) fn mark_stretches(
        &mut self,
        stretches: &[std::ops::Range<u32>],
        checks: Option<&FiniteChecks>,
    ) {
        let place = |node: u32| checks.map_or(node, |checks| checks.place_of(node));
        for stretch in stretches {
            let id = |at: u32| self.recorded.partition_point(|&it| place(it) < at) as NodeId;
            self.builder.mark_stretch(id(stretch.start)..id(stretch.end));
        }
    }

    fn reach(&mut self, from: Recordings, roots: impl Iterator<Item = u32>) {
        for root in roots {
            self.mark(root, true);
        }
        let mut next = 0;
        while let Some(&at) = self.reached.get(next) {
            next += 1;
            let user = &from.nodes[at as usize];
            for &view in user.reads().iter().filter(|_| user.stored.is_none()) {
                let id = from.views[view as usize].node;
                let operand = &from.nodes[id as usize];
                // New work has come back for a value that an earlier run let go. Keeping it this
                // time makes a loop that reads each round linear, not quadratic.
                let again = operand.ran
                    && !user.ran
                    && operand.stored.is_none()
                    && !operand.prim.is_virtual();
                self.mark(id, again && (from.is_open)(operand.holder));
            }
            // A node with several results gives them all at once. If running it again could give
            // others, they are kept.
            if from.nodes.get(at as usize + 1).is_some_and(is_result) && !is_result(user) {
                let racy = matches!(user.prim, Prim::Custom(it) if from.invocations.get(it.call).shader.racy);
                let after = (at + 1..).zip(&from.nodes[at as usize + 1..]);
                let results = after.take_while(|(_, node)| is_result(node));
                for (id, result) in results.filter(|(_, node)| node.stored.is_none()) {
                    self.mark(id, racy && (from.is_open)(result.holder));
                }
            }
        }
        // Where most of the recording is reached, reading the marks in order is quicker than a sort.
        if self.marks.len() > 4 * self.reached.len() {
            return self.reached.sort_unstable();
        }
        self.reached.clear();
        self.reached
            .extend((0..).zip(&self.marks).filter(|(_, mark)| mark.reached).map(|(at, _)| at));
    }

    fn mark(&mut self, at: u32, output: bool) {
        let mark = &mut self.marks[at as usize];
        mark.output |= output;
        if !std::mem::replace(&mut mark.reached, true) {
            self.reached.push(at);
        }
    }

    /// A tensor that was lifted twice is one input.
    fn emit_input(&mut self, from: &Recordings, at: u32, block: &Arc<Block>) {
        match self.inputs_by_block.entry(address(block)) {
            Entry::Occupied(first) => self.marks[at as usize].id = *first.get(),
            Entry::Vacant(first) => {
                first.insert(self.recorded.len() as NodeId);
                self.memory.inputs.push(block.clone());
                let is_weight = matches!(
                    from.nodes[at as usize].prim,
                    Prim::Input(Input { is_weight: true, .. })
                );
                self.append(from, at, &Input { is_weight, texels: block.texels() }.into(), &[]);
            }
        }
    }

    fn emit(&mut self, from: &Recordings, at: u32) {
        let node = &from.nodes[at as usize];
        debug_assert!(
            !matches!(node.prim, Prim::Input(_)),
            "an input is stored while it can be reached"
        );
        let mut operands = SmallVec::<[_; 4]>::new();
        for &view in node.reads() {
            let View { node: source, layout, .. } = &from.views[view as usize];
            let is_whole = view == from.nodes[*source as usize].view;
            operands.push(torch_plan::View {
                node: self.marks[*source as usize].id,
                layout,
                is_whole,
                pairing: None,
            });
        }
        self.append(from, at, &node.prim, &operands);
    }

    #[inline]
    fn append(&mut self, from: &Recordings, at: u32, prim: &Prim, operands: &[torch_plan::View]) {
        let (Recorded { dtype, numel, .. }, mark) =
            (&from.nodes[at as usize], &mut self.marks[at as usize]);
        let node = NewNode { prim, dtype: *dtype, numel: *numel, output: mark.output, operands };
        mark.id = self.builder.push(node, from.target, from.invocations);
        let is_new = mark.id as usize == self.recorded.len();
        if is_new { &mut self.recorded } else { &mut self.merged }.push(at);
    }

    /// Donates an input whoever else holds it, unless more than one write could take its memory.
    pub(super) fn donate_to_one_write(&mut self, block: &Arc<Block>) {
        let Some(&input) = self.inputs_by_block.get(&address(block)) else { return };
        let claims = self
            .builder
            .trace()
            .nodes
            .iter()
            .filter(|it| matches!(it.class(), Class::Claim { .. }));
        if claims.filter(|it| it.operand(0) == input).count() == 1 {
            self.builder.donate(input);
        }
    }

    /// Donates each input that is written to and `may_be_overwritten`, if only finished scopes still
    /// refer to its memory.
    pub(super) fn donate(
        &mut self,
        from: Recordings,
        may_be_overwritten: impl Fn(&Arc<Block>) -> bool,
    ) {
        let nodes = self.builder.trace().nodes.iter();
        let claimed = nodes
            .filter(|node| matches!(node.class(), Class::Claim { .. }))
            .map(|it| it.operand(0));
        let blocks = claimed.filter_map(|id| {
            Some((from.nodes[self.recorded[id as usize] as usize].stored.as_ref()?, id))
        });
        // One reference is in our own list of inputs.
        let mut others: FxHashMap<_, _> =
            blocks.map(|(block, id)| (address(block), (block.sharers() - 1, id))).collect();
        if others.is_empty() {
            return;
        }
        let finished = from.nodes[from.swept..].iter().filter(|node| !(from.is_open)(node.holder));
        for block in finished.filter_map(|node| node.stored.as_ref()) {
            others.entry(address(block)).and_modify(|(count, _)| *count -= 1);
        }
        for (count, id) in others.into_values() {
            let stored = from.nodes[self.recorded[id as usize] as usize].stored.as_ref();
            if count == 0 && stored.is_some_and(&may_be_overwritten) {
                self.builder.donate(id);
            }
        }
    }
}
