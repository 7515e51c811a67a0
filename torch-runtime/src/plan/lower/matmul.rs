//! Lowers a matrix product and its epilogue.

use std::fmt;

use torch_shaders::{
    Binding, Body, DType, Expr, Level, MatmulParams, Matvec, Operand, Packing, PartialsParams,
    Space, SplitParams, THREADS, Team, Unit, Width,
};

use super::tiling::{CORES, Tiling, is_small};
use super::{Builder, Context, LARGE_WORK, Place, Step};
use crate::error::Result;
use crate::graph::{Op, Walk};
use crate::plan::Trial;

/// Up to this many rows, a tile would be mostly empty.
const MATVEC_ROWS: u32 = 16;

pub(super) fn lower(cx: Context, sizes: MatmulParams) -> Result<Step> {
    if sizes.m <= MATVEC_ROWS {
        return matvec(cx, sizes);
    }
    let (tiling, trial) = choose(cx, sizes);
    let Tiling { tile, parts } = tiling;
    let width = if sizes.n.is_multiple_of(4) { Width::Quad } else { Width::Scalar };
    let mut builder = Builder::new(cx);
    let operands = [0, 1].map(|side| operand(cx, &mut builder, sizes, side));
    // Leaving out the check of `k` pays only in the tiles that are short of registers.
    let whole = (tile.unit == Unit::Subgroup || tile.size()[1] > 64)
        && !is_small(sizes)
        && sizes.k.is_multiple_of(tile.depth);
    let body = Body::Matmul { operands, tile, whole };
    let params = [sizes.words(), SplitParams { part_k: tiling.part_k(sizes) }.words()].concat();
    if parts == 1 {
        builder.add_program(cx.group, width);
        return Ok(Step {
            trial,
            ..builder.finish(body, params, tiling.workgroups(sizes))?.into()
        });
    }

    // Each part's sums go to scratch, and a second kernel adds them up and runs the epilogue.
    let binding = Binding { dtype: DType::F32, space: Space::Pages(1) };
    builder.start_program(cx.group, width);
    let sums = builder.push(Expr::Product, DType::F32, Level::Element);
    let scratch = builder.bind(Place::Scratch, binding);
    builder.store(scratch, sums, Level::Element);

    let mut second = Builder::new(cx);
    let scratch = second.bind(Place::Scratch, binding);
    second.add_program(cx.group, width);
    let count = sizes.batch * sizes.m * sizes.n;
    let launches = vec![
        builder.finish(body, params, tiling.workgroups(sizes))?,
        second.finish(
            Body::Partials(scratch),
            PartialsParams { count, parts }.words(),
            count.div_ceil(THREADS * width.elements()),
        )?,
    ];
    Ok(Step { launches, scratch_bytes: tiling.scratch_bytes(sizes), trial })
}

/// The tiling that was timed as the quickest, or is on trial, or else the best by estimate.
fn choose(cx: Context, sizes: MatmulParams) -> (Tiling, Option<Trial>) {
    let node = cx.trace.node(cx.group.anchor);
    let cooperative = cx.target.cooperative && node.dtype == DType::F16;
    let mut ranked = Tiling::ranked(sizes, cooperative, cx.target);
    // Scratch takes a binding, which either kernel of a split product may lack.
    let has_room = cx.pages() < cx.target.max_bindings;
    ranked.retain(|tiling| tiling.parts == 1 || has_room);
    cx.choices.pick(|| name(cx, sizes), &ranked)
}

fn matvec(cx: Context, sizes: MatmulParams) -> Result<Step> {
    let MatmulParams { batch, m, n, k } = sizes;
    let mut builder = Builder::new(cx);
    let (product, producer) = match cx.group.parts() {
        [product, producer] => (product, Some(producer)),
        _ => (cx.group, None),
    };
    builder.add_program(product, Width::Scalar);
    let prologue = producer.map(|producer| {
        let items = k.div_ceil(4 * THREADS);
        builder.keep_in_workgroup(cx.trace.node(product.anchor).operands[0].node, items * THREADS);
        builder.add_program(producer, Width::Quad);
        items
    });
    let [mut a, b] = [0, 1].map(|side| operand(cx, &mut builder, sizes, side));
    // Small work must not make the kernel depend on the alignment of rows that grow.
    let large = u64::from(n) * u64::from(k) >= LARGE_WORK.into();
    a.quads &= a.along_k && (large || producer.is_some() || (b.quads && b.along_k));
    a.along_k = true;

    let rows = if m == 1 { 1 } else { 4 };
    let teams = batch * m.div_ceil(rows) * n.div_ceil(4);
    let team = |lanes: u32| {
        if b.along_k { Team::adjacent(lanes) } else { Team::interleaved(lanes.min(THREADS / 2)) }
    };
    let sharing = |blocks: u32, fewer: u32| {
        // More lanes give more loads in flight, until there are threads enough without them.
        let lanes = k.div_ceil(4 * blocks).min((8 * CORES * THREADS).div_ceil(teams).max(8));
        Sharing { blocks, team: team((lanes / fewer).max(k >> 14)) }
    };
    // Three blocks a round where they divide `k` among a power of two of lanes.
    let thirds = large && k.is_multiple_of(12) && (k / 12).is_power_of_two();
    let variants = if thirds {
        [(3, 1), (6, 1), (3, 2), (2, 1), (1, 1)]
    } else {
        [(2, 1), (4, 1), (2, 2), (4, 2), (1, 1)]
    };
    let ranked = variants.map(|(blocks, fewer)| sharing(blocks, fewer));
    let (Sharing { blocks, team }, trial) =
        cx.choices.pick(|| name(cx, sizes), &ranked[..if large { 5 } else { 1 }]);
    let body = Body::Matvec(Matvec { operands: [a, b], rows, blocks, prologue });
    let launch =
        builder.finish(body, [sizes.words(), team.words()].concat(), team.workgroups(teams))?;
    Ok(Step { trial, ..launch.into() })
}

/// How a team shares out the sums of a product with few rows.
#[derive(Clone, Copy)]
struct Sharing {
    blocks: u32,
    team: Team,
}

impl fmt::Display for Sharing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lanes{}-blocks{}", self.team.lanes(), self.blocks)
    }
}

/// What tells apart products whose quickest variants may differ.
fn name(cx: Context, sizes: MatmulParams) -> String {
    let MatmulParams { batch, m, n, k } = sizes;
    let [a, b] = [0, 1].map(|side| match orientation(cx, sizes, side) {
        (true, true) => "K",
        (true, false) => "k",
        (false, true) => "L",
        (false, false) => "l",
    });
    let bits = bits(cx).map(|bits| format!("q{bits}")).unwrap_or_default();
    let (dtype, ops) = (cx.trace.node(cx.group.anchor).dtype, cx.group.nodes.len());
    format!("matmul-{dtype}{bits}-{batch}x{m}x{n}x{k}-{a}{b}-ops{ops}")
}

/// The size of the right matrix's codes, if it is packed.
fn bits(cx: Context) -> Option<u8> {
    if let Op::Matmul { bits, .. } = cx.trace.node(cx.group.anchor).op { bits } else { None }
}

/// A matrix's batch axes, its lines and its steps.
fn walks<'a>(cx: Context<'a>, side: usize) -> [&'a Walk; 3] {
    let walk = |at| cx.trace.geometry.walk(cx.group.anchor, side + at);
    [0, 2, 4].map(|at| walk(at).expect("a product has every walk"))
}

/// Whether a matrix lies along `k`, and whether it can be read in quads.
fn orientation(cx: Context, sizes: MatmulParams, side: usize) -> (bool, bool) {
    let [batch, line, step] = walks(cx, side);
    let (line_stride, k_stride) = (line.innermost_stride(), step.innermost_stride());
    let along_k = line_stride == 0 || (k_stride != 0 && k_stride < line_stride);
    let (len, near, far) =
        if along_k { (sizes.k, step, line) } else { ([sizes.m, sizes.n][side], line, step) };
    let aligned =
        batch.aligned && batch.axes().chain(far.axes()).all(|(_, stride)| stride % 4 == 0);
    (along_k, aligned && near.axes().eq([(len, 1)]))
}

fn operand(cx: Context, builder: &mut Builder, sizes: MatmulParams, side: usize) -> Operand {
    let id = cx.group.anchor;
    let sources = &cx.trace.node(id).operands;
    let (along_k, quads) = orientation(cx, sizes, side);
    let [batch, line, step] = [0, 2, 4].map(|at| builder.addresses(id, side + at));
    let packing = bits(cx)
        .filter(|_| side == 1)
        .map(|bits| Packing { bits, scales: builder.bind_node(sources[2].node) });
    Operand {
        binding: builder.bind_node(sources[side].node),
        batch,
        line,
        step,
        along_k,
        quads,
        packing,
    }
}
