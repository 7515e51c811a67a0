//! GPU tensors for games, engines and apps, on wgpu.
//!
//! Mark a function [`#[scoped]`](scoped) or a block [`scope!`]. Its intermediates are [`Temp`]s,
//! which the compiler keeps inside it; only what [`escape!`] lifts out survives, as a [`Tensor`].
//! Knowing that, the runtime fuses the scope, lays out its memory once, and replays it on every
//! later call. [`#[profiled]`](profiled) adds GPU time for each op and layer.
//!
//! ```
//! use torch::prelude::*;
//!
//! #[scoped]
//! #[profiled]
//! fn step(x: &Tensor, w: &Tensor) -> Tensor {
//!     let hidden = (x.matmul(w) + 1.0).relu(); // one kernel
//!     escape!(hidden.sum())
//! }
//!
//! let (x, w) = (torch::ones([2, 3]), torch::ones([3, 4]));
//! let (sum, profile) = torch::profiler::profile(|| step(&x, &w));
//! assert_eq!(sum.item::<f32>(), 32.0);
//! println!("{}\n{}", profile.key_averages().table(), torch::memory_summary());
//! ```

pub mod audio;
pub mod distributions;
#[cfg(feature = "files")]
mod files;
mod macros;
pub mod nn;
pub mod optim;
mod shader_fn;

#[doc(no_inline)]
pub use audio::{blackman_window, hamming_window, hann_window};
#[cfg(feature = "files")]
pub use files::{checkpoint, gguf, npy, safetensors, weights};
#[doc(no_inline)]
pub use half::{bf16, f16};
pub use macros::{Escape, profiled, scoped};
pub use shader_fn::{ShaderFn, ShaderFnOptions, shader_fn, shader_fn_with};
pub use torch_runtime::autograd::{no_grad, recompute};
pub use torch_runtime::{
    Arena, ArenaSlot, Arenas, Attention, BlockFormat, BufferRange, Capture, Check, CheckOutcome,
    ColorSpace, Conv, Conv3, Counters, CrossEntropy, Culprit, DType, Device, DeviceOptions,
    Dispatch, DryRun, Element, Error, Escape, FastPath, Fault, Fit, Generator, GridMode,
    GridPadding, ImageLayout, Index, Indices, Int, Interpolation, Ints, Job, Joinable, Kernel,
    KernelFile, LateCompile, LateCompilePolicy, LiveTensor, MAX_RANK, MemorySnapshot, MemoryStats,
    NotInPlace, Number, Operand, Pair, Param, Quantization, Quantized, Read, Recurrence, Reduction,
    Rehearsed, Residence, Result, Rotary, RotaryPairs, RotaryScaling, ScatterReduce, Scope,
    SelfTest, Setting, ShaderCompiler, Shape, Sizes, Steps, Stft, SubmitPause, Temp, Tensor,
    TextureOptions, Triple, Uniform, WarmUp, WarmUpProgress, WeightOperand, Window, Window3,
    allow_non_finite, arange, arenas, assert_no_leaks, autocast, autograd, capture, cat, counters,
    dry_run, einsum, einsum_shape, empty_cache, eye, full, get_rng_state, is_autocast_enabled, job,
    labelled, linspace, manual_seed, memory_snapshot, memory_stats, memory_summary, meshgrid, ones,
    profiler, rand, randint, randn, randperm, reset_peak_memory_stats, scalar, stack, synchronize,
    tensor, warm_up, warm_up_in_parallel, wgpu, zeros,
};

/// What most programs need. It leaves out `Device`, `Error` and `Result`, which engines' preludes
/// also have.
pub mod prelude {
    pub use crate::nn::{self, Forward, Module, ZeroGrad as _};
    pub use crate::optim::{self, Optimizer};
    #[doc(no_inline)]
    pub use crate::{Attention, Conv, DType, Escape, Param, Reduction, Temp, Tensor, Window};
    #[doc(no_inline)]
    pub use crate::{escape, expect_shape, lift, profile_span, profiled, scope, scoped, try_scope};
}

/// The memory calls, where torch.js has them.
pub mod webgpu {
    #[doc(no_inline)]
    pub use crate::{empty_cache, memory_stats, memory_summary, reset_peak_memory_stats};
}

/// The memory calls, where PyTorch has them. They act on the default device, whatever its maker.
pub mod cuda {
    #[doc(no_inline)]
    pub use crate::{empty_cache, memory_stats, memory_summary, reset_peak_memory_stats};
}

/// What the macros expand to. Not for direct use, and not stable.
#[doc(hidden)]
pub mod __private {
    pub use torch_macros::{scope_block, shape_check};
    pub use torch_runtime::__private::*;

    pub use crate::nn::module::child;

    /// Whether `profile_span!` opens a span.
    pub const PROFILER: bool = cfg!(feature = "profiler");
}

/// Compiles and runs the code in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/scopes.md")]
    struct Scopes;
    #[doc = include_str!("../docs/shapes.md")]
    struct Shapes;
    #[doc = include_str!("../docs/ops.md")]
    struct Ops;
    #[doc = include_str!("../docs/replays.md")]
    struct Replays;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[doc = include_str!("../docs/fit.md")]
    struct Fit;
    #[doc = include_str!("../docs/memory.md")]
    struct Memory;
    #[doc = include_str!("../docs/warm-up.md")]
    struct WarmUp;
    #[doc = include_str!("../docs/profiling.md")]
    struct Profiling;
    #[doc = include_str!("../docs/embedding.md")]
    struct Embedding;
    #[doc = include_str!("../docs/kernels.md")]
    struct Kernels;
    #[doc = include_str!("../docs/neural.md")]
    struct Neural;
    #[doc = include_str!("../docs/textures.md")]
    struct Textures;
    #[doc = include_str!("../docs/platforms.md")]
    struct Platforms;
}
