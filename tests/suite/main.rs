//! Behaviour through the public API. One binary keeps link time down.

mod accounts;
mod adapter;
mod autograd;
mod backends;
mod budgets;
mod capture;
#[cfg(feature = "files")]
mod checkpoints;
mod contract;
mod custom;
mod custom_errors;
mod derived;
#[path = "../../torch-llm/src/tests/draws.rs"]
mod draws;
#[cfg(target_os = "linux")]
mod drivers;
mod embedding;
mod exits;
mod faults;
mod fit;
mod fixtures;
mod formula;
mod frames;
mod fusion;
#[cfg(feature = "files")]
mod gguf;
mod in_place;
mod kernels;
mod layers;
mod limits;
mod macros;
mod memory;
mod misuse;
mod nesting;
mod neural;
mod ops;
mod page;
mod platforms;
mod profiler;
mod random_programs;
mod random_training;
mod reentry;
mod reference;
mod reports;
mod rules;
#[path = "../../torch-llm/src/sampler.rs"]
mod sampler;
mod shapes;
#[cfg(feature = "files")]
mod state;
#[cfg(feature = "files")]
mod stored_blocks;
mod support;
mod time;
mod toolbox;
mod warm_up;
#[cfg(feature = "files")]
mod weights;

/// Most tests open a device of their own, and NVIDIA's driver gives one process only a few dozen. So no more
/// than eight run at once, unless more are asked for.
#[ctor::ctor(unsafe)]
fn limit_threads() {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    if std::env::var_os("RUST_TEST_THREADS").is_none() && cores > 8 {
        // SAFETY: this runs before `main`, while there is no other thread.
        #[allow(unsafe_code)]
        unsafe {
            std::env::set_var("RUST_TEST_THREADS", "8");
        }
    }
}
