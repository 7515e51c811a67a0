//! The ways to divide a product of few rows whose weight is read in packets of 16 bytes.
//!
//! Such a product takes a few microseconds, and each wave of workgroups adds the latency of memory to that. So the
//! narrowest workgroups that all fit on the cores at once come first.

use torch_shaders::{
    Addressing, Blocks, Coding, CooperativeLinear, HeldRow, Linear, MatmulParams, MatrixOperand,
    Packing, THREADS,
};

use crate::lower::LARGE_WORK;
use crate::{FastPath, Target};

/// The variants that multiply in ordinary threads, from the likeliest to be quickest.
pub(super) fn on_threads(
    operands: [MatrixOperand; 2],
    prologue: Option<u32>,
    sizes: MatmulParams,
    target: &Target,
) -> Vec<Linear> {
    let MatmulParams { m, k, .. } = sizes;
    let (packet, cores) = (operands[1].run, target.profile.cores);
    let int8_dots = takes_int8_dots(operands[1], target);
    // A prologue needs workgroup memory for its vector, and for what its reductions exchange.
    let memory = |linear: &Linear| {
        linear.workgroup_bytes() + prologue.map_or(0, |items| 4 * THREADS * (4 * items + 4))
    };
    let rows = m.next_power_of_two().min(4);
    // The columns of a team, and its lanes.
    let teams: &[[u32; 2]] = match rows {
        1 => &[[1, 32], [2, 32], [4, 32], [4, 16]],
        _ => &[[1, 32], [1, 16], [2, 16], [2, 8]],
    };
    let mut all = Vec::new();
    for fewer in [1, 2] {
        let mut ranked = Vec::new();
        for &[cols, lanes] in teams {
            let with = |packets: u32| {
                let (round, size) = (lanes * packets * packet, [rows, cols]);
                let (many_rounds, whole) = (k > round, k.is_multiple_of(round));
                Linear { operands, size, lanes, packets, many_rounds, whole, prologue, int8_dots }
            };
            let (count, each) = (workgroups(&with(1), sizes), k.div_ceil(lanes * packet));
            // The packets in flight are bounded by a thread's registers and by the length of its code. With more than
            // one round, a thread holds two rounds at once.
            let in_flight = match target.has(FastPath::ManyRegisters) {
                true if int8_dots && count <= cores && rows * cols * each <= 16 => 16,
                true if rows * cols * each <= 8 => 8,
                _ => 4,
            };
            let room = target.workgroup_bytes() / count.div_ceil(cores).min(2);
            let most =
                (1..=in_flight / (rows * cols)).rfind(|&packets| memory(&with(packets)) <= room);
            let rounds = each.div_ceil(most.unwrap_or(1)) * fewer;
            let linear = with(each.div_ceil(rounds));
            let resident = (target.workgroup_bytes() / memory(&linear)).min(2);
            if resident > 0 && !all.contains(&linear) {
                // If no variant fits in one wave, prefer the fewest workgroups. With no prologue, first prefer one pass
                // over k.
                let order = match count <= resident * cores {
                    true => (0, linear.many_rounds, linear.columns()),
                    false => (1, linear.many_rounds && prologue.is_none(), count),
                };
                ranked.push((order, linear));
            }
        }
        ranked.sort_by_key(|&(order, _)| order);
        all.extend(ranked.into_iter().map(|(_, linear)| linear));
    }
    all
}

fn takes_int8_dots(weight: MatrixOperand, target: &Target) -> bool {
    target.has(FastPath::IntegerProducts)
        && weight.packing.is_some_and(|it| it.blocks.coding != Coding::Levels)
}

/// Whether each core has weights enough to make up for the longer start of a [`HeldRow`].
pub(super) fn repays_holding(MatmulParams { n, k, .. }: MatmulParams, target: &Target) -> bool {
    u64::from(n) * u64::from(k) >= 60_000 * u64::from(target.profile.cores)
}

/// Whether a [`HeldRow`] can take whole heads of a weight in these `blocks`. If there are too few heads to go round the
/// cores, each must be short enough that the wait for it is less than a dispatch.
pub(super) fn can_hold_heads(
    blocks: Blocks,
    sizes @ MatmulParams { n, k, .. }: MatmulParams,
    head: u16,
    prologue: Option<u32>,
    target: &Target,
) -> bool {
    /// The weights that a core multiplies in about the time of a dispatch.
    const SHORT: u64 = 150_000;
    let Some(run) = blocks.packet().filter(|&run| k.is_multiple_of(run)) else { return false };
    let [all, of_head] = [n, head.into()].map(|columns| u64::from(columns) * u64::from(k));
    let ([batch, line, step], packing) =
        ([Addressing::Flat; 3], Some(Packing { blocks, planes: [0; 3], has_half_scales: false }));
    let weight =
        MatrixOperand { binding: 0, batch, line, step, along_k: true, run, packing, padded: None };
    all >= LARGE_WORK.into()
        && of_head <= all / u64::from(target.profile.cores) + SHORT
        && head.is_multiple_of(8)
        && !held_row([weight; 2], prologue, sizes, Some(head), target).is_empty()
}

/// The variants in which threads hold a single row, from the likeliest to be quickest, each with a workgroup's columns.
/// `prologue` is the number of its reductions. With a `head`, a workgroup takes whole ones.
pub(super) fn held_row(
    operands: [MatrixOperand; 2],
    prologue: Option<u32>,
    MatmulParams { m, n, k, .. }: MatmulParams,
    head: Option<u16>,
    target: &Target,
) -> Vec<(HeldRow, u32)> {
    let (weight, packets) = (operands[1], k / operands[1].run);
    let is_possible =
        (m, packets % 4) == (1, 0) && packets >= 16 && target.has(FastPath::Subgroups);
    if !is_possible || !takes_int8_dots(weight, target) {
        return Vec::new();
    }
    // The loop over several rounds is short of registers if a core has 1,024 threads.
    let loops = n > 4 * (1024 / packets) * target.profile.cores;
    let most = if loops { [768, 1024, 512] } else { [1024, 768, 512] };
    let usable = |&most: &u32| {
        (packets..=target.max_threads).contains(&most)
            && (prologue.is_none() || most.is_power_of_two())
    };
    let mut all = Vec::new();
    for most in most.into_iter().filter(usable) {
        let teams = most / packets;
        let threads =
            if prologue.is_some() { most } else { (teams * packets).next_multiple_of(64) };
        let with = |rounds| HeldRow {
            operands,
            packets,
            teams,
            threads,
            rounds,
            prologue,
            columns: 0,
            norm: None,
        };
        let fits = |&rounds: &u32| {
            4 * teams * rounds <= threads
                && with(rounds).workgroup_bytes() <= target.workgroup_bytes()
        };
        let Some(rounds) = (1..=8).rfind(fits) else { continue };
        // The columns are spread evenly over whole waves. Those that an epilogue pairs stay together.
        let together = head.map_or(2, u32::from);
        let room @ 1.. = 4 * teams * rounds / together * together else { continue };
        let waves = n.div_ceil(room * target.profile.cores);
        let columns = n.div_ceil(waves * target.profile.cores).next_multiple_of(together);
        let held = with(columns.div_ceil(4 * teams));
        all.extend(Some((held, columns)).filter(|it| !all.contains(it)));
    }
    all
}

pub(super) fn workgroups(linear: &Linear, MatmulParams { m, n, .. }: MatmulParams) -> u32 {
    m.div_ceil(linear.size[0]) * n.div_ceil(linear.columns())
}

/// The variants for matrix units, from the likeliest to be quickest.
pub(super) fn on_matrix_units(
    operands: [MatrixOperand; 2],
    MatmulParams { m, n, k, .. }: MatmulParams,
    target: &Target,
) -> impl Iterator<Item = CooperativeLinear> {
    /// The weights in a stage: a packet of nibbles for each thread.
    const STAGE: u32 = 32 * THREADS;
    let columns = if n.div_ceil(16) <= target.profile.cores { [16, 32] } else { [32, 16] };
    // Each thread has four packets in flight, or two.
    let most = operands[1].run / 8;
    let variants = [most, most / 2].into_iter().filter(|&ahead| ahead > 0).flat_map(move |ahead| {
        columns.map(|cols| {
            let (size, depth) = ([m.next_multiple_of(8), cols], STAGE / cols);
            let ahead = k.div_ceil(depth).div_ceil(k.div_ceil(depth * ahead));
            let whole = k.is_multiple_of(depth * ahead);
            CooperativeLinear { operands, size, depth, ahead, whole }
        })
    });
    variants.filter(|it| it.workgroup_bytes() <= target.workgroup_bytes())
}
