//! Cuts along an axis on which a result's positions are not its operand's: those of convolutions, pooling, resizing, `pad` and
//! `cat`. A strip reads a *halo* beyond its own rows, and has padding only where it meets a true edge.

use std::ops::Range;

use super::cut::Part;
use crate::graph::{Graph, elements_after};
use crate::ir::NodeId;
use crate::prims::{Conv, Map, Pad, PadMode, Pool, Pooling, Prim};

/// Whether a convolution's first strip needs its last rows.
pub(super) fn reads_both_ends(conv: Conv) -> bool {
    conv.border == PadMode::Circular
}

/// Which of an image's two sides an axis of the first operand is.
fn side(graph: &Graph, id: NodeId, axis: usize) -> Option<usize> {
    (axis + 2).checked_sub(graph.operands(id)[0].shape().len())
}

/// The positions that a window covers.
fn reach(taps: usize, dilation: u32) -> i64 {
    (taps as i64 - 1) * i64::from(dilation) + 1
}

pub(super) fn can_narrow(graph: &Graph, id: NodeId, axis: usize) -> bool {
    match (graph.prim(id), side(graph, id, axis)) {
        // Otherwise a strip could lie wholly in the padding.
        (Prim::Conv(conv), Some(side)) => {
            let reach = reach(graph.operands(id)[1].shape()[axis], conv.dilation[side]);
            i64::from(conv.padding[side].max(conv.end_padding[side])) < reach
        }
        (Prim::Pool(pool), Some(side)) => {
            i64::from(pool.padding[side]) < reach(pool.size[side] as usize, pool.dilation[side])
        }
        (Prim::Resize(resize), Some(_)) => !resize.is_adjoint,
        (Prim::Pad(pad), _) => pad.mode != PadMode::Circular,
        _ => false,
    }
}

/// Makes `part` give the positions `rows` of `axis`.
pub(super) fn narrow(graph: &Graph, id: NodeId, axis: usize, rows: &Range<usize>, part: &mut Part) {
    let (operands, side) = (graph.operands(id), side(graph, id, axis).unwrap_or(0));
    let (size, wanted) = (operands[0].shape()[axis] as i64, rows.start as i64..rows.end as i64);
    let mut read = |position: usize, rows: Range<i64>| {
        let inner = elements_after(operands[position].shape(), axis);
        part.operands[position] = rows.start as usize * inner..rows.end as usize * inner;
    };
    match &mut part.prim {
        Prim::Conv(conv) => {
            let size = size << conv.growth[0][side];
            let needed = convolution(conv, side, operands[1].shape()[axis], size, wanted);
            for (position, growth) in (0..operands.len()).filter(|&at| at != 1).zip(conv.growth) {
                read(position, needed.start >> growth[side]..needed.end >> growth[side]);
            }
        }
        Prim::Pool(pool) => {
            let needed = pooling(pool, side, size, wanted);
            (0..operands.len()).for_each(|position| read(position, needed.clone()));
        }
        Prim::Resize(resize) => {
            let needed = resize.sources(side, rows, size as usize);
            (resize.skipped[0][side], resize.skipped[1][side]) =
                (rows.start as u32, needed.start as u32);
            resize.to[side] = rows.len() as u32;
            read(0, needed.start as i64..needed.end as i64);
        }
        Prim::Pad(pad) => {
            let (needed, covered) = padding(pad, axis, size, wanted);
            part.shape = operands[0].shape();
            part.shape[axis] = (needed.end - needed.start) as usize;
            pad.sides().for_each(|(axis, [before, after])| part.shape[axis] += before + after);
            read(0, needed);
            let first = rows.start - covered as usize;
            part.wanted =
                (part.shape[axis] > rows.len()).then(|| (axis, first..first + rows.len()));
            if pad.sides().next().is_none() {
                part.prim = Map(torch_shaders::MapOp::Cast).into();
                part.operands[1..].fill(0..0);
            }
        }
        _ => {
            let mut start = 0;
            for (position, operand) in operands.iter().enumerate() {
                let len = operand.shape()[axis] as i64;
                read(
                    position,
                    (wanted.start - start).clamp(0, len)..(wanted.end - start).clamp(0, len),
                );
                start += len;
            }
        }
    }
}

/// The real positions that show those of `shown`, some of which may lie in padding. There is at least one.
fn real(shown: &Range<i64>, size: i64, border: PadMode) -> Range<i64> {
    let start = shown.start.clamp(0, size - 1);
    let end = shown.end.clamp(start + 1, size);
    match border {
        PadMode::Circular => 0..size,
        PadMode::Reflect => {
            start.min(2 * size - 1 - shown.end).max(0)..end.max(1 - shown.start).min(size)
        }
        PadMode::Zeros | PadMode::Number | PadMode::Replicate => start..end,
    }
}

/// Each of these changes its primitive to give `wanted`, and returns the positions that it then reads.
fn convolution(
    conv: &mut Conv,
    side: usize,
    taps: usize,
    size: i64,
    wanted: Range<i64>,
) -> Range<i64> {
    let (phases, cropped) =
        (i64::from(conv.interleave.steps[side]), i64::from(conv.interleave.crop[0][side]));
    let [first, last] = [wanted.start, wanted.end - 1].map(|at| at + cropped);
    conv.interleave.crop[0][side] = (first % phases) as u8;
    conv.interleave.crop[1][side] = (phases - 1 - last % phases) as u8;

    let [start, end] = [first, last]
        .map(|at| at / phases * i64::from(conv.stride[side]) - i64::from(conv.padding[side]));
    let shown = start..end + reach(taps, conv.dilation[side]);
    // A pixel that is repeated is read with all of its copies.
    let grain = 1 << conv.growth.iter().map(|it| it[side]).max().unwrap_or(0);
    let needed = real(&shown, size, conv.border);
    let needed = needed.start / grain * grain..(needed.end + grain - 1) / grain * grain;
    conv.padding[side] = (needed.start - shown.start) as u32;
    conv.end_padding[side] = (shown.end - needed.end) as u32;
    needed
}

fn pooling(pool: &mut Pool, side: usize, size: i64, wanted: Range<i64>) -> Range<i64> {
    let (stride, padding) = (i64::from(pool.stride[side]), i64::from(pool.padding[side]));
    let reach = reach(pool.size[side] as usize, pool.dilation[side]);
    pool.to[side] = (wanted.end - wanted.start) as u32;
    if pool.pooling == Pooling::Spread {
        let windows =
            (wanted.start + padding - reach + 1) / stride..(wanted.end - 1 + padding) / stride + 1;
        let needed = real(&windows, size, PadMode::Zeros);
        pool.padding[side] = (padding + wanted.start - needed.start * stride) as u32;
        return needed;
    }
    let shown = wanted.start * stride - padding..(wanted.end - 1) * stride - padding + reach;
    let needed = real(&shown, size, PadMode::Zeros);
    pool.padding[side] = (needed.start - shown.start) as u32;
    needed
}

/// This also returns the first position that the node then gives, which may come before those that are wanted.
fn padding(pad: &mut Pad, axis: usize, size: i64, wanted: Range<i64>) -> (Range<i64>, i64) {
    let counts = &mut pad.counts[usize::from(pad.last) - axis];
    let before = i64::from(counts[0]);
    let shown = wanted.start - before..wanted.end - before;
    let needed = real(&shown, size, pad.mode);
    *counts = [needed.start - shown.start, shown.end - needed.end].map(|it| it.max(0) as u32);
    (needed.clone(), before + needed.start - i64::from(counts[0]))
}
