//! The body for a product of one row, which threads hold in their registers, and a large weight in blocks.

use super::few_rows::few_rows;
use super::team::team_entry;
use super::{FetchTypes, MatrixOperand};
use crate::template::Vars;
use crate::{Program, wgsl};

/// The division of such a product. `matmul/held_row.wgsl` describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeldRow {
    /// The row in types, and the weight in packets of codes.
    pub operands: [MatrixOperand; 2],
    /// The packets in a column, which are a multiple of four. A team has a thread for each.
    pub packets: u32,
    /// The teams in a workgroup, each of which takes four columns in a round.
    pub teams: u32,
    /// The threads in a workgroup. With a prologue, they are a power of two.
    pub threads: u32,
    /// The most rounds that a workgroup takes.
    pub rounds: u32,
    /// If a second program computes the row, the number of its reductions.
    pub prologue: Option<u32>,
    /// The position of an argument word: the columns that a workgroup computes.
    pub columns: u16,
    /// If each head of the results is divided by its root mean square: its size, which divides a workgroup's columns, and
    /// the position of the argument word that is added to the mean square.
    pub norm: Option<(u32, u16)>,
}

impl HeldRow {
    fn steps(&self) -> u32 {
        self.packets * self.operands[1].run
    }

    /// The workgroup memory for the quantised row, for each column's shares, and for a prologue.
    pub fn workgroup_bytes(&self) -> u32 {
        let floats = |reductions| self.steps().next_multiple_of(1024) + reductions * self.threads;
        3 * self.steps()
            + 16 * self.rounds * self.teams * ((self.packets / 4) | 1)
            + 4 * self.prologue.map_or(0, floats)
    }

    pub(super) fn wgsl(&self, vars: Vars, programs: &[Program], types: &[FetchTypes]) -> String {
        let Self { operands: [a, b], packets, teams, threads, rounds, prologue, columns, norm } =
            self;
        let (head, eps) = norm.unwrap_or_default();
        let packing = b.packing.expect("the weight is in blocks");
        let vars = vars
            .set_each(["THREADS", "TEAMS", "ROUNDS"], [threads, teams, rounds])
            .set_each(["PACKETS", "SHARES"], [*packets, packets / 4])
            .set_each(["STEPS", "PACKET_OCTETS"], [b.run, b.run / 8])
            .set("LEFT_FETCHES", self.steps().div_ceil(8 * threads))
            .set_each(["COLUMNS", "EPS"], [*columns, eps])
            .set_each(["HEAD", "HEAD_QUADS"], [head, head / 4])
            .set_each(["NORMED", "MEETS"], [head > 0, head > 0 || programs[0].takes_partners()])
            .set("WHOLE", true)
            .set("A", a.binding);
        let prologue = prologue.map(|_| self.steps().div_ceil(4 * threads));
        team_entry(&vars)
            + &packing.vars(b.binding, true).render(wgsl::matmul::INT8_DOT)
            + &few_rows(vars, programs, [a, b], prologue, 1, types, wgsl::matmul::HELD_ROW)
    }
}
