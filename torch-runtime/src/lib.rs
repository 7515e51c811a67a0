//! The runtime of torch-scope. Programs use it through that package, as `torch`.
//!
//! `docs/architecture.md` has the order of its modules, and a glossary.

#[cfg(feature = "wgpu-29")]
pub extern crate wgpu29 as wgpu;
#[cfg(not(any(feature = "wgpu-29", feature = "wgpu-31")))]
pub extern crate wgpu30 as wgpu;
#[cfg(all(feature = "wgpu-31", not(feature = "wgpu-29")))]
pub extern crate wgpu31 as wgpu;

mod autocast;
pub mod autograd;
mod capture;
mod cores;
mod custom;
mod device;
mod diagnostics;
mod error;
mod execute;
mod gpu;
mod interop;
mod memory;
mod ops;
pub mod profiler;
mod replace;
mod replay;
mod scope;
mod self_test;
mod shape;
mod tensor;
mod threads;
mod tuning;
mod unchanged;
mod util;
mod warm_up;

pub use autocast::{autocast, is_autocast_enabled};
pub use capture::{Capture, capture};
pub use custom::{Dispatch, Kernel, Uniform};
pub use device::{
    Device, arenas, assert_no_leaks, counters, empty_cache, get_rng_state, manual_seed,
    memory_snapshot, memory_stats, memory_summary, reset_peak_memory_stats,
};
pub use diagnostics::{Arena, ArenaSlot, Arenas, Fit, Residence, allow_non_finite, labelled};
pub use error::{Culprit, Error, Fault, Result};
pub use execute::{LateCompile, LateCompilePolicy};
pub use gpu::{Counters, DeviceOptions, ShaderCompiler, SubmitPause};
pub use interop::{BufferRange, ColorSpace, ImageLayout, TextureOptions};
pub use memory::{LiveTensor, MemorySnapshot, MemoryStats};
pub use ops::{
    Attention, BlockFormat, Conv, Conv3, CrossEntropy, GridMode, GridPadding, Index, Indices,
    Interpolation, Joinable, Pair, Quantization, Quantized, Recurrence, Reduction, Rotary,
    RotaryPairs, RotaryScaling, ScatterReduce, Stft, Triple, Weight, WeightOperand, Window,
    Window3, cat, einsum, einsum_shape, meshgrid, stack,
};
pub use scope::{DryRun, dry_run, synchronize};
pub use self_test::{Check, CheckOutcome, SelfTest};
pub use shape::{Int, Ints, MAX_RANK, Shape};
pub use tensor::{
    Element, Escape, Generator, Job, Number, Operand, Param, Read, Scope, Setting, Steps, Temp,
    Tensor, arange, eye, full, job, linspace, ones, rand, randint, randn, randperm, scalar, tensor,
    zeros,
};
pub use torch_plan::{FastPath, NotInPlace};
pub use torch_shaders::DType;
pub use warm_up::{
    KernelFile, Rehearsed, Sizes, WarmUp, WarmUpProgress, warm_up, warm_up_in_parallel,
};

/// What the macros expand to, and what `torch-onnx` shares with the runtime. Not for direct use, and not stable.
#[doc(hidden)]
pub mod __private {
    pub use torch_plan::prims::PadMode;
    pub use torch_plan::shapes;

    pub use crate::diagnostics::{ScopeInfo, Variable};
    pub use crate::ops::parts::Parts;
    pub use crate::profiler::span::{Instrumented, Span};
    pub use crate::replace::{copy_permissions, replace_file};
    pub use crate::scope::{in_open_scope, rehearses_a_wait};
    pub use crate::tensor::contract::{ShapeEntry, check_shape};
    pub use crate::tensor::expansion::{
        FromError, Itself, Leave, Lift, escape, first, never, stored,
    };
    pub use crate::tensor::guard::{Guard, Options};
    pub use crate::tensor::redo::{
        blocking_reads, can_read_later, dismiss_faults, faults_seen, has_failed, is_dry_run,
        labels_of_faults, read_uncounted,
    };
    pub use crate::threads::{cores, on_threads};
    pub use crate::unchanged::{FileVersion, UnchangedFile, read_file};

    /// Says that a lifted tensor stays as it is from call to call, so that what is computed from it alone may be kept.
    pub fn as_weight(value: crate::Temp<'_>) -> crate::Temp<'_> {
        value.as_weight()
    }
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
