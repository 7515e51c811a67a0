//! Reductions over all pairs of short vectors, as in n-body forces and nearest neighbours.
//!
//! A sum over three coordinates would end fusion, and every pair's vector would be stored. So the elementwise
//! work before it is done for each coordinate, from the points themselves:
//!
//! ```text
//! (a - b).square().sum_dim(2)       becomes   (a₀ - b₀)² + (a₁ - b₁)² + (a₂ - b₂)²
//! ((a - b) * weight).sum_dim(1)     becomes   three sums of (aᵢ - bᵢ) * weight, in one kernel
//! ```

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::ReduceOp;

use crate::graph::{Graph, Value, axis_of, elements_after};
use crate::ir::NodeId;
use crate::prims::{Prim, Reduce};

/// The longest vector that is taken apart, and the most ops that are repeated for each component.
const MAX_COMPONENTS: usize = 4;
const MAX_OPS: u32 = 12;
/// Below this many elements, storing the pairs costs no more than the longer kernel.
const MIN_ELEMENTS: usize = 1 << 16;

pub(super) fn apply(graph: &mut Graph) {
    let mut components = Components::default();
    graph.visit(|graph, id| {
        if let Some(value) = by_components(graph, id, &mut components) {
            graph.replace(id, value);
        }
    });
}

fn by_components(graph: &mut Graph, id: NodeId, made: &mut Components) -> Option<Value> {
    let Prim::Reduce(Reduce { op, shape: rows }) = graph.prim(id) else { return None };
    let (pairs, dtype) = (graph.operands(id)[0], graph.node(id).dtype);
    if op == ReduceOp::Peak || !dtype.is_floating_point() || pairs.numel() < MIN_ELEMENTS {
        return None;
    }
    // The two points of a pair have an axis each only in the shape of the elementwise node, so that shape is used.
    graph.map_behind(pairs)?;
    let shape = graph.operands(pairs.node)[0].shape();
    let (pairs, axis) = (pairs.reshape(shape)?, axis_of(shape, rows.cols as usize, rows.inner as usize)?);
    let is_short = |&axis: &usize| (2..=MAX_COMPONENTS).contains(&shape[axis]);
    let short = [axis, shape.len() - 1].into_iter().find(is_short)?;

    let mut sources = Sources::default();
    sources.find(graph, pairs, short)?;
    if sources.has_vectors || (short != axis && !sources.has_scalars) {
        return None;
    }
    let each: SmallVec<[_; MAX_COMPONENTS]> = (0..shape[short]).map(|at| made.of(graph, pairs, short, at)).collect();
    if short == axis {
        return Some(graph.combine(op, &each, dtype));
    }
    let reduced: SmallVec<[_; MAX_COMPONENTS]> = each.into_iter().map(|it| graph.reduce(op, it, axis)).collect();
    Some(graph.cat(&reduced, short, dtype))
}

/// What the elementwise work behind a value reads.
#[derive(Default)]
struct Sources {
    ops: u32,
    /// Whether a source has a value for each component of each pair, or for each pair alone.
    has_vectors: bool,
    has_scalars: bool,
}

impl Sources {
    /// Notes the sources of `value`. `None` if there is too much work behind it, or if some of that work cannot be
    /// viewed in this shape.
    fn find(&mut self, graph: &Graph, value: Value, short: usize) -> Option<()> {
        if graph.map_behind(value).is_some() {
            self.ops += 1;
            (self.ops <= MAX_OPS).then_some(())?;
            let mut operands = graph.operands(value.node).iter();
            return operands.try_for_each(|it| self.find(graph, it.reshape(value.shape())?, short));
        }
        let layout = value.layout;
        let is_repeated = |axis: usize| layout.strides[axis] == 0 && layout.shape[axis] > 1;
        if !(0..layout.shape.len()).any(|axis| axis != short && is_repeated(axis)) {
            *if is_repeated(short) { &mut self.has_scalars } else { &mut self.has_vectors } = true;
        }
        Some(())
    }
}

/// The components that have been made so far, which later reductions of the same pairs share.
#[derive(Default)]
struct Components {
    /// Each component, keyed by its node, the size of the short axis, the elements after that axis, and the position
    /// along it.
    maps: FxHashMap<(NodeId, [usize; 3]), Value>,
    /// Points, each with its packed copy.
    copies: Vec<[Value; 2]>,
}

impl Components {
    /// The component of `value` at position `at` of the axis `short`, which stays with size 1.
    fn of(&mut self, graph: &mut Graph, value: Value, short: usize, at: usize) -> Value {
        let Some(op) = graph.map_behind(value) else {
            return self.packed(graph, value, short).narrow(short, at, 1);
        };
        let shape = value.shape();
        let key = (value.node, [shape[short], elements_after(shape, short), at]);
        if let Some(known) = self.maps.get(&key) {
            return graph.reshape(*known, value.narrow(short, at, 1).shape());
        }
        let mut operands = graph.operands_of(value.node);
        for operand in &mut operands {
            *operand = self.of(graph, operand.reshape(shape).expect("it was seen in this shape"), short, at);
        }
        *self.maps.entry(key).or_insert(graph.map_to(op, graph.dtype(value), &operands))
    }

    /// A copy with each component's values side by side, if the innermost loop reads those values again and again.
    fn packed(&mut self, graph: &mut Graph, value: Value, short: usize) -> Value {
        /// How many of the latest copies are looked through.
        const RECENT: usize = 16;
        let (layout, rank) = (value.layout, value.shape().len());
        let mut axes = (0..rank).rev().filter(|&axis| axis != short && layout.shape[axis] > 1);
        if axes.next().is_none_or(|axis| layout.strides[axis] <= 1) || !axes.any(|axis| layout.strides[axis] == 0) {
            return value;
        }
        let repeated = (0..rank).filter(|&axis| layout.strides[axis] == 0);
        let once = repeated.fold(value, |it, axis| it.narrow(axis, 0, 1));
        let turned = (0..short).rev().fold(once, |it, axis| it.transpose(axis, axis + 1));
        let known = self.copies.iter().rev().take(RECENT).find(|[points, _]| graph.are_same(*points, turned));
        let copy = known.map(|&[_, copy]| copy).unwrap_or_else(|| {
            let copy = graph.copy(turned);
            self.copies.push([turned, copy]);
            copy
        });
        let copy = graph.reshape(copy, turned.shape());
        (0..short).fold(copy, |it, axis| it.transpose(axis, axis + 1)).expand(value.shape())
    }
}
