//! Builds a [`Trace`], a node at a time. The builder is reused, so a warm scope allocates nothing here.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::DType;

use super::{
    Class, Edge, Extent, Invocations, Layout, Link, Node, NodeId, ReduceShape, Strides, Trace,
};
use crate::Target;
use crate::passes::Merger;
use crate::prims::{Op, Prim, Tenure};

/// An operand: a view of an earlier node's result.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub node: NodeId,
    pub layout: &'a Layout,
    /// Set if the view is known to show the whole result in order, which saves finding that out.
    pub is_whole: bool,
    /// Set if a rule has found that the view keeps within the pairs of results that a thread has together.
    pub pairing: Option<Pairing>,
}

/// What a view shows of each two neighbouring results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    First,
    Second,
    /// Both results, each in the other's place.
    Partner,
    /// Nothing: the reader must not share a kernel with what it reads.
    Apart,
}

/// A node to add.
#[derive(Clone, Copy)]
pub struct NewNode<'a> {
    pub prim: &'a Prim,
    pub dtype: DType,
    pub numel: u32,
    /// Whether the node's result outlives the run.
    pub output: bool,
    pub operands: &'a [View<'a>],
}

#[derive(Default)]
pub struct TraceBuilder {
    trace: Trace,
    reduce_shapes: Vec<ReduceShape>,
    shape_numbers: FxHashMap<ReduceShape, u32>,
    /// For each node that has a value for each row of an unsplit reduction, its shape's number.
    rows_of: Vec<Option<u32>>,
    merger: Merger,
}

impl TraceBuilder {
    /// A builder with room for this many nodes and strides.
    pub(crate) fn with_capacity(nodes: usize, strides: usize) -> Self {
        let mut builder = Self::default();
        builder.trace.nodes.reserve(nodes);
        builder.trace.values.reserve(nodes + strides);
        builder.trace.geometry.extents.reserve(nodes);
        builder.trace.geometry.strides.reserve(strides);
        builder.rows_of.reserve(nodes);
        builder
    }

    #[inline]
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    pub(crate) fn finish(self) -> Trace {
        self.trace
    }

    pub fn clear(&mut self) {
        self.trace.clear();
        self.reduce_shapes.clear();
        self.shape_numbers.clear();
        self.rows_of.clear();
        self.merger.clear();
    }

    /// Adds a node, or gives an earlier one that has the same result on every replay.
    /// `invocations` has the calls of users' kernels that a [`Prim::Custom`] may name.
    pub fn push(&mut self, node: NewNode, target: &Target, invocations: &Invocations) -> NodeId {
        if cfg!(debug_assertions) {
            crate::validate::views_are_inside(&self.trace, &node)
                .unwrap_or_else(|why| panic!("{why}"));
        }
        let NewNode { prim, dtype, numel, output, operands: views } = node;
        let id = self.trace.nodes.len() as NodeId;
        let first_strides = self.trace.geometry.strides.len() as u32;
        let first_value = self.trace.values.len() as u32;
        let (edges, rows) = (SmallVec::new(), None);
        let mut describer =
            Describer { builder: self, target, invocations, dtype, views, edges, rows };
        let (op, sizes) = prim.describe(&mut describer);
        let Describer { edges: operands, rows, .. } = describer;
        debug_assert_eq!(operands.len(), views.len(), "{op:?} describes each of its operands");

        let class = op.class();
        let pages = match target.pages(numel as usize, dtype) {
            2.. if op.texels().is_some() => 1,
            pages => pages.min(u8::MAX.into()) as u8,
        };
        self.trace.nodes.push(Node { op, dtype, pages, output, stops_at_a_count: false, operands });
        self.trace.geometry.extents.push(Extent { numel, sizes, first_strides, first_value });
        if target.passes.merge
            && let Some(earlier) = self.merger.add_last(&self.trace, class)
        {
            self.trace.nodes.pop();
            self.trace.geometry.extents.pop();
            self.trace.geometry.strides.truncate(first_strides as usize);
            self.trace.values.truncate(first_value as usize);
            return earlier;
        }
        self.rows_of.push(match class {
            Class::Pointwise { indexes: false } => rows,
            _ => class.whole_rows().filter(|_| class.is_per_row()),
        });
        id
    }

    /// Says that gradients are to compute these nodes again, and not keep them. They come after any earlier such stretch.
    pub fn mark_stretch(&mut self, nodes: std::ops::Range<NodeId>) {
        self.trace.geometry.stretches.push(nodes);
    }

    /// Lets the run overwrite an input.
    pub fn donate(&mut self, input: NodeId) {
        debug_assert!(matches!(self.trace.node(input).op, Op::Input(_)));
        self.trace.nodes[input as usize].op = Op::Input(Tenure::Donated);
    }
}

/// Through this, a primitive says how it uses each operand in turn, and then gives its run-time values.
pub(crate) struct Describer<'a> {
    builder: &'a mut TraceBuilder,
    pub(crate) target: &'a Target,
    pub(crate) invocations: &'a Invocations,
    pub(crate) dtype: DType,
    views: &'a [View<'a>],
    edges: SmallVec<[Edge; 4]>,
    /// The reduction whose rows the node's operands follow.
    rows: Option<u32>,
}

impl<'a> Describer<'a> {
    pub(crate) fn operands(&self) -> usize {
        self.views.len()
    }

    pub(crate) fn layout(&self, position: usize) -> &'a Layout {
        self.views[position].layout
    }

    /// Whether an operand is all of its node's result, in order.
    #[inline]
    pub(crate) fn is_whole(&self, position: usize) -> bool {
        let View { node, layout, is_whole, .. } = self.views[position];
        is_whole || layout.covers(self.builder.trace.geometry.extent(node).numel)
    }

    /// The next operand is used an element at a time.
    #[inline]
    pub(crate) fn pointwise(&mut self) {
        self.pointwise_or(|_| Link::Strided);
    }

    /// Like [`Self::pointwise`], where `other` gives the link of a view that fusion does not know.
    #[inline]
    pub(crate) fn pointwise_or(&mut self, other: impl FnOnce(&Strides) -> Link) {
        let position = self.edges.len();
        let View { node, layout, is_whole, pairing } = self.views[position];
        let rows = self.builder.rows_of[node as usize];
        let is_constant = || matches!(self.builder.trace.node(node).op, Op::Constant(()));
        if pairing == Some(Pairing::Apart) && !is_constant() {
            return self.in_memory(&[layout.merged()]);
        }
        if is_whole || is_constant() || self.is_whole(position) {
            self.rows = self.rows.or(rows);
            return self.whole();
        }
        let strides = layout.merged();
        let spreads = |&rows: &u32| {
            layout.offset == 0 && self.builder.reduce_shapes[rows as usize].is_spread_by(&strides)
        };
        let paired = || {
            pairing.map(|pairing| match pairing {
                Pairing::Partner => Link::Partner,
                half => Link::Half { second: half == Pairing::Second },
            })
        };
        let link = rows.filter(spreads).map(Link::Spread).or_else(paired);
        let link = link.unwrap_or_else(|| other(&strides));
        self.strided(link, &[strides]);
    }

    /// Each operand that is left is used an element at a time.
    #[inline]
    pub(crate) fn rest_pointwise(&mut self) {
        while self.edges.len() < self.views.len() {
            self.pointwise();
        }
    }

    /// Each operand that is left is read from memory with all of its axes, unless it is a constant.
    #[inline]
    pub(crate) fn rest_shaped(&mut self) {
        self.rest_in_memory(|it| it.unmerged(it.shape.len()).aligned_to(it.offset, 4));
    }

    /// Each operand that is left is read from memory by these `strides`, unless it is a constant.
    #[inline]
    pub(crate) fn rest_in_memory(&mut self, strides: impl Fn(&Layout) -> Strides) {
        while let Some(View { node, layout, .. }) = self.views.get(self.edges.len()) {
            match self.builder.trace.node(*node).op {
                Op::Constant(()) if layout.distinct() == 1 => self.whole(),
                _ => self.in_memory(&[strides(layout)]),
            }
        }
    }

    /// The next operand is all of its node's memory.
    #[inline]
    pub(crate) fn whole(&mut self) {
        self.edges.push(Edge {
            node: self.views[self.edges.len()].node,
            link: Link::Same,
            parts: 0,
        });
    }

    /// The next operand is read from memory by these strides, the first of which start at its offset.
    #[inline]
    pub(crate) fn in_memory(&mut self, parts: &[Strides]) {
        self.strided(Link::Strided, parts);
    }

    #[inline]
    fn strided(&mut self, link: Link, parts: &[Strides]) {
        let (View { node, layout, .. }, trace) =
            (self.views[self.edges.len()], &mut self.builder.trace);
        trace.geometry.strides.extend_from_slice(parts);
        trace.values.extend((!parts.is_empty()).then_some(layout.offset));
        self.edges.push(Edge { node, link, parts: parts.len() as u8 });
    }

    /// Adds the node's own run-time values, after all its operands.
    #[inline]
    pub(crate) fn values(&mut self, values: &[u32]) {
        debug_assert_eq!(self.edges.len(), self.views.len());
        self.builder.trace.values.extend_from_slice(values);
    }

    /// The number that this shape has within the trace.
    pub(crate) fn number(&mut self, shape: ReduceShape) -> u32 {
        let TraceBuilder { reduce_shapes, shape_numbers, .. } = self.builder;
        *shape_numbers.entry(shape).or_insert_with(|| {
            reduce_shapes.push(shape);
            reduce_shapes.len() as u32 - 1
        })
    }

    /// Keeps a user's shader with the trace, and gives its position there.
    pub(crate) fn keep(&mut self, shader: &std::sync::Arc<super::Shader>) -> u32 {
        self.builder.trace.shaders.push(shader.clone());
        self.builder.trace.shaders.len() as u32 - 1
    }
}
