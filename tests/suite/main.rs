//! Behaviour through the public API. One binary keeps link time down.

mod adapter;
mod contract;
mod exits;
mod fusion;
mod in_place;
mod kernels;
mod limits;
mod macros;
mod memory;
mod misuse;
mod nesting;
mod profiler;
mod random_programs;
mod reference;
mod support;
mod time;
#[cfg(feature = "safetensors")]
mod weights;
