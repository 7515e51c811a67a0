//! A schedule with sizes: its launches and its arena.

use std::sync::Arc;

use crate::NodeId;
use crate::error::{PlanError, Result};
use crate::ir::{Geometry, Trace};
use crate::lower::{Context, Place, Step, live};
use crate::passes::{ArenaLayout, Derivations, Lease, Repeats, Savings, Spot};
use crate::{ALIGNMENT, Choices, Home, Schedule, Target, Trial, size_class};

/// Slots below this are rounded up coarsely, so that a size which creeps upward (a decoder's
/// scores) seldom changes the layout or the bind groups.
const COARSE_BYTES: u64 = 256 << 10;

/// Everything needed to replay a trace with one geometry.
pub struct Plan {
    pub schedule: Arc<Schedule>,
    /// How this plan's schedule differs from the structure's own.
    savings: Savings,
    pub geometry: Geometry,
    /// A step for each group.
    pub steps: Vec<Arc<Step>>,
    /// For each step, the earlier step that it took its kernels from as this plan was made.
    pub originals: Vec<Option<usize>>,
    /// Has a lease for each slot, and then one for each step's scratch.
    pub arena: Arc<ArenaLayout>,
    /// The memory of the results that outlive the run.
    pub output_bytes: u64,
    pub derivations: Derivations,
    /// The steps of users' kernels that have read-only bindings, or an indirect grid.
    pub read_only_steps: Vec<usize>,
    /// The size of [`Place::Grids`].
    pub grid_bytes: u64,
}

impl Plan {
    /// Sizes `schedule` for `trace`, keeping every part of `previous` whose sizes are unchanged.
    pub fn new(
        schedule: Arc<Schedule>,
        trace: &Trace,
        target: &Target,
        choices: &Choices,
        previous: Option<&Self>,
    ) -> Result<Self> {
        let buffers = schedule.slots.iter().filter(|slot| trace.node(slot.node).texels().is_none());
        let largest = buffers.map(|slot| trace.bytes(slot.node)).max().unwrap_or(0);
        if largest > target.buffer_bytes {
            return Err(PlanError::TooLarge { needed: largest, limit: target.buffer_bytes });
        }

        let savings = schedule.savings(trace, target);
        // Steps that stop at a count carry their plan's own grids.
        let previous = previous.filter(|old| old.savings == savings && old.grid_bytes == 0);
        let schedule = match previous {
            Some(old) => old.schedule.clone(),
            None if savings == Savings::default() => schedule,
            None => Arc::new(schedule.with(&savings, &trace.nodes, target)),
        };

        let mut steps: Vec<Arc<Step>> = Vec::with_capacity(schedule.groups.len());
        let mut repeats = Repeats::new(&schedule, trace);
        let mut originals = vec![None; schedule.groups.len()];
        for (at, group) in schedule.groups.iter().enumerate() {
            let unchanged = |old: &&Self| {
                group.nodes.iter().all(|&id| old.geometry.has_sizes_of(id, &trace.geometry, id))
            };
            let cx = Context::new(group, &schedule, trace, target, choices);
            steps.push(if let Some(old) = previous.filter(unchanged) {
                old.steps[at].clone()
            } else if let Some(original) = repeats.original_of(at) {
                let step = repeats.repeat(&steps[original], original, at);
                debug_assert!(
                    trace.lower(group.anchor, cx).is_ok_and(|own| own.launches == step.launches
                        && own.scratch_bytes == step.scratch_bytes),
                    "step {at} does not repeat step {original}"
                );
                originals[at] = Some(original);
                Arc::new(step)
            } else {
                Arc::new(trace.lower(group.anchor, cx)?)
            });
        }

        let grid_bytes =
            live::GRID_BYTES * u64::from(live::limit(&mut steps, &schedule, trace, target)?);
        if grid_bytes > 0 {
            originals.fill(None);
        }

        let rounded = |bytes: u64| match bytes {
            0 => 0,
            1..COARSE_BYTES => {
                size_class(bytes, 2).min(bytes.next_multiple_of(target.page_bytes.into()))
            }
            _ => bytes.next_multiple_of(ALIGNMENT),
        };
        let slots = schedule.slots.iter().map(|slot| match slot.is_in_arena() {
            true => {
                Lease { bytes: rounded(trace.bytes(slot.node)), first: slot.first, last: slot.last }
            }
            false => Lease::default(),
        });
        let scratch = (0..).zip(&steps).map(|(at, step)| Lease {
            bytes: rounded(step.scratch_bytes),
            first: at,
            last: at,
        });
        let leases: Vec<Lease> = slots.chain(scratch).collect();
        let derivations = Derivations::find(&schedule, &steps, &leases, trace);
        let arena = match previous.filter(|old| old.arena.leases == leases) {
            Some(old) => old.arena.clone(),
            None => Arc::new(ArenaLayout::new(leases, target.buffer_bytes)),
        };

        let outputs = schedule.slots.iter().filter(|slot| slot.home == Home::Output);
        let output_bytes =
            outputs.map(|slot| trace.bytes(slot.node).next_multiple_of(ALIGNMENT)).sum();
        let reads_only = |&at: &usize| steps[at].launches[0].read_only_places() != 0;
        let read_only_steps = (0..steps.len()).filter(reads_only).collect();
        let geometry = trace.geometry.clone();
        let plan = Self {
            schedule,
            savings,
            geometry,
            steps,
            originals,
            arena,
            output_bytes,
            derivations,
            read_only_steps,
            grid_bytes,
        };
        if cfg!(debug_assertions) {
            plan.validate(trace, target)
                .unwrap_or_else(|why| panic!("{why} in:\n{}", plan.display(trace)));
        }
        Ok(plan)
    }

    /// The variants that the step `at` tries, while those are being timed.
    pub fn trials<'a>(&'a self, at: usize, trace: &'a Trace) -> impl Iterator<Item = &'a Trial> {
        let members =
            if trace.selections.is_empty() { &[][..] } else { &self.schedule.groups[at].nodes }
                .iter();
        let selection = members.filter_map(|id| trace.selections.get(id)).take(1);
        selection.chain(&self.steps[at].trial)
    }

    /// The memory that a run takes from the pool.
    pub fn needed_bytes(&self) -> u64 {
        self.arena.bytes() + self.output_bytes
    }

    /// The step `at` as it would be on another target.
    pub fn step_for(&self, at: usize, trace: &Trace, target: &Target) -> Result<Step> {
        let (schedule, choices) = (&*self.schedule, &Choices::default());
        let group = &schedule.groups[at];
        trace.lower(group.anchor, Context::new(group, schedule, trace, target, choices))
    }

    /// The arithmetic of the step `at`, and the size of what it reads and writes.
    pub fn flops_and_bytes(&self, at: usize, trace: &Trace) -> (u64, u64) {
        let step = &self.steps[at];
        let bytes =
            step.launches.iter().flat_map(|launch| &launch.places).map(|place| match place {
                Place::Slot(slot) => trace.bytes(self.schedule.slots[*slot as usize].node),
                Place::Scratch => step.scratch_bytes,
                Place::PartOfScratch { bytes, .. } => u64::from(*bytes),
                Place::Faults | Place::Grids => 0,
            });
        (self.schedule.groups[at].nodes.iter().map(|&id| trace.flops(id)).sum(), bytes.sum())
    }

    /// The node that a step's time is likeliest to go to: its product or reduction, or else a node of the call with the
    /// most arithmetic. `call` tells which call a node is part of.
    pub fn costliest(&self, at: usize, trace: &Trace, call: impl Fn(NodeId) -> u32) -> NodeId {
        let group = &self.schedule.groups[at];
        if trace.node(group.anchor).class().is_anchor() {
            return group.anchor;
        }
        let calls = group.nodes.chunk_by(|&a, &b| call(a) == call(b));
        let flops = |nodes: &&[NodeId]| nodes.iter().map(|&id| trace.flops(id)).sum::<u64>();
        calls.rev().max_by_key(flops).map_or(group.anchor, |nodes| nodes[0])
    }

    /// For each step, the memory that the run needs then: its live intermediates and its results so far.
    pub fn live_bytes(&self, trace: &Trace) -> Vec<u64> {
        let mut changes = vec![0i64; self.steps.len() + 1];
        let outputs = self.schedule.slots.iter().filter(|slot| slot.home == Home::Output);
        let last = self.steps.len() as u32 - 1;
        let outputs = outputs.map(|slot| Lease {
            bytes: trace.bytes(slot.node).next_multiple_of(ALIGNMENT),
            first: slot.first,
            last,
        });
        for Lease { bytes, first, last } in self.arena.leases.iter().copied().chain(outputs) {
            changes[first as usize] += bytes as i64;
            changes[last as usize + 1] -= bytes as i64;
        }
        changes
            .iter()
            .scan(0, |live, change| {
                *live += change;
                Some(*live as u64)
            })
            .collect()
    }

    /// Where in the arena a place of the step `step` lies, and its size.
    #[inline]
    pub fn spot(&self, step: usize, place: Place) -> (Spot, u64) {
        let lease = self.lease(step, place);
        (self.arena.spots[lease], self.arena.leases[lease].bytes)
    }

    /// The position among the arena's leases of a place of the step `step`.
    #[inline]
    pub fn lease(&self, step: usize, place: Place) -> usize {
        match place {
            Place::Slot(slot) => slot as usize,
            Place::Scratch | Place::PartOfScratch { .. } => self.schedule.slots.len() + step,
            Place::Faults | Place::Grids => unreachable!("{place:?} is not in the arena"),
        }
    }
}
