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
#[path = "../../torch-llm/src/tests/draws.rs"]
mod draws;
#[cfg(target_os = "linux")]
mod drivers;
mod embedding;
mod exits;
mod faults;
mod fixtures;
mod formula;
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
mod ops;
mod page;
mod platforms;
mod profiler;
mod random_programs;
mod random_training;
mod reentry;
mod reference;
mod reports;
#[path = "../../torch-llm/src/sampler.rs"]
mod sampler;
mod shapes;
#[cfg(feature = "files")]
mod state;
mod support;
mod time;
mod toolbox;
#[cfg(feature = "files")]
mod weights;
