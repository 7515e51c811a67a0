//! What a dry run has planned so far, and the memory that a real run would have by now.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use torch_plan::{Home, NodeId, Plan, Trace};

use super::{Prepared, Run, kernel_names};
use crate::device::Device;
use crate::diagnostics::{RunMap, Site};
use crate::error::Result;
use crate::execute::{KnownKernel, Occasion, RunMemory};
use crate::memory::{Block, Forecast, Peaks, Purpose};

/// A run that was planned, with all that compiling it takes.
pub(crate) struct RehearsedRun {
    pub(crate) device: Device,
    pub(crate) map: RunMap,
    pub(crate) trace: Trace,
    /// Where each of the trace's nodes was recorded.
    sites: Vec<Site>,
    /// In a warm-up, the kernels that it needs and that are not compiled.
    pub(crate) lacking: Vec<Arc<KnownKernel>>,
}

impl RehearsedRun {
    fn of(prepared: &Prepared, lacking: Vec<Arc<KnownKernel>>) -> Self {
        let Run { device, trace, origin, .. } = prepared.run;
        let site = |id| Site { span: None, ..origin(id).site.clone() };
        let sites = (0..trace.nodes.len() as NodeId).map(site).collect();
        Self { device: device.clone(), map: prepared.map(), trace: trace.clone(), sites, lacking }
    }

    pub(crate) fn compile(&self) -> Result<()> {
        let names = |plan: &Plan| kernel_names(plan, &self.trace, |id| &self.sites[id as usize]);
        let plan = self.map.compiled.clone();
        self.device.executor().compile(plan, &self.trace, &names, Occasion::Ahead).map(drop)
    }
}

/// Something that differs between calls of one size, and decides their kernels. A warm-up goes each way at such a fork.
#[derive(Clone, Copy)]
pub(crate) enum Fork {
    /// Work that only sometimes waits for the GPU does so.
    Wait = 1,
    /// A write that could be made in place takes new memory, as it does while a clone or an encoder needs the old contents.
    Copy = 2,
}

#[derive(Default)]
pub(crate) struct Rehearsal {
    pub(crate) runs: RefCell<Vec<RehearsedRun>>,
    /// Whether it is for a warm-up, which pins its kernels and keeps only the runs that lack one.
    is_for_a_warm_up: bool,
    /// A bit for each [`Fork`] that it takes, and for each that it has come to.
    taken: u8,
    pub(crate) met: Cell<u8>,
    forecasts: RefCell<Vec<(Device, Arc<Forecast>)>>,
    /// What stands in for the gradient of each parameter that it has touched, by that one's address.
    pub(crate) gradients: RefCell<FxHashMap<usize, Rc<dyn Any>>>,
}

impl Rehearsal {
    pub(crate) fn for_a_warm_up(taken: u8) -> Self {
        Self { is_for_a_warm_up: true, taken, ..Self::default() }
    }

    pub(crate) fn takes(&self, fork: Fork) -> bool {
        self.met.set(self.met.get() | fork as u8);
        self.taken & fork as u8 != 0
    }

    /// Its copies are only supposed, so a budget that they would break is no error.
    pub(super) fn ignores_budgets(&self) -> bool {
        self.taken & Fork::Copy as u8 != 0
    }

    pub(super) fn add(&self, prepared: &Prepared) -> Result<()> {
        let (run, mut lacking) = (prepared.run, Vec::new());
        if self.is_for_a_warm_up {
            lacking = run.device.executor().pin_kernels(&prepared.plan, &|plan| run.names(plan))?;
            if lacking.is_empty() {
                return Ok(());
            }
        }
        self.runs.borrow_mut().push(RehearsedRun::of(prepared, lacking));
        Ok(())
    }

    pub(crate) fn forecast(&self, device: &Device) -> Arc<Forecast> {
        let mut all = self.forecasts.borrow_mut();
        if let Some((_, known)) = all.iter().find(|(known, _)| known == device) {
            return known.clone();
        }
        let forecast = Forecast::new(&device.executor().memory);
        all.push((device.clone(), forecast.clone()));
        forecast
    }

    /// A stand-in for memory that is counted already.
    pub(crate) fn stand_in(&self, device: &Device) -> Arc<Block> {
        Block::rehearsed(self.forecast(device).promise(None).expect("it asks for no memory"))
    }

    /// Gives a run's outputs stand-ins, and counts those and its arena as a real run would.
    pub(super) fn place(
        &self,
        device: &Device,
        plan: &Plan,
        trace: &Trace,
        memory: &mut RunMemory,
    ) -> Result<()> {
        let forecast = self.forecast(device);
        let promise = |request| forecast.promise(Some(request).filter(|_| !self.ignores_budgets()));
        for &slot in &plan.schedule.outputs {
            let slot = plan.schedule.slots[slot as usize];
            memory.outputs.push(Some(match slot.home {
                Home::Input(at) if memory.inputs[at as usize].is_stand_in() => {
                    memory.inputs[at as usize].clone()
                }
                Home::Input(_) => self.stand_in(device),
                _ => Block::rehearsed(promise((trace.bytes(slot.node), Purpose::Tensor))?),
            }));
        }
        let arena = plan.arena.buffer_bytes.iter().map(|&bytes| promise((bytes, Purpose::Arena)));
        arena.collect::<Result<Vec<_>>>().map(drop)
    }

    /// Gives the peaks of the device that needed the most. Its stand-ins are failed tensors from now on.
    pub(crate) fn end(&self) -> Peaks {
        drop(self.gradients.take());
        let all = self.forecasts.take().into_iter().map(|(_, forecast)| forecast.end());
        all.max_by_key(|peaks| peaks.bytes).unwrap_or_default()
    }
}
