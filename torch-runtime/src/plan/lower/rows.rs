//! Lowers a group that works row by row: reductions, with what comes before and after them.

use torch_shaders::{
    Access, Binding, Body, DType, Expr, Level, MapOp, Passes, ReduceOp, RowsParams, Space, THREADS,
    Width,
};

use super::{Builder, Context, LARGE_WORK, Launch, Place, Step};
use crate::error::Result;
use crate::graph::{Frame, Link, NodeId, Op};

/// The elements or quads of a row that a thread keeps in registers, unless the work is large.
const ITEMS: u32 = 4;
/// The most elements that it keeps there.
const REGISTERS: u32 = 32;

pub(super) fn lower(cx: Context, frame: Frame) -> Result<Step> {
    let anchor = cx.group.anchor;
    let Op::Reduce { op, split: true, .. } = cx.trace.node(anchor).op else {
        let mut builder = Builder::new(cx);
        builder.cols = (frame.inner == 1).then_some(frame.cols);
        builder.add_program(cx.group, width(frame));
        return Ok(launch(builder, frame, width(frame), 1)?.into());
    };

    // Teams reduce parts of each row into scratch, and a second kernel reduces those.
    let parts = frame.parts();
    let dtype = cx.trace.node(anchor).dtype;
    let exact = if dtype == DType::F16 { DType::F32 } else { dtype };
    let count = parts * frame.rows();
    let scratch_bytes = u64::from(count) * 4;
    let space = Space::Pages(cx.target.pages(count as usize, exact) as u8);
    let binding = Binding { dtype: exact, space };
    let members = |wanted: Level| {
        cx.group.members().filter(move |&(id, level)| level == wanted && id != anchor)
    };

    let mut first = Builder::new(cx);
    first.start_program(cx.group, width(frame));
    members(Level::Element).for_each(|(id, level)| first.add(id, level));
    let elements = first.operand(anchor, 0, Level::Element);
    let partial = first.push(Expr::Reduce(op, elements), exact, Level::Row);
    let scratch = first.bind(Place::Scratch, binding);
    first.store(scratch, partial, Level::Row);

    let mut second = Builder::new(cx);
    second.start_program(cx.group, Width::Scalar);
    let scratch = second.bind(Place::Scratch, binding);
    let partials = second.push(Expr::Load(scratch, Access::Flat), exact, Level::Element);
    let total = second.push(Expr::Reduce(op, partials), dtype, Level::Row);
    second.define(anchor, total, Level::Row);
    members(Level::Row).for_each(|(id, level)| second.add(id, level));

    let of_parts = Frame { outer: 1, cols: parts, inner: frame.rows() };
    let launches = vec![
        launch(first, frame, width(frame), parts)?,
        launch(second, of_parts, Width::Scalar, 1)?,
    ];
    Ok(Step { launches, scratch_bytes, trial: None })
}

/// Adds the steps of an [`Op::Standardise`], and gives the last.
pub(super) fn standardise(builder: &mut Builder, id: NodeId, frame: Frame, centred: bool) -> Expr {
    use Level::{Element, Row};
    let mut x = builder.operand(id, 0, Element);
    let args = [builder.push_args(&[(frame.cols as f32).to_bits()]), builder.patched_arg(id, 4)];
    let mut push = |expr, level| builder.push(expr, DType::F32, level);
    let [cols, eps] = args.map(|arg| push(Expr::Arg(arg), Row));
    if centred {
        let sum = push(Expr::Reduce(ReduceOp::Sum, x), Row);
        let mean = push(Expr::Apply(MapOp::Div, vec![sum, cols]), Row);
        x = push(Expr::Apply(MapOp::Sub, vec![x, mean]), Element);
    }
    let squares = push(Expr::Apply(MapOp::Mul, vec![x, x]), Element);
    let sum = push(Expr::Reduce(ReduceOp::Sum, squares), Row);
    let variance = push(Expr::Apply(MapOp::Div, vec![sum, cols]), Row);
    let raised = push(Expr::Apply(MapOp::Add, vec![variance, eps]), Row);
    let factor = push(Expr::Apply(MapOp::Rsqrt, vec![raised]), Row);
    Expr::Apply(MapOp::Mul, vec![x, factor])
}

/// The frame of a group whose reduction stayed in another kernel, read from a walk that spreads it.
pub(super) fn spread_frame(cx: Context) -> Frame {
    let inside = |id| {
        let spreads = |edge: &crate::graph::Edge| {
            matches!(edge.link, Link::Spread(_)) && cx.group.contains(edge.node)
        };
        cx.trace.geometry.walk(id, cx.trace.node(id).operands.iter().position(spreads)?)
    };
    let walk =
        cx.group.nodes.iter().find_map(|&id| inside(id)).expect("row values are reduced or spread");
    let mut frame = Frame { outer: 1, cols: 1, inner: 1 };
    for (size, stride) in walk.axes() {
        match stride {
            0 => frame.cols = size,
            _ if frame.cols == 1 => frame.outer = size,
            _ => frame.inner = size,
        }
    }
    frame
}

fn width(frame: Frame) -> Width {
    let quads =
        frame.inner == 1 && frame.cols.is_multiple_of(4) && frame.rows() * frame.cols >= LARGE_WORK;
    if quads { Width::Quad } else { Width::Scalar }
}

fn launch(builder: Builder, frame: Frame, width: Width, parts: u32) -> Result<Launch> {
    let Frame { cols, inner, .. } = frame;
    let team = frame.team(width.elements());
    let rounds = cols.div_ceil(THREADS * width.elements());
    let passes = match parts == 1 && inner == 1 {
        true if rounds <= ITEMS => Passes::InRegisters(ITEMS),
        true if rounds * width.elements() <= REGISTERS && frame.rows() * cols >= LARGE_WORK => {
            Passes::InRegisters(rounds.next_multiple_of(4 / width.elements()))
        }
        // Each round waits for memory once, so it takes as many items as keep the code short.
        _ => {
            Passes::Looped((64 / builder.len().next_power_of_two()).clamp(2, 16 / width.elements()))
        }
    };
    let part_cols = cols.div_ceil(parts).next_multiple_of(4);
    let params = RowsParams { rows: frame.rows(), cols, inner, parts, part_cols };
    builder.finish(
        Body::Rows(passes),
        [params.words(), team.words()].concat(),
        team.workgroups(frame.rows() * parts),
    )
}
