//! Weights in blocks, unpacked by elementwise work. `matmul/blocks.wgsl` does the same inside a product.

use torch_shaders::{Blocks, Coding, DType, MapOp};

use super::join::cat;
use crate::graph::{Graph, Value};
use crate::ir::{Layout, NodeId};

/// A product on a device that cannot bind every plane to one kernel. The weight is unpacked in strips.
pub(super) fn product(graph: &mut Graph, id: NodeId, blocks: Blocks) -> Option<Value> {
    const STRIP_ELEMENTS: usize = 1 << 22;
    let mut planes = graph.operands_of(id);
    if planes.len() < graph.target.max_bindings as usize {
        return None;
    }
    let (rows, [inputs, outputs]) = (planes.remove(0), [0, 1].map(|axis| planes[0].shape()[axis]));
    let words = [outputs, inputs * usize::from(blocks.bits) / 32];
    planes[0] = graph.pin_offset(planes[0]).view(|_| Layout::contiguous(words.into()));
    let step = (STRIP_ELEMENTS / inputs).max(1);
    let strip = |first: usize| {
        let planes: Vec<_> =
            planes.iter().map(|it| it.narrow(0, first, step.min(outputs - first))).collect();
        let weight = dequantize(graph, &planes, blocks);
        graph.matmul(rows, weight.transpose(0, 1))
    };
    let strips: Vec<_> = (0..outputs).step_by(step).map(strip).collect();
    Some(cat(graph, &strips, 1, graph.node(id).dtype))
}

/// The `F32` matrix that `planes` stand for. The planes are the operands of a [`Dequantize`](crate::prims::Dequantize).
pub(super) fn dequantize(graph: &mut Graph, planes: &[Value], blocks: Blocks) -> Value {
    let Blocks { bits, high_bits, coding, has_subscales, .. } = blocks;
    let (words, scales, mut others) = (planes[0], planes[1], planes[2..].iter().copied());
    let [zero_points, high, subscales] =
        [coding == Coding::ZeroPoint, high_bits > 0, has_subscales]
            .map(|has| has.then(|| others.next()).flatten());

    let mut codes = fields(graph, words, bits);
    if let Some(high) = high {
        let high = fields(graph, high, high_bits);
        let high = graph.map_with(MapOp::ShiftLeft, high, bits);
        codes = graph.map(MapOp::Or, &[codes, high]);
    }
    let codes = if coding == Coding::Levels { levels(graph, codes) } else { codes };
    let mut steps = graph.cast(codes, DType::F32);
    if let Some(zero_points) = zero_points {
        let zero_points = spread(graph, zero_points, steps);
        steps = graph.map(MapOp::Sub, &[steps, zero_points]);
    } else if coding == Coding::Centred {
        steps = graph.map_with(MapOp::Sub, steps, blocks.middle());
    }

    let subscales = subscales.map(|words| {
        let own = fields(graph, words, if (coding, bits) == (Coding::Offset, 2) { 4 } else { 8 });
        if coding == Coding::Offset { own } else { signed(graph, own) }
    });
    // With offsets, each scale is followed by one.
    let factor = |graph: &mut Graph, which: usize| {
        let own = |it: Value| match coding {
            Coding::Offset => it.view(|it| it.narrow(1, which, it.shape[1] - 1).step(1, 2)),
            _ => it,
        };
        let scale = spread(graph, own(scales), steps);
        let subscale = subscales.map(|it| spread(graph, own(it), steps));
        subscale.map_or(scale, |subscale| graph.map(MapOp::Mul, &[scale, subscale]))
    };
    let scale = factor(graph, 0);
    let values = graph.map(MapOp::Mul, &[steps, scale]);
    if coding != Coding::Offset {
        return values;
    }
    let offset = factor(graph, 1);
    graph.map(MapOp::Add, &[values, offset])
}

/// Cuts each word of a matrix into fields of this many bits.
fn fields(graph: &mut Graph, words: Value, bits: u8) -> Value {
    let each = words.view(|it| it.insert(2, 32 / usize::from(bits)));
    let places = graph.positions(each.shape(), 2, DType::U32);
    let shifts = graph.map_with(MapOp::Mul, places, bits);
    let shifted = graph.map(MapOp::ShiftRight, &[each, shifts]);
    let fields = graph.map_with(MapOp::And, shifted, (1u32 << bits) - 1);
    graph.reshape(fields, [each.shape()[0], each.shape()[1] * each.shape()[2]])
}

/// Bytes in two's complement, as `I32`.
fn signed(graph: &mut Graph, bytes: Value) -> Value {
    let raised = graph.map_with(MapOp::Xor, bytes, 128);
    let raised = graph.cast(raised, DType::I32);
    graph.map_with(MapOp::Sub, raised, 128)
}

/// Looks each code up among the sixteen levels, which fill four words.
fn levels(graph: &mut Graph, codes: Value) -> Value {
    let [mut word, later @ ..] = [0, 4, 8, 12].map(|first| {
        let bytes = std::array::from_fn(|at| Blocks::LEVELS[first + at].cast_unsigned());
        graph.constant(u32::from_le_bytes(bytes), DType::U32)
    });
    for (first, next) in [4, 8, 12].into_iter().zip(later) {
        let is_earlier = graph.map_with(MapOp::Lt, codes, first);
        word = graph.map(MapOp::Where, &[is_earlier, word, next]);
    }
    let place = graph.map_with(MapOp::And, codes, 3);
    let shift = graph.map_with(MapOp::Mul, place, 8);
    let shifted = graph.map(MapOp::ShiftRight, &[word, shift]);
    let byte = graph.map_with(MapOp::And, shifted, 255);
    signed(graph, byte)
}

/// An `F32` for each of `codes`, from a number for each of its blocks.
fn spread(graph: &mut Graph, each: Value, codes: Value) -> Value {
    let length = codes.shape()[1] / each.shape()[1];
    let numbers = graph.cast(each.view(|it| it.insert(2, length)), DType::F32);
    graph.reshape(numbers, codes.shape())
}
