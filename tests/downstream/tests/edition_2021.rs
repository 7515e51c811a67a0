//! The suite's macro tests again, in edition 2021 and under clippy's pedantic group.

extern crate tensors as torch;

#[path = "../../suite/macros/mod.rs"]
mod macros;
