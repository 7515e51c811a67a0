//! The bodies for products of few rows, which are bound by reading the right matrix once.

use super::team::{team_entry, team_reduction};
use super::{Coding, FetchTypes, MatrixOperand, THREADS, epilogue, rows};
use crate::Program;
use crate::emit::Emitter;
use crate::template::Vars;
use crate::wgsl;

/// The division of a product with few rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matvec {
    /// The left and right matrices. The left one is read along `k`.
    pub operands: [MatrixOperand; 2],
    /// The rows that a team computes: 1 to 4.
    pub rows: u32,
    /// The blocks of four steps that a lane has in flight at once.
    pub blocks: u32,
    /// Whether `k` is a whole number of rounds.
    pub whole: bool,
    /// If a second program computes the left matrix, the items of it that each thread takes.
    pub prologue: Option<u32>,
}

pub(super) fn matvec(
    vars: Vars,
    programs: &[Program],
    matvec: &Matvec,
    types: &[FetchTypes],
) -> String {
    let Matvec { operands: [a, b], rows, blocks, whole, prologue } = matvec;
    let vars = vars
        .set("WHOLE", whole)
        .set("ROWS", rows)
        .set("BLOCKS", blocks)
        .set("B_ALONG_K", b.along_k)
        .set_each(["A_FETCHED", "B_FETCHED"], [a.quad(0, types), b.quad(1, types)])
        // With more rows, fetching the left matrix ahead would take too many registers.
        .set("LEFT_AHEAD", *rows == 1 && prologue.is_none());
    epilogue(&programs[0])
        + &team_entry(&vars)
        + &team_reduction(&vars, "team_sum", "vec4f", "a + b")
        + &few_rows(vars, programs, [a, b], *prologue, 1, types, wgsl::matmul::MATVEC)
}

/// The division of a product of few rows and one large matrix that lies along `k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Linear {
    /// The left matrix in types, and the right one in packets of 16 bytes.
    pub operands: [MatrixOperand; 2],
    /// The rows that a workgroup computes, and the columns for each of its teams: each up to 4.
    pub size: [u32; 2],
    /// The threads in a team: 8, 16 or 32.
    pub lanes: u32,
    /// The packets of each column that a thread loads in a round.
    pub packets: u32,
    /// Whether `k` takes more than one round.
    pub many_rounds: bool,
    /// Whether `k` is a whole number of rounds.
    pub whole: bool,
    /// As in a [`Matvec`].
    pub prologue: Option<u32>,
    /// Whether codes are multiplied by int8 dot products, with a left matrix that is quantised to 16 bits.
    pub int8_dots: bool,
}

impl Linear {
    /// The steps of `k` in a round.
    pub fn round(&self) -> u32 {
        self.lanes * self.packets * self.operands[1].run
    }

    /// The columns that a workgroup computes.
    pub fn columns(&self) -> u32 {
        THREADS / self.lanes * self.size[1]
    }

    /// The workgroup memory that the product needs beside a prologue's.
    pub fn workgroup_bytes(&self) -> u32 {
        let left = if self.prologue.is_some() { 0 } else { self.round() };
        4 * self.size[0] * (left + self.columns() * (self.lanes + 4))
    }
}

pub(super) fn linear(
    vars: Vars,
    programs: &[Program],
    linear: &Linear,
    types: &[FetchTypes],
) -> String {
    let Linear { operands: [a, b], size, lanes, packets, many_rounds, whole, prologue, int8_dots } =
        linear;
    let int8_dot = b.packing.filter(|_| *int8_dots);
    let int8_dot = int8_dot.map(|it| it.vars(b.binding, true).render(wgsl::matmul::INT8_DOT));
    // A packet is multiplied a word or an octet at a time, unless the code for a whole packet is short.
    let parts = match b.packing {
        Some(_) if !int8_dots => 4,
        Some(_) if size[0] > 1 || size[1] > 2 => b.run / 8,
        _ => 1,
    };
    let has_no_offsets = b.packing.is_some_and(|it| it.blocks.coding != Coding::Offset);
    let vars = vars
        .set_each(["ROWS", "COLS"], *size)
        .set_each(["LANES", "LANE_QUADS"], [*lanes, lanes / 4])
        .set("NEAR", 8)
        .set("INT8_DOTS", int8_dots)
        .set_each(["PARTS", "PART_OCTETS"], [parts, b.run / 8 / parts])
        .set_each(["PACKETS", "STEPS"], [*packets, b.run])
        .set("WORD_QUADS", b.run / if b.packing.is_some() { 16 } else { 4 })
        .set_each(["MANY_ROUNDS", "WHOLE"], [many_rounds, whole])
        .set("LEFT_FETCHES", (size[0] * linear.round() / 8).div_ceil(THREADS))
        .set_each(["A", "B"], [a.binding, b.binding])
        .set_each(
            ["B_PACKED", "SCALES_LAST"],
            [b.packing.is_some(), has_no_offsets && size[0] == 1],
        )
        .set("A_FETCHED", a.quad(0, types))
        .set_each(["B_FETCH", "B_FETCHED"], [b.fetch(), &b.fetched(1, types)]);
    team_entry(&vars)
        + &int8_dot.unwrap_or_default()
        + &few_rows(vars, programs, [a, b], *prologue, 1, types, wgsl::matmul::LINEAR)
}

/// The division of a [`Linear`] product for up to 16 rows of halves, on matrix units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CooperativeLinear {
    /// Both matrices in packets of 16 bytes.
    pub operands: [MatrixOperand; 2],
    /// The rows, which are 8 or 16, and the columns that a workgroup computes, which are 16 or 32.
    pub size: [u32; 2],
    /// The steps of `k` in a stage: 256 or 512, for which each thread has whole packets to load.
    pub depth: u32,
    /// The stages that are in flight, which make a round.
    pub ahead: u32,
    /// Whether `k` is a whole number of rounds.
    pub whole: bool,
}

impl CooperativeLinear {
    /// The subgroups that store their sums at a time. With 32 columns they are few, so that a core holds two
    /// workgroups.
    fn at_once(&self) -> u32 {
        if self.size[1] > 16 { 2 } else { 8 }
    }

    /// The workgroup memory for a stage and for the sums that are stored at a time.
    pub fn workgroup_bytes(&self) -> u32 {
        let [rows, cols] = self.size;
        2 * (rows + cols) * self.depth + 16 * (16 + cols) + 1024 * self.at_once()
    }
}

pub(super) fn cooperative_linear(
    vars: Vars,
    programs: &[Program],
    linear: &CooperativeLinear,
    types: &[FetchTypes],
) -> String {
    let CooperativeLinear { operands: [a, b], size: [rows, cols], depth, ahead, whole } = *linear;
    let vars = vars
        .set_each(["ROWS", "COLS"], [rows, cols])
        .set_each(["DEPTH", "AHEAD"], [depth, ahead])
        .set_each(["BLOCKS", "SHARE_STEPS"], [cols / 16, depth / 128 * cols / 16])
        .set_each(["STEPS", "PACKET_OCTETS"], [b.run, b.run / 8])
        .set("AT_ONCE", linear.at_once())
        .set_each(["TURNS", "TURN_SHARERS"], [8 / linear.at_once(), linear.at_once() * 16 / cols])
        .set("IN_HALVES", b.packing.is_some_and(|it| it.has_half_scales && it.blocks.is_nibbles()))
        .set("LEFT_FETCHES", rows * depth / 8 / THREADS)
        .set("FETCHES", cols * depth / b.run / THREADS)
        .set_each(["WHOLE", "B_PACKED"], [whole, b.packing.is_some()])
        .set("B_FETCHED", b.fetched(1, types));
    few_rows(
        vars,
        programs,
        [&a, &b],
        None,
        (rows * cols).div_ceil(THREADS),
        types,
        wgsl::matmul::LINEAR_COOPERATIVE,
    )
}

/// A kernel whose `work` finishes `items` results in each thread, and loads its epilogue's operands at the start.
pub(super) fn few_rows(
    vars: Vars,
    programs: &[Program],
    [a, b]: [&MatrixOperand; 2],
    prologue: Option<u32>,
    items: u32,
    types: &[FetchTypes],
    work: &'static str,
) -> String {
    let mut emitter = Emitter::new(&programs[0]);
    emitter.loads_ahead(items);
    let loads = emitter.take();
    emitter.stores_of_items(items);
    let vars = vars
        .set_each(["LOADS", "PROGRAM"], [loads, emitter.finish()])
        .set("ITEMS", items)
        .set("PARTNERS", programs[0].takes_partners())
        .set("SHARE", programs[0].share())
        .set("PROLOGUE", prologue.is_some());
    [
        a.vars(&vars, 0, "f32", types).render(wgsl::matmul::OPERAND),
        b.vars(&vars, 1, "f32", types).render(wgsl::matmul::OPERAND),
        prologue.map(|own| rows::prologue(&vars, &programs[1], own)).unwrap_or_default(),
        vars.render(work),
    ]
    .concat()
}
