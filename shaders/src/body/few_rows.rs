//! The bodies for products of few rows, which are bound by reading the right matrix once.

use super::matmul::OPERAND;
use super::team::{team_entry, team_reduction};
use super::{Coding, MatrixOperand, THREADS, epilogue, rows};
use crate::Program;
use crate::emit::Emitter;
use crate::template::Vars;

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
    quads: &[String],
) -> String {
    let Matvec { operands: [a, b], rows, blocks, whole, prologue } = matvec;
    let vars = vars
        .set("WHOLE", whole)
        .set("ROWS", rows)
        .set("BLOCKS", blocks)
        .set("B_ALONG_K", b.along_k)
        .set_both(["A_FETCHED", "B_FETCHED"], [a, b].map(|operand| operand.quad("f32", quads)))
        // With more rows, it would take too many registers.
        .set("LEFT_AHEAD", *rows == 1 && prologue.is_none());
    epilogue(&programs[0])
        + &team_reduction(&vars, "team_sum", "vec4f", "a + b")
        + &few_rows(vars, programs, [a, b], *prologue, quads, include_str!("../wgsl/matvec.wgsl"))
}

/// The division of a product of few rows and one large matrix that lies along `k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Linear {
    /// The left matrix in quads, and the right one in cells of 16 bytes.
    pub operands: [MatrixOperand; 2],
    /// The rows that a workgroup computes, up to 8, and the columns for each of its eight teams, up to 4.
    pub size: [u32; 2],
    /// The cells of each column that a thread loads in a round. A column has 32 threads.
    pub cells: u32,
    /// Whether `k` takes more than one round.
    pub many_rounds: bool,
    /// Whether it is a whole number of rounds.
    pub whole: bool,
    /// As in a [`Matvec`].
    pub prologue: Option<u32>,
}

impl Linear {
    fn left_quads(&self) -> u32 {
        self.size[0] * 8 * self.cells * self.operands[1].run
    }

    fn sum_quads(&self) -> u32 {
        (self.size[0] * self.size[1]).div_ceil(4)
    }

    /// The workgroup memory that it needs beside a prologue's.
    pub fn workgroup_bytes(&self) -> u32 {
        16 * (THREADS * self.sum_quads()).max(if self.prologue.is_some() {
            0
        } else {
            self.left_quads()
        })
    }
}

pub(super) fn linear(
    vars: Vars,
    programs: &[Program],
    linear: &Linear,
    quads: &[String],
) -> String {
    let Linear { operands: [a, b], size, cells, many_rounds, whole, prologue } = linear;
    let has_no_offsets = b.packing.is_some_and(|it| it.blocks.coding != Coding::Offset);
    let vars = vars
        .set_both(["ROWS", "COLS"], *size)
        .set_both(["CELLS", "STEPS"], [*cells, b.run])
        .set("WORD_QUADS", b.run / if b.packing.is_some() { 16 } else { 4 })
        .set_both(["MANY_ROUNDS", "WHOLE"], [many_rounds, whole])
        .set_both(
            ["STAGED_QUADS", "SUM_QUADS"],
            [linear.workgroup_bytes() / 16, linear.sum_quads()],
        )
        .set("LEFT_FETCHES", linear.left_quads().div_ceil(THREADS))
        .set_both(["A", "B"], [a.binding, b.binding])
        .set_both(
            ["B_PACKED", "SCALES_LAST"],
            [b.packing.is_some(), has_no_offsets && size[0] == 1],
        )
        .set_both(["B_FETCH", "B_FETCHED"], [b.fetch(), &b.fetched("f32", quads)]);
    few_rows(vars, programs, [a, b], *prologue, quads, include_str!("../wgsl/linear.wgsl"))
}

/// A kernel with teams, whose `work` loads its epilogue's operands at the start.
fn few_rows(
    vars: Vars,
    programs: &[Program],
    [a, b]: [&MatrixOperand; 2],
    prologue: Option<u32>,
    quads: &[String],
    work: &'static str,
) -> String {
    let mut emitter = Emitter::new(&programs[0]);
    emitter.loads_ahead(1);
    let loads = emitter.take();
    emitter.stores_of_items(1);
    let vars = vars
        .set_both(["LOADS", "PROGRAM"], [loads, emitter.finish()])
        .set("PROLOGUE", prologue.is_some());
    [
        a.vars(&vars, 0, "f32", quads).render(OPERAND),
        b.vars(&vars, 1, "f32", quads).render(OPERAND),
        prologue.map(|items| rows::prologue(&vars, &programs[1], items)).unwrap_or_default(),
        team_entry(&vars),
        vars.render(work),
    ]
    .concat()
}
