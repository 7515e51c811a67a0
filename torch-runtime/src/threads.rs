//! Spreads the host's work over its cores.

/// How many threads can work at once. In a browser that is one.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A thread that may compile kernels. A driver's compiler recurses deeply.
pub(crate) fn compiler_thread() -> std::thread::Builder {
    std::thread::Builder::new().name("torch-scope-compiler".to_owned()).stack_size(8 << 20)
}

/// Calls `work` on up to `threads` threads, of which this is one, and waits for all of them. Where no other starts,
/// this one has to do it all.
pub fn on_threads(threads: usize, work: impl Fn() + Sync) {
    if threads < 2 {
        return work();
    }
    std::thread::scope(|scope| {
        let spawn = |_| compiler_thread().spawn_scoped(scope, &work).ok();
        let others: Vec<_> = (1..threads).filter_map(spawn).collect();
        work();
        // Unlike the scope's end, this waits until the driver has cleaned up after each thread.
        others
            .into_iter()
            .try_for_each(|other| other.join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}
