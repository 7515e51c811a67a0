//! How each primitive can be cut: which part of its operands a part of its result needs.

use std::ops::Range;

use smallvec::SmallVec;
use torch_shaders::DType;

use super::views::{Along, cut_axis, narrowed, planes_along};
use super::{gcd, windows};
use crate::Shape;
use crate::graph::{Graph, elements_after};
use crate::ir::{NodeId, ReduceShape};
use crate::prims::{Cat, Prim, Reduce, Scan, Write};

/// What a cut runs along.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    /// The result's planes of this size.
    Result(usize),
    /// The terms of sums, in the first operand's planes of this size. Each strip then gives a share of the whole result.
    Terms(usize),
}

/// A node's work as `len` steps, of which a strip does a range.
#[derive(Clone)]
pub(super) struct Cut {
    pub(super) way: Way,
    pub(super) len: usize,
    /// For each operand, how a strip reads it, unless every strip reads the whole view.
    pub(super) readings: SmallVec<[Option<Reading>; 3]>,
    rule: Rule,
}

#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// The size of the view's own planes.
    pub(super) plane: usize,
    pub(super) view: Along,
    /// How the viewed node would have to be cut, if it is not needed whole.
    pub(super) source_plane: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Rule {
    /// Each step has an equal share of each operand's planes.
    Even,
    /// The steps are the positions of this axis, and [`windows`] knows what each needs.
    Windows(usize),
}

/// What a strip does of a node.
pub(super) struct Part {
    pub(super) prim: Prim,
    pub(super) shape: Shape,
    /// For each operand, the elements of its view's planes. An empty range leaves the operand out.
    pub(super) operands: SmallVec<[Range<usize>; 3]>,
    /// If the node gives more than was asked for: an axis, and the positions that were.
    pub(super) wanted: Option<(usize, Range<usize>)>,
}

/// The steps, each operand's plane or 0 if it is not cut, and the rule.
type Draft = (usize, SmallVec<[usize; 3]>, Rule);

impl Cut {
    pub(super) fn of(graph: &Graph, id: NodeId, way: Way) -> Option<Self> {
        let operands = graph.operands(id);
        let (mut len, planes, rule) = match way {
            Way::Result(plane) => {
                let numel = graph.node(id).numel as usize;
                (plane > 1 && numel > 0 && numel.is_multiple_of(plane))
                    .then(|| of_result(graph, id, plane))??
            }
            Way::Terms(plane) => of_terms(graph, id, plane)?,
        };
        let mut readings = SmallVec::new();
        for (position, operand) in operands.iter().enumerate() {
            let Some(&plane) = planes.get(position).filter(|&&plane| plane > 0) else {
                readings.push(None);
                continue;
            };
            let picked = if let (Prim::Gather(it), 0) = (graph.prim(id), position) {
                Some(it.axis)
            } else {
                None
            };
            let view = Along::of(&operand.layout, plane, picked)?;
            if rule == Rule::Even {
                len = gcd(gcd(len, view.len()), cut_axis(operand.shape(), plane)?.1);
            }
            let source = graph.node(operand.node);
            let is_computed = !source.prim.is_virtual() && !matches!(source.prim, Prim::Input(_));
            let source_plane = is_computed.then(|| view.source_plane(source.shape)).flatten();
            readings.push(Some(Reading { plane, view, source_plane }));
        }
        (len > 1).then_some(Self { way, len, readings, rule })
    }

    /// The size of the result's planes, unless each strip gives all of the result.
    pub(super) fn plane(&self) -> Option<usize> {
        if let Way::Result(plane) = self.way { Some(plane) } else { None }
    }

    /// The elements of the result's planes that these steps give.
    pub(super) fn elements(&self, steps: &Range<usize>) -> Range<usize> {
        let each = self.plane().unwrap_or(0) / self.len;
        steps.start * each..steps.end * each
    }

    /// Whether the steps may be made longer, by any factor of their number.
    pub(super) fn is_even(&self) -> bool {
        self.rule == Rule::Even
    }

    pub(super) fn part(&self, graph: &Graph, id: NodeId, steps: &Range<usize>) -> Part {
        let node = graph.node(id);
        let share = |plane: usize| steps.start * (plane / self.len)..steps.end * (plane / self.len);
        let operands =
            self.readings.iter().map(|it| it.map_or(0..1, |it| share(it.plane))).collect();
        let shape = self
            .plane()
            .map_or(node.shape, |plane| narrowed(node.shape, plane, share(plane).len()));
        let mut part = Part { prim: node.prim, shape, operands, wanted: None };
        let scaled = |count: u32| (count as usize * steps.len() / self.len) as u32;
        let fewer = |mut rows: ReduceShape| {
            let plane = self.readings[0].expect("the operand is cut").plane;
            let size = match self.way {
                Way::Terms(_) => &mut rows.cols,
                _ if plane <= rows.inner as usize => &mut rows.inner,
                _ => &mut rows.outer,
            };
            *size = scaled(*size);
            rows
        };
        match (&mut part.prim, self.rule) {
            (_, Rule::Windows(axis)) => windows::narrow(graph, id, axis, steps, &mut part),
            (Prim::Reduce(Reduce { shape, .. }) | Prim::Scan(Scan(shape)), _) => {
                *shape = fewer(*shape)
            }
            (Prim::Standardise(it), _) => it.shape = fewer(it.shape),
            (Prim::Sort(it), _) => it.rows = scaled(it.rows),
            (Prim::Draw(it), _) => {
                let above = if it.is_flipped { self.len - steps.end } else { steps.start };
                it.origin[1] += above as u32 * (it.size[1] / self.len as u32);
                it.size[1] = scaled(it.size[1]);
            }
            (Prim::Attention(it), _) if self.readings[1].is_none() => {
                let size = graph.operands(id)[0].shape().last().copied().unwrap_or(1);
                *it = it.skipping((part.operands[0].start / size) as u32);
            }
            _ => {}
        }
        part
    }
}

fn of_result(graph: &Graph, id: NodeId, plane: usize) -> Option<Draft> {
    let (node, operands) = (graph.node(id), graph.operands(id));
    let numel = node.numel as usize;
    let last = |position: usize, back: usize| {
        operands[position].shape().iter().rev().nth(back).copied().unwrap_or(1)
    };
    // The result is a list of `items` with `each` element, and so are those operands that are `listed`.
    let by_items = |items: usize, each: usize, listed: &dyn Fn(usize) -> bool| {
        let len =
            (plane > each && plane.is_multiple_of(each) && items.is_multiple_of(plane / each))
                .then(|| plane / each)?;
        let planes = operands
            .iter()
            .enumerate()
            .map(|(at, it)| usize::from(listed(at)) * it.numel() / items * len);
        Some((len, planes.collect(), Rule::Even))
    };
    let in_items = |each: usize| by_items(numel / each, each, &|_| true);
    // Rows that lie side by side can be cut apart too.
    let by_rows = |rows: ReduceShape| {
        let abreast = (rows.inner as usize).is_multiple_of(plane);
        let planes = || operands.iter().map(|_| plane).collect();
        abreast
            .then(|| (plane, planes(), Rule::Even))
            .or_else(|| in_items(numel / rows.outer as usize))
    };
    // Each operand that is `listed` has the axis of `shape` that the planes start at.
    let by_axis =
        |shape: Shape, is_uneven: &dyn Fn(usize) -> bool, listed: &dyn Fn(usize) -> bool| {
            let (axis, len) = cut_axis(shape, plane).filter(|&(axis, len)| len == shape[axis])?;
            let own = |shape: Shape| shape[axis] * elements_after(shape, axis);
            let is_cut = |at: usize| listed(at) && operands[at].shape()[axis] > 1;
            let planes = (0..operands.len())
                .map(|at| if is_cut(at) { own(operands[at].shape()) } else { 0 });
            Some((
                len,
                planes.collect(),
                if is_uneven(axis) { Rule::Windows(axis) } else { Rule::Even },
            ))
        };
    let in_windows = |shape: Shape, listed: &dyn Fn(usize) -> bool| {
        let draft = by_axis(shape, &|_| true, listed)?;
        matches!(draft.2, Rule::Windows(axis) if windows::can_narrow(graph, id, axis))
            .then_some(draft)
    };
    let images = |[height, width]: [u32; 2]| {
        let mut shape = operands[0].shape();
        let rank = shape.len();
        shape[rank - 2..].copy_from_slice(&[height as usize, width as usize]);
        in_items(height as usize * width as usize).or_else(|| in_windows(shape, &|_| true))
    };
    match node.prim {
        Prim::Map(_) | Prim::Check(_) | Prim::WhereRows(_) => in_items(1),
        // A table cannot be copied into another shape.
        Prim::Gather(_) => by_axis(operands[0].shape(), &|_| false, &|_| true),
        Prim::Reduce(Reduce { shape, .. }) | Prim::Scan(Scan(shape)) => by_rows(shape),
        Prim::Standardise(it) => by_rows(it.shape),
        Prim::Fft(_) | Prim::Linalg(_) => {
            in_items(numel / (operands[0].numel() / last(0, 0) / last(0, 1)))
        }
        Prim::FusedMlp(_) => by_items(last(0, 1), numel / last(0, 1), &|at| at == 0),
        Prim::Matmul(it) => {
            let ([batch, m, k], n) =
                (it.left_sizes(operands[0].shape()), it.columns(operands[1].shape()));
            let is_plain = it.blocks.is_none();
            match plane {
                _ if k == 0 => None,
                _ if plane > m * n => by_items(batch, m * n, &|_| true).filter(|_| is_plain),
                _ if plane > n => by_items(batch * m, n, &|at| at == 0),
                _ => (is_plain && n.is_multiple_of(plane))
                    .then(|| (plane, [0, plane][..].into(), Rule::Even)),
            }
        }
        Prim::Conv(conv) => by_items(node.shape[0], numel / node.shape[0], &|at| at != 1)
            .or_else(|| in_windows(node.shape, &|at| at != 1 && !windows::reads_both_ends(conv))),
        Prim::Pool(pool) => images(pool.to),
        Prim::Resize(resize) => images(resize.to),
        Prim::Cat(Cat { axis }) => {
            let shape = Cat::shape(operands.iter().map(|it| it.shape()), axis.into());
            by_axis(shape, &|own| own == usize::from(axis), &|_| true)
        }
        Prim::Pad(pad) => {
            let mut shape = operands[0].shape();
            pad.sides().for_each(|(axis, [before, after])| shape[axis] += before + after);
            let is_padded = |own| pad.sides().any(|(axis, _)| axis == own);
            let draft = by_axis(shape, &is_padded, &|at| at == 0)?;
            if draft.2 == Rule::Even { Some(draft) } else { in_windows(shape, &|at| at == 0) }
        }
        Prim::Attention(_) => {
            let ([size, queries, heads], mask) =
                ([0, 1, 2].map(|back| last(0, back)), operands.get(3));
            let of_queries = || {
                let has_positions = mask.is_some_and(|&it| graph.dtype(it) == DType::I32);
                let planes = [queries * size, 0, 0, mask.map_or(0, |_| queries * last(3, 0))];
                (plane == queries * heads * size && !has_positions)
                    .then(|| (queries, planes[..].into(), Rule::Even))
            };
            in_items(queries * heads * size).or_else(of_queries)
        }
        Prim::AttentionGradient(it) => {
            let samples = operands[0].numel() / (last(0, 0) * last(0, 1) * last(0, 2));
            // The gradients of all keys come before those of all values.
            by_items(samples, numel / samples / (1 + usize::from(it.of_keys)), &|_| true)
        }
        Prim::Sort(_) => in_items(1).filter(|_| plane == numel),
        Prim::ResultOf(_) if matches!(graph.prim(operands[1].node), Prim::Sort(_)) => {
            in_items(numel / operands[1].numel()).filter(|_| plane == numel)
        }
        Prim::Draw(it) if plane == numel => {
            by_items(it.size[1] as usize, it.size[0] as usize, &|at| at > 0)
        }
        Prim::Empty(_) => in_items(1),
        Prim::Claim(_) if !is_of_an_input(graph, id) => in_items(1),
        // Each step of the region must lie in the same step of the memory.
        Prim::Write(Write::REGION) if !is_of_an_input(graph, id) => {
            planes_along(&operands[0].layout, plane).into_iter().find_map(|own| {
                let region = Along::of(&operands[0].layout, own, None)?;
                let (len, each) = (region.len(), plane / region.len());
                let lies_in = |at: usize| {
                    let reach = region.part(&(at * own / len..(at + 1) * own / len)).reach(plane);
                    reach.is_some_and(|it| it.start >= at * each && it.end <= (at + 1) * each)
                };
                (len * each == plane && lies_in(0) && lies_in(len - 1))
                    .then(|| (len, [own, own][..].into(), Rule::Even))
            })
        }
        _ => None,
    }
}

/// Whether a write or its claim changes a tensor from outside, which it had better do in place.
fn is_of_an_input(graph: &Graph, mut id: NodeId) -> bool {
    /// A longer chain of writes is not followed, and not cut.
    const MAX_CHAIN: usize = 64;
    for _ in 0..MAX_CHAIN {
        match graph.prim(id) {
            Prim::Write(_) | Prim::Claim(_) => id = graph.operands(id)[0].node,
            prim => return matches!(prim, Prim::Input(_)),
        }
    }
    true
}

fn of_terms(graph: &Graph, id: NodeId, plane: usize) -> Option<Draft> {
    let operands = graph.operands(id);
    let (terms, inner, second) = match graph.prim(id) {
        Prim::Reduce(Reduce { shape, .. }) => (shape.cols as usize, shape.inner as usize, 0),
        Prim::Matmul(it) if it.blocks.is_none() => {
            (it.left_sizes(operands[0].shape())[2], 1, plane * it.columns(operands[1].shape()))
        }
        _ => return None,
    };
    let fits = plane > inner && plane.is_multiple_of(inner) && terms.is_multiple_of(plane / inner);
    (fits && operands.iter().all(|it| it.numel() > 0))
        .then(|| (plane / inner, [plane, second][..].into(), Rule::Even))
}
