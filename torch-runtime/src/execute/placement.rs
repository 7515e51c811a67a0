//! Gives a plan's slots memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use torch_shaders::TexelAccess;

use super::bind_groups::Page;
use super::derived::Derived;
use super::encoder::Encoder;
use super::scratch::Scratch;
use super::{CompiledPlan, Executor, RunLabels};
use crate::error::{Error, Result};
use crate::gpu::refuse_texture;
use crate::memory::{Block, CheckSite, Checks, Doubts, Hold, Purpose, Use};
use crate::util::lock;
use torch_plan::{Class, NodeId, Trace};
use torch_plan::{FaultEntries, Home, Launch, Place, Plan, SlotId};

/// What goes into a run and comes out of it. It is reused, so that a warm run allocates nothing.
#[derive(Default)]
pub(crate) struct RunMemory {
    /// The memory of the trace's inputs, in order.
    pub(crate) inputs: Vec<Arc<Block>>,
    /// That of its outputs, in order. Before the run, any that is here is used in place of new memory.
    pub(crate) outputs: Vec<Option<Arc<Block>>>,
    /// Empty between runs.
    slots: Vec<Option<(Arc<Block>, Use)>>,
}

/// The memory of one run, but for its [`Scratch`].
pub(crate) struct Placement {
    /// For each slot, its block and what the run does to it, unless it lies in the arena.
    blocks: Vec<Option<(Arc<Block>, Use)>>,
    /// The engine's ranges that kernels do not read where they lie, each with the block that it is copied to first.
    copies: Vec<[Arc<Block>; 2]>,
    pub(super) checks: Option<Arc<Checks>>,
    /// What the GPU's tools are to call its work.
    pub(crate) labels: Option<Box<RunLabels>>,
    page_bytes: u64,
}

/// A run with its memory.
#[derive(Clone, Copy)]
pub(crate) struct Placed<'a> {
    pub(crate) compiled: &'a CompiledPlan,
    pub(crate) trace: &'a Trace,
    pub(crate) placement: &'a Placement,
}

impl Executor {
    /// Gives a run all its memory but the arena, and puts that of its outputs in `memory`. `site` tells
    /// where a node was recorded. A run that `is_for_a_job` copies the engine's buffers now.
    pub(crate) fn place(
        &self,
        plan: &Plan,
        trace: &Trace,
        RunMemory { inputs, outputs, slots }: &mut RunMemory,
        site: &dyn Fn(NodeId) -> CheckSite,
        is_for_a_job: bool,
    ) -> Result<Placement> {
        let encoder = self.hold().filter(|_| !is_for_a_job);
        let new = |bytes| self.reuse(bytes, Purpose::Tensor, encoder.as_ref()).map(Arc::new);
        let (mut blocks, mut copies) = (std::mem::take(slots), Vec::new());
        blocks.resize(plan.schedule.slots.len(), None);
        for (&slot, given) in plan.schedule.outputs.iter().zip(outputs.drain(..)) {
            blocks[slot as usize] = given.map(|block| (block, Use::Write));
        }
        for (slot, place) in plan.schedule.slots.iter().zip(&mut blocks) {
            *place = match slot.home {
                Home::Input(at) => {
                    let mut block = inputs[at as usize].clone();
                    if is_for_a_job
                        && block.texels().is_some_and(|it| it.access == TexelAccess::Load)
                    {
                        return refuse_texture(
                            "a capture that reads it cannot be replayed in a job, while the engine draws on; give the capture the \
                             result of `from_texture` as an input"
                                .to_owned(),
                        );
                    }
                    let copied = match is_for_a_job {
                        true => block.imported_bytes(),
                        false => must_be_copied(&block, inputs)?,
                    };
                    if let Some(bytes) = copied {
                        let mut copy = new(bytes)?;
                        // The engine's range may be an export of ours, and wgpu copies only between
                        // two buffers.
                        if copy.buffer() == block.buffer() {
                            copy = Arc::new(self.allocate(bytes, Purpose::Apart)?);
                        }
                        copies.push([std::mem::replace(&mut block, copy.clone()), copy]);
                    }
                    let donated = trace.node(slot.node).class() == Class::Input { donated: true };
                    // The engine orders the work on its own buffer, and that is never lost.
                    let is_updated = donated && block.imported_bytes().is_none();
                    Some((block, if is_updated { Use::Update } else { Use::Read }))
                }
                Home::Output if place.is_some() => continue,
                Home::Output => Some((new(trace.bytes(slot.node))?, Use::Write)),
                Home::Arena => continue,
            };
        }
        let checks = self.checks(plan, trace, site)?;
        if is_for_a_job && !copies.is_empty() {
            self.copy_now(&std::mem::take(&mut copies))?;
        }
        let block = |&slot: &u32| blocks[slot as usize].as_ref().map(|(block, _)| block.clone());
        outputs.extend(plan.schedule.outputs.iter().map(block));
        Ok(Placement {
            blocks,
            copies,
            checks,
            labels: None,
            page_bytes: self.target().page_bytes.into(),
        })
    }

    /// Copies a block to a range of the engine's that kernels can bind, in order with this thread's other work.
    pub(crate) fn copy_to_engine(&self, from: Arc<Block>, to: Block) -> Result<()> {
        let uses = std::iter::once((&*from, Use::Read));
        self.check_order(uses.clone(), None)?;
        self.copy_now(&[[from.clone(), Arc::new(to)]])?;
        self.keep(uses);
        Ok(())
    }

    /// Copies to or from the engine's ranges in order with this thread's other work, by a kernel where no copy will do.
    fn copy_now(&self, copies: &[[Arc<Block>; 2]]) -> Result<()> {
        let (gpu, page_bytes) = (&self.gpu, u64::from(self.target().page_bytes));
        let is_plain = |from: &Block| from.is_copyable() && from.imported_bytes().is_some();
        let needs_kernel = copies.iter().any(|[from, _]| !is_plain(from));
        let copier = needs_kernel.then(|| self.pipelines.copier(gpu)).transpose()?;
        self.encode(|commands| {
            for [from, to] in copies {
                let Some(copier) = copier.as_ref().filter(|_| !is_plain(from)) else {
                    copy(&mut commands.encoder, from, to);
                    continue;
                };
                let bytes = from.bytes().min(to.bytes());
                for at in (0..bytes).step_by(page_bytes as usize) {
                    let pages = [from, to].map(|it| Page::of(it, at, page_bytes.min(bytes - at)));
                    copier.copy(gpu, commands.encoder.pass(), &mut lock(&self.bind_groups), pages);
                }
            }
            Ok(())
        })?;
        self.keep(copies.iter().map(|[_, to]| (&**to, Use::Write)));
        Ok(())
    }
}

fn copy(encoder: &mut Encoder, from: &Block, to: &Block) {
    let bytes = from.imported_bytes();
    encoder.copies().copy_buffer_to_buffer(
        from.buffer(),
        from.offset(),
        to.buffer(),
        to.offset(),
        bytes,
    );
}

impl Placement {
    /// The blocks outside the arena.
    pub(super) fn blocks(&self) -> impl Iterator<Item = &(Arc<Block>, Use)> + Clone {
        self.blocks.iter().flatten()
    }

    /// The memory of an input or an output.
    pub(super) fn block(&self, slot: SlotId) -> &Block {
        &self.blocks[slot as usize].as_ref().expect("it lies outside the arena").0
    }

    pub(super) fn uses(&self) -> impl Iterator<Item = (&Block, Use)> + Clone {
        self.blocks().map(|(block, access)| (&**block, *access))
    }

    /// The position among the outputs of a node that is one, and its memory.
    pub(super) fn output(&self, plan: &Plan, node: NodeId) -> Option<(usize, &Arc<Block>)> {
        let slot = plan.schedule.slot_of[node as usize]?;
        let at = plan.schedule.outputs.iter().position(|&output| output == slot)?;
        self.blocks[slot as usize].as_ref().map(|(block, _)| (at, block))
    }

    pub(super) fn fault_entries(&self) -> FaultEntries {
        self.checks.as_ref().map(|checks| checks.entries()).unwrap_or_default()
    }

    /// The doubts that each output will have, given what the inputs hold now.
    pub(super) fn doubts(&self, plan: &Plan, trace: &Trace) -> Vec<Doubts> {
        let slots = plan.schedule.slots.iter().zip(&self.blocks);
        let inputs = slots.filter_map(|(slot, place)| match (slot.home, place) {
            (Home::Input(at), Some((block, _))) => Some((at as usize, block.doubts())),
            _ => None,
        });
        Doubts::of_outputs(&plan.schedule, trace, inputs, self.checks.as_ref())
    }

    /// Notes what a run changes, once it has been submitted or `hold` stands for it.
    pub(super) fn commit(
        &self,
        executor: &Executor,
        plan: &Plan,
        doubts: &[Doubts],
        hold: Option<&Arc<Hold>>,
    ) {
        for (at, &slot) in plan.schedule.outputs.iter().enumerate() {
            if let Some((block, access @ (Use::Write | Use::Update))) = &self.blocks[slot as usize]
            {
                block.doubt(doubts.get(at), hold.filter(|_| *access == Use::Update));
            }
        }
        self.uses()
            .filter(|&(_, access)| access != Use::Read)
            .for_each(|(block, _)| block.note_change());
        executor.faults.expect(self.checks.as_ref(), hold);
        if let refused @ 1.. = plan.schedule.not_in_place.len() {
            executor.gpu.tally.writes_not_in_place.fetch_add(refused as u64, Relaxed);
        }
    }

    /// Lets go of the blocks, and keeps their list for the next run.
    pub(crate) fn recycle(mut self, memory: &mut RunMemory) {
        self.blocks.clear();
        memory.slots = self.blocks;
    }

    pub(super) fn copy_inputs(&self, encoder: &mut Encoder) {
        self.copies.iter().for_each(|[from, to]| copy(encoder, from, to));
    }

    /// Appends the ranges that a launch of the step `step` binds.
    pub(super) fn pages<'a>(
        &'a self,
        (scratch, derived): (&'a Scratch, &'a Derived),
        plan: &Plan,
        step: usize,
        launch: &Launch,
        pages: &mut SmallVec<[Page<'a>; 8]>,
    ) {
        for &place in &launch.places {
            let own = match place {
                Place::Slot(slot) => self.blocks[slot as usize].as_ref(),
                Place::Scratch | Place::PartOfScratch { .. } => None,
                Place::Grids => {
                    pages.push(scratch.grids(0));
                    continue;
                }
                Place::Faults => {
                    let table = &self.checks.as_ref().expect("a run with checks has entries").table;
                    let buffer = &table.transfer.buffer;
                    pages.push(Page::whole(buffer, table.id));
                    continue;
                }
            };
            let own = own
                .map(|(block, _)| &**block)
                .or_else(|| derived.block(plan, plan.lease(step, place)));
            let (block, start, bytes) =
                own.map(|block| (block, 0, block.bytes())).unwrap_or_else(|| {
                    let (spot, bytes) = plan.spot(step, place);
                    (&scratch.arena[spot.buffer as usize], spot.offset, bytes)
                });
            let (start, bytes) = match place {
                Place::PartOfScratch { offset, bytes } => (start + u64::from(offset), bytes.into()),
                _ => (start, bytes),
            };
            let mut at = 0;
            while at < bytes {
                pages.push(Page::of(block, start + at, self.page_bytes.min(bytes - at)));
                at += self.page_bytes;
            }
        }
    }
}

/// The size of an input that is the engine's and cannot be bound where it lies. Every binding is
/// writable, and browsers refuse those that overlap.
fn must_be_copied(block: &Arc<Block>, inputs: &[Arc<Block>]) -> Result<Option<u64>> {
    let Some(bytes) = block.imported_bytes() else { return Ok(None) };
    let mut others = inputs.iter().filter(|other| !Arc::ptr_eq(other, block));
    if block.is_bindable() && !others.any(|other| other.overlaps(block)) {
        return Ok(None);
    }
    block.is_copyable().then_some(Some(bytes)).ok_or_else(|| Error::Buffer {
        reason: "two tensors of one scope overlap in it, so it needs the usage COPY_SRC".to_owned(),
    })
}
