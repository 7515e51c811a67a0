//! Lowers a tiled matrix product and its epilogue.

use torch_shaders::{
    Binding, Body, DType, Expr, Level, MatmulParams, OperandWork, PartialsParams, Space,
    SplitParams, THREADS, Unit, Width,
};

use super::Gemm;
use super::tiling::{Tiling, is_small};
use crate::error::Result;
use crate::lower::{Builder, Context, Place, Share, Step};
use crate::{FastPaths, Profile, Target, Trial};

pub(super) fn lower(gemm: &Gemm, cx: Context) -> Result<Step> {
    let sizes = gemm.sizes;
    let (tiling, trial) = choose(gemm, cx);
    let Tiling { tile, parts } = tiling;
    let width = if sizes.n.is_multiple_of(4) { Width::Quad } else { Width::Scalar };
    let mut builder = Builder::new(cx);
    builder.takes_tiles(FastPaths::NONE);
    let longest_run = if tile.unit == Unit::Subgroup && !is_small(sizes) { 8 } else { 4 };
    let mut operands = [0, 1].map(|side| gemm.operand(&mut builder, side, longest_run));
    // Codes are fetched in packets, if a stage's packets divide evenly among the threads.
    if let Some(packet) =
        gemm.right_packet().filter(|_| operands[1].packing.is_some() && tile.unit == Unit::Subgroup)
        && (tile.size()[1] * tile.depth / packet).is_multiple_of(tile.threads())
    {
        operands[1].run = packet;
    }
    // Leaving out the check of `k` pays only in the tiles that are short of registers.
    let whole = (tile.unit == Unit::Subgroup || tile.size()[1] > 64)
        && !is_small(sizes)
        && sizes.k.is_multiple_of(tile.depth);
    let prologue = gemm.prologue.map(|(prologue, steps)| OperandWork {
        side: gemm.matrices[0].position,
        steps,
        wgsl: prologue.wgsl(gemm.id, &mut builder),
    });
    let body = Body::Matmul { operands, tile, whole, by_rows: gemm.has_channels, prologue };
    let params = [sizes.words(), SplitParams { part_k: tiling.part_k(sizes) }.words()].concat();
    let is_halved = cx.group.is_halved(&cx.trace.nodes);
    if parts == 1 {
        // Only on matrix units does a thread have the two neighbouring quads that make one of a halved program's.
        let width = if is_halved && tile.unit != Unit::Subgroup { Width::Scalar } else { width };
        let knows_places = width == Width::Quad
            || tile.unit == Unit::Subgroup
            || (tile.spreads_results() && !is_halved);
        builder.cols = knows_places.then_some(sizes.n >> u32::from(is_halved));
        builder.channels = (knows_places && gemm.has_channels).then_some([sizes.m, sizes.n]);
        builder.add_program(cx.group, width);
        let launch = builder.finish(body, params, tiling.workgroups(sizes))?;
        // `tile.wgsl` goes through each matrix in bands of eight rows of tiles.
        let launch = match sizes.batch {
            1 => launch.in_bands(sizes.m, 8 * tile.size()[0], 8 * sizes.n.div_ceil(tile.size()[1])),
            batch => launch.in_bands(batch, 1, tiling.workgroups(sizes) / batch),
        };
        return Ok(Step { trial, ..launch.into() });
    }

    // Each part's sums go to scratch, and a second kernel adds them up and runs the epilogue.
    let binding = Binding { dtype: DType::F32, space: Space::Pages(1) };
    builder.start_program(cx.group, width);
    let sums = builder.push(Expr::Product, DType::F32, Level::Element);
    let scratch = builder.bind(Place::Scratch, binding);
    builder.store(scratch, sums, Level::Element);

    let mut second = Builder::new(cx);
    let scratch = second.bind(Place::Scratch, binding);
    second.add_program(cx.group, if is_halved { Width::Scalar } else { width });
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
fn choose(gemm: &Gemm, cx: Context) -> (Tiling, Option<Trial>) {
    let cooperative = cx.target.has_matrix_units_for(gemm.dtype);
    // Products that share a dispatch take one tile, and fill the GPU together.
    let sizes = MatmulParams { n: cx.sharing.columns().unwrap_or(gemm.sizes.n), ..gemm.sizes };
    let target = Target { profile: Profile { cores: cx.cores() }, ..*cx.target };
    let mut ranked = Tiling::ranked(sizes, cooperative, gemm.matrices[1].elements, &target);
    // Scratch takes a binding, which either kernel of a split product may lack.
    let has_room = cx.pages() < cx.target.max_bindings && cx.sharing == Share::Whole;
    ranked.retain(|tiling| tiling.parts == 1 || has_room);
    cx.sharing.keep_fitting(&mut ranked, |it| it.tile.threads());
    cx.choices.pick(|| gemm.name(sizes), &ranked)
}
