//! The ops, by family. Each is written once, on [`Temp`](crate::tensor::Temp); `#[tensor_ops]` names it for
//! errors and profiles, and gives [`Tensor`](crate::tensor::Tensor) its twin.
//!
//! A closure loses the caller's line, so checks that may panic stay outside closures.

mod activation;
mod attention;
mod binary;
mod bins;
mod bits;
mod check;
mod compact;
mod conv;
mod conv_back;
mod einsum;
mod elementwise;
mod fft;
mod flash;
mod index;
mod interpolate;
mod join;
mod kept;
mod linalg;
mod loss;
mod matmul;
mod norm;
mod operators;
mod order;
mod pad;
pub(crate) mod parts;
mod pool;
mod quantized;
mod ranges;
mod recurrent;
mod recurrent_back;
mod reduce;
mod resize;
mod rotary;
mod rotary_scaling;
mod sample;
mod scan;
mod scatter_reduce;
mod spectral;
mod statistics;
mod unary;
mod vectors;
mod view;
mod volume;
mod weight;
mod window;

pub use attention::Attention;
pub use conv::Conv;
pub use einsum::{einsum, einsum_shape};
pub use fft::Stft;
pub(crate) use index::OutOfRange;
pub use interpolate::Interpolation;
pub use join::{Joinable, cat, meshgrid, stack};
pub use loss::{CrossEntropy, Reduction};
pub use quantized::{BlockFormat, Quantization, Quantized};
pub use ranges::{Index, Indices};
pub use recurrent::Recurrence;
pub use rotary::{Rotary, RotaryPairs};
pub use rotary_scaling::RotaryScaling;
pub use sample::{GridMode, GridPadding};
pub use scatter_reduce::ScatterReduce;
pub use volume::{Conv3, Triple, Window3};
pub use weight::{Weight, WeightOperand};
pub use window::{Pair, Window};

use crate::shape::shapes::{self, ShapeError};
use crate::shape::{Int, Ints, MAX_RANK, Shape, position};
use crate::tensor::misuse;

/// What a shape rule gives. If the shapes do not fit, that is a misuse of the op.
#[inline]
#[track_caller]
fn fitted<T>(outcome: Result<T, ShapeError>) -> T {
    match outcome {
        Ok(value) => value,
        Err(cause) => misuse!("{cause}"),
    }
}

/// `dim` as an axis of `shape`.
#[track_caller]
pub(crate) fn axis(dim: impl Int, shape: Shape) -> usize {
    fitted(shapes::axis(&shape, dim.get()))
}

/// `dims` as axes of `shape`, each at most once.
#[track_caller]
fn axes(dims: impl Ints, shape: Shape) -> smallvec::SmallVec<[usize; MAX_RANK]> {
    let mut axes = smallvec::SmallVec::new();
    for dim in dims.list() {
        let axis = axis(dim, shape);
        if axes.contains(&axis) {
            misuse!("dimension {axis} of the shape {shape} is named twice");
        }
        axes.push(axis);
    }
    axes
}

/// `start` as the first of `len` positions along an axis.
#[track_caller]
pub(crate) fn start_of(start: impl Int, len: usize, axis: usize, shape: Shape) -> usize {
    let size = shape[axis];
    let at = if start.get() < 0 {
        position(start, size)
    } else {
        position(start, size.saturating_add(1))
    };
    match at.filter(|at| len <= size - at) {
        Some(at) => at,
        None => misuse!(
            "{len} positions from {} do not fit in dimension {axis} of the shape {shape}",
            start.get()
        ),
    }
}
