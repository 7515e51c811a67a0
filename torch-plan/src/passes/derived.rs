//! Finds the work that depends only on weights and constants: packed weights, folded norms, masks and tables.
//!
//! Such work has its steps and its place in the arena like any other. A run that finds the results kept from an earlier
//! run binds those, and leaves the work's launches out. So keeping results changes no kernel.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use super::{Home, Lease, Schedule, SlotId};
use crate::ir::{Node, Trace};
use crate::lower::{Launch, Place, Step};
use crate::prims::Op;

/// Results are kept if they take at most twice the memory of their weights, and this much more.
const ALLOWANCE_BYTES: u64 = 1 << 20;
/// Results that are made of constants alone are kept up to this size.
const TABLE_BYTES: u64 = 8 << 20;

/// The steps that read only weights and each other's results, and the slots that nothing else writes.
pub(super) fn fixed_work(schedule: &Schedule, nodes: &[Node]) -> (Vec<bool>, Vec<bool>) {
    let may_be_fixed =
        |slot: &super::Slot| slot.home == Home::Arena || nodes[slot.node as usize].is_weight();
    let mut slots: Vec<_> = schedule.slots.iter().map(may_be_fixed).collect();
    let mut steps = vec![true; schedule.groups.len()];
    // A later step that overwrites a slot makes the earlier step that filled it unfit to keep, so this may take several
    // rounds.
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for (group, is_fixed) in
            schedule.groups.iter().zip(&mut steps).filter(|(_, is_fixed)| **is_fixed)
        {
            let slot_of = |id: u32| schedule.slot_of[id as usize].map(|slot| slot as usize);
            let members = || group.nodes.iter().map(|&id| &nodes[id as usize]);
            let written = || group.nodes.iter().filter_map(|&id| slot_of(id));
            let mut used = members().flat_map(Node::sources).filter_map(slot_of).chain(written());
            // A user's kernel may give other results each time.
            *is_fixed = used.all(|slot| slots[slot])
                && !members().any(|it| it.op.raises() || matches!(it.op, Op::Custom(_)));
            if !*is_fixed {
                written().for_each(|slot| slots[slot] = false);
                has_changed = true;
            }
        }
    }
    (steps, slots)
}

/// Launches that turn some weights into what the rest of a plan reads of them.
#[derive(Default)]
pub struct Derivation {
    /// Each launch, as its step and its position in that step.
    launches: Vec<(usize, usize)>,
    /// The slots of the weights.
    pub sources: Vec<SlotId>,
    /// The leases that other launches read.
    pub results: Vec<usize>,
    /// A number that differs between derivations which one launch reads together, since no kernel may bind one range
    /// twice.
    colour: usize,
    recipe: OnceLock<[u64; 2]>,
}

/// A plan's derivations.
#[derive(Default)]
pub struct Derivations {
    pub all: Vec<Derivation>,
    /// For each step, the derivation that it belongs to, and whether all of its launches do or only the first.
    of_step: Vec<Option<(usize, bool)>>,
    /// For each lease that is a result, its derivation and its position there.
    of_lease: Vec<Option<(usize, usize)>>,
}

impl Derivations {
    pub(crate) fn find(
        schedule: &Schedule,
        steps: &[Arc<Step>],
        leases: &[Lease],
        trace: &Trace,
    ) -> Self {
        let reads_fixed = |launch: &Launch| slots(launch).all(|slot| schedule.fixed_slots[slot]);
        let is_fixed = |step: usize, launch: &Launch| {
            schedule.fixed_steps[step] || (launch.is_packing && reads_fixed(launch))
        };
        let launches = || {
            steps.iter().enumerate().flat_map(|(step, it)| {
                it.launches.iter().enumerate().map(move |(at, it)| (step, at, it))
            })
        };
        if !launches().any(|(step, _, launch)| is_fixed(step, launch)) {
            return Self::default();
        }

        // Launches that share memory in the arena belong to one derivation. In the sets, a step's scratch stands for
        // the step.
        let scratch = |step: usize| schedule.slots.len() + step;
        let is_in_arena = |&slot: &usize| schedule.slots[slot].home == Home::Arena;
        let (mut sets, mut is_result) =
            (Sets((0..leases.len()).collect()), vec![false; leases.len()]);
        for (step, _, launch) in launches() {
            for slot in slots(launch).filter(is_in_arena).filter(|&slot| schedule.fixed_slots[slot])
            {
                if is_fixed(step, launch) {
                    sets.join(slot, scratch(step))
                } else {
                    is_result[slot] = true
                }
            }
            is_result[scratch(step)] |=
                launch.is_packing && is_fixed(step, launch) && !schedule.fixed_steps[step];
        }
        let (mut all, mut numbers) = (Vec::<Derivation>::new(), vec![None; leases.len()]);
        for (step, at, launch) in launches().filter(|&(step, _, launch)| is_fixed(step, launch)) {
            let number = *numbers[sets.find(scratch(step))].get_or_insert(all.len());
            all.resize_with(all.len().max(number + 1), Derivation::default);
            all[number].launches.push((step, at));
            all[number]
                .sources
                .extend(slots(launch).filter(|slot| !is_in_arena(slot)).map(|slot| slot as SlotId));
        }
        for lease in (0..leases.len()).filter(|&lease| is_result[lease]) {
            numbers[sets.find(lease)].inspect(|&number| all[number].results.push(lease));
        }
        all.retain(|it| {
            let weights: u64 = it
                .sources
                .iter()
                .map(|&slot| trace.bytes(schedule.slots[slot as usize].node))
                .sum();
            let limit =
                if it.sources.is_empty() { TABLE_BYTES } else { 2 * weights + ALLOWANCE_BYTES };
            it.results.iter().map(|&lease| leases[lease].bytes).sum::<u64>() <= limit
        });

        let (mut of_step, mut of_lease) = (vec![None; steps.len()], vec![None; leases.len()]);
        for (number, derivation) in all.iter().enumerate() {
            derivation
                .launches
                .iter()
                .for_each(|&(step, _)| of_step[step] = Some((number, schedule.fixed_steps[step])));
            derivation
                .results
                .iter()
                .enumerate()
                .for_each(|(at, &lease)| of_lease[lease] = Some((number, at)));
        }
        let mut neighbours = vec![Vec::new(); all.len()];
        for (_, _, launch) in launches() {
            let read = || slots(launch).filter_map(|slot| of_lease[slot]).map(|(number, _)| number);
            read().for_each(|own| neighbours[own].extend(read().filter(|&other| other < own)));
        }
        for (number, earlier) in neighbours.iter().enumerate() {
            all[number].colour =
                earlier.iter().map(|&other| all[other].colour + 1).max().unwrap_or(0);
        }
        Self { all, of_step, of_lease }
    }

    /// The derivation that has a step's launch at `position`.
    #[inline]
    pub fn of_launch(&self, step: usize, position: usize) -> Option<usize> {
        let (number, has_all) = (*self.of_step.get(step)?)?;
        (has_all || position == 0).then_some(number)
    }

    /// The derivation that a lease is a result of, and the lease's position among its results.
    #[inline]
    pub fn of_lease(&self, lease: usize) -> Option<(usize, usize)> {
        *self.of_lease.get(lease)?
    }
}

impl Derivation {
    /// A hash that is equal for derivations of any plan that do the same to their sources, given the same run-time
    /// values.
    pub fn recipe(&self, plan: &crate::Plan) -> [u64; 2] {
        *self.recipe.get_or_init(|| {
            [0u8, 1].map(|half| {
                let (mut hasher, mut seen) =
                    (DefaultHasher::new(), rustc_hash::FxHashMap::default());
                (half, self.colour).hash(&mut hasher);
                // Memory is numbered in the order of its first use.
                let mut number = |lease: usize| {
                    let next = seen.len();
                    (*seen.entry(lease).or_insert(next), plan.arena.leases[lease].bytes)
                };
                for &(step, at) in &self.launches {
                    let launch = &plan.steps[step].launches[at];
                    launch.hash_work(&mut hasher);
                    launch
                        .places
                        .iter()
                        .for_each(|&place| number(plan.lease(step, place)).hash(&mut hasher));
                }
                self.results.iter().for_each(|&lease| number(lease).hash(&mut hasher));
                hasher.finish()
            })
        })
    }

    /// The run-time values that the derivation's launches take.
    pub fn values<'a>(
        &'a self,
        plan: &'a crate::Plan,
        trace: &'a Trace,
    ) -> impl Iterator<Item = u32> + 'a {
        self.launches
            .iter()
            .flat_map(|&(step, at)| plan.steps[step].launches[at].run_time_values(trace))
    }
}

fn slots(launch: &Launch) -> impl Iterator<Item = usize> {
    launch
        .places
        .iter()
        .filter_map(|place| if let Place::Slot(slot) = place { Some(*slot as usize) } else { None })
}

/// Disjoint sets: each number's parent.
struct Sets(Vec<usize>);

impl Sets {
    fn find(&mut self, mut number: usize) -> usize {
        while self.0[number] != number {
            self.0[number] = self.0[self.0[number]];
            number = self.0[number];
        }
        number
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a] = b;
    }
}
