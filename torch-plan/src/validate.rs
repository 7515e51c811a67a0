//! Checks that a trace and its plan are legal. Debug builds run these on everything that is planned.

use std::collections::BTreeMap;

use crate::ir::{Class, NewNode, NodeId, Trace};
use crate::lower::{Code, Place};
use crate::passes::Spot;
use crate::{ALIGNMENT, MAX_ARG_BYTES, Plan, Target};

type Outcome = Result<(), String>;

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(fault()) }
}

/// Kernels run with no bounds checks, so each view has to lie inside its node.
pub(crate) fn views_are_inside(trace: &Trace, node: &NewNode) -> Outcome {
    node.operands.iter().enumerate().try_for_each(|(position, view)| {
        let numel = i64::from(trace.geometry.extent(view.node).numel);
        let reach = node.prim.reach(position, view.layout);
        ensure(reach.as_ref().is_none_or(|it| 0 <= *it.start() && *it.end() < numel), || {
            format!("operand {position} of {:?} reaches {reach:?} of {numel} elements", node.prim)
        })
    })
}

impl Plan {
    /// The first fault in the plan of `trace`, if it has one.
    pub fn validate(&self, trace: &Trace, target: &Target) -> Outcome {
        self.reads_follow_writes(trace)?;
        self.live_slots_are_apart(trace, target)?;
        self.bindings_fit(target)
    }

    /// Goes through the steps, and follows which node's value each slot holds.
    fn reads_follow_writes(&self, trace: &Trace) -> Outcome {
        let schedule = &self.schedule;
        let slot_of = |id: NodeId| schedule.slot_of[id as usize].map(|slot| slot as usize);
        let mut held = vec![None; schedule.slots.len()];
        let inputs =
            (0..).zip(&trace.nodes).filter(|(_, it)| matches!(it.class(), Class::Input { .. }));
        inputs
            .filter_map(|(id, _)| Some((id, slot_of(id)?)))
            .for_each(|(id, slot)| held[slot] = Some(id));
        // The value that has to be in memory for a use of `id`.
        let needed = |id: NodeId| match trace.node(id).class() {
            Class::Virtual | Class::Empty | Class::Claim { keep: false } => None,
            Class::Claim { .. } if slot_of(id) == slot_of(trace.node(id).operand(0)) => {
                Some(trace.node(id).operand(0))
            }
            _ => Some(id),
        };
        for (step, group) in schedule.groups.iter().enumerate() {
            let used = group.nodes.iter().flat_map(|&id| &trace.node(id).operands);
            for id in
                used.filter(|edge| !group.contains(edge.node)).filter_map(|edge| needed(edge.node))
            {
                let is_there =
                    |slot: usize| held[slot].is_some_and(|it| it == id || needed(it) == Some(id));
                ensure(slot_of(id).is_some_and(is_there), || {
                    format!("step {step} reads %{id}, which is not in memory then")
                })?;
            }
            group
                .nodes
                .iter()
                .filter_map(|&id| Some((id, slot_of(id)?)))
                .for_each(|(id, slot)| held[slot] = Some(id));
        }
        (0..).zip(&trace.nodes).filter(|(_, node)| node.output).try_for_each(|(id, _)| {
            ensure(slot_of(id).is_some_and(|slot| held[slot] == Some(id)), || {
                format!("the output %{id} is not in memory at the end")
            })
        })
    }

    fn live_slots_are_apart(&self, trace: &Trace, target: &Target) -> Outcome {
        let (schedule, arena) = (&self.schedule, &self.arena);
        for (id, slot) in
            (0..).zip(&schedule.slot_of).filter_map(|(id, slot)| Some((id, (*slot)? as usize)))
        {
            let room = match schedule.slots[slot] {
                it if it.is_in_arena() => arena.leases[slot].bytes,
                it => trace.bytes(it.node),
            };
            ensure(trace.bytes(id) <= room, || format!("%{id} is larger than its slot"))?;
        }
        // At each step, the leases that have ended leave, and then the leases that start in that step are added.
        let leases = arena.leases.iter().zip(&arena.spots).filter(|(lease, _)| lease.bytes > 0);
        let mut events: Vec<_> = leases
            .flat_map(|(lease, &spot)| {
                [(lease.first, true, spot, lease.bytes), (lease.last + 1, false, spot, 0)]
            })
            .collect();
        events.sort_unstable();
        let mut alive = BTreeMap::<Spot, Spot>::new();
        for (step, comes, spot, bytes) in events {
            if !comes {
                alive.remove(&spot);
                continue;
            }
            let end = Spot { offset: spot.offset + bytes, ..spot };
            let is_free = alive.range(..end).next_back().is_none_or(|(_, &other)| other <= spot);
            let fits =
                end.offset <= arena.buffer_bytes[spot.buffer as usize].min(target.buffer_bytes);
            ensure(is_free && fits && spot.offset.is_multiple_of(ALIGNMENT), || {
                format!("{bytes} bytes at {spot:?} are not free in step {step}")
            })?;
            alive.insert(spot, end);
        }
        Ok(())
    }

    fn bindings_fit(&self, target: &Target) -> Outcome {
        let launches = self
            .steps
            .iter()
            .enumerate()
            .flat_map(|(at, step)| step.launches.iter().map(move |it| (at, it)));
        for (step, launch) in launches {
            for &place in &launch.places {
                let Place::Slot(slot) = place else { continue };
                let slot = self.schedule.slots[slot as usize];
                ensure((slot.first..=slot.last).contains(&(step as u32)), || {
                    format!("step {step} binds the slot of %{} outside its live range", slot.node)
                })?;
            }
            let Code::Generated(kernel) = &launch.kernel else { continue };
            let fits = kernel.buffer_pages() <= target.max_bindings
                && kernel.body.tile_bytes() <= target.workgroup_bytes()
                && 4 * u64::from(kernel.arg_words) <= MAX_ARG_BYTES
                && launch.workgroups > 0;
            ensure(fits, || format!("a kernel of step {step} is past the device's limits"))?;
        }
        Ok(())
    }
}
