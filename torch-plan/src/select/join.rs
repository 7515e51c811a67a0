//! `cat` and `pad`, which have no kernels of their own.

use smallvec::SmallVec;
use torch_shaders::DType;

use crate::Shape;
use crate::graph::{Graph, Value};
use crate::ir::{Layout, NodeId};
use crate::prims::{Cat, Claim, Empty, Gather, Pad, PadMode, Stack, Write};

/// Parts of one shape are written by one kernel. Others are written one after another, each by the kernel that computes it.
pub(super) fn cat(graph: &mut Graph, parts: &[Value], axis: usize, dtype: DType) -> Value {
    let shape = Cat::shape(parts.iter().map(|part| part.shape()), axis);
    let regions = parts.iter().scan(0, |end, part| {
        let start = std::mem::replace(end, *end + part.shape()[axis]);
        Some(Layout::contiguous(shape).narrow(axis, start, part.shape()[axis]))
    });
    let mut memory = graph.push(Empty, dtype, shape, &[]);
    if are_one_kernel(graph, memory, parts) {
        let regions = regions.map(|region| memory.view(|_| region));
        let operands: SmallVec<[_; 8]> = regions.chain(parts.iter().copied()).collect();
        return graph.push(Stack, dtype, shape, &operands);
    }
    for (at, (region, &part)) in regions.zip(parts).enumerate() {
        if at > 0 {
            memory = graph.push(Claim { keep: true }, dtype, shape, &[memory]);
        }
        memory = graph.push(Write::REGION, dtype, shape, &[memory.view(|_| region), part]);
    }
    memory
}

fn are_one_kernel(graph: &Graph, memory: Value, parts: &[Value]) -> bool {
    // Of two products, one would have to be stored and then copied.
    let has_one_producer = || {
        let mut producers = parts.iter().filter_map(|&part| graph.producer_of(part));
        producers.next().is_none_or(|first| producers.all(|other| other == first))
    };
    graph.target.passes.fuse
        && (2..=Stack::MAX_PARTS).contains(&parts.len())
        && parts.iter().all(|part| part.shape() == parts[0].shape())
        && graph.spare_bindings(memory.node, parts) >= 0
        && has_one_producer()
}

pub(super) fn pad(graph: &mut Graph, id: NodeId, pad: Pad) -> Value {
    let (dtype, shape, mut padded) =
        (graph.node(id).dtype, graph.node(id).shape, graph.operands(id)[0]);
    if let PadMode::Zeros | PadMode::Number = pad.mode {
        let inside = |region: Layout, (axis, [before, _]): (usize, [usize; 2])| {
            region.narrow(axis, before, padded.shape()[axis])
        };
        let region = pad.sides().fold(Layout::contiguous(shape), inside);
        return filled_around(graph, [padded, graph.operands(id)[1]], shape, region);
    }
    for (axis, [before, _]) in pad.sides() {
        let (table, mut wider) = (graph.in_memory(padded), padded.shape());
        wider[axis] = shape[axis];
        let at = graph.positions(wider, axis, DType::I32).unrepeated();
        let index = graph.unpadded(at, pad.mode, before as u32, table.shape()[axis] as u32);
        let (region, picked) = table.layout.indexed(axis, wider);
        let gather = Gather { dim: axis as u8, axis: picked, is_checked: false };
        padded = graph.push(gather, dtype, wider, &[table.view(|_| region), index.expand(wider)]);
    }
    padded
}

/// A value of `shape` that has `inner` in `region`, and the number `filling` elsewhere.
pub(super) fn filled_around(
    graph: &mut Graph,
    [inner, filling]: [Value; 2],
    shape: Shape,
    region: Layout,
) -> Value {
    let dtype = graph.dtype(inner);
    let filled = graph.cast(filling.expand(shape), dtype);
    let memory = graph.push(Claim { keep: true }, dtype, shape, &[filled]);
    graph.push(Write::REGION, dtype, shape, &[memory.view(|_| region), inner])
}
