//! Elementwise work and reductions index through a `pad` or a `cat`, which is then never stored.
//!
//! ```text
//! p = pad(x, 1);  p[:-2] + p[2:]      becomes      x[i - 1] + x[i + 1], with 0 past an edge
//! cat(a, b).sum()                     becomes      where(i < len(a), a[i], b[i - len(a)]).sum()
//! ```

use smallvec::SmallVec;
use torch_shaders::{DType, MapOp};

use crate::Shape;
use crate::graph::{Graph, Value};
use crate::ir::{Axis, Layout, NodeId};
use crate::prims::{Cat, Gather, Iota, Pad, PadMode, Prim};

/// Each reader works out its own addresses. With more than this many, that takes longer than a copy does.
const MAX_READERS: u32 = 5;
/// Up to this size, dispatches cost more than the addresses of a 3×3 stencil.
const SMALL: (u32, u32) = (1 << 18, 9);
const MAX_PARTS: usize = 4;

pub(super) fn apply(graph: &mut Graph) {
    if !graph.order().iter().any(|&id| costs_a_copy(graph, id)) {
        return;
    }
    let is_reader = |prim| matches!(prim, Prim::Map(_) | Prim::Reduce(_));
    let mut readers = vec![0; graph.len()];
    for &id in graph.order().iter().filter(|&&id| is_reader(graph.prim(id))) {
        for &operand in graph.operands(id) {
            readers[operand.node as usize] += u32::from(can_index(graph, operand));
        }
    }
    let is_unstored = |graph: &Graph, id: NodeId| {
        let most = if graph.node(id).numel <= SMALL.0 { SMALL.1 } else { MAX_READERS };
        readers.get(id as usize).is_some_and(|&count| count == graph.uses(id) && count <= most)
    };
    graph.visit(|graph, id| {
        for position in 0..graph.operands(id).len() {
            let operand = graph.operands(id)[position];
            if is_reader(graph.prim(id)) && is_unstored(graph, operand.node) {
                let view = in_own_shape(graph, operand);
                let elements = match graph.prim(view.node) {
                    Prim::Pad(pad) => padded(graph, view, pad),
                    Prim::Cat(cat) => joined(graph, view, cat),
                    _ => unreachable!("only those have readers"),
                };
                let elements = graph.reshape(elements, operand.shape());
                graph.set_operand(id, position, elements);
            }
        }
    });
}

/// Whether a node is a `pad`, or a `cat` of parts that are stored anyway. Any other part is written straight into its place.
#[inline]
fn costs_a_copy(graph: &Graph, id: NodeId) -> bool {
    let is_stored = |part: &Value| matches!(graph.prim(part.node), Prim::Input(_)) || graph.uses(part.node) > 1;
    match graph.node(id).prim {
        Prim::Pad(_) => true,
        Prim::Cat(_) => graph.operands(id).len() <= MAX_PARTS && graph.operands(id).iter().all(is_stored),
        _ => false,
    }
}

/// Whether a value views such a node in a way that strides can follow to its sources.
fn can_index(graph: &Graph, value: Value) -> bool {
    let (node, operands) = (graph.node(value.node), graph.operands(value.node));
    let (axes, sources): (SmallVec<[_; 4]>, _) = match node.prim {
        Prim::Pad(pad) => (pad.sides().map(|(axis, _)| axis).collect(), &operands[..1]),
        Prim::Cat(Cat { axis }) if costs_a_copy(graph, value.node) => (SmallVec::from_slice(&[axis.into()]), operands),
        _ => return false,
    };
    let view = in_own_shape(graph, value).layout;
    let can_follow = |inner: Layout| view.through(&inner).is_some();
    let is_readable = |&source: &Value| {
        !graph.prim(source.node).is_virtual()
            && graph.dtype(source) == node.dtype
            && axes.iter().all(|&axis| source.layout.strides[axis].cast_signed() >= 0)
            && can_follow(spread(source.layout, &axes, node.shape))
    };
    !view.shape.is_empty()
        && view.distinct() == value.numel()
        && sources.iter().all(is_readable)
        && axes.iter().all(|&axis| can_follow(numbering(node.shape, axis)))
}

/// A whole value may have been reshaped, and strides could not follow that.
fn in_own_shape(graph: &Graph, value: Value) -> Value {
    let shape = graph.node(value.node).shape;
    if graph.is_whole(value) { value.view(|_| Layout::contiguous(shape)) } else { value }
}

/// The position 0 of `source` along each of `axes`, spread over `shape`.
fn spread(mut source: Layout, axes: &[usize], shape: Shape) -> Layout {
    source.shape = shape;
    axes.iter().for_each(|&axis| source.strides[axis] = 0);
    source
}

/// The layout whose addresses are the positions along `axis`.
fn numbering(shape: Shape, axis: usize) -> Layout {
    let mut layout = Layout::repeated(shape);
    layout.strides[axis] = 1;
    layout
}

/// The position of each element of `view` along an axis of its node.
fn positions(graph: &mut Graph, view: Value, axis: usize) -> Value {
    let (shape, view) = (graph.node(view.node).shape, graph.pin_offset(view));
    let layout = view.layout.through(&numbering(shape, axis)).expect("strides can follow it");
    graph.push(Iota, DType::I32, [shape[axis]], &[]).view(|_| layout)
}

/// The elements of `source` that `view` shows, with `index` in place of their positions along `axes`.
fn gathered(
    graph: &mut Graph,
    [view, source, index]: [Value; 3],
    axes: &[usize],
    axis: Axis,
) -> Value {
    let table = spread(source.layout, axes, graph.node(view.node).shape);
    let table = source.view(|_| view.layout.through(&table).expect("strides can follow it"));
    let gather = Gather { dim: 0, axis, is_checked: false };
    graph.push(gather, graph.dtype(view), view.shape(), &[table, index])
}

fn padded(graph: &mut Graph, view: Value, pad: Pad) -> Value {
    let source = graph.operands(view.node)[0];
    let (mut distances, mut insides, mut span) = (Vec::new(), Vec::new(), 1);
    for (axis, [before, _]) in pad.sides() {
        let (size, stride) = (source.shape()[axis] as u32, source.layout.strides[axis]);
        let at = positions(graph, view, axis);
        let at = graph.unpadded(at, pad.mode, before as u32, size);
        if let PadMode::Zeros | PadMode::Number = pad.mode {
            // A negative position is a large one without its sign.
            let unsigned = graph.cast(at, DType::U32);
            insides.push(graph.map_with(MapOp::Lt, unsigned, size));
        }
        distances.push(graph.map_with(MapOp::Mul, at, stride));
        span += (size - 1) * stride;
    }
    let distance = distances.into_iter().reduce(|a, b| graph.map(MapOp::Add, &[a, b]));
    let axes: Vec<_> = pad.sides().map(|(axis, _)| axis).collect();
    let operands = [view, source, distance.expect("an axis is padded")];
    let elements = gathered(graph, operands, &axes, Axis { size: span, stride: 1 });
    match insides.into_iter().reduce(|a, b| graph.map(MapOp::And, &[a, b])) {
        Some(is_inside) => {
            let filling = graph.operands(view.node)[1].view(|it| it.only(0..0));
            graph.map_to(MapOp::Where, graph.dtype(view), &[is_inside, elements, filling])
        }
        None => elements,
    }
}

fn joined(graph: &mut Graph, view: Value, Cat { axis }: Cat) -> Value {
    let (axis, mut start, mut all) = (usize::from(axis), 0, None);
    let at = positions(graph, view, axis);
    let at = graph.copy(at);
    for part in graph.operands_of(view.node) {
        let own = Axis { size: part.shape()[axis] as u32, stride: part.layout.strides[axis] };
        let index = graph.map_with(MapOp::Sub, at, start);
        let elements = gathered(graph, [view, part, index], &[axis], own);
        all = Some(all.map_or(elements, |earlier| {
            let is_earlier = graph.map_with(MapOp::Lt, index, 0);
            graph.map_to(MapOp::Where, graph.dtype(view), &[is_earlier, earlier, elements])
        }));
        start += own.size;
    }
    all.expect("a cat has parts")
}
