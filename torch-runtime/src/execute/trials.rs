//! Times kernel variants in the program's own work, and keeps the quickest.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::commands::Commands;
use super::encode::Slice;
use super::{Executor, Timed, Timings};
use crate::error::Result;
use crate::util::{Instant, lock};
use torch_plan::{Choices, Decision, FastPaths, Profile, Trial};

/// Among the choices, this names the number of the GPU's cores.
pub(crate) const CORES: &str = "cores";
/// Among the choices, this says whether matrix units that needed a trial have passed it: `on` or `off`.
pub(crate) const MATRIX_UNITS: &str = "matrix-units";

/// How many of the best variants by estimate are timed.
const RANKS: usize = 12;
/// How often all of them are timed in turn. The quickest time of each counts.
const ROUNDS: usize = 3;
/// A GPU that has idled while kernels compiled runs at a fraction of its clock, and needs this long to raise it.
const WARM_UP: Duration = Duration::from_millis(300);
/// A variant must take under this share of the time of one with a better estimate, to replace it.
const MARGIN: f64 = 0.98;

/// The timed runs whose results have not been read, each with what its steps tried.
#[derive(Default)]
pub(super) struct Trials(Mutex<Vec<(Vec<Vec<Trial>>, Timings)>>);

impl Trials {
    /// Encodes a slice with each step timed.
    pub(super) fn dispatch(
        &self,
        executor: &Executor,
        commands: &mut Commands,
        slice: &Slice,
    ) -> Result<()> {
        let plan = &slice.compiled.plan;
        let timed_ranges = vec![1; plan.steps.len()];
        let timings = commands.dispatch(
            executor,
            slice,
            Timed { timed_ranges: &timed_ranges, may_wait: false },
        )?;
        let tried = (0..plan.steps.len())
            .map(|at| plan.trials(at, slice.trace).cloned().collect())
            .collect();
        lock(&self.0).extend(timings.map(|timings| (tried, timings)));
        Ok(())
    }

    /// For each run, each trial with the nanoseconds of all its steps. The GPU must have finished.
    fn take(&self) -> impl Iterator<Item = (Trial, u64)> + use<> {
        std::mem::take(&mut *lock(&self.0)).into_iter().flat_map(|(tried, timings)| {
            let mut totals = BTreeMap::<Trial, Option<u64>>::new();
            for (trials, time) in tried.into_iter().zip(timings.times().unwrap_or_default()) {
                for trial in trials {
                    let total = totals.entry(trial).or_insert(Some(0));
                    *total = total.zip(time.as_ref()).map(|(sum, it)| sum + (it.end - it.start));
                }
            }
            totals.into_iter().filter_map(|(trial, total)| Some((trial, total?)))
        })
    }
}

/// Ends the trials however [`Executor::tune`] is left.
struct Tuning<'a> {
    executor: &'a Executor,
    chosen: BTreeMap<String, String>,
}

impl Drop for Tuning<'_> {
    fn drop(&mut self) {
        self.executor.set_chosen(std::mem::take(&mut self.chosen));
        lock(&self.executor.trials.0).clear();
    }
}

impl Executor {
    /// The variant for each piece of work that was timed.
    pub(crate) fn chosen(&self) -> BTreeMap<String, String> {
        self.plans.choices().chosen.clone()
    }

    pub(crate) fn set_chosen(&self, chosen: BTreeMap<String, String>) {
        let counted = chosen.get(CORES).and_then(|count| count.parse().ok());
        let counted = counted.filter(|count| (1..=Profile::MAX_CORES).contains(count));
        self.cores.store(counted.unwrap_or(self.offered.profile.cores), Relaxed);
        if chosen.get(MATRIX_UNITS).is_some_and(|verdict| verdict == "on") {
            self.set_unproven(FastPaths::NONE);
        }
        self.plans.set_choices(Choices { chosen, on_trial: None });
    }

    /// Chooses a variant for whatever `run` does that has none yet. It must wait for its work.
    pub(crate) fn tune(&self, mut run: impl FnMut() -> Result<()>) -> Result<()> {
        let mut tuning = Tuning { executor: self, chosen: self.chosen() };
        tuning.try_rank(Decision::Kernel, 0);
        run()?;
        // A selection decides which kernels there are to time.
        let first = self.trials.take().map(|(trial, _)| trial.decision).min();
        let open = [Decision::Selection, Decision::Kernel].into_iter();
        open.filter(|&it| first.is_some_and(|first| first <= it))
            .try_for_each(|decision| tuning.decide(decision, &mut run))
    }
}

impl Tuning<'_> {
    /// Every other decision keeps the variant that is best by estimate.
    fn try_rank(&self, decision: Decision, rank: usize) {
        let mut ranks = [0; 2];
        ranks[decision as usize] = rank;
        let choices = Choices { chosen: self.chosen.clone(), on_trial: Some(ranks) };
        self.executor.plans.set_choices(choices);
    }

    fn decide(&mut self, decision: Decision, run: &mut impl FnMut() -> Result<()>) -> Result<()> {
        let Executor { trials, gpu, .. } = self.executor;
        let try_rank = |rank| self.try_rank(decision, rank);
        let take = || trials.take().filter(|(trial, _)| trial.decision == decision);
        // Everything is compiled first. Each trial has its rank and its least time.
        let (mut times, mut ranks) = (BTreeMap::<Trial, (usize, u64)>::new(), 0);
        while ranks < RANKS {
            try_rank(ranks);
            run()?;
            let known = times.len();
            take().for_each(|(trial, time)| _ = times.entry(trial).or_insert((ranks, time)));
            if times.len() == known {
                break;
            }
            ranks += 1;
        }
        let start = Instant::now();
        while ranks > 0 && !gpu.is_software() && start.elapsed() < WARM_UP {
            run()?;
            take().for_each(drop);
        }
        for rank in (0..ranks).cycle().take(ROUNDS * ranks) {
            try_rank(rank);
            run()?;
            for (trial, time) in take() {
                times.entry(trial).and_modify(|(_, least)| *least = time.min(*least));
            }
        }

        let mut by_rank: Vec<_> = times.into_iter().collect();
        by_rank.sort_by_key(|&(_, (rank, _))| rank);
        let mut best = BTreeMap::<String, (String, u64)>::new();
        for (Trial { work, variant, .. }, (_, time)) in by_rank {
            log::debug!(target: "torch::tuning", "{work} as {variant}: {time} ns");
            if best.get(&work).is_none_or(|(_, least)| (time as f64) < MARGIN * *least as f64) {
                best.insert(work, (variant, time));
            }
        }
        self.chosen.extend(best.into_iter().map(|(work, (variant, _))| (work, variant)));
        Ok(())
    }
}
