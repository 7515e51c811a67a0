//! Sets the GPU's clock against the host's, for as long as a game runs.

use std::ops::Range;
use std::time::Duration;

/// Two clocks may drift apart by one part in this many.
const DRIFT: i128 = 10_000;

/// No API that wgpu offers reads both clocks at once. But a run starts after it was submitted and after the run before
/// it, and ends before its times arrive. Runs are placed as early as that allows.
#[derive(Default)]
pub(super) struct GpuClock {
    /// The GPU's nanoseconds less the host's.
    lead: Option<i128>,
    /// When the latest run was submitted, and when it ended.
    last_submit: Duration,
    last_end: Duration,
}

impl GpuClock {
    /// Learns from a run that took the nanoseconds `on_gpu`, somewhere `within` these times of the host.
    pub(super) fn observe(&mut self, on_gpu: Range<u64>, within: Range<Duration>) {
        let lead_if = |gpu: u64, host: Duration| i128::from(gpu) - host.as_nanos() as i128;
        let most = lead_if(on_gpu.start, within.start.max(self.last_end));
        let drift = within.start.saturating_sub(self.last_submit).as_nanos() as i128 / DRIFT;
        let lead = self.lead.map_or(most, |known| most.min(known + drift));
        self.lead = Some(lead.max(lead_if(on_gpu.end, within.end).min(most)));
        (self.last_submit, self.last_end) = (within.start, self.on_host(on_gpu.end));
    }

    /// The host's time at a timestamp of the latest run.
    pub(super) fn on_host(&self, gpu: u64) -> Duration {
        Duration::from_nanos((i128::from(gpu) - self.lead.unwrap_or(0)).max(0) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where a run of 1 ms is placed, in microseconds, if it was submitted at `submitted` and its times came 50 ms later.
    fn place(clock: &mut GpuClock, submitted: u64, gpu_nanos: u64) -> u128 {
        let within = Duration::from_micros(submitted)..Duration::from_micros(submitted + 50_000);
        clock.observe(gpu_nanos..gpu_nanos + 1_000_000, within);
        clock.on_host(gpu_nanos).as_micros()
    }

    #[test]
    fn a_run_that_waited_in_the_queue_is_placed_late() {
        let mut clock = GpuClock::default();
        assert_eq!(place(&mut clock, 100, 7_000_000_000), 100);
        assert_eq!(place(&mut clock, 100, 7_003_000_000), 3100);
    }

    #[test]
    fn a_clock_that_runs_fast_or_slow_is_followed_for_an_hour() {
        for nanos_a_frame in [15_999_200, 16_000_800] {
            let mut clock = GpuClock::default();
            for frame in 0..225_000 {
                let start = place(&mut clock, frame * 16_000, frame * nanos_a_frame);
                assert_eq!(start, u128::from(frame) * 16_000);
            }
        }
    }

    #[test]
    fn a_clock_that_jumps_leaves_runs_between_their_submit_and_their_arrival() {
        let mut clock = GpuClock::default();
        place(&mut clock, 0, 5_000_000_000);
        assert_eq!(place(&mut clock, 16_000, 1), 16_000);
        assert_eq!(place(&mut clock, 32_000, 900_000_000_000), 32_000 + 49_000);
    }
}
