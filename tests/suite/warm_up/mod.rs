//! Compiling kernels ahead of play, and hearing of those that were not.

mod late;
