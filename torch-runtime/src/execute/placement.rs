//! Gives a plan's slots memory.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Executor;
use super::bind_groups::Page;
use crate::error::{Error, Result};
use crate::graph::{NodeId, Op, Trace};
use crate::memory::{Access, Block, Hold, Purpose};
use crate::plan::{Home, Place, Plan};

/// The memory of one run.
pub(super) struct Placement {
    /// For each slot, its block and what the run does to it, unless it lies in the arena.
    blocks: Vec<Option<(Arc<Block>, Access)>>,
    pub(super) arena: SmallVec<[Block; 1]>,
    /// The host's ranges that kernels cannot bind, each with the block that it is copied to first.
    copies: Vec<[Arc<Block>; 2]>,
}

impl Placement {
    /// Everything but the arena. `encoder` is the hold of the host's encoder that the run goes into.
    pub(super) fn new(
        executor: &Executor,
        plan: &Plan,
        trace: &Trace,
        inputs: &[Arc<Block>],
        encoder: Option<&Arc<Hold>>,
    ) -> Result<Self> {
        let new = |bytes| executor.reuse(bytes, Purpose::Tensor, encoder).map(Arc::new);
        let (mut blocks, mut copies) = (Vec::with_capacity(plan.schedule.slots.len()), Vec::new());
        for slot in &plan.schedule.slots {
            blocks.push(match slot.home {
                Home::Input(at) => {
                    let mut block = inputs[at as usize].clone();
                    if let Some(bytes) = must_be_copied(&block, inputs)? {
                        let copy = new(bytes)?;
                        copies.push([std::mem::replace(&mut block, copy.clone()), copy]);
                    }
                    let donated = trace.node(slot.node).op == Op::Input { donated: true };
                    Some((block, if donated { Access::Write } else { Access::Read }))
                }
                Home::Output => Some((new(trace.bytes(slot.node))?, Access::Write)),
                Home::Arena => None,
            });
        }
        Ok(Self { blocks, arena: SmallVec::new(), copies })
    }

    /// This comes after the tensors: an arena would take any buffer, and leave them none that fits.
    pub(super) fn add_arena(
        &mut self,
        plan: &Plan,
        allocate: impl Fn(u64) -> Result<Block>,
    ) -> Result<()> {
        self.arena =
            plan.arena.buffer_bytes.iter().map(|&bytes| allocate(bytes)).collect::<Result<_>>()?;
        Ok(())
    }

    /// The blocks outside the arena.
    pub(super) fn uses(&self) -> impl Iterator<Item = (&Block, Access)> + Clone {
        self.blocks.iter().flatten().map(|(block, access)| (&**block, *access))
    }

    /// The memory of a node that is an output.
    pub(super) fn output(&self, plan: &Plan, node: NodeId) -> Option<&Arc<Block>> {
        let slot = plan.schedule.slot_of[node as usize]?;
        self.blocks[slot as usize].as_ref().map(|(block, _)| block)
    }

    /// The memory of each output node, in trace order.
    pub(super) fn outputs(&self, plan: &Plan, trace: &Trace) -> Vec<Arc<Block>> {
        let outputs = (0..).zip(&trace.nodes).filter(|(_, node)| node.output);
        outputs.filter_map(|(id, _)| self.output(plan, id).cloned()).collect()
    }

    pub(super) fn copy_inputs(&self, encoder: &mut wgpu::CommandEncoder) {
        for [from, to] in &self.copies {
            let bytes = from.imported_bytes();
            encoder.copy_buffer_to_buffer(
                from.buffer(),
                from.offset(),
                to.buffer(),
                to.offset(),
                bytes,
            );
        }
    }

    pub(super) fn pages(
        &self,
        plan: &Plan,
        step: usize,
        place: Place,
        page_bytes: u64,
    ) -> impl Iterator<Item = Page<'_>> {
        let own = match place {
            Place::Slot(slot) => self.blocks[slot as usize].as_ref(),
            Place::Scratch => None,
        };
        let (block, start, bytes) =
            own.map(|(block, _)| (&**block, 0, block.bytes())).unwrap_or_else(|| {
                let (spot, bytes) = plan.spot(step, place);
                (&self.arena[spot.buffer as usize], spot.offset, bytes)
            });
        let starts = std::iter::successors(Some(0), move |at| Some(at + page_bytes));
        starts.take_while(move |&at| at < bytes).map(move |at| Page {
            buffer: block.buffer(),
            id: block.buffer_id(),
            offset: block.offset() + start + at,
            bytes: page_bytes.min(bytes - at),
        })
    }
}

/// The size of an input that is the host's and cannot be bound where it lies. Every binding is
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
