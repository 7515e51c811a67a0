//! The shape of a reduction, and how many threads it is given.

use torch_shaders::{THREADS, Team};

use super::Strides;
use crate::Profile;

/// Elements of the shape `[outer, cols, inner]`, combined along `cols` into `outer * inner` rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReduceShape {
    pub outer: u32,
    pub cols: u32,
    pub inner: u32,
}

/// The rounds of a thread's loop that cost about as much as one more dispatch.
const SHORT_LOOP: u32 = 64;
/// The most rounds of a thread's loop. Lavapipe silently ends a thread's loops after 65,535.
const LONG_LOOP: u32 = 4096;

impl ReduceShape {
    #[inline]
    pub fn rows(self) -> u32 {
        self.outer * self.inner
    }

    pub(crate) fn is_large(self) -> bool {
        u64::from(self.rows()) * u64::from(self.cols) >= 1 << 18
    }

    /// Whether `strides` spread each row's value back over its columns.
    pub(crate) fn is_spread_by(self, strides: &Strides) -> bool {
        let axes = [(self.outer, self.inner), (self.cols, 0), (self.inner, 1)];
        strides.axes().eq(axes.into_iter().filter(|&(size, _)| size != 1))
    }

    /// The team for each row, when a thread takes `width` columns at once.
    pub(crate) fn team(self, width: u32, profile: Profile) -> Team {
        let lanes = self.cols.div_ceil(4 * width);
        if self.inner == 1 {
            return Team::adjacent(lanes);
        }
        // Neighbouring threads take neighbouring rows: enough to fill a cache sector or a cache line. Small work is
        // mostly latency, and does better with long teams.
        let side_by_side = match u64::from(self.rows()) * u64::from(self.cols) {
            _ if self.rows() >= 8 * profile.full_grid() => 32,
            0..=0x1_0000 => 1,
            0x40_0000.. => 32,
            _ => 8,
        };
        Team::interleaved(lanes.min(THREADS / self.inner.min(side_by_side).next_power_of_two()))
    }

    /// How many teams share a row. With more than one, a second dispatch combines their results.
    pub(crate) fn parts(self, profile: Profile) -> u32 {
        let team = self.team(1, profile);
        let (workgroups, rounds) = (team.workgroups(self.rows()), self.cols.div_ceil(team.lanes()));
        let to_fill = match rounds <= SHORT_LOOP || workgroups >= profile.full_grid() / 4 {
            true => 1,
            false => (profile.full_grid() / workgroups).min(rounds / 8),
        };
        to_fill.max(rounds.div_ceil(LONG_LOOP))
    }
}
