//! Plans scopes without running them, to learn their sizes and to compile their kernels early.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::with_stack;
use crate::device::{Device, current};
use crate::error::Result;
use crate::graph::Trace;
use crate::journal::{Arena, RunMap};
use crate::memory::{Block, Purpose};

/// The runs that a dry run has planned so far.
pub(super) type Rehearsal = Rc<RefCell<Vec<(Device, RunMap, Trace)>>>;

/// Memory that stands for a value in a dry run. No kernel and no owned tensor ever sees it.
pub(super) fn stand_in(device: &Device) -> Result<Arc<Block>> {
    device.executor().allocate(0, Purpose::Tensor).map(Arc::new)
}

/// What the scopes in a [`dry_run`] would need.
pub struct DryRun(Vec<(Device, RunMap, Trace)>);

/// Plans every scope and op that `f` begins on this thread, and runs none of them.
///
/// Their writes are dropped and random numbers are not used up. Their escapes have shapes, and can be
/// given to later scopes in `f`, but reading one gives [`Error::DryRun`](crate::Error::DryRun).
/// Uploads are made as usual.
///
/// ```
/// let x = torch::ones([64, 64]);
/// let plan = torch::dry_run(|| x.matmul(&x));
/// assert_eq!(plan.escaped_bytes(), 4 * 64 * 64);
/// plan.compile()?; // so that the first real call compiles nothing
/// # Ok::<(), torch::Error>(())
/// ```
#[track_caller]
pub fn dry_run<R>(f: impl FnOnce() -> R) -> DryRun {
    struct Restore(Option<Rehearsal>, Device, u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            with_stack(|stack| stack.rehearsal = self.0.take());
            self.1.manual_seed(self.2);
        }
    }
    let (rehearsal, device) = (Rehearsal::default(), current());
    let _restore = Restore(
        with_stack(|stack| stack.rehearsal.replace(rehearsal.clone())),
        device.clone(),
        device.get_rng_state(),
    );
    drop(f());
    DryRun(rehearsal.take())
}

impl DryRun {
    /// The size of the largest arena.
    pub fn arena_bytes(&self) -> u64 {
        self.0.iter().map(|(_, run, _)| run.replay.plan.arena.bytes()).max().unwrap_or(0)
    }

    /// The size of all the new tensors that would be escaped.
    pub fn escaped_bytes(&self) -> u64 {
        self.0.iter().map(|(_, run, _)| run.replay.plan.output_bytes).sum()
    }

    /// The arena of each outermost scope, in order.
    pub fn arenas(&self) -> Vec<Arena> {
        self.0.iter().filter_map(|(_, run, _)| run.outermost()).collect()
    }

    /// Compiles the scopes' pipelines, so that their first real call compiles nothing. It blocks,
    /// except in a browser, which compiles in the background.
    pub fn compile(&self) -> Result<()> {
        self.0.iter().try_for_each(|(device, run, trace)| {
            device.executor().compile(run.replay.clone(), trace).map(drop)
        })
    }

    /// Calls [`compile`](Self::compile) on a new thread. Other scopes go on running meanwhile.
    #[cfg(not(target_family = "wasm"))]
    pub fn warm_up(self) -> std::thread::JoinHandle<Result<()>> {
        std::thread::spawn(move || self.compile())
    }
}

impl std::fmt::Debug for DryRun {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DryRun")
            .field("arena_bytes", &self.arena_bytes())
            .field("escaped_bytes", &self.escaped_bytes())
            .finish()
    }
}
