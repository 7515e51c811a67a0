//! Pooling in large windows, where a team of threads for each window does better than one thread.

use torch_shaders::{DType, MapOp, ReduceOp};

use super::join::filled_around;
use crate::graph::{Graph, Value};
use crate::ir::{Layout, NodeId, ReduceShape};
use crate::prims::{Iota, Pool, Pooling, Reduce};
use crate::{Shape, product};

/// Windows of up to this many taps can be timed both ways.
const TIMED_TAPS: usize = 1024;

/// A reduction over a view of the padded planes that has each tap of each window.
pub(super) fn reduced(graph: &mut Graph, id: NodeId, pool: Pool) -> Option<Value> {
    let (x, taps) = (graph.operands(id)[0], pool.taps());
    let [ref planes @ .., height, width] = x.shape()[..] else { return None };
    let (planes, sides) = (product(planes.iter().copied()), [height, width]);
    let [size, stride, padding, dilation, to] =
        [pool.size, pool.stride, pool.padding, pool.dilation, pool.to]
            .map(|pair| pair.map(|it| it as usize));
    let [tall, wide] = [0, 1].map(|axis| {
        let reached = (to[axis] - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + 1;
        reached.max(padding[axis] + sides[axis])
    });
    let fits = |sizes: &[usize]| product(sizes.iter().copied()) <= i32::MAX as usize;
    if pool.pooling == Pooling::Spread
        || pool.is_small()
        || !(fits(&[planes, tall, wide]) && fits(&[planes, taps, to[0], to[1]]))
    {
        return None;
    }
    let name = || format!("pool-{planes}x{height}x{width}-{taps}-{}x{}", to[0], to[1]);
    if taps <= TIMED_TAPS && graph.choose(name, &["teams", "threads"]) == "threads" {
        return None;
    }

    let (mut x, shape) =
        (graph.reshape(x, [planes, height, width]), Shape::from([planes, tall, wide]));
    if shape != x.shape() {
        let filling = graph.float(if pool.pooling == Pooling::Sum { 0.0 } else { -f32::INFINITY });
        let inside = Layout::contiguous(shape).narrow(1, padding[0], height);
        x = filled_around(graph, [x, filling], shape, inside.narrow(2, padding[1], width));
    }
    let windows = x.view(|mut layout| {
        for axis in 0..2 {
            let step = layout.strides[1 + axis];
            layout = layout.insert(3 + axis, to[axis]);
            layout.strides[3 + axis] = step.wrapping_mul(stride[axis] as u32);
            layout.shape[1 + axis] = size[axis];
            layout.strides[1 + axis] = step.wrapping_mul(dilation[axis] as u32);
        }
        layout
    });
    let [outer, cols, inner] = [planes, taps, to[0] * to[1]].map(|size| size as u32);
    let over_taps = |graph: &mut Graph, op, dtype, values| {
        let reduce = Reduce { op, shape: ReduceShape { outer, cols, inner } };
        graph.push(reduce, dtype, [planes, 1, 1, to[0], to[1]], &[values])
    };
    let op = if pool.pooling == Pooling::Sum { ReduceOp::Sum } else { ReduceOp::Max };
    let combined = over_taps(graph, op, DType::F32, windows);
    if pool.pooling != Pooling::ArgMax {
        return Some(combined);
    }

    // The winner has the highest rank. A NaN's is its tap, and that of another largest value is negative.
    let tap = graph.push(Iota, DType::I32, [size[0], size[1], 1, 1], &[]);
    let (before, lowest) = (graph.map(MapOp::Not, &[tap]), graph.constant(1 << 31, DType::I32));
    let is_largest = graph.map(MapOp::Eq, &[windows, combined]);
    let rank = graph.map(MapOp::Where, &[is_largest, before, lowest]);
    let is_nan = graph.map_to(MapOp::IsNan, DType::Bool, &[windows]);
    let rank = graph.map(MapOp::Where, &[is_nan, tap, rank]);
    let highest = over_taps(graph, ReduceOp::Max, DType::I32, rank);
    let flipped = graph.map(MapOp::Not, &[highest]);
    Some(graph.map(MapOp::Maximum, &[highest, flipped]))
}
