//! How long steps take on the GPU: guessed from their work at first, then learned from timestamps.

use std::collections::VecDeque;
use std::ops::Range;

use wgpu::DeviceType;

use crate::util::Cache;
use torch_plan::Plan;
use torch_plan::Trace;

const REMEMBERED: usize = 4096;

/// A guess is for a slow integrated GPU, so that a first slice errs on the short side.
const LAUNCH_NANOS: f64 = 10_000.0;
const FLOPS_PER_NANO: f64 = 500.0;
const BYTES_PER_NANO: f64 = 25.0;
/// How much slower a software adapter is.
const SOFTWARE_FACTOR: f64 = 100.0;

/// How much slower, for its work, a step that has not been timed is taken to be than the other steps
/// of its kernel.
const UNTIMED_MARGIN: f64 = 2.0;

/// A run that is expected to take longer is split over several submits. Drivers reset a GPU that
/// spends about two seconds on one, so the guess may be twenty times too low.
const NANOS_PER_SUBMIT: f64 = 100e6;

/// The tick of the coarsest clock. Chrome rounds timestamps to it.
const COARSE_TICK_NANOS: f64 = 100_000.0;

/// Timing a step adds several microseconds to it, so those under this are timed together once they are known.
const SHORT_NANOS: f64 = 40_000.0;

/// The weight of a new sample. Clocks change with load, so old ones fade quickly.
const GAIN: f64 = 0.25;

/// How many of the latest parts of a step are remembered. A size that overshot is avoided for this long.
const PARTS: usize = 128;
/// How many of those tell how quick the GPU is now.
const RECENT_PARTS: usize = 6;
/// A part is sized to take this share of the time that is left, since a GPU works in whole waves.
const PART_MARGIN: f64 = 0.94;

/// What decides the time of a step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Work {
    /// A hash of its pipelines.
    pub(super) kernel: u64,
    pub(super) workgroups: u64,
    /// How many of those are dispatched together.
    pub(super) part: u64,
    pub(super) flops: u64,
    pub(super) bytes: u64,
}

impl Work {
    fn guess(self) -> f64 {
        let share = self.part as f64 / self.workgroups.max(1) as f64;
        LAUNCH_NANOS + share * working_nanos(self.flops, self.bytes)
    }
}

/// How a plan is divided, so that no submit outlasts a driver's watchdog.
pub(super) struct Submits {
    /// The steps that start a new submit.
    pub(super) starts: Vec<usize>,
    /// The share of the longest safe submit that the last one is guessed to take.
    pub(super) load: f64,
}

impl Submits {
    pub(super) fn of(plan: &Plan, trace: &Trace, device: DeviceType) -> Self {
        let factor = match device {
            DeviceType::DiscreteGpu => 0.25,
            DeviceType::Cpu => SOFTWARE_FACTOR,
            _ => 1.0,
        };
        let (mut so_far, mut times) = (0.0, Vec::with_capacity(plan.steps.len()));
        let starts = (0..plan.steps.len()).filter(|&at| {
            let guess = || {
                let (flops, bytes) = plan.flops_and_bytes(at, trace);
                LAUNCH_NANOS + factor * working_nanos(flops, bytes)
            };
            let nanos = plan.originals[at].map_or_else(guess, |original| times[original]);
            times.push(nanos);
            let starts = at > 0 && so_far + nanos > NANOS_PER_SUBMIT;
            so_far = if starts { nanos } else { so_far + nanos };
            starts
        });
        Self { starts: starts.collect(), load: so_far / NANOS_PER_SUBMIT }
    }
}

fn working_nanos(flops: u64, bytes: u64) -> f64 {
    flops as f64 / FLOPS_PER_NANO + bytes as f64 / BYTES_PER_NANO
}

/// A running mean, and the mean distance of samples from it.
#[derive(Clone, Copy)]
struct Spread {
    mean: f64,
    deviation: f64,
}

pub(super) struct Costs {
    software: bool,
    timed: Cache<Work, Spread>,
    /// For each kernel, the work that it was last timed with.
    latest: Cache<u64, Work>,
    /// For each step, the workgroups and the nanoseconds of its latest parts, or of all of it.
    parts: Cache<Work, VecDeque<(f64, f64)>>,
    /// For each kernel, about the least share of its guess that it has lately taken.
    shares_of_guess: Cache<u64, f64>,
}

impl Costs {
    pub(super) fn new(software: bool) -> Self {
        Self {
            software,
            timed: Cache::new(REMEMBERED),
            latest: Cache::new(REMEMBERED),
            parts: Cache::new(REMEMBERED),
            shares_of_guess: Cache::new(REMEMBERED),
        }
    }

    /// Cuts steps into the runs that are worth timing apart, and gives the length of each.
    pub(super) fn timed_ranges(&mut self, steps: &[Work]) -> Vec<usize> {
        let mut is_short =
            |work: &Work| self.timed.get(work).is_some_and(|time| time.mean < SHORT_NANOS);
        steps.chunk_by(|a, b| is_short(a) && is_short(b)).map(<[Work]>::len).collect()
    }

    /// Learns from the times of steps that ran one after another, in `ranges` of these lengths.
    ///
    /// A coarse clock stands still over short steps. Those share the time of the step in which it
    /// next moves, or one tick if it never does, so that no step is taken to be free.
    pub(super) fn learn(
        &mut self,
        mut steps: &[Work],
        ranges: &[usize],
        times: &[Option<Range<u64>>],
    ) {
        let mut unmoved = Vec::new();
        for (at, (&len, time)) in ranges.iter().zip(times).enumerate() {
            let own = steps.split_off(..len).expect("the ranges add up to the steps");
            let Some(time) = time else { continue };
            // The gap before the next one is GPU time too.
            let next = times.get(at + 1).and_then(Option::as_ref);
            let nanos = next.map_or(0, |next| next.start).max(time.end) - time.start;
            unmoved.extend(own);
            if nanos > 0 {
                self.share(&unmoved, nanos as f64);
                unmoved.clear();
            }
        }
        self.share(&unmoved, COARSE_TICK_NANOS);
    }

    /// Learns that `steps` took `total` nanoseconds together.
    fn share(&mut self, steps: &[Work], total: f64) {
        // They share it as their times were before, if those are all known.
        let known: Option<Vec<_>> =
            steps.iter().map(|work| Some(self.timed.get(work)?.mean)).collect();
        let weights = known.unwrap_or_else(|| steps.iter().map(|work| work.guess()).collect());
        let all: f64 = weights.iter().sum();
        for (&work, weight) in steps.iter().zip(weights) {
            let nanos = total * (weight / all);
            if work.guess() > 10.0 * LAUNCH_NANOS {
                let least = self.shares_of_guess.get_or_insert_with(work.kernel, || f64::MAX);
                *least = (nanos / work.guess()).min(*least * (1.0 + GAIN));
            }
            let parts = self
                .parts
                .get_or_insert_with(Work { part: work.workgroups, ..work }, VecDeque::new);
            parts.truncate(PARTS - 1);
            parts.push_front((work.part as f64, nanos));
            if work.part < work.workgroups {
                continue;
            }
            let Spread { mean, deviation } =
                self.timed.get_or_insert_with(work, || Spread { mean: nanos, deviation: 0.0 });
            *deviation += GAIN * ((nanos - *mean).abs() - *deviation);
            *mean += GAIN * (nanos - *mean);
            self.latest.insert(work.kernel, work);
        }
    }

    fn nanos(&mut self, work: Work) -> f64 {
        let like = if self.timed.get(&work).is_some() {
            Some(work)
        } else {
            self.latest.get(&work.kernel)
        };
        match like.and_then(|like| Some((like, self.timed.get(&like)?))) {
            // Less work may take just as long, if it leaves the GPU partly idle.
            Some((like, time)) => {
                (time.mean + time.deviation) * (work.guess() / like.guess()).max(1.0)
            }
            None => match self.shares_of_guess.get(&work.kernel) {
                Some(share) => LAUNCH_NANOS + UNTIMED_MARGIN * share * work.guess(),
                None => work.guess() * if self.software { SOFTWARE_FACTOR } else { 1.0 },
            },
        }
    }

    /// How many workgroups of a step fit in `nanos`.
    ///
    /// A GPU runs workgroups in waves, so time is not proportional to them. A part that was quick
    /// enough is scaled up, but never past what a part that was too slow scales down to, unless the
    /// GPU has been twice as quick since.
    pub(super) fn workgroups_in(&mut self, work: Work, nanos: f64) -> f64 {
        let whole = (work.workgroups as f64, self.nanos(work));
        let parts = self.parts.get_or_insert_with(work, VecDeque::new);
        let known = parts.iter().copied().chain(parts.is_empty().then_some(whole));
        let scaled = |(workgroups, time): (f64, f64)| workgroups * PART_MARGIN * nanos / time;
        let recent = known.clone().take(RECENT_PARTS);
        let quick = recent.filter(|&(_, time)| time <= nanos).map(scaled).reduce(f64::max);
        let mut best_since = 0.0;
        let too_slow = known.filter(|&(workgroups, time)| {
            best_since = (workgroups / time).max(best_since);
            time > nanos && 2.0 * workgroups / time > best_since
        });
        too_slow.map(scaled).chain(quick).reduce(f64::min).unwrap_or(0.0)
    }

    /// How many of `steps` fit in `nanos`, which is lowered by their time.
    pub(super) fn fit(&mut self, steps: &[Work], nanos: &mut f64) -> usize {
        let mut fits = |work: &&Work| {
            *nanos -= self.nanos(**work);
            *nanos >= 0.0
        };
        steps.iter().take_while(&mut fits).count()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    impl Costs {
        fn learn_each(&mut self, steps: &[Work], times: &[Option<Range<u64>>]) {
            self.learn(steps, &vec![1; steps.len()], times);
        }
    }

    #[test]
    fn short_steps_are_timed_together_once_they_are_known() {
        let (mut costs, steps) = (Costs::new(false), [1, 2, 3, 1, 2].map(|kernel| work(kernel, 0)));
        assert_eq!(costs.timed_ranges(&steps), [1; 5]);
        costs.learn_each(&steps[..3], &[Some(0..8_000), Some(8_000..32_000), Some(32_000..99_000)]);
        assert_eq!(costs.timed_ranges(&steps), [2, 1, 2]);
        for _ in 0..40 {
            costs.learn(&steps[..2], &[2], &[Some(0..16_000)]);
        }
        assert_eq!([0, 1].map(|at| (costs.nanos(steps[at]) / 1e3).round()), [4.0, 12.0]);
    }

    fn work(kernel: u64, flops: u64) -> Work {
        Work { kernel, workgroups: 1, part: 1, flops, bytes: 0 }
    }

    #[test]
    fn times_replace_the_guess_and_carry_over_to_other_sizes() {
        let (mut costs, small, large) =
            (Costs::new(false), work(1, 495_000_000), work(1, 995_000_000));
        assert_eq!(costs.fit(&[small; 100], &mut 3e6), 3);
        costs.learn_each(&[small, small], &[Some(1_000..81_000), None]);
        assert_eq!(costs.fit(&[small; 100], &mut 3e6), 37);
        assert_eq!(costs.fit(&[large; 100], &mut 3e6), 18);
        assert_eq!(costs.fit(&[work(1, 1); 100], &mut 3e6), 37);
        assert_eq!(costs.fit(&[work(2, 495_000_000); 100], &mut 3e6), 3);
    }

    #[test]
    fn the_time_of_a_part_carries_over_to_other_steps_of_its_kernel_alone() {
        let (mut costs, long) = (Costs::new(false), |kernel| work(kernel, 4_995_000_000));
        let half = Work { workgroups: 2, ..work(1, 9_990_000_000) };
        costs.learn_each(&[half], &[Some(0..200_000)]);
        assert_eq!([1, 2].map(|kernel| costs.fit(&[long(kernel); 100], &mut 30e6)), [73, 3]);
    }

    #[test]
    fn the_gap_between_passes_counts() {
        let (mut costs, steps) = (Costs::new(false), [work(1, 0), work(2, 0)]);
        costs.learn_each(&steps, &[Some(100..110), Some(150..160)]);
        assert_eq!(steps.map(|step| costs.nanos(step)), [50.0, 10.0]);
    }

    #[test]
    fn a_clock_that_is_rounded_to_100_us_makes_no_step_free() {
        for micros in [3, 30, 90, 250] {
            let (mut costs, steps, mut clock) = (Costs::new(false), [work(1, 1 << 28); 4000], 1);
            let (mut rest, mut slices) = (&steps[..], Vec::new());
            while !rest.is_empty() {
                let slice = rest.split_off(..costs.fit(rest, &mut 1e6).max(1)).unwrap();
                let rounded = |micros: u64| micros / 100 * 100_000;
                let time = |_| {
                    clock += micros;
                    Some(rounded(clock - micros)..rounded(clock))
                };
                costs.learn_each(slice, &slice.iter().map(time).collect::<Vec<_>>());
                slices.push(slice.len() as u64 * micros);
            }
            assert!(slices.iter().all(|&micros| micros <= 1500), "{micros} us: {slices:?}");
            assert!(slices[slices.len() - 2] >= 400, "{micros} us: {slices:?}");
        }
    }

    #[test]
    fn parts_of_a_long_step_settle_near_the_budget_on_a_gpu_that_works_in_waves() {
        for wave_nanos in [5e3, 30e3, 100e3] {
            let whole = Work { workgroups: 1 << 20, part: 1 << 20, ..work(1, 1 << 40) };
            let mut costs = Costs::new(false);
            let mut slice = |_| {
                let part = (costs.workgroups_in(whole, 250e3) as u64).max(132);
                let nanos = (3e3 + part.div_ceil(528) as f64 * wave_nanos) as u64;
                costs.learn_each(&[Work { part, ..whole }], &[Some(0..nanos)]);
                nanos
            };
            let times: Vec<_> = (0..120).map(&mut slice).collect();
            assert!(times.iter().filter(|&&nanos| nanos > 275_000).count() <= 1, "{times:?}");
            assert!(times.iter().all(|&nanos| nanos <= 312_500), "{times:?}");
            assert!(times[10..].iter().all(|&nanos| nanos >= 200_000), "{times:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn on_a_noisy_gpu_slices_stay_near_their_budget(
            micros in prop::collection::vec(5.0f64..200.0, 1..12),
            noise in prop::collection::vec(0.85f64..1.15, 997),
        ) {
            let mut costs = Costs::new(false);
            let steps: Vec<Work> = (0..2000).map(|at| work(at % micros.len() as u64, 1 << 30)).collect();
            let (mut rest, mut noise, mut slices) = (&steps[..], noise.iter().cycle(), Vec::new());
            while !rest.is_empty() {
                let count = costs.fit(rest, &mut 1e6).max(1);
                let (slice, mut clock) = (rest.split_off(..count).unwrap(), 0);
                let time = |step: &Work| {
                    let start = clock;
                    clock += (1e3 * micros[step.kernel as usize] * noise.next().unwrap()) as u64;
                    Some(start..clock)
                };
                costs.learn_each(slice, &slice.iter().map(time).collect::<Vec<_>>());
                slices.push(clock);
            }
            prop_assert!(slices.iter().all(|&nanos| nanos < 1_350_000), "{:?}", slices);
            let mut warm = slices.iter().rev().skip(1).take(5);
            prop_assert!(warm.all(|nanos| (600_000..1_150_000).contains(nanos)), "{:?}", slices);
        }
    }
}
