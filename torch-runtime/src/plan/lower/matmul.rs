//! Lowers a matrix product and its epilogue, choosing the kernel and tile by shape.

use torch_shaders::{Body, Level, MatmulParams, Operand, THREADS, Team, Tile, Width};

use super::{Builder, Context, Step};
use crate::error::Result;

/// Up to this many rows, a tile would be mostly empty.
const MATVEC_ROWS: u32 = 16;

/// The workgroups that keep a large GPU busy.
const BUSY_GRID: u32 = 120;

/// From the most arithmetic per byte loaded to the most workgroups.
const TILES: [Tile; 4] = [
    Tile { threads: [16, 16], blocks: [2, 2], depth: 32 },
    Tile { threads: [8, 16], blocks: [2, 1], depth: 32 },
    // For devices with only 16 KiB of workgroup memory.
    Tile { threads: [8, 8], blocks: [2, 2], depth: 16 },
    Tile { threads: [8, 8], blocks: [1, 1], depth: 32 },
];

pub(super) fn lower(cx: Context, sizes: MatmulParams) -> Result<Step> {
    let MatmulParams { batch, m, n, .. } = sizes;
    if m <= MATVEC_ROWS {
        return matvec(cx, sizes);
    }
    let workgroups = |tile: &Tile| batch * m.div_ceil(tile.size()[0]) * n.div_ceil(tile.size()[1]);
    let suits = |tile: &&Tile| {
        let [rows, cols] = tile.size();
        tile.workgroup_bytes() <= cx.target.workgroup_bytes
            && workgroups(tile) >= BUSY_GRID
            && 2 * m > rows
            && 2 * n > cols
    };
    let tile = *TILES.iter().find(suits).unwrap_or(&TILES[TILES.len() - 1]);

    let mut builder =
        Builder::new(cx, if n.is_multiple_of(4) { Width::Quad } else { Width::Scalar });
    let operands = operands(cx, &mut builder, sizes);
    builder.add_all();
    Ok(builder.finish(Body::Matmul { operands, tile }, sizes.words(), workgroups(&tile))?.into())
}

fn matvec(cx: Context, sizes: MatmulParams) -> Result<Step> {
    let MatmulParams { batch, m, n, k, .. } = sizes;
    let mut builder = Builder::new(cx, Width::Scalar);
    let [mut a, b] = operands(cx, &mut builder, sizes);
    // The small matrix must not make the kernel depend on the alignment of a `k` that grows.
    a.quads &= b.quads && b.along_k;
    builder.add_all();

    let rows = if m == 1 { 1 } else { 4 };
    let teams = batch * m.div_ceil(rows) * n.div_ceil(4);
    // More lanes give more loads in flight, until there are threads enough without them.
    let lanes = k.div_ceil(8).min((8 * BUSY_GRID * THREADS).div_ceil(teams).max(8)).max(k >> 14);
    let team =
        if b.along_k { Team::adjacent(lanes) } else { Team::interleaved(lanes.min(THREADS / 2)) };
    let params = [sizes.words(), team.words()].concat();
    Ok(builder
        .finish(Body::Matvec { operands: [a, b], rows }, params, team.workgroups(teams))?
        .into())
}

fn operands(cx: Context, builder: &mut Builder, sizes: MatmulParams) -> [Operand; 2] {
    let id = cx.group.anchor;
    [(0, sizes.m), (1, sizes.n)].map(|(position, extent)| {
        let positions = [position, position + 2, position + 4];
        let [batch, line, step] =
            positions.map(|at| cx.trace.geometry.walk(id, at).expect("a product has every walk"));
        let (line_stride, k_stride) = (line.innermost_stride(), step.innermost_stride());
        let along_k = line_stride == 0 || (k_stride != 0 && k_stride < line_stride);
        let (len, near, far) = if along_k { (sizes.k, step, line) } else { (extent, line, step) };
        let aligned =
            batch.aligned && batch.axes().chain(far.axes()).all(|(_, stride)| stride % 4 == 0);
        let [batch, line, step] = positions.map(|at| builder.access(id, at, Level::Row));
        let binding = builder.bind_node(cx.trace.node(id).operands[position].node);
        Operand {
            binding,
            batch,
            line,
            step,
            along_k,
            quads: aligned && len % 4 == 0 && near.axes().eq([(len, 1)]),
        }
    })
}
