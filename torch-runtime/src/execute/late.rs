//! Late compiles: kernels that a run had to wait for, because nothing had compiled them ahead of it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::util::{lock, with_flag};

const REMEMBERED: usize = 256;

/// A kernel that a scope, a replay or a job had to wait for, from
/// [`Device::late_compiles`](crate::Device::late_compiles).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LateCompile {
    /// How many late compiles came before it, as [`Counters::late_compiles`](crate::Counters) counts them.
    pub number: u64,
    /// The kernel's name, as the profiler gives it.
    pub kernel: String,
    /// The line that the kernel is charged to.
    pub location: &'static Location<'static>,
    /// The [label](crate::labelled) of the op on that line, such as an ONNX node's name.
    pub label: Option<Arc<str>>,
    /// How long it took. A run's kernels compile side by side. A browser compiles after the call has
    /// returned, so there this is near zero, though the GPU waits.
    pub duration: Duration,
}

/// What a device does about a kernel that a scope, a replay or a job needs, and that is not compiled yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LateCompilePolicy {
    /// It compiles the kernel, and lists it in [`Device::late_compiles`](crate::Device::late_compiles).
    #[default]
    Allow,
    /// It also logs a warning.
    Warn,
    /// The work fails with [`Error::LateCompile`], and nothing is compiled or dispatched.
    Forbid,
}

/// How the profiler names a step's kernel, and where that was recorded.
#[derive(Clone)]
pub(crate) struct KernelName {
    pub(crate) name: String,
    pub(crate) location: &'static Location<'static>,
    pub(crate) label: Option<Arc<str>>,
}

/// Whether anything waits to run a kernel that is compiled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    Ahead,
    Late,
}

thread_local! {
    static IS_EXPECTED: Cell<bool> = const { Cell::new(false) };
}

impl Occasion {
    /// That of a run on this thread that is about to be dispatched.
    pub(crate) fn of_a_run() -> Self {
        if IS_EXPECTED.get() { Self::Ahead } else { Self::Late }
    }
}

/// Runs `f`, whose purpose is to compile kernels and run them. None of those is late.
pub(crate) fn expecting_compiles<R>(f: impl FnOnce() -> R) -> R {
    with_flag(&IS_EXPECTED, f)
}

#[derive(Default)]
pub(crate) struct LateCompiles {
    pub(crate) policy: Mutex<LateCompilePolicy>,
    /// The latest last.
    pub(crate) latest: Mutex<VecDeque<LateCompile>>,
}

impl LateCompiles {
    /// Refuses to compile `kernel` late, if that is the policy.
    pub(super) fn admit(&self, kernel: &KernelName) -> Result<()> {
        if *lock(&self.policy) != LateCompilePolicy::Forbid {
            return Ok(());
        }
        let KernelName { name, location, label } = kernel.clone();
        Err(Error::LateCompile { kernel: name, location, label })
    }

    pub(super) fn note(&self, gpu: &Gpu, kernel: &KernelName, duration: Duration) {
        let KernelName { name, location, label } = kernel.clone();
        let mut latest = lock(&self.latest);
        let number = gpu.tally.late_compiles.fetch_add(1, Relaxed);
        let late = LateCompile { number, kernel: name, location, label, duration };
        if latest.len() == REMEMBERED {
            latest.pop_front();
        }
        latest.push_back(late.clone());
        drop(latest);
        if *lock(&self.policy) == LateCompilePolicy::Warn {
            log::warn!(target: "torch", "torch-scope: {late}");
        }
    }
}

impl fmt::Display for LateCompile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, location, label, duration, .. } = self;
        let label = label.as_ref().map(|it| format!(" of `{it}`")).unwrap_or_default();
        let (file, line) = (location.file(), location.line());
        write!(
            f,
            "the kernel {kernel}{label} at {file}:{line} was compiled late, in {duration:.1?}"
        )
    }
}
