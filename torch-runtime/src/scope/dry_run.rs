//! Plans scopes without running them, to learn their sizes and to compile their kernels early.

use torch_plan::Trace;

use super::with_sink;
use crate::device::{Device, current};
use crate::diagnostics::{Arena, RunMap};
use crate::error::Result;
use crate::replay::{DryRunLog, Sink};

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
    struct Reseed(Device, u64);
    impl Drop for Reseed {
        fn drop(&mut self) {
            self.0.manual_seed(self.1);
        }
    }
    let (log, device) = (DryRunLog::default(), current());
    let _reseed = Reseed(device.clone(), device.get_rng_state());
    with_sink(Sink::DryRun(log.clone()), || drop(f()));
    DryRun(log.take())
}

impl DryRun {
    /// The size of the largest arena.
    pub fn arena_bytes(&self) -> u64 {
        self.0.iter().map(|(_, run, _)| run.compiled.plan.arena.bytes()).max().unwrap_or(0)
    }

    /// The size of all the new tensors that would be escaped.
    pub fn escaped_bytes(&self) -> u64 {
        self.0.iter().map(|(_, run, _)| run.compiled.plan.output_bytes).sum()
    }

    /// The arena of each outermost scope, in order.
    pub fn arenas(&self) -> Vec<Arena> {
        self.0.iter().filter_map(|(_, run, _)| run.outermost()).collect()
    }

    /// The plans as text: each kernel, with its primitives and where their results lie. It is for
    /// people to read, and may change in any release.
    pub fn describe(&self) -> String {
        self.0.iter().map(|(_, run, trace)| run.compiled.plan.display(trace)).collect()
    }

    /// Compiles the scopes' pipelines, so that their first real call compiles nothing. It blocks,
    /// except in a browser, which compiles in the background.
    pub fn compile(&self) -> Result<()> {
        self.0.iter().try_for_each(|(device, run, trace)| {
            device.executor().compile(run.compiled.clone(), trace).map(drop)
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
