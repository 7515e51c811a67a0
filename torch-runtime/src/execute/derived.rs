//! Gives a run what earlier ones have derived from its weights, and keeps what it derives itself.

use std::sync::Arc;

use torch_plan::{Derivation, Plan};

use super::Executor;
use super::placement::Placed;
use crate::memory::{Block, Fate, Key, Purpose, Results, Use};
use crate::util::lock;

/// For each of a plan's derivations, the memory of its results, unless those lie in the arena. The lists are reused.
#[derive(Default)]
pub(super) struct Derived {
    /// With whether the run is to read them or to write them.
    results: Vec<Option<(Results, Use)>>,
    key: Key,
}

impl Derived {
    /// For a run that does all its work, in the arena.
    pub(super) fn none() -> &'static Self {
        static NONE: Derived = Derived { results: Vec::new(), key: Key::EMPTY };
        &NONE
    }

    /// Whether a step's launch at `position` is left out, since its results are there already.
    #[inline]
    pub(super) fn has_done(&self, plan: &Plan, step: usize, position: usize) -> bool {
        let results =
            plan.derivations.of_launch(step, position).and_then(|it| self.results.get(it));
        matches!(results, Some(Some((_, Use::Read))))
    }

    #[inline]
    pub(super) fn block(&self, plan: &Plan, lease: usize) -> Option<&Block> {
        let (number, at) = plan.derivations.of_lease(lease)?;
        self.results.get(number)?.as_ref().map(|(results, _)| &results[at])
    }

    pub(super) fn uses(&self) -> impl Iterator<Item = (&Block, Use)> + Clone {
        self.results
            .iter()
            .flatten()
            .flat_map(|(results, access)| results.iter().map(|block| (block, *access)))
    }

    /// `false` if a source is the engine's, which may change it at any time.
    fn find_key(
        &mut self,
        derivation: &Derivation,
        Placed { compiled, trace, placement }: Placed,
    ) -> bool {
        let sources = derivation.sources.iter().map(|&slot| placement.block(slot));
        let versions = sources.clone().map(|block| block.version());
        self.key.set(
            derivation.recipe(&compiled.plan),
            versions,
            derivation.values(&compiled.plan, trace),
        );
        sources.clone().all(|block| block.imported_bytes().is_none())
    }
}

impl Executor {
    /// Comes after a run has been given all that it needs, and cannot fail: what gets no memory lies in the arena.
    pub(super) fn recall(&self, run: Placed) -> Derived {
        let plan = &run.compiled.plan;
        if plan.derivations.all.is_empty() || run.compiled.is_trial {
            return Derived::default();
        }
        let (mut derived, encoder) =
            (lock(&self.spare_derived).pop().unwrap_or_default(), self.hold());
        let mut wanted = Vec::new();
        let mut kept = lock(&self.memory.derived);
        for (number, derivation) in plan.derivations.all.iter().enumerate() {
            let has_key = derived.find_key(derivation, run);
            let known =
                kept.get(&derived.key).filter(|_| has_key).map(|it| (it.clone(), it[0].makers()));
            let is_lost = |fate| matches!(fate, Some(Fate::Discarded | Fate::Spoilt));
            derived.results.push(match known {
                // This run must not come to depend on another encoder, which could be dropped.
                Some((results, makers)) if !makers.iter().any(|it| is_lost(it.fate())) => {
                    let is_own =
                        |maker| encoder.as_ref().is_some_and(|own| Arc::ptr_eq(own, maker));
                    makers.iter().all(is_own).then_some((results, Use::Read))
                }
                _ => {
                    wanted.extend((has_key && kept.is_wanted(&derived.key)).then_some(number));
                    None
                }
            });
        }
        kept.end_run();
        drop(kept);

        for number in wanted {
            let sizes = plan.derivations.all[number]
                .results
                .iter()
                .map(|&lease| plan.arena.leases[lease].bytes);
            let blocks = sizes.map(|bytes| self.memory.allocate(bytes, Purpose::Derived).ok());
            derived.results[number] =
                blocks.collect::<Option<Results>>().map(|results| (results, Use::Write));
        }
        self.forget_released();
        derived
    }

    /// Keeps the results that a run has written. Its commands are submitted, or an encoder holds them.
    pub(super) fn retain(&self, run: Placed, mut derived: Derived) {
        if derived.results.is_empty() {
            return;
        }
        for (number, derivation) in run.compiled.plan.derivations.all.iter().enumerate() {
            if let Some((results, Use::Write)) = derived.results[number].take() {
                derived.find_key(derivation, run);
                derivation
                    .sources
                    .iter()
                    .for_each(|&slot| run.placement.block(slot).note_derived());
                let gone = lock(&self.memory.derived).insert(&derived.key, results);
                drop(gone);
            }
        }
        derived.results.clear();
        lock(&self.spare_derived).push(derived);
    }
}

/// Each block keeps the device's memory alive, which keeps those blocks.
impl Drop for Executor {
    fn drop(&mut self) {
        self.memory.release_derived();
        // Gathered runs keep the device alive too, and it must not end on their timer's thread.
        self.gpu.send_gathered();
    }
}
