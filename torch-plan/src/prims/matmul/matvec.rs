//! Lowers a product with few rows, its epilogue, and the prologue that computes its vector.

use std::fmt;

use torch_shaders::{Body, Linear, MatmulParams, MatrixOperand, Matvec, THREADS, Team, Width};

use super::Gemm;
use crate::error::Result;
use crate::lower::{Builder, Context, LARGE_WORK, Step};
use crate::{FastPath, PORTABLE_WORKGROUP_BYTES, Target};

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
        // Each workgroup computes the prologue, so a wide product has half as many.
        let fewer = if n > 8192 && prologue.is_some() { 2 * fewer } else { fewer };
        // More lanes give more loads in flight, until there are threads enough without them.
        let lanes = k
            .div_ceil(4 * blocks)
            .min((8 * cx.target.profile.cores * THREADS).div_ceil(teams).max(8));
        Division::Lanes { blocks, team: team((lanes / fewer).max(k >> 14)) }
    };
    // Three blocks a round where they divide `k` among a power of two of lanes.
    let thirds = large && k.is_multiple_of(12) && (k / 12).is_power_of_two();
    let variants = if thirds {
        [(3, 1), (6, 1), (3, 2), (2, 1), (1, 1)]
    } else {
        [(2, 1), (4, 1), (2, 2), (4, 2), (1, 1)]
    };
    let mut ranked: Vec<_> = variants[..if large { 5 } else { 1 }]
        .iter()
        .map(|&(blocks, fewer)| sharing(blocks, fewer))
        .collect();
    let cell =
        gemm.right_cell().filter(|_| large && batch == 1 && a.run > 1 && gemm.orientation(0).0);
    if let Some(run) = cell {
        let linear = Linear {
            operands: [a, MatrixOperand { run, ..b }],
            size: [1; 2],
            cells: 1,
            many_rounds: false,
            whole: false,
            prologue,
        };
        // One row by plain floats is at the speed of memory without cells.
        let is_better = b.packing.is_some() || m > 1;
        let at = if is_better { 0 } else { 2 };
        ranked.splice(at..at, in_cells(linear, sizes, cx.target));
    }
    let (chosen, trial) = cx.choices.pick(|| gemm.name(), &ranked);
    let (body, team, workgroups) = match chosen {
        Division::Lanes { blocks, team } => {
            let whole = large && k.is_multiple_of(4 * blocks * team.lanes());
            (
                Body::Matvec(Matvec { operands: [a, b], rows, blocks, whole, prologue }),
                team,
                team.workgroups(teams),
            )
        }
        Division::Cells(linear) => {
            (Body::Linear(linear), Team::adjacent(THREADS), blocks(linear.size, sizes))
        }
    };
    let launch = builder.finish(body, [sizes.words(), team.words()].concat(), workgroups)?;
    Ok(Step { trial, ..launch.into() })
}

/// The ways to divide a product whose weight is read in cells, from the likeliest to be quickest.
fn in_cells(plain: Linear, sizes: MatmulParams, target: &Target) -> Vec<Division> {
    let (cell, is_packed) = (plain.operands[1].run, plain.operands[1].packing.is_some());
    // Bounds on a thread's registers, and on the length of its code.
    let in_flight = if target.has(FastPath::ManyRegisters) { 8 } else { 4 };
    let products = if is_packed { 256 / (cell / 4) } else { 256 / cell };
    let most_rows = sizes.m.next_power_of_two().min(8);
    let mut all = Vec::new();
    for (fewer, rows) in [(1, most_rows.min(4)), (1, most_rows), (2, most_rows.min(4))] {
        let mut columns = [4, 2, 1];
        // The widest that leaves each core several workgroups comes first. One row has too little work for fewer.
        let enough = target.profile.cores * if rows == 1 { 12 } else { 3 } / 2;
        columns.sort_by_key(|&cols| (blocks([rows, cols], sizes) < enough).then_some(cols));
        for cols in columns {
            let room = if plain.prologue.is_some() { u32::MAX } else { PORTABLE_WORKGROUP_BYTES };
            let most =
                (in_flight / cols).min(products / (rows * cols)).min(room / (128 * cell * rows));
            let each = sizes.k.div_ceil(32 * cell);
            let cells = each.div_ceil(each.div_ceil(most.max(1)) * fewer);
            let round = 32 * cells * cell;
            let (many_rounds, whole) = (sizes.k > round, sizes.k.is_multiple_of(round));
            let linear = Linear { size: [rows, cols], cells, many_rounds, whole, ..plain };
            if linear.workgroup_bytes() <= target.workgroup_bytes()
                && !all.contains(&Division::Cells(linear))
            {
                all.push(Division::Cells(linear));
            }
        }
    }
    all
}

/// The workgroups of a [`Linear`] of this size.
fn blocks([rows, cols]: [u32; 2], MatmulParams { m, n, .. }: MatmulParams) -> u32 {
    m.div_ceil(rows) * n.div_ceil(8 * cols)
}

/// How the sums of a product with few rows are shared out.
#[derive(Clone, Copy, PartialEq)]
enum Division {
    Lanes { blocks: u32, team: Team },
    Cells(Linear),
}

impl fmt::Display for Division {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lanes { blocks, team } => write!(f, "lanes{}-blocks{blocks}", team.lanes()),
            Self::Cells(Linear { size: [rows, cols], cells, .. }) => {
                write!(f, "rows{rows}-columns{cols}-cells{cells}")
            }
        }
    }
}
