//! The positional encoding of NeRF (Mildenhall et al., 2020).

use std::f64::consts::PI;

use super::for_each_point;
use crate::nn::{Forward, Module};
use crate::{DType, Temp};

/// Sines and cosines of each coordinate, at frequencies that double.
///
/// A coordinate `p` becomes `sin(π p), cos(π p), sin(2π p), cos(2π p)` and so on, and the coordinates follow each other.
/// So `[.., n]` becomes `[.., n * octaves * 2]`.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct Frequencies {
    octaves: usize,
}

impl Frequencies {
    /// An encoding whose highest frequency is `2^(octaves - 1) π`.
    ///
    /// # Panics
    /// Unless there are 1 to 24 octaves. An `f32` has no digits for more.
    #[track_caller]
    pub fn new(octaves: usize) -> Self {
        assert!((1..=24).contains(&octaves), "Frequencies: it has 1 to 24 octaves, not {octaves}");
        Self { octaves }
    }

    /// The number of features for a point with `dims` coordinates.
    pub fn outputs(&self, dims: usize) -> usize {
        dims * self.octaves * 2
    }
}

impl Forward for Frequencies {
    fn forward<'s>(&self, points: Temp<'s>) -> Temp<'s> {
        let (scope, dtype) = (points.scope(), points.dtype());
        assert!(
            points.dim() > 0 && dtype.is_floating_point(),
            "Frequencies: it takes floats of the shape [.., n], not {dtype} of the shape {}",
            points.shape()
        );
        let shape = [points.numel(), self.octaves];
        let factors = scope.full(shape, 1).bitwise_left_shift(scope.arange(self.octaves));
        let half_turns = points.to_dtype(DType::F32).reshape([shape[0], 1]).expand(shape) * factors;
        // Whole turns are taken off while that is exact, so the highest octave is as precise as the lowest.
        let angles = (half_turns - (half_turns.detach() * 0.5).round() * 2) * PI;
        let features = crate::stack(&[angles.sin(), angles.cos()], -1).to_dtype(dtype);
        for_each_point(features, points, self.outputs(points.size(-1)))
    }
}
