//! Layers that turn a position or a direction into features which a small network can learn from.

mod frequencies;
mod grids;
mod harmonics;
mod lattice;

pub use frequencies::Frequencies;
pub use grids::{HashGrid, HashGridOptions, LatentGrid};
pub use harmonics::SphericalHarmonics;

use crate::{DType, Temp};

/// `points` as `F32`, once they are known to be floats with this many coordinates in their last dimension.
#[track_caller]
fn coordinates<'s>(layer: &str, points: Temp<'s>, dims: usize) -> Temp<'s> {
    let (shape, dtype) = (points.shape(), points.dtype());
    assert!(
        shape.last() == Some(&dims) && dtype.is_floating_point(),
        "{layer}: it takes floats of the shape [.., {dims}], not {dtype} of the shape {shape}"
    );
    points.to_dtype(DType::F32)
}

/// `features` with the leading dimensions of `points`, and then `width`.
#[track_caller]
fn for_each_point<'s>(features: Temp<'s>, points: Temp<'s>, width: usize) -> Temp<'s> {
    let mut shape = points.shape();
    shape[points.dim() - 1] = width;
    features.reshape(shape)
}
