//! The runtime of torch-scope. Programs use it through that package, as `torch`.
//!
//! Each module uses only those after it:
//! `self_test` → `tensor`, `profiler` and `tuning` → `scope` → `device` → `journal` → `execute` → `memory` → `gpu`
//! → `plan` → `graph`.

#[cfg(feature = "wgpu-29")]
pub extern crate wgpu29 as wgpu;
#[cfg(not(any(feature = "wgpu-29", feature = "wgpu-31")))]
pub extern crate wgpu30 as wgpu;
#[cfg(all(feature = "wgpu-31", not(feature = "wgpu-29")))]
pub extern crate wgpu31 as wgpu;

mod device;
mod error;
mod execute;
mod gpu;
mod graph;
mod journal;
mod memory;
mod plan;
pub mod profiler;
mod replace;
mod scope;
mod self_test;
mod shape;
mod tensor;
mod tuning;
mod util;

pub use device::{
    Device, arenas, assert_no_leaks, counters, empty_cache, get_rng_state, manual_seed,
    memory_snapshot, memory_stats, memory_summary, reset_peak_memory_stats,
};
pub use error::{Culprit, Error, Result};
pub use gpu::{Counters, DeviceOptions, ShaderCompiler, SubmitPause};
pub use journal::{Arena, ArenaSlot, Arenas, Residence};
pub use memory::{LiveTensor, MemorySnapshot, MemoryStats};
pub use plan::FastPath;
pub use scope::{DryRun, dry_run, synchronize};
pub use self_test::{Check, CheckOutcome, SelfTest};
pub use shape::{Int, Ints, MAX_RANK, Shape};
pub use tensor::{
    Attention, BufferRange, ColorSpace, Conv, Dispatch, Element, Escape, GridPadding, ImageLayout,
    Index, Indices, Job, Joinable, Kernel, Number, Operand, Pair, Param, Quantization, Quantized,
    Read, Reduction, Scope, Steps, Temp, Tensor, TextureOptions, Uniform, Window, arange, autograd,
    cat, eye, full, job, linspace, ones, rand, randint, randn, scalar, stack, tensor, zeros,
};
pub use torch_shaders::DType;

/// What the macros expand to. Not for direct use, and not stable.
#[doc(hidden)]
pub mod __private {
    pub use crate::journal::{ScopeInfo, Variable};
    pub use crate::profiler::span::{Instrumented, Span};
    pub use crate::replace::replace_file;
    pub use crate::tensor::expansion::{FromError, Itself, Leave, Lift, escape, first, never};
    pub use crate::tensor::guard::{Guard, Options};
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
