//! The kinds of kernel that a convolution can have, and which suits it.

use std::fmt;

use smallvec::SmallVec;
use torch_shaders::DType;

use super::{Problem, cooperative, direct, small, staged, winograd};
use crate::{FastPath, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    Cooperative,
    Winograd,
    Staged,
    Direct,
    Small,
    /// An implicit GEMM. It cannot read images in parts or with another border than zeros, or interleave its results.
    Product,
}

impl Method {
    /// The methods that can take a convolution. The first is likeliest to be quickest, and a product is always among them.
    pub(super) fn ranked(problem: &Problem, dtype: DType, target: &Target) -> SmallVec<[Self; 4]> {
        let &Problem { images, groups, inputs, outputs, out_size, .. } = problem;
        if !target.has(FastPath::DirectConvolution) || !small::takes(problem) || out_size == [1; 2]
        {
            return SmallVec::from_slice(&[Self::Product]);
        }
        let pixels = u64::from(images) * u64::from(out_size[0]) * u64::from(out_size[1]);
        let is_narrow = groups > 1 || outputs <= 4;
        let mut ranked = SmallVec::from_slice(&[Self::Product]);
        let has_matrix_units = target.has_matrix_units_for(dtype);
        ranked.extend(
            (!has_matrix_units && winograd::takes(problem, target)).then_some(Self::Winograd),
        );
        ranked.extend(
            ((inputs > 1 || groups == 1) && staged::takes(problem, target)).then_some(Self::Staged),
        );
        ranked.extend(direct::takes(problem).then_some(Self::Direct));
        ranked.extend((is_narrow || inputs <= 64 || pixels <= 1024).then_some(Self::Small));
        ranked.extend(cooperative::suits(problem, dtype, target).then_some(Self::Cooperative));

        // Windows that do not overlap are the plain columns of a product.
        let overlaps = problem.window != problem.conv.stride;
        // Few outputs leave most of a fragment empty, which only a large window makes up for.
        let fills_fragments = outputs > 4 || problem.window[0] * problem.window[1] > 9;
        let beats_a_product =
            direct::takes(problem) && direct::is_better_than_a_product(problem, dtype, target);
        // With few results, tiles leave cores idle, where a product can split its sums.
        let has_tiles_enough = problem.results() >> 15 >= problem.conv.stride[1].into();
        // A workgroup of the direct kernel has up to 8 channels of 1,024 pixels.
        let workgroups = problem.results() / u64::from(1024 * outputs.min(8));
        let fills_the_gpu = workgroups >= u64::from(target.profile.full_grid() / 4);
        let wishes = [
            (
                Self::Cooperative,
                overlaps && ((fills_fragments && has_tiles_enough) || target.forces_matrix_units),
            ),
            (Self::Winograd, winograd::suits(problem, target)),
            (Self::Staged, overlaps && staged::suits(problem, dtype, target)),
            (Self::Direct, beats_a_product && fills_the_gpu && (groups == 1 || outputs > 4)),
            (Self::Small, beats_a_product || is_narrow),
            (Self::Direct, beats_a_product),
        ];
        let place = |(wish, holds)| ranked.iter().position(|&it| holds && it == wish);
        let best = wishes.into_iter().find_map(place).unwrap_or(0);
        ranked[..=best].rotate_right(1);
        ranked
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cooperative => "matrix-units",
            Self::Winograd => "winograd",
            Self::Staged => "staged",
            Self::Direct => "direct",
            Self::Small => "small",
            Self::Product => "product",
        })
    }
}
