//! Stands for a game engine that re-exports the library.

pub use tensors as compute;
