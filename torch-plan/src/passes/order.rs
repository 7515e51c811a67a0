//! Looks for an order of the steps that keeps less memory alive than the program's own order. This pass needs sizes, so
//! it runs for each geometry.
//!
//! ```text
//! a = f(x);  b = g(x);  sum(a);  sum(b)      becomes      a = f(x);  sum(a);  b = g(x);  sum(b)
//! ```

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use smallvec::SmallVec;

use super::dependencies::Dependencies;
use super::{Home, Schedule};
use crate::ir::{Node, NodeId, Trace};

/// A new order has to save this much, and an eighth of the peak. The program's own order is easier to follow in a
/// profile.
pub(super) const LEAST_SAVING: u64 = 1 << 20;

/// A step that uses no more of the arena than this costs nothing by running early.
const NEGLIGIBLE: u64 = 4 << 10;

/// What a schedule's steps wait for, and the memory in the arena that they use.
pub(super) struct Flow {
    earlier: Vec<SmallVec<[usize; 4]>>,
    later: Vec<SmallVec<[usize; 4]>>,
    slots: Vec<SmallVec<[usize; 4]>>,
    /// For each slot, a node of its size and the steps that use it.
    users: Vec<(NodeId, SmallVec<[usize; 4]>)>,
}

impl Flow {
    /// The flow of a schedule in which no slot has been reused yet.
    pub(super) fn of(schedule: &Schedule, nodes: &[Node], graph: &Dependencies) -> Self {
        let (count, mut step_of) = (schedule.groups.len(), vec![None; nodes.len()]);
        for (step, group) in schedule.groups.iter().enumerate() {
            group.nodes.iter().for_each(|&id| step_of[id as usize] = Some(step));
        }
        let users = schedule.slots.iter().map(|slot| (slot.node, SmallVec::new())).collect();
        let [earlier, later, slots] = [(); 3].map(|()| vec![SmallVec::new(); count]);
        let mut flow = Self { earlier, later, slots, users };
        for (step, group) in schedule.groups.iter().enumerate() {
            let waiting = group.nodes.iter().flat_map(|&id| &graph.later[id as usize]);
            flow.later[step] = distinct(
                waiting.filter_map(|&(id, _)| step_of[id as usize]).filter(|&it| it != step),
            );
            flow.later[step].iter().for_each(|&next| flow.earlier[next].push(step));
            let used = group.nodes.iter().flat_map(|&id| nodes[id as usize].sources().chain([id]));
            let slots =
                used.filter_map(|id| schedule.slot_of[id as usize]).map(|slot| slot as usize);
            flow.slots[step] =
                distinct(slots.filter(|&slot| schedule.slots[slot].home == Home::Arena));
            flow.slots[step].iter().for_each(|&slot| flow.users[slot].1.push(step));
        }
        flow
    }

    /// The steps in a better order, if there is one.
    pub(super) fn leaner_order(&self, trace: &Trace) -> Option<Vec<usize>> {
        let bytes: Vec<_> = self.users.iter().map(|&(node, _)| trace.bytes(node)).collect();
        let own: Vec<_> = (0..self.slots.len()).collect();
        let orders = [&own, &self.on_demand()].map(|order| self.freeing_early(order, &bytes));
        let (best, peak) = (
            orders.into_iter().min_by_key(|order| self.peak(order, &bytes))?,
            self.peak(&own, &bytes),
        );
        (self.peak(&best, &bytes) + LEAST_SAVING.max(peak / 8) <= peak).then_some(best)
    }

    fn peak(&self, order: &[usize], bytes: &[u64]) -> u64 {
        let mut left: Vec<_> = self.users.iter().map(|(_, steps)| steps.len()).collect();
        let (mut alive, mut peak) = (0, 0);
        for slots in order.iter().map(|&step| &self.slots[step]) {
            let is_new = |&&slot: &&usize| left[slot] == self.users[slot].1.len();
            alive += slots.iter().filter(is_new).map(|&slot| bytes[slot]).sum::<u64>();
            peak = peak.max(alive);
            for &slot in slots {
                left[slot] -= 1;
                alive -= if left[slot] == 0 { bytes[slot] } else { 0 };
            }
        }
        peak
    }

    /// An order that runs each step just before the first step that needs it.
    fn on_demand(&self) -> Vec<usize> {
        let (mut order, mut is_met) = (Vec::new(), vec![false; self.slots.len()]);
        let last_steps = (0..self.slots.len()).filter(|&step| self.later[step].is_empty());
        // The steps of a depth-first search, each with how many of the steps that it waits for have been visited.
        let mut path: Vec<_> = last_steps.rev().map(|step| (step, 0)).collect();
        while let Some((step, seen)) = path.pop() {
            let Some(&next) = self.earlier[step].get(seen) else {
                order.push(step);
                continue;
            };
            path.push((step, seen + 1));
            path.extend((!std::mem::replace(&mut is_met[next], true)).then_some((next, 0)));
        }
        order
    }

    /// `order`, except that a step which frees more memory than it takes runs as soon as it can. So does a step on a few
    /// numbers, such as an optimiser's count of steps, which the gradient of every weight may be waiting for.
    fn freeing_early(&self, order: &[usize], bytes: &[u64]) -> Vec<usize> {
        let mut ranks = vec![0; order.len()];
        order.iter().enumerate().for_each(|(rank, &step)| ranks[step] = rank);
        let mut waits: Vec<_> = self.earlier.iter().map(|steps| steps.len()).collect();
        let mut left: Vec<_> = self.users.iter().map(|(_, steps)| steps.len()).collect();
        let entry = |step: usize, left: &[usize]| {
            let sum = |counts: &dyn Fn(usize) -> bool| {
                self.slots[step].iter().filter(|&&it| counts(it)).map(|&it| bytes[it]).sum::<u64>()
            };
            let frees =
                sum(&|slot| left[slot] == 1) > sum(&|slot| left[slot] == self.users[slot].1.len());
            (frees || (1..=NEGLIGIBLE).contains(&sum(&|_| true)), Reverse(ranks[step]), step)
        };
        let first_steps = (0..order.len()).filter(|&step| waits[step] == 0);
        let mut ready: BinaryHeap<_> = first_steps.map(|step| entry(step, &left)).collect();
        let (mut better, mut is_done) = (Vec::new(), vec![false; order.len()]);
        while let Some((_, _, step)) = ready.pop() {
            if std::mem::replace(&mut is_done[step], true) {
                continue;
            }
            better.push(step);
            self.slots[step].iter().for_each(|&slot| left[slot] -= 1);
            self.later[step].iter().for_each(|&next| waits[next] -= 1);
            // A step that is now the last user of a slot would free it, and so is looked at again.
            let dying = self.slots[step].iter().filter(|&&slot| left[slot] == 1);
            let changed = dying.flat_map(|&slot| &self.users[slot].1).chain(&self.later[step]);
            ready.extend(
                changed.filter(|&&it| waits[it] == 0 && !is_done[it]).map(|&it| entry(it, &left)),
            );
        }
        better
    }
}

fn distinct(numbers: impl Iterator<Item = usize>) -> SmallVec<[usize; 4]> {
    let mut all: SmallVec<[_; 4]> = numbers.collect();
    all.sort_unstable();
    all.dedup();
    all
}
