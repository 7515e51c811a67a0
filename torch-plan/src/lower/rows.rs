//! Lowers a group that works row by row: reductions, with what comes before and after them.

use torch_shaders::{Body, RowTraversal, RowsParams, THREADS, Width};

use super::{Builder, Context, LARGE_WORK, Launch, Step};
use crate::error::Result;
use crate::ir::{Edge, Link, ReduceShape};
use crate::prims::Op;

/// The elements or quads of a row that a thread keeps in registers, unless the work is large.
const ITEMS: u32 = 4;
/// The most elements that a thread keeps in registers.
const REGISTERS: u32 = 32;

/// Lowers a group whose rows each fit in one workgroup.
pub(crate) fn lower(cx: Context, shape: ReduceShape) -> Result<Step> {
    let mut builder = Builder::new(cx);
    builder.cols = (shape.inner == 1).then_some(shape.cols);
    builder.has_rows = true;
    // A norm's rows never grow, and a thread can keep a long one in its registers only as quads.
    let is_norm = matches!(cx.trace.node(cx.group.anchor).op, Op::Standardise(_));
    let width = if is_norm && shape.cols > ITEMS * THREADS { widest(shape) } else { width(shape) };
    builder.add_program(cx.group, width);
    Ok(launch(builder, shape, width, 1)?.into())
}

/// The shape of a reduction that stayed in another kernel, read from a view that spreads its result.
pub(super) fn spread_shape(cx: Context) -> ReduceShape {
    let inside = |id| {
        let spreads =
            |edge: &Edge| matches!(edge.link, Link::Spread(_)) && cx.group.contains(edge.node);
        cx.trace.strides(id, cx.trace.node(id).operands.iter().position(spreads)?).first()
    };
    let spread =
        cx.group.nodes.iter().find_map(|&id| inside(id)).expect("row values are reduced or spread");
    let mut shape = ReduceShape { outer: 1, cols: 1, inner: 1 };
    for (size, stride) in spread.axes() {
        match stride {
            0 => shape.cols = size,
            _ if shape.cols == 1 => shape.outer = size,
            _ => shape.inner = size,
        }
    }
    shape
}

pub(crate) fn width(shape: ReduceShape) -> Width {
    if shape.rows() * shape.cols >= LARGE_WORK { widest(shape) } else { Width::Scalar }
}

fn widest(shape: ReduceShape) -> Width {
    if shape.inner == 1 && shape.cols.is_multiple_of(4) { Width::Quad } else { Width::Scalar }
}

pub(crate) fn launch(
    builder: Builder,
    shape: ReduceShape,
    width: Width,
    parts: u32,
) -> Result<Launch> {
    let ReduceShape { cols, inner, .. } = shape;
    let team = shape.team(width.elements(), builder.cx.target.profile);
    let rounds = cols.div_ceil(THREADS * width.elements());
    let passes = match parts == 1 && inner == 1 {
        true if rounds <= ITEMS => RowTraversal::InRegisters(ITEMS),
        true if rounds * width.elements() <= REGISTERS && shape.rows() * cols >= LARGE_WORK => {
            RowTraversal::InRegisters(rounds.next_multiple_of(4 / width.elements()))
        }
        // Each round waits for memory once, so it takes as many items as keep the code short.
        _ => {
            // Each item costs its addresses even past the end of a short row, such as the corners of a grid.
            let is_large = shape.rows() * cols >= LARGE_WORK;
            let share = if is_large { cols.div_ceil(team.lanes() * width.elements()) } else { 16 };
            let items =
                (64 / builder.len().next_power_of_two()).min(share.next_power_of_two().max(4));
            RowTraversal::Looped(items.clamp(2, 16 / width.elements()))
        }
    };
    let part_cols = cols.div_ceil(parts).next_multiple_of(4);
    let params = RowsParams { rows: shape.rows(), cols, inner, parts, part_cols };
    let launch = builder.finish(
        Body::Rows(passes),
        [params.words(), team.words()].concat(),
        team.workgroups(shape.rows() * parts),
    )?;
    Ok(if parts == 1 { launch.in_bands(shape.rows(), THREADS / team.lanes(), 1) } else { launch })
}
