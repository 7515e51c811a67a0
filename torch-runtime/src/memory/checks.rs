//! The table that kernels raise faults in, and one run's entries there.
//!
//! An entry is two words: the stamp of the last run that raised a fault in it, and the value at fault.
//! A kernel that finds nothing wrong writes nothing.

use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use torch_plan::FaultEntries;
use torch_plan::prims::{Alarm, Reason};
use torch_shaders::DType;
use wgpu::BufferUsages;

use super::ranges::FreeRanges;
use super::{BufferId, Memory, Transfer};
use crate::error::{Error, Fault, Result};
use crate::gpu::expect_callbacks;
use crate::util::lock;

const ENTRY_BYTES: u64 = 8;
/// The most faults that wait to be taken. Later ones are left out until those are.
const UNTAKEN: usize = 256;
/// The most labels whose latest fault is remembered.
const LABELS: usize = 4096;

/// The reasons of the checks that look for the first NaN or infinity.
pub(crate) const FROM_FINITE: &str = "its inputs are finite, and its result is not";
pub(crate) const FROM_INFINITY: &str = "an infinity among its inputs has made its result";

pub(crate) struct FaultTable {
    pub(crate) transfer: Transfer,
    pub(crate) id: BufferId,
    free: Mutex<FreeRanges>,
}

impl FaultTable {
    /// A table with `wanted` entries, as far as one binding of `page_bytes` allows, and at least those `needed`.
    pub(crate) fn new(
        memory: &Arc<Memory>,
        wanted: usize,
        needed: usize,
        page_bytes: u32,
    ) -> Result<Self> {
        let (needed, limit) = (needed as u64 * ENTRY_BYTES, page_bytes.into());
        if needed > limit {
            return Err(Error::TooLarge { needed, limit });
        }
        let bytes = (wanted as u64 * ENTRY_BYTES).max(needed.next_power_of_two()).min(limit);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        Ok(Self {
            transfer: Transfer::new(memory, "torch-scope faults", bytes, usage)?,
            id: super::id_outside_pool(),
            free: Mutex::new(FreeRanges::new(bytes, ENTRY_BYTES)),
        })
    }

    pub(crate) fn entries(&self) -> usize {
        (self.transfer.buffer.size() / ENTRY_BYTES) as usize
    }

    /// The bytes of this many free entries.
    pub(crate) fn take(&self, entries: usize) -> Option<Range<u64>> {
        let bytes = entries as u64 * ENTRY_BYTES;
        lock(&self.free).take(bytes).map(|start| start..start + bytes)
    }
}

impl Drop for FaultTable {
    fn drop(&mut self) {
        lock(&self.transfer.memory.pool).note_released(self.id);
    }
}

/// Where a check was recorded.
pub(crate) struct CheckSite {
    pub(crate) op: &'static str,
    pub(crate) location: &'static Location<'static>,
    pub(crate) label: Option<Arc<str>>,
    pub(crate) backward: bool,
}

/// The checks of one run.
pub(crate) struct Checks {
    /// Later runs have larger ones.
    pub(super) number: u64,
    pub(crate) table: Arc<FaultTable>,
    /// Its part of the table, which it gives back once it has its verdict.
    pub(crate) bytes: Range<u64>,
    checks: SmallVec<[(CheckSite, Alarm); 2]>,
    /// Those that raised a fault, in order, each by its number.
    verdict: OnceLock<Vec<(u32, Fault)>>,
}

impl Checks {
    pub(crate) fn new(
        table: Arc<FaultTable>,
        bytes: Range<u64>,
        checks: SmallVec<[(CheckSite, Alarm); 2]>,
    ) -> Arc<Self> {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let number = STARTED.fetch_add(1, Relaxed);
        Arc::new(Self { number, table, bytes, checks, verdict: OnceLock::new() })
    }

    pub(crate) fn entries(&self) -> FaultEntries {
        // A new table is all zeros.
        let stamp = (self.number % u64::from(u32::MAX)) as u32 + 1;
        FaultEntries { first: (self.bytes.start / ENTRY_BYTES) as u32, stamp }
    }

    pub(crate) fn verdict(&self) -> Option<&[(u32, Fault)]> {
        self.verdict.get().map(Vec::as_slice)
    }

    /// Takes its verdict from a copy of its entries that was made after it ran, unless it has one.
    pub(crate) fn judge(&self, entries: &[u8]) {
        let stamp = self.entries().stamp;
        let entries = entries.chunks_exact(ENTRY_BYTES as usize).map(bytemuck::pod_read_unaligned);
        let fault =
            |(number, ([found, bits], (site, alarm))): (u32, ([u32; 2], &(CheckSite, Alarm)))| {
                let value = match alarm.dtype {
                    DType::I32 => bits.cast_signed().into(),
                    dtype if dtype.is_floating_point() => f32::from_bits(bits).into(),
                    _ => bits.into(),
                };
                (found == stamp).then(|| {
                    let CheckSite { op, location, backward, .. } = *site;
                    let (label, reason) = (site.label.clone(), alarm.reason);
                    (number, Fault { op, location, label, backward, value, reason })
                })
            };
        let faults: Vec<_> = (0..).zip(entries.zip(&self.checks)).filter_map(fault).collect();
        // A read on another thread must not withdraw a fault before it has been added.
        let mut reports = lock(&self.table.transfer.memory.reports);
        if self.verdict.set(faults.clone()).is_err() {
            return;
        }
        lock(&self.table.free).give(self.bytes.clone());
        let news: Vec<_> = faults.iter().filter(|it| reports.add(self.number, it)).collect();
        drop(reports);
        for (_, fault) in news {
            let _callbacks = expect_callbacks();
            log::error!(target: "torch", "torch-scope: {fault}");
        }
    }

    /// The fault that the check `number` has raised, which a read is about to give.
    pub(super) fn deliver(&self, (number, fault): &(u32, Fault)) -> Fault {
        let untaken = &mut lock(&self.table.transfer.memory.reports).untaken;
        untaken.retain(|(key, _)| *key != (self.number, *number));
        fault.clone()
    }
}

impl Drop for Checks {
    fn drop(&mut self) {
        if self.verdict.get().is_none() {
            lock(&self.table.free).give(self.bytes.clone());
        }
    }
}

/// The faults of one op, from [`Device::fault_counts`](crate::Device::fault_counts).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FaultCount {
    /// The first of them.
    pub first: Fault,
    /// How many times the op has raised one.
    pub count: u64,
}

/// A device's faults.
#[derive(Default)]
pub(super) struct Reports {
    /// Those that no read has given, each with the numbers of its run and its check.
    untaken: Vec<((u64, u32), Fault)>,
    /// The earliest first.
    counts: Vec<FaultCount>,
    /// A fault in every frame is logged once.
    logged: FxHashSet<(&'static Location<'static>, Option<Arc<str>>)>,
    /// The latest run in which an op made an infinity. A NaN that comes of one in that run is no news.
    infinity_in: Option<u64>,
    /// How many there have been.
    seen: u64,
    /// For each reason and label that a fault has had, how many faults came before the latest such one.
    latest: FxHashMap<(&'static str, Arc<str>), u64>,
}

impl Reports {
    /// Tells whether the fault is one to log.
    fn add(&mut self, run: u64, (check, fault): &(u32, Fault)) -> bool {
        if self.infinity_in == Some(run) && fault.reason == Reason::Other(FROM_INFINITY) {
            return false;
        }
        if fault.reason == Reason::Other(FROM_FINITE) && fault.value.is_infinite() {
            self.infinity_in = Some(run);
        }
        if let (Reason::Other(reason), Some(label)) = (fault.reason, &fault.label) {
            if self.latest.len() >= LABELS {
                self.latest.clear();
            }
            self.latest.insert((reason, label.clone()), self.seen);
        }
        self.seen += 1;
        self.count(fault);
        if self.untaken.len() < UNTAKEN {
            self.untaken.push(((run, *check), fault.clone()));
        }
        self.logged.len() < UNTAKEN && self.logged.insert((fault.location, fault.label.clone()))
    }

    fn count(&mut self, fault: &Fault) {
        let source = |it: &Fault| (it.location, it.op, it.backward, it.label.clone());
        match self.counts.iter().position(|known| source(&known.first) == source(fault)) {
            Some(at) => self.counts[at].count += 1,
            None if self.counts.len() < UNTAKEN => {
                self.counts.push(FaultCount { first: fault.clone(), count: 1 })
            }
            None => {}
        }
    }
}

impl Memory {
    pub(crate) fn take_faults(&self) -> Vec<Fault> {
        lock(&self.reports).untaken.drain(..).map(|(_, fault)| fault).collect()
    }

    pub(crate) fn fault_counts(&self) -> Vec<FaultCount> {
        lock(&self.reports).counts.clone()
    }

    pub(crate) fn faults_seen(&self) -> u64 {
        lock(&self.reports).seen
    }

    pub(crate) fn labels_of_faults(&self, reason: &str, first: u64) -> Vec<Arc<str>> {
        let latest = &lock(&self.reports).latest;
        let wanted = latest.iter().filter(|&(&(own, _), &number)| own == reason && number >= first);
        wanted.map(|((_, label), _)| label.clone()).collect()
    }

    pub(crate) fn dismiss_faults(&self, reason: &'static str) {
        let Reports { untaken, counts, .. } = &mut *lock(&self.reports);
        untaken.retain(|(_, fault)| fault.reason != Reason::Other(reason));
        counts.retain(|it| it.first.reason != Reason::Other(reason));
    }
}
