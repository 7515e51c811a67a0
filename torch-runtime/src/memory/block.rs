//! The memory of one tensor or arena.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use wgpu::BufferUsages;

use super::hold::{Hold, Holds, Route, Sources, Use};
use super::pool::Loan;
use super::{BufferId, Doubts, Memory, Parked, Purpose};
use crate::error::{Error, Result};
use crate::util::lock;

/// Kernels load whole quads, so a binding covers a multiple of this.
const QUAD_BYTES: u64 = 16;

/// A range of a buffer. If it is the pool's, it goes back when dropped.
///
/// The queue runs in order, so a block may be dropped as soon as its last use is submitted. One
/// that an engine's encoder uses is parked until that is submitted too.
pub(crate) struct Block {
    loan: Loan<wgpu::Buffer>,
    owner: Owner,
    /// Whether `holds` may have any, which saves a lock for each input of each run.
    is_held: AtomicBool,
    holds: Mutex<Holds>,
    /// Whether `doubts` may have any.
    is_doubted: AtomicBool,
    doubts: Mutex<Doubts>,
    memory: Arc<Memory>,
}

enum Owner {
    Pool(Purpose),
    /// With the size of the data, in whole words.
    Engine(u64),
    /// Nobody: it has no contents, and stands for a value that is only planned.
    StandIn,
}

impl Block {
    fn new(memory: &Arc<Memory>, loan: Loan<wgpu::Buffer>, owner: Owner, holds: Holds) -> Self {
        Self {
            loan,
            owner,
            is_held: AtomicBool::new(!holds.is_empty()),
            holds: Mutex::new(holds),
            is_doubted: AtomicBool::new(false),
            doubts: Mutex::default(),
            memory: memory.clone(),
        }
    }

    pub(super) fn lent(memory: &Arc<Memory>, Parked { loan, purpose, holds }: Parked) -> Self {
        Self::new(memory, loan, Owner::Pool(purpose), holds)
    }

    /// A range of the engine's buffer, which we only read.
    pub(crate) fn imported(memory: &Arc<Memory>, buffer: &wgpu::Buffer, range: Range<u64>) -> Self {
        let bytes = range.end - range.start;
        let (id, padded) = (super::id_outside_pool(), bytes.next_multiple_of(QUAD_BYTES));
        let loan = Loan::outside(buffer.clone(), id, range.start, padded);
        Self::new(memory, loan, Owner::Engine(bytes), Holds::default())
    }

    /// What a dry run or a capture has in place of a value's memory. No work may use it.
    pub(crate) fn stand_in(memory: &Arc<Memory>) -> Arc<Self> {
        let nowhere = Loan::outside(memory.gpu.receipts.buffer().clone(), BufferId::MAX, 0, 0);
        Arc::new(Self::new(memory, nowhere, Owner::StandIn, Holds::default()))
    }

    pub(crate) fn is_stand_in(&self) -> bool {
        matches!(self.owner, Owner::StandIn)
    }

    pub(crate) fn buffer(&self) -> &wgpu::Buffer {
        &self.loan.buffer
    }

    pub(crate) fn buffer_id(&self) -> BufferId {
        self.loan.id
    }

    pub(crate) fn offset(&self) -> u64 {
        self.loan.offset
    }

    /// The size that kernels bind: the data's, with padding.
    pub(crate) fn bytes(&self) -> u64 {
        self.loan.bytes
    }

    /// The size of the data, if it lies in the engine's buffer.
    pub(crate) fn imported_bytes(&self) -> Option<u64> {
        match self.owner {
            Owner::Engine(bytes) => Some(bytes),
            Owner::Pool(_) | Owner::StandIn => None,
        }
    }

    /// Whether kernels can use it where it lies.
    pub(crate) fn is_bindable(&self) -> bool {
        let alignment = self.memory.gpu.limits.min_storage_buffer_offset_alignment;
        self.buffer().usage().contains(BufferUsages::STORAGE)
            && self.offset().is_multiple_of(alignment.into())
            && self.offset() + self.bytes() <= self.buffer().size()
    }

    pub(crate) fn is_copyable(&self) -> bool {
        self.buffer().usage().contains(BufferUsages::COPY_SRC)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.buffer() == other.buffer()
            && self.offset() < other.offset() + other.bytes()
            && other.offset() < self.offset() + self.bytes()
    }

    /// Uploads whole words, `at` bytes into a block that no encoder has used.
    pub(crate) fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.memory.gpu.write(self.buffer(), self.offset() + at, bytes)
    }

    /// The checks that its contents were computed through, unless all have passed.
    pub(crate) fn doubts(&self) -> Doubts {
        if !self.is_doubted.load(Relaxed) {
            return Doubts::default();
        }
        let mut doubts = lock(&self.doubts);
        if doubts.are_cleared() {
            *doubts = Doubts::default();
            self.is_doubted.store(false, Relaxed);
        }
        doubts.clone()
    }

    /// Gives it the doubts of its new contents.
    pub(crate) fn doubt(&self, doubts: Option<&Doubts>) {
        if doubts.is_some() || self.is_doubted.load(Relaxed) {
            let mut own = lock(&self.doubts);
            *own = doubts.cloned().unwrap_or_default();
            self.is_doubted.store(doubts.is_some(), Relaxed);
        }
    }

    pub(crate) fn hold(&self, hold: &Arc<Hold>, access: Use) {
        let mut holds = lock(&self.holds);
        holds.add(hold, access);
        self.is_held.store(true, Relaxed);
    }

    /// Refuses work that would reach the queue before other work on this block that it must follow.
    pub(crate) fn admit(&self, access: Use, route: Route) -> Result<()> {
        if self.is_stand_in() {
            return Err(Error::capture(
                "a tensor that was made inside one has no value; return it, and use the result of `replay`",
            ));
        }
        if !self.is_held.load(Relaxed) {
            return Ok(());
        }
        let mut holds = lock(&self.holds);
        let outcome = holds.admit(access, route);
        self.is_held.store(!holds.is_empty(), Relaxed);
        outcome
    }

    /// Whether the work that was to write it was dropped, or is in a job that has not finished.
    pub(crate) fn is_unwritten(&self) -> bool {
        let route = Route { recording: self.memory.gpu.is_recording(), job: None };
        // An encoder that seems not to be submitted may well have been.
        self.is_held.load(Relaxed)
            && !matches!(self.admit(Use::Read, route), Ok(()) | Err(Error::NotSubmitted { .. }))
    }

    /// Adds the unsubmitted encoders, other than `own`, that its contents depend on to `sources`.
    pub(crate) fn find_sources(&self, own: &Arc<Hold>, sources: &mut Sources) {
        if self.is_held.load(Relaxed) {
            lock(&self.holds).find_sources(own, sources);
        }
    }

    /// Notes that its contents are computed from what these encoders write.
    pub(crate) fn derive_from(&self, sources: &Sources) {
        let mut holds = lock(&self.holds);
        holds.sources.clone_from(sources);
        self.is_held.store(!holds.is_empty(), Relaxed);
    }

    /// Whether this thread's next run may write to it in place, if no tensor needs the old contents.
    pub(crate) fn may_be_overwritten(&self) -> bool {
        let route = Route { recording: self.memory.gpu.is_recording(), job: None };
        self.imported_bytes().is_none() && self.admit(Use::Write, route).is_ok()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let purpose = match self.owner {
            Owner::Pool(purpose) => purpose,
            Owner::Engine(_) => return lock(&self.memory.pool).note_released(self.loan.id),
            Owner::StandIn => return,
        };
        if *self.is_held.get_mut() {
            let mut holds = std::mem::take(&mut *lock(&self.holds));
            holds.vacate();
            if !holds.is_empty() {
                let loan = self.loan.clone();
                return lock(&self.memory.parked).push(Parked { loan, purpose, holds });
            }
        }
        lock(&self.memory.pool).take_back(&self.loan);
    }
}
