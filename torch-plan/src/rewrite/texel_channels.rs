//! The elementwise work before a texture is written is done for each channel apart. One thread then has all of a texel, and
//! no image is stored on the way.
//!
//! ```text
//! y = x * 2;  draw(y[0], y[1], y[2])      becomes      draw(x[0] * 2, x[1] * 2, x[2] * 2)
//! ```

use smallvec::SmallVec;

use crate::Shape;
use crate::graph::{Graph, Value, axis_of};
use crate::ir::{Layout, NodeId};
use crate::prims::{Cat, Gather, Prim, Reduce};

/// Work that would take more nodes than this is left as it is. A chain of stencils would take ever more.
const MAX_NODES: usize = 512;
/// A reduction of up to this many terms is over channels.
const MAX_TERMS: u32 = 4;

pub(super) fn apply(graph: &mut Graph) {
    // For each node, how many of its uses are by a `Draw` or by such work.
    let (mut uses, mut is_movable) = (vec![0; graph.len()], vec![false; graph.len()]);
    for &id in graph.order().iter().rev() {
        let Some(first) = first_movable_operand(graph, id) else { continue };
        if matches!(graph.prim(id), Prim::Draw(_)) || uses[id as usize] == graph.uses(id) {
            is_movable[id as usize] = true;
            graph.operands(id)[first..].iter().for_each(|it| uses[it.node as usize] += 1);
        }
    }
    graph.visit(|graph, id| {
        if !matches!(graph.prim(id), Prim::Draw(_)) {
            return;
        }
        let mut mover = Mover { is_movable: &is_movable, moved: Vec::new() };
        let channels = graph.operands_of(id).into_iter().enumerate().skip(1);
        let channels: SmallVec<[_; 4]> = channels.map(|(at, it)| (at, mover.elements(graph, it))).collect();
        if mover.moved.len() < MAX_NODES {
            channels.into_iter().for_each(|(at, channel)| graph.set_operand(id, at, channel));
        }
    });
}

/// If a node can be computed for any view of its result, the first operand that then need not be in memory.
fn first_movable_operand(graph: &Graph, id: NodeId) -> Option<usize> {
    match graph.prim(id) {
        Prim::Draw(_) | Prim::Gather(_) => Some(1),
        // The epilogue of a product or a convolution is better left whole.
        Prim::Map(_) => graph.producer_of(graph.whole(id)).is_none().then_some(0),
        Prim::Reduce(it) => (it.shape.cols <= MAX_TERMS).then_some(0),
        Prim::Cat(_) => Some(0),
        _ => None,
    }
}

struct Mover<'a> {
    is_movable: &'a [bool],
    /// Each view that has been computed, with its elements.
    moved: Vec<[Value; 2]>,
}

impl Mover<'_> {
    /// The elements of a view, from nodes that compute just those if that can be done.
    fn elements(&mut self, graph: &mut Graph, view: Value) -> Value {
        // What is much smaller than the image is better computed once.
        let is_large = graph.node(view.node).numel as usize >= view.numel();
        if !self.is_movable[view.node as usize] || !is_large || self.moved.len() >= MAX_NODES {
            return view;
        }
        let known = self.moved.iter().find(|[other, _]| graph.are_same(*other, view));
        if let Some(known) = known.and_then(|[_, elements]| elements.reshape(view.shape())) {
            return known;
        }
        let elements = self.computed(graph, view).unwrap_or(view);
        self.moved.push([view, elements]);
        elements
    }

    fn computed(&mut self, graph: &mut Graph, view: Value) -> Option<Value> {
        let (dtype, operands) = (graph.dtype(view), graph.operands_of(view.node));
        let (prim, first) = match graph.prim(view.node) {
            Prim::Cat(Cat { axis }) => return self.part(graph, view, axis.into()),
            Prim::Reduce(Reduce { op, shape }) => {
                let axis = axis_of(operands[0].shape(), shape.cols as usize, shape.inner as usize)?;
                let terms = (0..shape.cols as usize).map(|at| graph.through(view, operands[0].narrow(axis, at, 1)));
                let terms: SmallVec<[_; 4]> = terms.collect::<Option<_>>()?;
                let terms: SmallVec<[_; 4]> = terms.into_iter().map(|it| self.elements(graph, it)).collect();
                let combined = graph.combine(op, &terms, dtype);
                return Some(if graph.dtype(combined) == dtype { combined } else { graph.cast(combined, dtype) });
            }
            Prim::Gather(gather) => (Gather { dim: 0, ..gather }.into(), 1),
            prim => (prim, 0),
        };
        let can_follow = |view: &Value| operands.iter().all(|it| graph.is_whole(*it) || view.layout.through(&it.layout).is_some());
        let finer = operands.iter().filter_map(|it| view.reshape(last_runs(&it.layout, view.numel())?));
        let own = [view].into_iter().chain(finer).find(can_follow)?;
        let mut seen: SmallVec<[_; 3]> = operands.iter().map(|&it| graph.through(own, it)).collect::<Option<_>>()?;
        seen[first..].iter_mut().for_each(|it| *it = self.elements(graph, *it));
        graph.push_like(view.node, prim, dtype, own.shape(), &seen).reshape(view.shape())
    }

    /// The elements of a view that stays at one position along the axis of a `cat`.
    fn part(&mut self, graph: &mut Graph, view: Value, axis: usize) -> Option<Value> {
        let parts = graph.operands_of(view.node);
        let mut numbers = Layout::repeated(Cat::shape(parts.iter().map(|it| it.shape()), axis));
        numbers.strides[axis] = 1;
        let picked = view.layout.through(&numbers).filter(|it| it.distinct() == 1)?;
        let lines = |&part: &Value| (0..part.shape()[axis]).map(move |at| part.narrow(axis, at, 1));
        let line = parts.iter().flat_map(lines).nth(picked.offset as usize)?;
        let (dtype, view) = (graph.dtype(view), graph.pin_offset(view));
        let seen = graph.through(view, line.expand(numbers.shape))?;
        let elements = self.elements(graph, seen);
        Some(if graph.dtype(elements) == dtype { elements } else { graph.cast(elements, dtype) })
    }
}

/// The shape of the innermost `numel` elements of a layout, with an axis for each of its runs. A pixel shuffle has four.
fn last_runs(layout: &Layout, numel: usize) -> Option<Shape> {
    let sizes: SmallVec<[_; 8]> = layout.merged().axes().map(|(size, _)| size as usize).collect();
    (0..sizes.len()).map(|first| Shape::from(&sizes[first..])).find(|it| it.numel() == numel)
}
