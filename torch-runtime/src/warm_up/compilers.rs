//! Compiles a warm-up's kernels in the background: on threads, or in a browser as a task that does one at a time.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustc_hash::FxHashSet;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::execute::KnownKernel;
use crate::replay::RehearsedRun;
use crate::threads::cores;
use crate::util::lock;

pub(super) struct Task {
    pub(super) device: Device,
    pub(super) kernel: Arc<KnownKernel>,
    /// A run that needs the kernel. One from a file has none.
    pub(super) run: Option<Arc<RehearsedRun>>,
}

impl Task {
    fn compile(&self) -> Result<()> {
        self.device.executor().compile_kernel(&self.kernel).or_else(|_| self.after_refusal())
    }

    /// Compiling the whole run turns off the fast path that is at fault, as a real run would. A kernel from a file may
    /// never be needed, so that is passed over.
    fn after_refusal(&self) -> Result<()> {
        let executor = self.device.executor();
        match self.run.as_ref().map(|run| (run.compile(), &run.map.compiled)) {
            // If a path has been turned off since it was planned, its size is planned again.
            Some((Err(error), plan)) if executor.is_current(plan) => Err(error),
            _ => executor.gpu.check(),
        }
    }
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Task>,
    /// The address of each kernel that has been asked for. Those are pinned, so no address comes twice.
    asked: FxHashSet<usize>,
    done: usize,
    failure: Option<Error>,
    workers: usize,
}

/// The next task of a worker. With none left, it is a worker no more.
fn next(state: &Mutex<State>) -> Option<Task> {
    let mut state = lock(state);
    let task = state.waiting.pop_front();
    state.workers -= usize::from(task.is_none());
    task
}

fn settle(state: &Mutex<State>, outcome: Result<()>) {
    let mut state = lock(state);
    state.done += 1;
    state.failure = state.failure.take().or(outcome.err());
}

#[derive(Default)]
pub(super) struct Compilers {
    state: Arc<Mutex<State>>,
    threads: Vec<JoinHandle<()>>,
}

impl Compilers {
    /// Queues a kernel, unless it has been asked for before. [`Self::start`] gets it going.
    pub(super) fn add(&self, task: Task) {
        let mut state = lock(&self.state);
        if state.asked.insert(Arc::as_ptr(&task.kernel).addr()) {
            state.waiting.push_back(task);
        }
    }

    /// Starts workers for what is waiting. One core is left to the caller.
    pub(super) fn start(&mut self) {
        let ended: Vec<_> = self.threads.extract_if(.., |it| it.is_finished()).collect();
        ended.into_iter().for_each(join);
        let wanted = {
            let mut state = lock(&self.state);
            let free = || (cores() - 1).max(1).saturating_sub(state.workers);
            let wanted = if state.waiting.is_empty() { 0 } else { free().min(state.waiting.len()) };
            state.workers += wanted;
            wanted
        };
        (0..wanted).for_each(|_| self.start_worker());
    }

    #[cfg(not(target_family = "wasm"))]
    fn start_worker(&mut self) {
        let state = self.state.clone();
        match crate::threads::compiler_thread().spawn(move || work(&state)) {
            Ok(thread) => self.threads.push(thread),
            Err(_) => work(&self.state),
        }
    }

    /// A browser does the page's other GPU work in turn with its compiles, so only one is asked for at a time.
    #[cfg(target_family = "wasm")]
    fn start_worker(&mut self) {
        let state = self.state.clone();
        wasm_bindgen_futures::spawn_local(async move {
            while let Some(task) = next(&state) {
                let outcome = task.device.executor().compile_kernel_in_browser(&task.kernel).await;
                // A run's own compile would hear of the refusal too late to find a twin.
                let is_needed = task.run.is_some();
                settle(&state, if is_needed { outcome } else { task.device.check() });
            }
        });
    }

    /// Works on this thread too, until all is compiled.
    pub(super) fn finish(&mut self) {
        self.start();
        lock(&self.state).workers += 1;
        work(&self.state);
        self.threads.drain(..).for_each(join);
    }

    /// How many kernels are done, and how many have been asked for.
    pub(super) fn counts(&self) -> Result<[usize; 2]> {
        let state = lock(&self.state);
        state.failure.clone().map_or(Ok([state.done, state.asked.len()]), Err)
    }
}

fn work(state: &Mutex<State>) {
    while let Some(task) = next(state) {
        settle(state, task.compile());
    }
}

fn join(thread: JoinHandle<()>) {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// A driver crashes if the process ends while one of these threads is inside it.
impl Drop for Compilers {
    fn drop(&mut self) {
        let cancelled = std::mem::take(&mut lock(&self.state).waiting);
        drop(cancelled);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
