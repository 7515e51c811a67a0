//! Plans scopes without running them, to learn their sizes and to compile their kernels early.

use std::rc::Rc;

use super::{with_sink, with_stack};
use crate::device::{Device, Stream};
use crate::diagnostics::Arena;
use crate::error::Result;
use crate::memory::Peaks;
use crate::replay::{Fork, Rehearsal, RehearsedRun, Sink};

/// What the scopes in a [`dry_run`] would need, and what its function gave.
pub struct DryRun<R = ()> {
    /// What the function returned. Its tensors have shapes, and no values.
    pub result: R,
    runs: Vec<RehearsedRun>,
    peaks: Peaks,
}

/// Plans every scope, op and replay that `f` begins on this thread, and runs none of them. Each fails
/// where it would be past its own budget or its device's.
///
/// It changes no tensor, gradient, random number, buffer or texture, and advances no job. Inside it,
/// escapes and gradients pass from scope to scope as they would, but reading one gives
/// [`Error::DryRun`](crate::Error::DryRun). Uploads are made as usual.
///
/// ```
/// let x = torch::ones([64, 64]);
/// let plan = torch::dry_run(|| x.matmul(&x));
/// assert_eq!(plan.result.shape(), [64, 64]);
/// assert_eq!(plan.escaped_bytes(), 4 * 64 * 64);
/// plan.compile()?; // so that the first real call compiles nothing
/// # Ok::<(), torch::Error>(())
/// ```
pub fn dry_run<R>(f: impl FnOnce() -> R) -> DryRun<R> {
    rehearse(Rc::default(), f)
}

/// Pins the kernels of the scopes in `f`, and gives the runs that need one which is not compiled. It makes a dry run for each
/// combination of the [forks](Fork) that `f` comes to.
pub(crate) fn find_kernels(f: impl Fn() -> Result<()>) -> Result<Vec<RehearsedRun>> {
    let (mut all, mut met) = (Vec::new(), 0);
    for taken in 0..=Fork::Wait as u8 | Fork::Copy as u8 {
        if taken & met == taken {
            let rehearsal = Rc::new(Rehearsal::for_a_warm_up(taken));
            let DryRun { result, runs, .. } = rehearse(rehearsal.clone(), &f);
            result?;
            all.extend(runs);
            met |= rehearsal.met.get();
        }
    }
    Ok(all)
}

/// For work that waits for the GPU in only some of its calls: whether it is to act as if it did now. A warm-up plans
/// such work both ways. Its read then gives [`Error::DryRun`](crate::Error::DryRun).
pub fn rehearses_a_wait() -> bool {
    rehearsal().is_some_and(|rehearsal| rehearsal.takes(Fork::Wait))
}

fn rehearse<R>(rehearsal: Rc<Rehearsal>, f: impl FnOnce() -> R) -> DryRun<R> {
    /// Ends it after a panic too.
    struct End(Rc<Rehearsal>);
    impl Drop for End {
        fn drop(&mut self) {
            self.0.end();
        }
    }
    let End(rehearsal) = &End(rehearsal);
    // Even with no scope in it, it has the memory that is in use.
    Device::current_if_open().inspect(|device| drop(rehearsal.forecast(device)));
    let result = with_sink(Sink::DryRun(rehearsal.clone()), f);
    DryRun { result, runs: rehearsal.runs.take(), peaks: rehearsal.end() }
}

/// The dry run that this thread is in.
pub(crate) fn rehearsal() -> Option<Rc<Rehearsal>> {
    with_stack(|stack| match &stack.sink {
        Sink::DryRun(rehearsal) => Some(rehearsal.clone()),
        _ => None,
    })
}

impl Device {
    /// See [`manual_seed`](crate::manual_seed).
    pub fn manual_seed(&self, seed: u64) {
        if rehearsal().is_none() {
            self.random_stream().set_state(seed);
        }
    }

    /// A seed for random numbers of your own, on the host. It is drawn as a random op's is: from this device's stream, or
    /// inside [`Generator::with`](crate::Generator::with) from that one. A dry run gives 0, and a replay draws none.
    pub fn draw_seed(&self) -> u64 {
        match rehearsal() {
            Some(_) => 0,
            None => Stream::chosen().as_ref().unwrap_or(self.random_stream()).next_key(),
        }
    }
}

impl<R> DryRun<R> {
    /// The function's result, and the rest without it.
    pub fn split(self) -> (R, DryRun) {
        (self.result, DryRun { result: (), runs: self.runs, peaks: self.peaks })
    }

    /// The most GPU memory that would have been in use: the tensors that existed already, uploads,
    /// escapes and arenas, with the unused parts of their buffers. A [device's
    /// budget](Device::set_budget) counts the same.
    pub fn peak_bytes(&self) -> u64 {
        self.peaks.bytes
    }

    /// The same without those unused parts, as [`MemoryStats::peak_active_bytes`](crate::MemoryStats) would have it.
    pub fn peak_active_bytes(&self) -> u64 {
        self.peaks.active_bytes
    }

    /// The size of the largest arena.
    pub fn arena_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.map.compiled.plan.arena.bytes()).max().unwrap_or(0)
    }

    /// The size of all the new tensors that would be escaped.
    pub fn escaped_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.map.compiled.plan.output_bytes).sum()
    }

    /// The arena of each outermost scope, in order.
    pub fn arenas(&self) -> Vec<Arena> {
        self.runs.iter().filter_map(|run| run.map.outermost()).collect()
    }

    /// The plans as text: each kernel, with its primitives and where their results lie. It is for
    /// people to read, and may change in any release.
    pub fn describe(&self) -> String {
        self.runs.iter().map(|run| run.map.compiled.plan.display(&run.trace)).collect()
    }

    /// Compiles the scopes' pipelines, so that their first real call compiles nothing. It blocks,
    /// except in a browser, which compiles in the background.
    pub fn compile(&self) -> Result<()> {
        self.runs.iter().try_for_each(RehearsedRun::compile)
    }

    /// Calls [`compile`](Self::compile) on a new thread. Other scopes go on running meanwhile.
    #[cfg(not(target_family = "wasm"))]
    pub fn warm_up(self) -> std::thread::JoinHandle<Result<()>> {
        let (_, plans) = self.split();
        std::thread::spawn(move || plans.compile())
    }
}

impl<R> std::fmt::Debug for DryRun<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DryRun")
            .field("arena_bytes", &self.arena_bytes())
            .field("peak_bytes", &self.peak_bytes())
            .field("escaped_bytes", &self.escaped_bytes())
            .finish()
    }
}
