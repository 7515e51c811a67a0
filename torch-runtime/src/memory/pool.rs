//! The pool's policy, over any kind of buffer, so that it is tested without a GPU.
//!
//! Small requests share slabs. A large one has a buffer to itself, so that it pins no more than its
//! size class. But the pool stays within a quarter above the most that was ever active: past that,
//! large requests share the buffers that exist, or else idle ones are released.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use super::MemoryStats;
use super::ranges::FreeRanges;
use crate::error::{Error, Result};
use torch_plan::{ALIGNMENT, size_class};

const SLAB_BYTES: u64 = 256 << 10;
/// The largest request that goes into a slab.
const SMALL_BYTES: u64 = 64 << 10;
/// Large buffers come in eight sizes an octave.
const CLASS_BITS: u32 = 3;
/// A large request takes part of a buffer up to this many times its size.
const SHARING_RATIO: u64 = 4;
/// How many trimmed sizes are remembered.
const TRIMS_REMEMBERED: usize = 16;

/// Names a buffer. Never reused.
pub(crate) type BufferId = u64;

/// How long a request will be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// For as long as the user likes, so it takes only a buffer that fits closely.
    Tensor,
    /// For one run, so it takes any idle buffer that is large enough.
    Arena,
    /// For one run, in a buffer that nothing else shares.
    Apart,
    /// Like a tensor, but it is given back when anything else needs the room.
    Derived,
}

impl Purpose {
    /// Whether a request of this size shares a slab with others.
    fn is_small(self, bytes: u64) -> bool {
        bytes <= SMALL_BYTES && self != Self::Apart
    }

    /// What a buffer that is made for such a request is called. It keeps that name when it is lent again.
    pub(super) fn name_of_buffer(self, bytes: u64) -> &'static str {
        match self {
            _ if self.is_small(bytes) => "small tensors and arenas",
            Self::Tensor => "tensor",
            Self::Arena => "arena",
            Self::Apart => "copy of an input",
            Self::Derived => "derived weights",
        }
    }
}

#[derive(Clone)]
pub(super) struct Loan<B> {
    pub(super) buffer: B,
    pub(super) id: BufferId,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    size: u64,
    is_derived: bool,
}

impl<B> Loan<B> {
    /// A range of a buffer that is not the pool's, and never comes back to it.
    pub(super) fn outside(buffer: B, id: BufferId, offset: u64, bytes: u64) -> Self {
        Self { buffer, id, offset, bytes, size: 0, is_derived: false }
    }
}

struct Slab<B> {
    buffer: B,
    size: u64,
    free: FreeRanges,
}

struct Idle<B> {
    buffer: B,
    id: BufferId,
    size: u64,
}

pub(super) struct Pool<B> {
    buffer_limit: u64,
    /// Every loan starts at a multiple of this.
    alignment: u64,
    /// Those in use. An empty slab is an idle buffer like any other.
    slabs: BTreeMap<BufferId, Slab<B>>,
    /// The longest idle first.
    idle: VecDeque<Idle<B>>,
    released: Vec<BufferId>,
    /// Sizes that were trimmed lately. One that is then made again was trimmed wrongly.
    trimmed: VecDeque<u64>,
    /// After a wrong trim, a large request may take part of a buffer of any size.
    shares_freely: bool,
    /// The most that all its buffers may hold together.
    budget: u64,
    /// The most that was active since the pool was last emptied.
    high_water: u64,
    next_id: BufferId,
    /// Here, derived bytes are among the active ones. [`Self::stats`] moves them.
    stats: MemoryStats,
}

impl<B: Clone> Pool<B> {
    pub(super) fn new(buffer_limit: u64, alignment: u64) -> Self {
        Self {
            buffer_limit,
            alignment,
            slabs: BTreeMap::new(),
            idle: VecDeque::new(),
            released: Vec::new(),
            trimmed: VecDeque::new(),
            shares_freely: false,
            budget: u64::MAX,
            high_water: 0,
            next_id: 0,
            stats: MemoryStats::default(),
        }
    }

    /// A pool in which the same ranges are in use, and nothing is idle.
    pub(super) fn without_buffers(&self) -> Pool<()> {
        let slab = |slab: &Slab<B>| Slab { buffer: (), size: slab.size, free: slab.free.clone() };
        Pool {
            slabs: self.slabs.iter().map(|(&id, it)| (id, slab(it))).collect(),
            next_id: self.next_id,
            stats: MemoryStats { pooled_bytes: 0, derived_bytes: 0, ..self.stats() },
            ..Pool::new(self.buffer_limit, self.alignment)
        }
    }

    pub(super) fn budget(&self) -> u64 {
        self.budget
    }

    pub(super) fn lend(
        &mut self,
        bytes: u64,
        purpose: Purpose,
        create: impl Fn(u64) -> Result<B>,
    ) -> Result<Loan<B>> {
        if bytes > self.buffer_limit {
            return Err(Error::TooLarge { needed: bytes, limit: self.buffer_limit });
        }
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let mut loan = match purpose.is_small(bytes) {
            true => self.lend_small(bytes, create)?,
            false => self.lend_large(bytes, purpose, create)?,
        };
        self.stats.slack_bytes -= bytes;
        self.stats.active_bytes += bytes;
        loan.is_derived = purpose == Purpose::Derived;
        self.stats.derived_bytes += if loan.is_derived { bytes } else { 0 };
        self.stats.total_allocs += 1;
        self.raise_peaks();
        Ok(loan)
    }

    pub(super) fn take_back(&mut self, loan: &Loan<B>) {
        self.stats.active_bytes -= loan.bytes;
        self.stats.derived_bytes -= if loan.is_derived { loan.bytes } else { 0 };
        self.stats.slack_bytes += loan.bytes;
        if let Some(slab) = self.slabs.get_mut(&loan.id) {
            slab.free.give(loan.offset..loan.offset + loan.bytes);
            if slab.free.largest() < slab.size {
                return;
            }
            self.slabs.remove(&loan.id);
        }
        self.stats.slack_bytes -= loan.size;
        self.stats.pooled_bytes += loan.size;
        self.idle.push_back(Idle { buffer: loan.buffer.clone(), id: loan.id, size: loan.size });
        self.keep_within(self.limit(0).saturating_add(self.stats.slack_bytes).min(self.budget));
        self.raise_peaks();
    }

    fn lend_small(&mut self, bytes: u64, create: impl Fn(u64) -> Result<B>) -> Result<Loan<B>> {
        if let Some(loan) = self.part_of_one_in_use(bytes, 0..=SLAB_BYTES) {
            return Ok(loan);
        }
        let slab = self
            .take_idle(bytes..=SLAB_BYTES)
            .map_or_else(|| self.make(bytes, SLAB_BYTES, create), Ok)?;
        Ok(self.share(slab, bytes))
    }

    fn lend_large(
        &mut self,
        bytes: u64,
        purpose: Purpose,
        create: impl Fn(u64) -> Result<B>,
    ) -> Result<Loan<B>> {
        let whole = |Idle { buffer, id, size }| Loan {
            buffer,
            id,
            offset: 0,
            bytes,
            size,
            is_derived: false,
        };
        let class = size_class(bytes, CLASS_BITS).min(self.buffer_limit);
        let largest = if matches!(purpose, Purpose::Tensor | Purpose::Derived) {
            class.max(bytes + bytes / 8)
        } else {
            u64::MAX
        };
        if let Some(idle) = self.take_idle(bytes..=largest) {
            return Ok(whole(idle));
        }
        if self.held() + class > self.limit(bytes) && purpose != Purpose::Apart {
            let freely = self.shares_freely
                || purpose == Purpose::Arena
                || self.held() + bytes > self.budget;
            let sizes =
                bytes.max(SLAB_BYTES + 1)..=if freely { u64::MAX } else { bytes * SHARING_RATIO };
            let part = self.part_of_one_in_use(bytes, sizes.clone());
            if let Some(loan) =
                part.or_else(|| self.take_idle(sizes).map(|idle| self.share(idle, bytes)))
            {
                return Ok(loan);
            }
        }
        self.make(bytes, class, create).map(whole)
    }

    fn held(&self) -> u64 {
        self.stats.active_bytes + self.stats.pooled_bytes + self.stats.slack_bytes
    }

    /// The most that the pool should hold once `bytes` more are active.
    fn limit(&self, bytes: u64) -> u64 {
        let needed = self.high_water.max(self.stats.active_bytes + bytes);
        // A few slabs are too little to be worth making again.
        (needed + needed / 4).max(4 * SLAB_BYTES).min(self.budget)
    }

    fn part_of_one_in_use(&mut self, bytes: u64, sizes: RangeInclusive<u64>) -> Option<Loan<B>> {
        self.slabs
            .iter_mut()
            .filter(|(_, slab)| sizes.contains(&slab.size))
            .find_map(|(&id, slab)| slab.lend(id, bytes))
    }

    fn share(&mut self, Idle { buffer, id, size }: Idle<B>, bytes: u64) -> Loan<B> {
        let slab = self.slabs.entry(id).or_insert(Slab {
            buffer,
            size,
            free: FreeRanges::new(size, self.alignment),
        });
        slab.lend(id, bytes).expect("an empty slab has room")
    }

    /// The smallest idle buffer with one of these sizes. It now counts as slack.
    fn take_idle(&mut self, sizes: RangeInclusive<u64>) -> Option<Idle<B>> {
        // Ties go to the oldest buffer, so that a loop binds the same ones each time round.
        let fitting = self.idle.iter().enumerate().filter(|(_, idle)| sizes.contains(&idle.size));
        let (at, _) = fitting.min_by_key(|(_, idle)| (idle.size, idle.id))?;
        let idle = self.idle.remove(at)?;
        self.stats.pooled_bytes -= idle.size;
        self.stats.slack_bytes += idle.size;
        Some(idle)
    }

    /// A new buffer for `bytes`, of the size `wanted` if the budget has room. It counts as slack.
    fn make(
        &mut self,
        bytes: u64,
        wanted: u64,
        create: impl Fn(u64) -> Result<B>,
    ) -> Result<Idle<B>> {
        let in_use = self.stats.active_bytes + self.stats.slack_bytes;
        if in_use + bytes > self.budget {
            return Err(Error::OverBudget {
                needed: in_use + bytes,
                allowed: self.budget,
                largest: Vec::new(),
            });
        }
        let size = if in_use + wanted <= self.budget { wanted } else { bytes };
        self.shares_freely |= self.trimmed.contains(&size);
        self.keep_within(
            self.limit(bytes)
                .saturating_add(self.stats.slack_bytes)
                .min(self.budget)
                .saturating_sub(size),
        );
        self.next_id += 1;
        let idle = Idle { buffer: create(size)?, id: self.next_id, size };
        self.stats.slack_bytes += size;
        Ok(idle)
    }

    pub(super) fn set_budget(&mut self, budget: u64) {
        self.budget = budget;
        self.keep_within(budget);
    }

    /// Releases idle buffers until the pool holds at most `bytes`, or none is left.
    fn keep_within(&mut self, bytes: u64) {
        while self.held() > bytes {
            let Some(trimmed) = self.release_oldest() else { break };
            self.trimmed.push_front(trimmed);
            self.trimmed.truncate(TRIMS_REMEMBERED);
        }
    }

    fn release_oldest(&mut self) -> Option<u64> {
        let Idle { id, size, .. } = self.idle.pop_front()?;
        self.stats.pooled_bytes -= size;
        self.released.push(id);
        Some(size)
    }

    pub(super) fn release_idle(&mut self) {
        while self.release_oldest().is_some() {}
        self.trimmed.clear();
        self.shares_freely = false;
        self.high_water = self.stats.active_bytes;
    }

    pub(super) fn note_released(&mut self, id: BufferId) {
        self.released.push(id);
    }

    pub(super) fn take_released(&mut self) -> Vec<BufferId> {
        std::mem::take(&mut self.released)
    }

    fn raise_peaks(&mut self) {
        let stats = &mut self.stats;
        stats.peak_active_bytes =
            stats.peak_active_bytes.max(stats.active_bytes - stats.derived_bytes);
        stats.peak_bytes = stats.peak_bytes.max(stats.active_bytes + stats.pooled_bytes);
        self.high_water = self.high_water.max(stats.active_bytes);
    }

    pub(super) fn reset_peaks(&mut self) {
        (self.stats.peak_bytes, self.stats.peak_active_bytes) = (0, 0);
        self.raise_peaks();
    }

    pub(super) fn stats(&self) -> MemoryStats {
        let MemoryStats { active_bytes, pooled_bytes, derived_bytes, .. } = self.stats;
        MemoryStats {
            active_bytes: active_bytes - derived_bytes,
            pooled_bytes: pooled_bytes + derived_bytes,
            budget_bytes: Some(self.budget).filter(|&bytes| bytes != u64::MAX),
            ..self.stats
        }
    }
}

impl<B: Clone> Slab<B> {
    fn lend(&mut self, id: BufferId, bytes: u64) -> Option<Loan<B>> {
        let offset = self.free.take(bytes)?;
        Some(Loan {
            buffer: self.buffer.clone(),
            id,
            offset,
            bytes,
            size: self.size,
            is_derived: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn loans_are_disjoint_and_every_byte_is_accounted_for(
            steps in prop::collection::vec((0u32..21, 1.0f64..2.0, any::<bool>(), any::<prop::sample::Index>()), 1..200),
            alignment in prop::sample::select(&[ALIGNMENT, 512]),
        ) {
            let made = std::cell::RefCell::new(Vec::new());
            let create = |size| {
                let buffer = Rc::new(size);
                made.borrow_mut().push(Rc::downgrade(&buffer));
                Ok(buffer)
            };
            let mut pool = Pool::new(1 << 30, alignment);
            let mut loans: Vec<Loan<Rc<u64>>> = Vec::new();
            for (octave, scale, lend, pick) in steps {
                if lend || loans.is_empty() {
                    let bytes = (f64::from(1 << octave) * scale) as u64;
                    let new = pool.lend(bytes, Purpose::Tensor, create).unwrap();
                    prop_assert!(new.bytes >= bytes && new.offset + new.bytes <= *new.buffer);
                    prop_assert_eq!(new.offset % alignment, 0);
                    for old in loans.iter().filter(|old| old.id == new.id) {
                        prop_assert!(old.offset + old.bytes <= new.offset || new.offset + new.bytes <= old.offset);
                    }
                    loans.push(new);
                } else {
                    pool.take_back(&loans.swap_remove(pick.index(loans.len())));
                }
                let stats = pool.stats();
                let held: u64 = made.borrow().iter().filter_map(|buffer| buffer.upgrade()).map(|size| *size).sum();
                prop_assert_eq!(stats.active_bytes, loans.iter().map(|loan| loan.bytes).sum::<u64>());
                prop_assert_eq!(stats.active_bytes + stats.pooled_bytes + stats.slack_bytes, held);
            }
            loans.drain(..).for_each(|loan| pool.take_back(&loan));
            pool.release_idle();
            prop_assert!(made.borrow().iter().all(|buffer| buffer.upgrade().is_none()));
        }
    }

    #[test]
    fn a_frame_whose_phases_need_different_sizes_settles() {
        let made = std::cell::Cell::new(0);
        let create = |_| Ok(made.replace(made.get() + 1));
        let mut pool = Pool::new(1 << 30, ALIGNMENT);
        let mut frame = || {
            for phase in [&[8u64 << 20][..], &[4 << 20, 4 << 20], &[3 << 20, 5 << 20]] {
                let loans: Vec<_> = phase
                    .iter()
                    .map(|&bytes| pool.lend(bytes, Purpose::Tensor, create).unwrap())
                    .collect();
                loans.iter().for_each(|loan| pool.take_back(loan));
            }
        };
        (0..2).for_each(|_| frame());
        let warm = made.get();
        (0..10).for_each(|_| frame());
        assert_eq!(made.get(), warm);
        assert!(pool.stats().peak_bytes <= 10 << 20);
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn varying_frames_stay_within_a_quarter_above_the_largest_live_set(
            frames in prop::collection::vec(prop::collection::vec(100_000u64..20_000_000, 1..5), 1..100),
            budget in 60_000_000u64..200_000_000,
        ) {
            let mut pool = Pool::new(1 << 30, ALIGNMENT);
            pool.set_budget(budget);
            for frame in frames {
                let purposes = [Purpose::Tensor, Purpose::Tensor, Purpose::Tensor, Purpose::Arena].into_iter().rev().take(frame.len()).rev();
                let loans: Vec<_> = frame.iter().zip(purposes).filter_map(|(&bytes, purpose)| pool.lend(bytes, purpose, |_| Ok(())).ok()).collect();
                prop_assert!(pool.held() <= budget);
                loans.iter().for_each(|loan| pool.take_back(loan));
                let stats = pool.stats();
                prop_assert!(stats.pooled_bytes <= (stats.peak_active_bytes * 5 / 4).max(1 << 20), "{:?}", stats);
            }
        }
    }
}
