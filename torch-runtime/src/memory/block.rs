//! The memory of one tensor or arena.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use wgpu::BufferUsages;

use super::doubts::History;
use super::forecast::Promise;
use super::hold::{Fate, Hold, Holds, Route, Sources, Use};
use super::pool::Loan;
use super::{BufferId, Doubts, Memory, Parked, Purpose, Resource};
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
    doubts: Mutex<History>,
    /// The references to it that do not mind a write in place. See [`Spare`].
    spare_references: AtomicUsize,
    /// Names its present contents, or is 0 if nothing has asked.
    version: AtomicU64,
    /// Whether something that was derived from those may be kept.
    has_derived: AtomicBool,
    memory: Arc<Memory>,
}

enum Owner {
    Pool(Purpose),
    /// With the size of the data, in whole words.
    Engine(u64),
    /// The engine, and the block is no buffer at all.
    Resource(Box<Resource>),
    /// Nobody: it has no contents, and stands for a value in a capture or, with its promise, in a dry run.
    StandIn(Option<Promise>),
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
            spare_references: AtomicUsize::new(0),
            version: AtomicU64::new(0),
            has_derived: AtomicBool::new(false),
            memory: memory.clone(),
        }
    }

    pub(super) fn lent(memory: &Arc<Memory>, Parked { loan, purpose, holds }: Parked) -> Self {
        Self::new(memory, loan, Owner::Pool(purpose), holds)
    }

    /// A texture or a sampler of the engine's.
    pub(crate) fn of_resource(memory: &Arc<Memory>, resource: Resource) -> Self {
        let (buffer, id) = (memory.gpu.receipts.buffer().clone(), super::id_outside_pool());
        let loan = Loan::outside(buffer, id, 0, QUAD_BYTES);
        Self::new(memory, loan, Owner::Resource(Box::new(resource)), Holds::default())
    }

    #[inline]
    pub(crate) fn resource(&self) -> Option<&Resource> {
        if let Owner::Resource(resource) = &self.owner { Some(resource) } else { None }
    }

    /// How our own kernels use it, if it is a texture.
    #[inline]
    pub(crate) fn texels(&self) -> Option<torch_shaders::Texels> {
        self.resource()?.texture()?.texels
    }

    /// A range of the engine's buffer.
    pub(crate) fn imported(memory: &Arc<Memory>, buffer: &wgpu::Buffer, range: Range<u64>) -> Self {
        let bytes = range.end - range.start;
        let (id, padded) = (super::id_outside_pool(), bytes.next_multiple_of(QUAD_BYTES));
        let loan = Loan::outside(buffer.clone(), id, range.start, padded);
        Self::new(memory, loan, Owner::Engine(bytes), Holds::default())
    }

    /// What a capture has in place of a value's memory. No work may use it.
    pub(crate) fn stand_in(memory: &Arc<Memory>) -> Arc<Self> {
        Self::nowhere(memory, None)
    }

    /// The same for a dry run.
    pub(crate) fn rehearsed(promise: Promise) -> Arc<Self> {
        Self::nowhere(&promise.forecast.memory.clone(), Some(promise))
    }

    fn nowhere(memory: &Arc<Memory>, promise: Option<Promise>) -> Arc<Self> {
        let (buffer, bytes) =
            (memory.gpu.receipts.buffer(), promise.as_ref().map_or(0, Promise::bytes));
        let loan = Loan::outside(buffer.clone(), BufferId::MAX, 0, bytes);
        Arc::new(Self::new(memory, loan, Owner::StandIn(promise), Holds::default()))
    }

    pub(crate) fn is_stand_in(&self) -> bool {
        matches!(self.owner, Owner::StandIn(_))
    }

    /// Whether it stood for a value in a dry run that is over.
    pub(crate) fn has_expired(&self) -> bool {
        matches!(&self.owner, Owner::StandIn(Some(promise)) if promise.has_expired())
    }

    pub(super) fn memory(&self) -> &Arc<Memory> {
        &self.memory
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
            Owner::Pool(_) | Owner::Resource(_) | Owner::StandIn(_) => None,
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
        self.note_change();
        self.memory.gpu.write(self.buffer(), self.offset() + at, bytes)
    }

    /// A number that no other contents, of this block or any other, ever have.
    pub(crate) fn version(&self) -> u64 {
        static LATEST: AtomicU64 = AtomicU64::new(0);
        if self.version.load(Relaxed) == 0 {
            // If another thread has been quicker, its number stands.
            let _ = self.version.compare_exchange(
                0,
                LATEST.fetch_add(1, Relaxed) + 1,
                Relaxed,
                Relaxed,
            );
        }
        self.version.load(Relaxed)
    }

    pub(crate) fn note_derived(&self) {
        self.has_derived.store(true, Relaxed);
    }

    /// Ends its version, and lets go of what was derived from that.
    #[inline]
    pub(crate) fn note_change(&self) {
        if self.version.load(Relaxed) != 0 {
            let version = self.version.swap(0, Relaxed);
            let gone = self
                .has_derived
                .swap(false, Relaxed)
                .then(|| lock(&self.memory.derived).forget(version));
            drop(gone);
        }
    }

    /// The checks that its contents were computed through, unless all have passed.
    pub(crate) fn doubts(&self) -> Doubts {
        if !self.is_doubted.load(Relaxed) {
            return Doubts::default();
        }
        let mut history = lock(&self.doubts);
        let doubts = history.current();
        self.is_doubted.store(!history.is_empty(), Relaxed);
        doubts
    }

    /// Gives it the doubts of its new contents. If the work that is `updating` it is dropped, the old ones are back.
    pub(crate) fn doubt(&self, doubts: Option<&Doubts>, updating: Option<&Arc<Hold>>) {
        if doubts.is_some() || self.is_doubted.load(Relaxed) {
            let mut history = lock(&self.doubts);
            history.replace(doubts.cloned().unwrap_or_default(), updating);
            self.is_doubted.store(!history.is_empty(), Relaxed);
        }
    }

    pub(crate) fn hold(&self, hold: &Arc<Hold>, access: Use) {
        let mut holds = lock(&self.holds);
        holds.add(hold, access);
        self.is_held.store(true, Relaxed);
    }

    /// Refuses work that would reach the queue before other work on this block that it must follow.
    pub(crate) fn admit(&self, access: Use, route: Route) -> Result<()> {
        if let Owner::StandIn(promise) = &self.owner {
            return Err(promise.as_ref().map_or_else(|| Error::capture(
                "a tensor that was made inside one has no value; return it, and use the result of `replay`",
            ), |_| Error::DryRun));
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

    /// The unsubmitted work without which it has no contents.
    pub(crate) fn makers(&self) -> Sources {
        if self.is_held.load(Relaxed) { lock(&self.holds).makers() } else { Sources::default() }
    }

    /// Whether `hold` uses it, or makes what it is computed from.
    pub(crate) fn is_held_by(&self, hold: &Arc<Hold>) -> bool {
        lock(&self.holds).has(hold)
    }

    /// Whether any of its makers was dropped.
    pub(crate) fn is_lost(&self) -> bool {
        self.makers().iter().any(|maker| maker.fate() == Some(Fate::Discarded))
    }

    /// Adds the unsubmitted encoders, other than `own`, that its contents depend on to `sources`.
    pub(crate) fn find_sources(&self, own: Option<&Arc<Hold>>, sources: &mut Sources) {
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

    /// The references to it that would see a write in place.
    pub(crate) fn sharers(self: &Arc<Self>) -> usize {
        Arc::strong_count(self).saturating_sub(self.spare_references.load(Relaxed))
    }

    /// Whether a job would write it again if its last slice were dropped. Another value that took its memory would be
    /// lost with that slice, and the job could then not finish.
    pub(crate) fn is_kept_by_a_job(&self) -> bool {
        self.spare_references.load(Relaxed) > 0
    }

    /// Whether a write in place is worth the chance of losing it, if the run [is at
    /// risk](crate::execute::Executor::is_at_risk). A copy of a large cache in every frame is not.
    pub(crate) fn may_be_staked(&self, is_at_risk: bool) -> bool {
        const COPIED_BYTES: u64 = 16 << 20;
        !is_at_risk || self.bytes() > COPIED_BYTES
    }

    /// Whether this thread's next run may write to it in place, if no tensor needs the old contents.
    pub(crate) fn may_be_overwritten(&self) -> bool {
        let route = Route { recording: self.memory.gpu.is_recording(), job: None };
        self.imported_bytes().is_none() && self.admit(Use::Write, route).is_ok()
    }
}

/// Leaves one reference to a block out of its [sharers](Block::sharers), for as long as this is kept.
///
/// A job whose last slice is in an encoder keeps its blocks, in case it has to run that again. Later
/// work may write in place to what the job has written all the same, since it comes after.
pub(crate) struct Spare(Arc<Block>);

impl Spare {
    pub(crate) fn new(block: &Arc<Block>) -> Self {
        let spare = Self(block.clone());
        // The caller's reference, and this one.
        block.spare_references.fetch_add(2, Relaxed);
        spare
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        self.0.spare_references.fetch_sub(2, Relaxed);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.note_change();
        let purpose = match self.owner {
            Owner::Pool(purpose) => purpose,
            Owner::Engine(_) => return lock(&self.memory.pool).note_released(self.loan.id),
            Owner::Resource(_) | Owner::StandIn(_) => return,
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
