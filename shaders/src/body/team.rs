//! Teams: the threads of a workgroup that share one result.

use super::{THREADS, params};
use crate::template::Vars;
use crate::wgsl;

params! {
    /// Which threads of a workgroup share one result. These words follow the body's own.
    Team {
        /// A team has `1 << lane_bits` lanes.
        lane_bits,
        /// A team's lanes are `1 << lane_shift` threads apart: 0, or whatever spreads them over the whole workgroup.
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

/// Declares `fn {name}(value, thread, lanes)`, which combines a value over a team.
pub(super) fn team_reduction(vars: &Vars, name: &str, register: &str, combine: &str) -> String {
    let vars = vars.clone().set("NAME", name).set("T", register).set("COMBINE", combine);
    vars.render(wgsl::common::TEAM_REDUCE)
}

/// Declares `main`, which calls `work(thread, lanes)`.
pub(super) fn team_entry(vars: &Vars) -> String {
    vars.clone().render(wgsl::common::TEAM)
}
