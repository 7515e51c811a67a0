//! Gives a plan's slots memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Executor;
use super::bind_groups::Page;
use super::encoder::Encoder;
use super::pipelines::Pipeline;
use crate::error::{Error, Result};
use crate::memory::{Block, CheckSite, Checks, Doubts, Hold, Purpose, Use};
use torch_plan::{ALIGNMENT, Code, FaultEntries, Home, Launch, Place, Plan};
use torch_plan::{Class, NodeId, Trace};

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

/// The memory of one run.
pub(super) struct Placement {
    /// For each slot, its block and what the run does to it, unless it lies in the arena.
    blocks: Vec<Option<(Arc<Block>, Use)>>,
    arena: SmallVec<[Block; 1]>,
    /// The engine's ranges that kernels cannot bind, each with the block that it is copied to first.
    copies: Vec<[Arc<Block>; 2]>,
    /// A buffer for the read-only inputs of users' kernels that would share one with what those
    /// write, and the kernel that copies them there.
    apart: Option<(Block, Arc<Pipeline>)>,
    pub(super) checks: Option<Arc<Checks>>,
    page_bytes: u64,
}

impl Placement {
    /// Everything but the arena. `encoder` is the hold of the engine's encoder that the run goes into.
    pub(super) fn new(
        executor: &Executor,
        plan: &Plan,
        trace: &Trace,
        RunMemory { inputs, outputs, slots }: &mut RunMemory,
        site: &dyn Fn(NodeId) -> CheckSite,
        encoder: Option<&Arc<Hold>>,
    ) -> Result<Self> {
        let new = |bytes| executor.reuse(bytes, Purpose::Tensor, encoder).map(Arc::new);
        let (mut blocks, mut copies) = (std::mem::take(slots), Vec::new());
        blocks.resize(plan.schedule.slots.len(), None);
        for (&slot, given) in plan.schedule.outputs.iter().zip(outputs.drain(..)) {
            blocks[slot as usize] = given.map(|block| (block, Use::Write));
        }
        for (slot, place) in plan.schedule.slots.iter().zip(&mut blocks) {
            *place = match slot.home {
                Home::Input(at) => {
                    let mut block = inputs[at as usize].clone();
                    if let Some(bytes) = must_be_copied(&block, inputs)? {
                        let mut copy = new(bytes)?;
                        // The engine's range may be an export of ours, and wgpu copies only between
                        // two buffers.
                        if copy.buffer() == block.buffer() {
                            copy = Arc::new(executor.allocate(bytes, Purpose::Apart)?);
                        }
                        copies.push([std::mem::replace(&mut block, copy.clone()), copy]);
                    }
                    let donated = trace.node(slot.node).class() == Class::Input { donated: true };
                    Some((block, if donated { Use::Write } else { Use::Read }))
                }
                Home::Output if place.is_some() => continue,
                Home::Output => Some((new(trace.bytes(slot.node))?, Use::Write)),
                Home::Arena => continue,
            };
        }
        let (checks, page_bytes) =
            (executor.checks(plan, trace, site)?, executor.target().page_bytes.into());
        Ok(Self { blocks, arena: SmallVec::new(), copies, apart: None, checks, page_bytes })
    }

    /// This comes after the tensors: an arena would take any buffer, and leave them none that fits.
    pub(super) fn add_arena(
        &mut self,
        executor: &Executor,
        plan: &Plan,
        allocate: impl Fn(u64) -> Result<Block>,
    ) -> Result<()> {
        self.arena =
            plan.arena.buffer_bytes.iter().map(|&bytes| allocate(bytes)).collect::<Result<_>>()?;
        let mut most = 0;
        for &at in &plan.read_only_steps {
            let (launch, mut pages) = (&plan.steps[at].launches[0], SmallVec::new());
            self.pages(plan, at, launch, &mut pages);
            let clashing = clashing(launch, &pages).into_iter();
            most = most.max(clashing.map(|at| pages[at].bytes.next_multiple_of(ALIGNMENT)).sum());
        }
        if most > 0 {
            let copier = executor.pipelines.copier(&executor.gpu)?;
            self.apart = Some((executor.reuse(most, Purpose::Apart, None)?, copier));
        }
        Ok(())
    }

    /// The blocks whose contents mean nothing outside the run.
    pub(super) fn scratch(&self) -> impl Iterator<Item = &Block> + Clone {
        self.arena.iter().chain(self.apart.iter().map(|(block, _)| block))
    }

    /// The blocks outside the arena.
    pub(super) fn uses(&self) -> impl Iterator<Item = (&Block, Use)> + Clone {
        self.blocks.iter().flatten().map(|(block, access)| (&**block, *access))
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

    pub(super) fn doubt_outputs(&self, plan: &Plan, doubts: &[Doubts]) {
        for (at, &slot) in plan.schedule.outputs.iter().enumerate() {
            self.blocks[slot as usize].iter().for_each(|(block, _)| block.doubt(doubts.get(at)));
        }
    }

    /// Puts the memory of each output in `memory`, once the run is sure to be made.
    pub(super) fn give_outputs(&self, executor: &Executor, plan: &Plan, memory: &mut RunMemory) {
        let block =
            |&slot: &u32| self.blocks[slot as usize].as_ref().map(|(block, _)| block.clone());
        memory.outputs.extend(plan.schedule.outputs.iter().map(block));
        if let refused @ 1.. = plan.schedule.not_in_place.len() {
            executor.gpu.tally.writes_not_in_place.fetch_add(refused as u64, Relaxed);
        }
    }

    /// Lets go of the blocks, and keeps their list for the next run.
    pub(super) fn recycle(mut self, memory: &mut RunMemory) {
        self.blocks.clear();
        memory.slots = self.blocks;
    }

    pub(super) fn copy_inputs(&self, encoder: &mut Encoder) {
        for [from, to] in &self.copies {
            let bytes = from.imported_bytes();
            encoder.copies().copy_buffer_to_buffer(
                from.buffer(),
                from.offset(),
                to.buffer(),
                to.offset(),
                bytes,
            );
        }
    }

    /// Appends the ranges that a launch of the step `step` binds.
    pub(super) fn pages<'a>(
        &'a self,
        plan: &Plan,
        step: usize,
        launch: &Launch,
        pages: &mut SmallVec<[Page<'a>; 8]>,
    ) {
        for &place in &launch.places {
            let own = match place {
                Place::Slot(slot) => self.blocks[slot as usize].as_ref(),
                Place::Scratch => None,
                Place::Faults => {
                    let table = &self.checks.as_ref().expect("a run with checks has entries").table;
                    let buffer = &table.transfer.buffer;
                    pages.push(Page { buffer, id: table.id, offset: 0, bytes: buffer.size() });
                    continue;
                }
            };
            let (block, start, bytes) =
                own.map(|(block, _)| (&**block, 0, block.bytes())).unwrap_or_else(|| {
                    let (spot, bytes) = plan.spot(step, place);
                    (&self.arena[spot.buffer as usize], spot.offset, bytes)
                });
            let mut at = 0;
            while at < bytes {
                pages.push(Page::of(block, start + at, self.page_bytes.min(bytes - at)));
                at += self.page_bytes;
            }
        }
    }

    /// Replaces each read-only page that shares a buffer with a writable one by a copy. `copy` gets
    /// the kernel that makes it, and the old and new pages.
    pub(super) fn set_apart<'a>(
        &'a self,
        launch: &Launch,
        pages: &mut [Page<'a>],
        mut copy: impl FnMut(&Arc<Pipeline>, [Page; 2]),
    ) {
        let Some((block, copier)) = &self.apart else { return };
        let mut start = 0;
        for at in clashing(launch, pages) {
            let new = Page::of(block, start, pages[at].bytes);
            copy(copier, [std::mem::replace(&mut pages[at], new), new]);
            start += new.bytes.next_multiple_of(ALIGNMENT);
        }
    }
}

/// The read-only pages that lie in the buffer of a writable one, which wgpu refuses.
fn clashing(launch: &Launch, pages: &[Page]) -> SmallVec<[usize; 8]> {
    let Code::Custom { shader, .. } = &launch.kernel else { return SmallVec::new() };
    let is_read_only = |at: &usize| shader.read_only >> at & 1 != 0;
    let written = || (0..pages.len()).filter(|at| !is_read_only(at)).map(|at| pages[at].buffer);
    let clashes = |&at: &usize| written().any(|buffer| buffer == pages[at].buffer);
    (0..pages.len()).filter(is_read_only).filter(clashes).collect()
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
