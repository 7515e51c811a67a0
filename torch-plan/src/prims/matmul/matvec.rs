//! Lowers a product with few rows, its epilogue, and the prologue that computes its vector.

use std::fmt;

use torch_shaders::{Body, MatmulParams, Matvec, THREADS, Team, Width};

use super::Gemm;
use crate::error::Result;
use crate::lower::{Builder, Context, LARGE_WORK, Step};

/// Up to this many rows, a tile would be mostly empty.
pub(super) const MAX_ROWS: u32 = 16;

pub(super) fn lower(gemm: &Gemm, cx: Context) -> Result<Step> {
    let sizes = gemm.sizes;
    let MatmulParams { batch, m, n, k } = sizes;
    let mut builder = Builder::new(cx);
    let (product, producer) = match cx.group.parts() {
        [product, producer] => (product, Some(producer)),
        _ => (cx.group, None),
    };
    builder.add_program(product, Width::Scalar);
    let prologue = producer.map(|producer| {
        let items = k.div_ceil(4 * THREADS);
        builder.keep_in_workgroup(cx.trace.node(gemm.id).operand(0), items * THREADS);
        builder.add_program(producer, Width::Quad);
        items
    });
    let [mut a, b] = [0, 1].map(|side| gemm.operand(&mut builder, side, 4));
    // Small work must not make the kernel depend on the alignment of rows that grow.
    let large = u64::from(n) * u64::from(k) >= LARGE_WORK.into();
    if !(a.along_k && (large || producer.is_some() || (b.run > 1 && b.along_k))) {
        a.run = 1;
    }
    a.along_k = true;

    let rows = if m == 1 { 1 } else { 4 };
    let teams = batch * m.div_ceil(rows) * n.div_ceil(4);
    let team = |lanes: u32| {
        if b.along_k { Team::adjacent(lanes) } else { Team::interleaved(lanes.min(THREADS / 2)) }
    };
    let sharing = |blocks: u32, fewer: u32| {
        // More lanes give more loads in flight, until there are threads enough without them.
        let lanes = k
            .div_ceil(4 * blocks)
            .min((8 * cx.target.profile.cores * THREADS).div_ceil(teams).max(8));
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
        cx.choices.pick(|| gemm.name(), &ranked[..if large { 5 } else { 1 }]);
    let whole = large && k.is_multiple_of(4 * blocks * team.lanes());
    let body = Body::Matvec(Matvec { operands: [a, b], rows, blocks, whole, prologue });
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
