//! Lowers a product with few rows, its epilogue, and the prologue that computes its vector.

use std::fmt;

use torch_shaders::{
    Body, CooperativeLinear, HeldRow, Linear, MatmulParams, MatrixOperand, Matvec, THREADS, Team,
    Width,
};

use super::{Gemm, packets};
use crate::error::Result;
use crate::lower::{Builder, Context, LARGE_WORK, Step};
use crate::{FastPath, FastPaths};

/// Up to this many rows, a tile would be mostly empty.
pub(super) const MAX_ROWS: u32 = 16;

/// `head` is that of the product's [`HeadNorm`](super::HeadNorm).
pub(super) fn lower(gemm: &Gemm, head: Option<u16>, cx: Context) -> Result<Step> {
    let sizes = gemm.sizes;
    let MatmulParams { batch, m, n, k } = sizes;
    // Products that share a dispatch fill the GPU together.
    let together = MatmulParams { n: cx.sharing.columns().unwrap_or(n), ..sizes };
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
        // Each workgroup computes the prologue, so a wide product has half as many workgroups.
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
    let packet =
        gemm.right_packet().filter(|_| large && batch == 1 && a.run > 1 && gemm.orientation(0).0);
    if let Some(run) = packet {
        let b = MatrixOperand { run, ..b };
        // A single row by a weight of floats reaches the speed of memory without packets, so those variants rank lower.
        let at = if b.packing.is_some() || m > 1 { 0 } else { 2 };
        let on_threads = packets::on_threads([a, b], prologue, together, cx.target);
        ranked.splice(at..at, on_threads.into_iter().map(Division::Packets));
        let reductions = producer.map(|_| builder.reductions_of_last_program());
        let held = packets::held_row([a, b], reductions, together, head, cx.target);
        let at = if packets::repays_holding(together, cx.target) { 0 } else { ranked.len() };
        ranked.splice(
            at..at,
            held.into_iter().map(|(held, columns)| Division::HeldRow(held, columns)),
        );
        if cx.target.has_matrix_units_for(gemm.dtype) && m > 1 && gemm.orientation(0).1 == 8 {
            let operands = [MatrixOperand { run: 8, ..a }, b];
            ranked.splice(
                ..0,
                packets::on_matrix_units(operands, sizes, cx.target).map(Division::MatrixUnits),
            );
        }
    }
    ranked.retain(|it| head.is_none() || matches!(it, Division::HeldRow(..)));
    cx.sharing.keep_fitting(&mut ranked, |it| match it {
        Division::HeldRow(held, _) => held.threads,
        _ => THREADS,
    });
    let name = || gemm.name(together) + if head.is_some() { "-normed" } else { "" };
    let (chosen, trial) = cx.choices.pick(name, &ranked);
    let (body, team, workgroups) = match chosen {
        Division::Lanes { blocks, team } => {
            let whole = large && k.is_multiple_of(4 * blocks * team.lanes());
            (
                Body::Matvec(Matvec { operands: [a, b], rows, blocks, whole, prologue }),
                team.words(),
                team.workgroups(teams),
            )
        }
        Division::Packets(linear) => {
            builder.takes(FastPaths::of([(FastPath::IntegerProducts, linear.int8_dots)]));
            (
                Body::Linear(linear),
                Team::adjacent(THREADS).words(),
                packets::workgroups(&linear, sizes),
            )
        }
        Division::HeldRow(held, columns) => {
            builder.takes(FastPath::IntegerProducts.into());
            let norm = head.map(|head| (head.into(), builder.value_args(gemm.id, 1)));
            let held = HeldRow { columns: builder.push_args(&[columns]), norm, ..held };
            (Body::HeldRow(held), Team::adjacent(1).words(), n.div_ceil(columns))
        }
        Division::MatrixUnits(linear) => {
            (Body::CooperativeLinear(linear), Vec::new(), n.div_ceil(linear.size[1]))
        }
    };
    let launch = builder.finish(body, [sizes.words(), team].concat(), workgroups)?;
    Ok(Step { trial, ..launch.into() })
}

/// How the sums of a product with few rows are shared out.
#[derive(Clone, Copy, PartialEq)]
enum Division {
    Lanes {
        blocks: u32,
        team: Team,
    },
    Packets(Linear),
    /// With the columns of a workgroup.
    HeldRow(HeldRow, u32),
    MatrixUnits(CooperativeLinear),
}

impl fmt::Display for Division {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lanes { blocks, team } => write!(f, "lanes{}-blocks{blocks}", team.lanes()),
            Self::Packets(Linear { size: [rows, cols], lanes, packets, .. }) => {
                // Stored tuning files know packets as `cells`.
                write!(f, "rows{rows}-columns{cols}-lanes{lanes}-cells{packets}")
            }
            Self::HeldRow(HeldRow { threads, .. }, _) => write!(f, "held-threads{threads}"),
            Self::MatrixUnits(CooperativeLinear { size: [rows, cols], depth, ahead, .. }) => {
                write!(f, "fragments{rows}x{cols}-depth{depth}-ahead{ahead}")
            }
        }
    }
}
