//! The shape rules: whether some operands fit each other, and the shape of their result.
//!
//! Ops panic with a rule's error, and `torch-onnx` reports it as a node's. Ops call a rule on every warm call, so a
//! rule allocates only when it fails. A size that overflows saturates, and is left for the limit on a tensor's size.

mod joins;
mod products;
mod views;
mod windows;

use std::fmt;

pub use joins::{cat, pad};
pub use products::{AttentionSizes, MatmulSizes, attention, matmul};
pub use views::{axis, broadcast, expand, gather, permute, position, reshape};
pub use windows::{Slide, convolution, pooling, transposed_size, window_count};

/// Why some shapes do not fit, as a sentence that names them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShapeError(String);

type Result<T> = std::result::Result<T, ShapeError>;

impl ShapeError {
    #[cold]
    fn new(cause: fmt::Arguments) -> Self {
        Self(cause.to_string())
    }
}

impl fmt::Display for ShapeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ShapeError {}

impl From<ShapeError> for String {
    fn from(error: ShapeError) -> Self {
        error.0
    }
}

/// Returns a [`ShapeError`] with this text.
macro_rules! refuse {
    ($($cause:tt)*) => {
        return Err(super::ShapeError::new(format_args!($($cause)*)))
    };
}
use refuse;
