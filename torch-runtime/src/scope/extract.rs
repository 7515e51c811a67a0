//! Takes from a recording the nodes that a run needs, as a [`Trace`].
//! The cost follows the number of those nodes, not the length of the recording.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::{DType, MatmulParams};

use super::ScopeId;
use super::recording::{Prim, Recorded, View};
use crate::graph::{
    Edge, Extent, Frame, Invocations, Layout, Link, Node, NodeId, Op, Sizes, Trace, Walk, Words,
    Writing,
};
use crate::memory::Block;
use crate::plan::{FastPath, Target};
use crate::shape::product;

/// A trace, with what ties it to its recording.
#[derive(Default)]
pub(super) struct Extraction {
    pub(super) trace: Trace,
    /// The memory of the trace's inputs, in order.
    pub(super) inputs: Vec<Arc<Block>>,
    /// The recorded node behind each node of the trace.
    pub(super) recorded: Vec<u32>,
    /// For each recorded node, its part in this run. Unmarked between runs.
    marks: Vec<Mark>,
    reached: Vec<u32>,
    inputs_by_block: FxHashMap<usize, NodeId>,
    frames: Vec<Frame>,
    /// For each node of the trace, the whole reduction whose rows it follows.
    frame_of: Vec<Option<u32>>,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    reached: bool,
    output: bool,
    id: NodeId,
}

/// What a node has from its operands.
#[derive(Default)]
struct Uses {
    operands: SmallVec<[Edge; 4]>,
    words: Words,
    /// The bits of its walks, which are the last that were added.
    walked: u8,
    /// The whole reduction whose rows it follows.
    frame: Option<u32>,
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

impl Extraction {
    /// Builds the trace that computes `roots`, each as an output.
    pub(super) fn extract(&mut self, from: Recordings, roots: impl Iterator<Item = u32>) {
        self.trace.clear();
        self.recorded.clear();
        self.inputs_by_block.clear();
        self.frames.clear();
        self.frame_of.clear();
        self.marks.resize(from.nodes.len(), Mark::default());

        self.reach(from, roots);
        let reached = std::mem::take(&mut self.reached);
        for &at in &reached {
            match &from.nodes[at as usize].stored {
                Some(block) => self.emit_input(&from, at, block),
                None => self.emit(&from, at),
            }
        }
        self.find_donations(from);

        self.reached = reached;
        self.reached.drain(..).for_each(|at| self.marks[at as usize] = Mark::default());
    }

    fn reach(&mut self, from: Recordings, roots: impl Iterator<Item = u32>) {
        for root in roots {
            self.mark(root, true);
        }
        let mut next = 0;
        while let Some(&at) = self.reached.get(next) {
            next += 1;
            let user = &from.nodes[at as usize];
            for &view in user.operands.iter().filter(|_| user.stored.is_none()) {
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
            // A user's kernel gives all its results at once. If running it again could give others,
            // they are kept.
            if let Prim::Custom(call) = user.prim {
                let racy = from.invocations.get(call).shader.racy;
                let after = (at + 1..).zip(&from.nodes[at as usize + 1..]);
                let results = after.take_while(|(_, node)| node.prim == Prim::Written);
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
                first.insert(self.trace.nodes.len() as NodeId);
                self.inputs.push(block.clone());
                self.append(from, at, Op::Input { donated: false }, Sizes::None, Uses::default());
            }
        }
    }

    #[inline(always)]
    fn append(&mut self, from: &Recordings, at: u32, op: Op, sizes: Sizes, uses: Uses) {
        let Uses { operands, words, walked, frame } = uses;
        let Recorded { dtype, numel, .. } = from.nodes[at as usize];
        let (mark, geometry) = (&mut self.marks[at as usize], &mut self.trace.geometry);
        mark.id = self.trace.nodes.len() as NodeId;
        let pages = from.target.pages(numel as usize, dtype).min(u8::MAX.into()) as u8;
        let first_walk = geometry.walks.len() as u32 - walked.count_ones();
        self.trace.nodes.push(Node { op, dtype, pages, output: mark.output, operands });
        geometry.extents.push(Extent { numel, sizes, first_walk, walked });
        self.trace.words.push(words);
        self.recorded.push(at);
        self.frame_of.push(frame);
    }

    fn emit(&mut self, from: &Recordings, at: u32) {
        let node = &from.nodes[at as usize];
        let operand = |position: usize| &from.views[node.operands[position] as usize].layout;
        let (mut words, mut walked) = (Words::default(), 0);
        let (op, sizes) = match node.prim {
            Prim::Input => unreachable!("an input is stored for as long as it can be reached"),
            Prim::Const(bits) => {
                words[0] = bits;
                (Op::Const, Sizes::None)
            }
            Prim::Iota => (Op::Iota, Sizes::None),
            Prim::Map(op) => (Op::Map(op), Sizes::None),
            Prim::Gather(_, axis) => (Op::Gather, Sizes::Gather(axis)),
            Prim::Reduce(op, frame) => (
                Op::Reduce {
                    op,
                    frame: self.number(frame),
                    split: frame.parts() > 1,
                    one_row: frame.rows() == 1,
                },
                Sizes::Reduce(frame),
            ),
            Prim::Standardise { frame, centred, eps } => {
                words[4] = eps;
                let one_row = frame.rows() == 1;
                (
                    Op::Standardise { frame: self.number(frame), centred, one_row },
                    Sizes::Reduce(frame),
                )
            }
            Prim::Matmul { ranks, bits } => {
                let run = if node.dtype == DType::F16 && from.target.has(FastPath::MatrixUnits) {
                    8
                } else {
                    4
                };
                let mut counts = [0; 6];
                for (at, axes) in matrix_axes(operand(0), ranks).into_iter().enumerate() {
                    let layout = operand(at % 2);
                    counts[at] = product(layout.shape[axes.clone()].iter().copied()) as u32;
                    let offset = if at < 2 { layout.offset } else { 0 };
                    walked |= self.add(at, layout.walk_of(axes).aligned_to(offset, run));
                }
                let [batch, _, m, n, k, _] = counts;
                let sizes = MatmulParams { batch, m, n, k };
                let left = &from.nodes[from.views[node.operands[0] as usize].node as usize];
                let vector =
                    from.target.has_room_for_vector(sizes) && operand(0).covers(left.numel);
                (Op::Matmul { bits, vector }, Sizes::Matmul(sizes))
            }
            Prim::Conv(sliding) => {
                (0..2).for_each(|at| walked |= self.add(at, operand(at).unmerged(4)));
                (Op::Conv, Sizes::Conv(sliding))
            }
            Prim::Attention { scale, position } => {
                for at in 0..node.operands.len() {
                    walked |= self.add(at, operand(at).walk_of(0..operand(at).shape.len() - 2));
                }
                // Only the queries keep their sizes, so that a growing cache changes no geometry.
                walked |= self.add(4, operand(0).unmerged(2));
                for at in 1..node.operands.len() {
                    walked |= self.add(4 + at, operand(at).unmerged(2).without_sizes());
                }
                let heads = operand(0).shape.iter().rev().nth(2).map_or(1, |&heads| heads as u32);
                let keys = operand(1).shape[operand(1).shape.len() - 2] as u32;
                words[4..].copy_from_slice(&[scale, position, keys]);
                (Op::Attention, Sizes::Attention { heads })
            }
            Prim::Empty => (Op::Empty, Sizes::None),
            Prim::Claim { keep } => (Op::Claim { keep }, Sizes::None),
            Prim::Write(writing, _, axis) => {
                (Op::Write(writing), Sizes::Write { count: operand(0).shape.numel() as u32, axis })
            }
            Prim::Custom(call) => {
                let invocation = from.invocations.get(call);
                words[0] = self.trace.invocations.push(invocation);
                (
                    Op::Custom { shader: invocation.shader.id },
                    Sizes::Custom { grid: invocation.grid },
                )
            }
            Prim::Written => (Op::Written, Sizes::None),
        };

        let mut frame = match op {
            Op::Reduce { frame, split: false, .. } => Some(frame),
            _ => None,
        };
        let mut operands = SmallVec::new();
        for (position, &view) in node.operands.iter().enumerate() {
            let View { node: source, layout, .. } = &from.views[view as usize];
            let (id, source) = (self.marks[*source as usize].id, &from.nodes[*source as usize]);
            if let Op::Custom { .. } = op {
                operands.push(Edge { node: id, link: Link::Same });
                continue;
            }
            let walk = match op {
                _ if op.has_epilogue() => None,
                Op::Gather | Op::Write(Writing::Scatter | Writing::ScatterAdd) if position == 0 => {
                    Some(layout.walk())
                }
                _ if view == source.view => None,
                _ if matches!(source.prim, Prim::Const(_)) || layout.covers(source.numel) => None,
                _ => Some(layout.walk()),
            };
            let link = match (&walk, self.frame_of[id as usize]) {
                _ if op.has_epilogue() => Link::Strided,
                (None, rows) => {
                    frame = frame.or(rows.filter(|_| matches!(op, Op::Map(_))));
                    Link::Same
                }
                (Some(walk), Some(rows))
                    if layout.offset == 0 && self.frames[rows as usize].is_spread_by(walk) =>
                {
                    Link::Spread(rows)
                }
                (Some(walk), _)
                    if op == Op::Write(Writing::Region) && position == 1 && walk.is_range() =>
                {
                    Link::Range
                }
                (Some(_), _) => Link::Strided,
            };
            if let Some(walk) = walk {
                walked |= self.add(position, walk);
            }
            words[position] = layout.offset;
            operands.push(Edge { node: id, link });
        }
        self.append(from, at, op, sizes, Uses { operands, words, walked, frame });
    }

    /// Adds the next walk of a node, and gives the bit of its position.
    #[inline(always)]
    fn add(&mut self, position: usize, walk: Walk) -> u8 {
        self.trace.geometry.walks.push(walk);
        1 << position
    }

    fn number(&mut self, frame: Frame) -> u32 {
        self.frames.iter().rposition(|&known| known == frame).unwrap_or_else(|| {
            self.frames.push(frame);
            self.frames.len() - 1
        }) as u32
    }

    /// An input that is written to is donated when only finished scopes still refer to its memory.
    fn find_donations(&mut self, from: Recordings) {
        let claims = self.trace.nodes.iter().filter(|node| matches!(node.op, Op::Claim { .. }));
        let claimed = claims.map(|claim| claim.operands[0].node);
        let blocks = claimed.filter_map(|id| {
            Some((from.nodes[self.recorded[id as usize] as usize].stored.as_ref()?, id))
        });
        // One reference is in our own list of inputs.
        let mut others: FxHashMap<_, _> = blocks
            .map(|(block, id)| (address(block), (Arc::strong_count(block) - 1, id)))
            .collect();
        if others.is_empty() {
            return;
        }
        let finished = from.nodes[from.swept..].iter().filter(|node| !(from.is_open)(node.holder));
        for block in finished.filter_map(|node| node.stored.as_ref()) {
            others.entry(address(block)).and_modify(|(count, _)| *count -= 1);
        }
        for (count, id) in others.into_values() {
            let stored = from.nodes[self.recorded[id as usize] as usize].stored.as_deref();
            let donated = count == 0 && stored.is_some_and(Block::may_be_overwritten);
            self.trace.nodes[id as usize].op = Op::Input { donated };
        }
    }
}

/// The batch axes of both operands of a product, then their rows and columns, then their `k` axes.
fn matrix_axes(left: &Layout, ranks: [u8; 4]) -> [Range<usize>; 6] {
    let [rows, a_k, b_k, cols] = ranks.map(usize::from);
    let batch = left.shape.len() - rows - a_k;
    [
        0..batch,
        0..batch,
        batch..batch + rows,
        batch + b_k..batch + b_k + cols,
        batch + rows..batch + rows + a_k,
        batch..batch + b_k,
    ]
}
