//! Lowers a product with few rows, its epilogue, and the prologue that computes its vector.

use std::fmt;

use torch_shaders::{Body, Linear, MatmulParams, Matvec, THREADS, Team, Width};

use super::Gemm;
use crate::error::Result;
use crate::lower::{Builder, Context, LARGE_WORK, Step};
use crate::{FastPath, Target};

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
    let [mut a, mut b] = [0, 1].map(|side| gemm.operand(&mut builder, side, 4));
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
        Sharing::Lanes { blocks, team: team((lanes / fewer).max(k >> 14)) }
    };
    // Three blocks a round where they divide `k` among a power of two of lanes.
    let thirds = large && k.is_multiple_of(12) && (k / 12).is_power_of_two();
    let variants = if thirds {
        [(3, 1), (6, 1), (3, 2), (2, 1), (1, 1)]
    } else {
        [(2, 1), (4, 1), (2, 2), (4, 2), (1, 1)]
    };
    let mut ranked: Vec<_> = variants[..if large { 5 } else { 1 }].iter().map(|&(blocks, fewer)| sharing(blocks, fewer)).collect();
    let cell = gemm.right_cell().filter(|_| large && batch == 1 && a.run > 1 && gemm.orientation(0).0);
    if let Some(cell) = cell {
        let in_cells = in_cells(sizes, cell, cx.target);
        let is_better = b.packing.is_some() || m > 1 || (prologue.is_some() && n > 8192);
        let at = if is_better { 0 } else { 2 };
        ranked.splice(at..at, in_cells);
    }
    let (chosen, trial) = cx.choices.pick(|| gemm.name(), &ranked);
    let (body, team, workgroups) = match chosen {
        Sharing::Lanes { blocks, team } => {
            let whole = large && k.is_multiple_of(4 * blocks * team.lanes());
            (Body::Matvec(Matvec { operands: [a, b], rows, blocks, whole, prologue }), team, team.workgroups(teams))
        }
        Sharing::Cells { size, cells } => {
            b.run = cell.expect("it is ranked only then");
            let round = 32 * cells * b.run;
            let (many_rounds, whole) = (k > round, k.is_multiple_of(round));
            let linear = Linear { operands: [a, b], size, cells, many_rounds, whole, prologue };
            (Body::Linear(linear), Team::adjacent(THREADS), m.div_ceil(size[0]) * n.div_ceil(8 * size[1]))
        }
    };
    let launch = builder.finish(body, [sizes.words(), team.words()].concat(), workgroups)?;
    Ok(Step { trial, ..launch.into() })
}

/// The ways to read a weight in cells of this many elements, from the likeliest to be quickest.
fn in_cells(MatmulParams { m, n, k, .. }: MatmulParams, cell: u32, target: &Target) -> Vec<Sharing> {
    let rows = m.next_power_of_two().min(8);
    // Bounds on a thread's registers, and on the length of its code.
    let in_flight = if target.has(FastPath::ManyRegisters) { 8 } else { 4 };
    let products = if target.has(FastPath::UnrolledLoops) { 1024 } else { 256 };
    let fills = |cols: u32| n.div_ceil(8 * cols) >= target.profile.cores * if rows == 1 { 15 } else { 7 } / 8;
    let mut columns: Vec<_> = [4, 2, 1].into_iter().filter(|cols| rows * cols * cell <= products).collect();
    columns.sort_by_key(|&cols| if fills(cols) { 0 } else { cols });
    let variants = [1, 2].into_iter().flat_map(|fewer| columns.iter().map(move |&cols| (cols, fewer)));
    let all = variants.map(|(cols, fewer)| {
        let (each, most) = (k.div_ceil(32 * cell), (in_flight / cols).min(products / (rows * cols * cell)));
        Sharing::Cells { size: [rows, cols], cells: each.div_ceil(each.div_ceil(most) * fewer) }
    });
    all.collect()
}

/// How the sums of a product with few rows are shared out.
#[derive(Clone, Copy)]
enum Sharing {
    /// As in a [`Matvec`].
    Lanes { blocks: u32, team: Team },
    /// As in a [`Linear`].
    Cells { size: [u32; 2], cells: u32 },
}

impl fmt::Display for Sharing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lanes { blocks, team } => write!(f, "lanes{}-blocks{blocks}", team.lanes()),
            Self::Cells { size: [_, cols], cells } => write!(f, "columns{cols}-cells{cells}"),
        }
    }
}
