//! Lowers a matrix product and its epilogue, choosing the kernel and tile by shape.

use torch_shaders::{Body, Level, MatmulParams, MatvecParams, Operand, THREADS, Team, Tile, Width};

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
    let params = MatvecParams(sizes, team).words();
    Ok(builder
        .finish(Body::Matvec { operands: [a, b], rows }, params, team.workgroups(teams))?
        .into())
}

fn operands(cx: Context, builder: &mut Builder, sizes: MatmulParams) -> [Operand; 2] {
    let MatmulParams { m, n, k, a_stride, a_k_stride, b_stride, b_k_stride, .. } = sizes;
    let id = cx.group.anchor;
    [(0, m, a_stride, a_k_stride), (1, n, b_stride, b_k_stride)].map(
        |(position, extent, stride, k_stride)| {
            let along_k = stride == 0 || (k_stride != 0 && k_stride < stride);
            let (len, step, across) =
                if along_k { (k, k_stride, stride) } else { (extent, stride, k_stride) };
            let starts_aligned = cx.trace.geometry.walk(id, position).is_some_and(|batch| {
                batch.aligned && batch.axes().all(|(_, stride)| stride % 4 == 0)
            });
            Operand {
                binding: builder.bind_node(cx.trace.node(id).operands[position].node),
                batch: builder.access(id, position, Level::Row),
                along_k,
                quads: step == 1 && len % 4 == 0 && across % 4 == 0 && starts_aligned,
            }
        },
    )
}
