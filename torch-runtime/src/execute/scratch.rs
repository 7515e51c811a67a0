//! The memory whose contents mean nothing outside a run. Runs that follow one another share it.

use std::sync::Arc;

use smallvec::SmallVec;
use torch_plan::{ALIGNMENT, GRID_BYTES, Launch};

use super::Executor;
use super::bind_groups::Page;
use super::derived::Derived;
use super::pipelines::Pipeline;
use super::placement::Placed;
use crate::error::Result;
use crate::memory::{Block, Purpose};

pub(crate) struct Scratch {
    pub(super) arena: SmallVec<[Block; 1]>,
    /// A buffer for the read-only inputs and indirect grids of users' kernels that would share one with what those
    /// write, and the kernel that copies them there.
    apart: Option<(Block, Arc<Pipeline>)>,
    /// A buffer for the grids of launches that stop at a count. wgpu takes no grid from a buffer that the launch binds.
    grids: Option<Block>,
}

impl Scratch {
    /// Enough for each of `runs`. This comes after their tensors: an arena would take any buffer, and
    /// leave them none that fits.
    pub(super) fn new<'a>(
        executor: &Executor,
        runs: impl Iterator<Item = Placed<'a>> + Clone,
        allocate: impl Fn(u64) -> Result<Block>,
    ) -> Result<Self> {
        let sizes = |at: usize| {
            runs.clone()
                .filter_map(|run| run.compiled.plan.arena.buffer_bytes.get(at).copied())
                .max()
        };
        let arena = (0..).map_while(sizes).map(allocate).collect::<Result<_>>()?;
        let grid_bytes =
            runs.clone().map(|run| run.compiled.plan.grid_bytes).max().filter(|&it| it > 0);
        let grids =
            grid_bytes.map(|bytes| executor.reuse(bytes, Purpose::Apart, None)).transpose()?;
        let (mut scratch, mut most) = (Self { arena, apart: None, grids }, 0);
        for Placed { compiled, placement, .. } in runs {
            let plan = &compiled.plan;
            for &at in &plan.read_only_steps {
                let (launch, mut pages) = (&plan.steps[at].launches[0], SmallVec::new());
                placement.pages((&scratch, Derived::none()), plan, at, launch, &mut pages);
                let clashing = clashing(launch, &pages).into_iter();
                most =
                    most.max(clashing.map(|at| pages[at].bytes.next_multiple_of(ALIGNMENT)).sum());
            }
        }
        if most > 0 {
            let copier = executor.pipelines.copier(&executor.gpu)?;
            scratch.apart = Some((executor.reuse(most, Purpose::Apart, None)?, copier));
        }
        Ok(scratch)
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &Block> + Clone {
        self.arena.iter().chain(self.apart.iter().map(|(block, _)| block)).chain(&self.grids)
    }

    /// The grids, from the one with this number on.
    pub(super) fn grids(&self, first: u32) -> Page<'_> {
        let (block, at) =
            (self.grids.as_ref().expect("the plan has grids"), u64::from(first) * GRID_BYTES);
        Page::of(block, at, block.bytes() - at)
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
    let read_only = launch.read_only_places();
    if read_only == 0 {
        return SmallVec::new();
    }
    let is_read_only = |at: &usize| read_only >> at & 1 != 0;
    let written = || (0..pages.len()).filter(|at| !is_read_only(at)).map(|at| pages[at].buffer);
    let clashes = |&at: &usize| written().any(|buffer| buffer == pages[at].buffer);
    (0..pages.len()).filter(is_read_only).filter(clashes).collect()
}
