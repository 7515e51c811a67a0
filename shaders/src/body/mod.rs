//! The ways to lay threads over work, and the size parameters that each takes.

mod matmul;
mod rows;

pub use matmul::{MatmulParams, Operand, Tile};
pub use rows::RowsParams;

use crate::emit::Emitter;
use crate::template::Vars;
use crate::{Level, Program, Width};

/// The workgroup size of every body but [`Body::Matmul`].
pub const THREADS: u32 = 256;

/// The hand-written part of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Body {
    /// A thread for each element or quad. Takes [`MapParams`].
    Map,
    /// A team of threads for each row, with any number of reductions. Takes [`RowsParams`].
    Rows {
        /// How many elements or quads a thread keeps in registers. With `None` it loops over the
        /// row, and loads again in each pass.
        items: Option<u32>,
    },
    /// A register-tiled matrix product, with the program as its epilogue. Takes [`MatmulParams`].
    Matmul {
        /// The left and right matrices.
        operands: [Operand; 2],
        /// The division of work.
        tile: Tile,
    },
    /// A product with few rows, in which a team shares each sum. Its program is one scalar wide.
    /// Takes [`MatmulParams`] and a [`Team`].
    Matvec {
        /// The left and right matrices.
        operands: [Operand; 2],
        /// The rows that a team computes: 1 to 4.
        rows: u32,
    },
}

impl Body {
    pub(crate) fn param_names(&self) -> Vec<&'static str> {
        match self {
            Self::Map => MapParams::NAMES.to_vec(),
            Self::Rows { .. } => [RowsParams::NAMES, Team::NAMES].concat(),
            Self::Matmul { .. } => MatmulParams::NAMES.to_vec(),
            Self::Matvec { .. } => [MatmulParams::NAMES, Team::NAMES].concat(),
        }
    }

    pub(crate) fn operands(&self) -> &[Operand] {
        match self {
            Self::Map | Self::Rows { .. } => &[],
            Self::Matmul { operands, .. } | Self::Matvec { operands, .. } => operands,
        }
    }

    pub(crate) fn wgsl(&self, program: &Program, subgroups: bool) -> String {
        let vars = Vars::default()
            .set("THREADS", THREADS)
            .set("SUBGROUPS", subgroups)
            .set("WIDTH", program.width.elements())
            .set("WIDE", program.width == Width::Quad);
        match self {
            Self::Map => {
                vars.set("PROGRAM", elementwise(program)).render(include_str!("../wgsl/map.wgsl"))
            }
            Self::Rows { items } => rows::wgsl(vars, program, *items),
            Self::Matmul { operands, tile } => matmul::tiled(vars, program, operands, *tile),
            Self::Matvec { operands, rows } => matmul::matvec(vars, program, operands, *rows),
        }
    }
}

/// The statements of a program that has no reduction, for the index `i0`.
fn elementwise(program: &Program) -> String {
    let mut emitter = Emitter::new(program);
    emitter.stores(Level::Element, 0, None);
    emitter.finish()
}

/// Declares a struct of argument words, which the WGSL knows by the same names.
macro_rules! params {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name { $($(#[$field_doc])* pub $field: u32,)* }

        impl $name {
            pub(crate) const NAMES: &[&str] = &[$(stringify!($field)),*];

            /// The argument words, in order.
            pub fn words(&self) -> Vec<u32> {
                vec![$(self.$field),*]
            }
        }
    };
}
use params;

params! {
    /// The sizes of a [`Body::Map`].
    MapParams {
        /// The number of elements.
        count,
    }
}

params! {
    /// Which threads of a workgroup share one result. These words follow the body's own.
    Team {
        /// A team has `1 << lane_bits` lanes.
        lane_bits,
        /// Its lanes are `1 << lane_shift` threads apart: 0, or whatever spreads them over the
        /// whole workgroup.
        lane_shift,
    }
}

impl Team {
    /// A team of `lanes` neighbouring threads, for sums along contiguous memory.
    pub fn adjacent(lanes: u32) -> Self {
        Self { lane_bits: lanes.clamp(1, THREADS).next_power_of_two().ilog2(), lane_shift: 0 }
    }

    /// A team of `lanes` threads whose neighbours are in other teams, for sums across memory.
    pub fn interleaved(lanes: u32) -> Self {
        let lane_bits = Self::adjacent(lanes).lane_bits;
        Self { lane_bits, lane_shift: THREADS.ilog2() - lane_bits }
    }

    /// The number of threads in the team.
    pub fn lanes(self) -> u32 {
        1 << self.lane_bits
    }

    /// The workgroups that hold `teams` teams.
    pub fn workgroups(self, teams: u32) -> u32 {
        teams.div_ceil(THREADS >> self.lane_bits)
    }
}

/// Declares `fn {name}(value, thread)`, which combines a value over a team.
fn team_reduction(vars: &Vars, name: &str, register: &str, combine: &str) -> String {
    let vars = vars.clone().set("NAME", name).set("T", register).set("COMBINE", combine);
    vars.render(include_str!("../wgsl/team_reduce.wgsl"))
}

/// Declares `main`, which calls `work(thread)`.
fn team_entry(vars: &Vars) -> String {
    vars.clone().render(include_str!("../wgsl/team.wgsl"))
}
