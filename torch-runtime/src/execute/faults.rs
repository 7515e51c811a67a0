//! Gives runs their entries in the table of faults, and brings those to the host.
//!
//! A read copies the entries that its tensor depends on along with its data. The others ride in later
//! work now and then, so nothing waits for them.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use smallvec::SmallVec;
use torch_plan::{NodeId, Plan, Trace};

use super::Executor;
use super::encoder::Encoder;
use super::readback::{Readback, Staging};
use crate::error::{Fault, Result};
use crate::memory::{CheckSite, Checks, FaultTable, Hold};
use crate::util::{Instant, lock};

/// The entries of a device's first table. One that fills up gives way to one twice as large.
const ENTRIES: usize = 4096;
/// An audit costs the host about 10 µs, so those that nobody has asked for are this far apart.
const BETWEEN_AUDITS: Duration = Duration::from_millis(10);
/// The most audits on their way at once: one that rode in other work, and one that was asked for.
const AUDITS: usize = 2;

/// Runs whose entries are to be copied to the host, in the order of those.
#[derive(Default)]
pub(super) struct Audit(SmallVec<[Arc<Checks>; 2]>);

impl Audit {
    pub(super) fn of<'a>(runs: impl Iterator<Item = &'a Arc<Checks>>) -> Self {
        let mut runs: SmallVec<[_; 2]> = runs.cloned().collect();
        runs.sort_by_key(|run| (run.table.id, run.bytes.start));
        runs.dedup_by(|a, b| Arc::ptr_eq(a, b));
        Self(runs)
    }

    /// The runs of each table, with the part of it that is copied and where that goes in the copy.
    fn spans(&self) -> impl Iterator<Item = (&[Arc<Checks>], Range<u64>, u64)> {
        self.0.chunk_by(|a, b| a.table.id == b.table.id).scan(0, |at, runs| {
            let end = runs.iter().map(|run| run.bytes.end).max()?;
            let (span, start) = (runs[0].bytes.start..end, *at);
            *at += span.end - span.start;
            Some((runs, span, start))
        })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.spans().map(|(_, span, _)| span.end - span.start).sum()
    }

    pub(super) fn copy(&self, encoder: &mut Encoder, to: &wgpu::Buffer, offset: u64) {
        for (runs, span, at) in self.spans() {
            let (table, bytes) = (&runs[0].table.transfer.buffer, span.end - span.start);
            encoder.copies().copy_buffer_to_buffer(table, span.start, to, offset + at, bytes);
        }
    }

    /// Gives each run its verdict, from what [`Self::copy`] has brought.
    pub(super) fn judge(&self, copy: &[u8]) {
        for (runs, span, at) in self.spans() {
            runs.iter()
                .for_each(|run| run.judge(&copy[(at + run.bytes.start - span.start) as usize..]));
        }
    }
}

pub(super) struct Faults {
    ledger: Mutex<Ledger>,
    /// Whether the ledger may have a run or an audit, which saves a lock in each run.
    is_busy: AtomicBool,
    /// Audits have buffers of their own, so that when they happen does not change what reads allocate.
    staging: Arc<Staging>,
}

#[derive(Default)]
struct Ledger {
    table: Option<Arc<FaultTable>>,
    /// The runs that may have no verdict, each with the job or the engine's encoder that it is in.
    runs: Vec<(Arc<Checks>, Option<Arc<Hold>>)>,
    audits: Vec<Readback>,
    last_audit: Option<Instant>,
}

impl Ledger {
    /// Drops the runs that have their verdict.
    fn forget_judged(&mut self) {
        self.runs.retain(|(run, _)| run.verdict().is_none());
    }
}

impl Faults {
    pub(super) fn new(staging: Staging) -> Self {
        Self { ledger: Mutex::default(), is_busy: AtomicBool::new(false), staging: staging.into() }
    }

    /// Notes a run that has been submitted, or that `hold` stands for until it is.
    pub(super) fn expect(&self, checks: Option<&Arc<Checks>>, hold: Option<&Arc<Hold>>) {
        if let Some(checks) = checks {
            let runs = &mut lock(&self.ledger).runs;
            // Reads give most runs their verdict, and the latest first.
            while runs.pop_if(|(run, _)| run.verdict().is_some()).is_some() {}
            runs.push((checks.clone(), hold.cloned()));
            self.is_busy.store(true, Relaxed);
        }
    }

    /// Gives their verdicts to the runs of the audits that have arrived.
    pub(super) fn collect(&self) {
        if !self.is_busy.load(Relaxed) {
            return;
        }
        let arrived: SmallVec<[_; AUDITS]> =
            lock(&self.ledger).audits.extract_if(.., |audit| audit.has_arrived()).collect();
        // If an audit was in a dropped encoder, the next one takes its runs.
        arrived.iter().for_each(|audit| drop(audit.wait_for_audit()));
        let mut ledger = lock(&self.ledger);
        if !arrived.is_empty() {
            ledger.forget_judged();
        }
        self.is_busy.store(!ledger.runs.is_empty() || !ledger.audits.is_empty(), Relaxed);
    }

    /// Adds an audit to `encoder` if one is due. `hold` is that of the engine's encoder, if it is one.
    pub(super) fn audit_if_due(&self, encoder: &mut Encoder, hold: Option<&Arc<Hold>>) {
        let is_due = |ledger: &Ledger| {
            ledger.audits.is_empty()
                && ledger.last_audit.is_none_or(|it| it.elapsed() >= BETWEEN_AUDITS)
        };
        if self.is_busy.load(Relaxed)
            && let Some(audit) = self.next_audit(hold, is_due)
        {
            self.start(audit, encoder, hold);
        }
    }

    /// Room for the entries of the runs that come before a command that is encoded now.
    fn next_audit(
        &self,
        hold: Option<&Arc<Hold>>,
        is_due: impl Fn(&Ledger) -> bool,
    ) -> Option<Readback> {
        let mut ledger = Some(lock(&self.ledger)).filter(|ledger| is_due(ledger))?;
        ledger.forget_judged();
        let is_earlier = |held: &Arc<Hold>| {
            held.fate().is_some() || hold.is_some_and(|own| Arc::ptr_eq(own, held))
        };
        let earlier = ledger.runs.iter().filter(|(_, held)| held.as_ref().is_none_or(is_earlier));
        let audit = Some(Audit::of(earlier.map(|(run, _)| run))).filter(|it| !it.0.is_empty())?;
        ledger.last_audit = Some(Instant::now());
        let entries = ledger.table.as_ref().map_or(0, |table| table.transfer.buffer.size());
        drop(ledger);
        // With no memory for it now, a later audit has these runs.
        self.staging.take_for_audit(audit, entries).ok()
    }

    fn start(&self, mut audit: Readback, encoder: &mut Encoder, hold: Option<&Arc<Hold>>) {
        audit.copy_audit(encoder);
        lock(&self.ledger).audits.push(audit.fetch_after(encoder.raw(), hold.cloned()));
        self.is_busy.store(true, Relaxed);
    }

    pub(super) fn release_idle(&self) {
        let mut ledger = lock(&self.ledger);
        ledger.forget_judged();
        if ledger.runs.is_empty() {
            ledger.table = None;
            self.staging.release_idle();
        }
    }
}

impl Executor {
    /// Entries for the checks of a run, if it has any. `site` tells where a node was recorded.
    pub(super) fn checks(
        &self,
        plan: &Plan,
        trace: &Trace,
        site: &dyn Fn(NodeId) -> CheckSite,
    ) -> Result<Option<Arc<Checks>>> {
        let nodes = &plan.schedule.checks;
        if nodes.is_empty() {
            return Ok(None);
        }
        let mut table = lock(&self.faults.ledger).table.clone();
        loop {
            if let Some(table) = &table
                && let Some(bytes) = table.take(nodes.len())
            {
                let checks = nodes.iter().map(|&id| (site(id), trace.alarm_of(id))).collect();
                return Ok(Some(Checks::new(table.clone(), bytes, checks)));
            }
            let entries = table.map_or(ENTRIES, |full| 2 * full.entries());
            let larger =
                FaultTable::new(&self.memory, entries, nodes.len(), self.target().page_bytes)?;
            // A warm loop must not find later that it needs these.
            let bytes = larger.transfer.buffer.size();
            self.faults.staging.release_idle();
            let rooms =
                [(); AUDITS].map(|()| self.faults.staging.take_for_audit(Audit::default(), bytes));
            rooms.into_iter().try_for_each(|room| room.map(drop))?;
            table = Some(Arc::new(larger));
            lock(&self.faults.ledger).table.clone_from(&table);
        }
    }

    /// Submits an audit of all the runs that have been submitted, unless `most` audits are on their way.
    fn audit(&self, most: usize) -> Result<()> {
        let _on_the_queue = self.gpu.set_recording(false);
        if !self.faults.is_busy.load(Relaxed) || crate::gpu::is_capturing() {
            return Ok(());
        }
        self.settle();
        let Some(audit) = self.faults.next_audit(None, |ledger| ledger.audits.len() < most) else {
            return Ok(());
        };
        let start = |commands: &mut super::commands::Commands| {
            self.faults.start(audit, &mut commands.encoder, None);
            Ok(())
        };
        self.encode(start).map(drop)
    }

    /// Blocks until all that was submitted is done, its faults are known, and its watched values have arrived.
    pub(super) fn finish(&self) -> Result<()> {
        self.look_for_deliveries();
        self.audit(AUDITS)?;
        self.gpu.finish()?;
        self.faults.collect();
        self.deliveries.collect();
        Ok(())
    }

    /// The faults that have arrived and that no read has given. It sends for the others.
    pub(crate) fn take_faults(&self) -> Vec<Fault> {
        self.look_for_faults();
        self.memory.take_faults()
    }

    /// Notes the faults that have arrived, and sends for the others.
    pub(crate) fn look_for_faults(&self) {
        // Inside `record` the audit rides in the engine's encoder. A failed device says so at its next call.
        if !self.gpu.is_recording() {
            let _ = self.gpu.tick().and_then(|()| self.audit(1));
        }
        self.faults.collect();
    }
}
