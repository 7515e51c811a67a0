//! The runs of a capture, and how memory passes from one to the next.
//!
//! While it is made, each value is a stand-in block, which gets a register. A replay loads the
//! registers of its inputs and parameters, and each run fills those of its outputs.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_plan::prims::Supply;
use torch_plan::{Class, NodeId, Shape, Trace};

use super::draws::Draws;
use super::{Budget, Origin, Prepared, Run, Sink, admit};
use crate::device::Device;
use crate::diagnostics::{ScopeInfo, Site, span};
use crate::error::Result;
use crate::execute::{CompiledPlan, Delivery, Placed, Placement, Readback, RunMemory};
use crate::memory::Block;

pub(crate) struct CapturedRuns {
    pub(crate) device: Device,
    runs: Vec<CapturedRun>,
    pub(crate) registers: Vec<Register>,
    /// The register of each block that has been seen. The weak reference keeps its address its own.
    numbers: FxHashMap<usize, (usize, Weak<Block>)>,
    pub(crate) draws: Draws,
    settings: Vec<Followed>,
    /// The values that are watched or printed, each by its register.
    deliveries: Vec<(usize, Delivery)>,
}

/// Gives the bits of a constant that follows a number on the host.
type Followed = Box<dyn Fn() -> u32 + Send + Sync>;

#[derive(Default)]
pub(crate) struct Register {
    /// Set during a replay, and always for a tensor from outside that is only read.
    pub(crate) block: Option<Arc<Block>>,
    is_constant: bool,
    /// Whether a run reads it, and whether one writes into its memory.
    pub(crate) is_read: bool,
    pub(crate) is_overwritten: bool,
    /// Whether a run does more with it than write over all of it.
    pub(crate) needs_contents: bool,
    /// Whether its memory is wanted after the replay.
    pub(crate) is_result: bool,
    /// For a run's output: memory of its size from the last replay, to use again if nothing else does.
    pub(crate) spare: Option<Arc<Block>>,
    /// For a run's output: whether it takes new memory.
    pub(crate) is_new: bool,
    /// For a result during a replay: whether it is expected to be read, and then the copy that its run has made.
    pub(crate) is_to_be_read: bool,
    pub(crate) copy: Option<Readback>,
}

struct CapturedRun {
    root: Option<&'static ScopeInfo>,
    label: Option<Arc<str>>,
    trace: Trace,
    plan: Arc<CompiledPlan>,
    origins: Vec<(Site, Shape)>,
    /// The places among the trace's values that each replay fills, with the bits that were recorded there.
    supplied: Vec<(usize, Supply, u32)>,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    memory: RunMemory,
    /// Set in a replay, from when it gets its memory until it is dispatched.
    placement: Option<Placement>,
}

impl CapturedRun {
    /// Gives `f` the run, and its memory.
    fn with<R>(&mut self, device: &Device, f: impl FnOnce(Prepared, &mut RunMemory) -> R) -> R {
        let Self { root, label, trace, plan, origins, memory, .. } = self;
        let origin = |id: u32| {
            let (site, shape) = &origins[id as usize];
            Origin { site, shape, supply: Supply::Fixed }
        };
        f(
            Prepared {
                run: Run { device, root: *root, label, trace, origin: &origin },
                plan: plan.clone(),
            },
            memory,
        )
    }

    fn placed(&self) -> Option<Placed<'_>> {
        Some(Placed {
            compiled: &self.plan,
            trace: &self.trace,
            placement: self.placement.as_ref()?,
        })
    }
}

impl CapturedRuns {
    pub(crate) fn new(device: Device) -> Self {
        let (runs, registers, numbers, settings, deliveries) = Default::default();
        Self { device, runs, registers, numbers, draws: Draws::new(), settings, deliveries }
    }

    /// What to record for a constant that each replay gets from `bits`.
    pub(crate) fn follow(&mut self, bits: Followed) -> u32 {
        self.settings.push(bits);
        self.settings.len() as u32 - 1
    }

    pub(crate) fn register(&mut self, block: &Arc<Block>) -> usize {
        let number = self.numbers.entry(Arc::as_ptr(block) as usize).or_insert_with(|| {
            let block_to_keep = Some(block.clone()).filter(|block| !block.is_stand_in());
            let is_constant = block_to_keep.is_some();
            self.registers.push(Register {
                block: block_to_keep,
                is_constant,
                ..Register::default()
            });
            (self.registers.len() - 1, Arc::downgrade(block))
        });
        number.0
    }

    pub(super) fn add_delivery(&mut self, block: &Arc<Block>, delivery: Delivery) {
        let register = self.register(block);
        self.deliveries.push((register, delivery));
    }

    pub(super) fn add(&mut self, Prepared { run, plan }: &Prepared, memory: &RunMemory) {
        let (trace, schedule) = (run.trace, &plan.plan.schedule);
        let inputs: Vec<_> = memory.inputs.iter().map(|block| self.register(block)).collect();
        let mut is_needed = vec![false; trace.nodes.len()];
        for node in trace.nodes.iter().filter(|node| node.class() != Class::Claim { keep: false }) {
            node.sources().for_each(|source| is_needed[source as usize] = true);
        }
        let uses =
            trace.nodes.iter().zip(is_needed).filter_map(|(node, is_needed)| match node.class() {
                Class::Input { donated } => Some((donated, is_needed)),
                _ => None,
            });
        for (&register, (donated, is_needed)) in inputs.iter().zip(uses) {
            let register = &mut self.registers[register];
            register.is_read = true;
            register.is_overwritten |= donated;
            register.needs_contents |= is_needed;
        }
        let outputs: Vec<_> =
            memory.outputs.iter().flatten().map(|block| self.register(block)).collect();
        for (&register, &slot) in outputs.iter().zip(&schedule.outputs) {
            self.registers[register].is_new =
                schedule.slots[slot as usize].home == torch_plan::Home::Output;
        }
        let origins = (0..trace.nodes.len() as u32).map(|id| (id, (run.origin)(id)));
        let supplied = origins.clone().filter(|(_, origin)| origin.supply != Supply::Fixed);
        let supplied = supplied.map(|(id, origin)| (trace.values_at(id), origin.supply));
        self.runs.push(CapturedRun {
            root: run.root,
            label: run.label.clone(),
            trace: trace.clone(),
            plan: plan.clone(),
            supplied: supplied.map(|(at, supply)| (at, supply, trace.values[at])).collect(),
            origins: origins
                .map(|(_, it)| (Site { span: None, ..it.site.clone() }, *it.shape))
                .collect(),
            inputs,
            outputs,
            memory: RunMemory::default(),
            placement: None,
        });
    }

    /// The memory that the largest run takes from the pool.
    pub(crate) fn arena_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.plan.plan.arena.bytes()).max().unwrap_or(0)
    }

    /// Sends every run to `sink`, or none. The registers that no run fills must have been loaded; one
    /// that a run fills may have been given memory for that.
    pub(crate) fn replay(&mut self, sink: &Sink, budget: &mut Budget) -> Result<()> {
        self.place(sink, budget)?;
        let Self { device, runs, registers, draws, settings, .. } = self;
        let scratch =
            admit(device, sink, runs.iter().filter_map(CapturedRun::placed)).map_err(|error| {
                let largest = runs.iter_mut().max_by_key(|run| run.plan.plan.arena.bytes());
                largest.map_or(error.clone(), |run| {
                    run.with(device, |it, _| error.blaming(|| it.map().largest()))
                })
            })?;
        draws.advance(device);
        for run in runs {
            let Some(placement) = run.placement.take() else { continue };
            for &(at, supply, which) in &run.supplied {
                run.trace.values[at] = match supply {
                    Supply::Seed => draws.word(which),
                    Supply::Setting => settings[which as usize](),
                    Supply::Fixed => which,
                };
            }
            let schedule = &run.plan.plan.schedule;
            let (read, nodes): (SmallVec<[usize; 1]>, SmallVec<[NodeId; 1]>) = (run.outputs.iter())
                .zip(&schedule.outputs)
                .filter(|&(&at, _)| registers[at].is_to_be_read)
                .map(|(&at, &slot)| (at, schedule.slots[slot as usize].node))
                .unzip();
            let copies = run.with(device, |prepared, memory| {
                prepared.launch(sink, placement, scratch.as_ref(), memory, &nodes)
            })?;
            read.into_iter().zip(copies).for_each(|(at, copy)| registers[at].copy = copy);
        }
        for (at, delivery) in &self.deliveries {
            let block = registers[*at].block.clone();
            block.into_iter().for_each(|block| sink.deliver(device, block, delivery.clone()));
        }
        Ok(())
    }

    /// Plans every run for a dry run, and gives what would then be in each register.
    pub(crate) fn rehearse(&mut self, sink: &Sink, budget: &mut Budget) -> Result<Vec<Arc<Block>>> {
        let Sink::DryRun(rehearsal) = sink else { unreachable!("only a dry run rehearses") };
        let mut registers = vec![rehearsal.stand_in(&self.device); self.registers.len()];
        for run in &mut self.runs {
            let mut memory = RunMemory::default();
            memory.inputs.extend(run.inputs.iter().map(|&at| registers[at].clone()));
            run.with(&self.device, |Prepared { run, plan }, _| {
                run.prepare(Some(&plan), sink, budget)?.place(sink, &mut memory, budget)
            })?;
            let outputs = run.outputs.iter().zip(memory.outputs.into_iter().flatten());
            outputs.for_each(|(&at, block)| registers[at] = block);
        }
        Ok(registers)
    }

    /// Gives every run its memory, and fills the registers of their outputs.
    fn place(&mut self, sink: &Sink, budget: &mut Budget) -> Result<()> {
        let Self { device, runs, registers, .. } = self;
        for run in runs {
            // Its kernels are charged to the span around the replay.
            if device.sessions().detail().is_some() || device.debugging().has_labels() {
                let span = span::current();
                run.origins.iter_mut().for_each(|(site, _)| site.span = span.clone());
            }
            let stand_in = || Block::stand_in(&device.executor().memory);
            let inputs =
                run.inputs.iter().map(|&at| registers[at].block.clone().unwrap_or_else(stand_in));
            run.memory.inputs.extend(inputs);
            run.memory.outputs.extend(run.outputs.iter().map(|&at| {
                let Register { block, spare, .. } = &mut registers[at];
                let is_free =
                    |it: &Arc<Block>| Arc::strong_count(it) == 1 && it.may_be_overwritten();
                block.take().or(spare.take().filter(is_free))
            }));
            let placed = run.with(device, |Prepared { run, plan }, memory| {
                let prepared = run.prepare(Some(&plan), sink, budget)?;
                prepared.place(sink, memory, budget).map(|placement| (prepared.plan, placement))
            });
            run.memory.inputs.clear();
            let outputs = run.outputs.iter().zip(run.memory.outputs.drain(..));
            outputs.for_each(|(&at, block)| registers[at].block = block);
            (run.plan, run.placement) = placed?;
        }
        Ok(())
    }

    /// Lets go of a replay's memory, but for what only passes between its runs.
    pub(crate) fn unload(&mut self) {
        self.runs.iter_mut().for_each(|run| run.placement = None);
        for register in self.registers.iter_mut().filter(|it| !it.is_constant) {
            (register.is_to_be_read, register.copy) = (false, None);
            let block = register.block.take();
            if register.is_new && !register.is_result && !register.is_overwritten {
                register.spare = block;
            }
        }
    }
}
