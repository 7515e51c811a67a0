//! Nearest and bilinear resizing in one pass, and their gradients.

use std::ops::Range;

use torch_shaders::{Vars, wgsl};

use super::{Instance, Primitive, describe_planes, lower_planes};
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Step, params};

/// Each pair is for the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resize {
    pub sampling: Sampling,
    /// Whether this is the gradient: each old pixel gets its share of the new ones that were made of it.
    pub is_adjoint: bool,
    /// The bits of the `f32` number of old pixels between two new ones.
    pub step: [u32; 2],
    /// The size of the result.
    pub to: [u32; 2],
    /// For a strip: the new pixels that come before its result, and the old ones before its operand.
    pub skipped: [[u32; 2]; 2],
}

impl Resize {
    /// Which of `size` old pixels along one side some new ones are made of.
    pub(crate) fn sources(self, side: usize, new: &Range<usize>, size: usize) -> Range<usize> {
        let (step, [centre, shift]) = (f32::from_bits(self.step[side]), self.sampling.offsets());
        let low =
            |at: usize| (((at as f32 + centre) * step - shift).max(0.0) as usize).min(size - 1);
        // A GPU may round once where this rounds twice, unless the step is a power of two.
        let margin = usize::from(self.step[side] << 9 != 0);
        let end = low(new.end - 1) + 1 + usize::from(self.sampling.blends()) + margin;
        low(new.start).saturating_sub(margin)..end.min(size)
    }
}

/// Where the new pixel `at` looks in the old image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampling {
    /// At the pixel under `at * step`.
    Nearest,
    /// At the pixel under `(at + 0.5) * step`.
    NearestCentre,
    /// Between the pixels around `at * step`.
    LinearAligned,
    /// Between the pixels around `(at + 0.5) * step - 0.5`.
    Linear,
}

impl Sampling {
    /// What is added to a new pixel's position before it is scaled, and what is taken off after.
    fn offsets(self) -> [f32; 2] {
        match self {
            Self::Nearest | Self::LinearAligned => [0.0, 0.0],
            Self::NearestCentre => [0.5, 0.0],
            Self::Linear => [0.5, 0.5],
        }
    }

    fn blends(self) -> bool {
        matches!(self, Self::Linear | Self::LinearAligned)
    }
}

impl Primitive for Resize {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        describe_planes(node);
        ((), *self)
    }

    fn class((): ()) -> Class {
        Class::EPILOGUE
    }

    fn flops(node: Instance<Self>) -> u64 {
        u64::from(node.numel()) * if node.sizes.sampling.blends() { 8 } else { 1 }
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let Self { sampling, is_adjoint, step: [step_y, step_x], to, skipped } = node.sizes;
        let [[first_y, first_x], [first_old_y, first_old_x]] = skipped;
        // Three steps are then under two old pixels, with room for the rounding of a place.
        let grows =
            sampling.blends() && f32::from_bits(step_x) <= 0.65 && first_x + to[1] <= 1 << 16;
        let vars = Vars::default()
            .set("GROWS", grows)
            .set_each(["CENTRE", "SHIFT"], sampling.offsets().map(|it| format!("{it:?}")))
            .set_each(["BLENDS", "IS_ADJOINT"], [sampling.blends(), is_adjoint]);
        lower_planes(
            node,
            Builder::new(cx),
            (wgsl::image::RESIZE, vars),
            to,
            [!is_adjoint, false],
            &params![step_y, step_x, first_y, first_x, first_old_y, first_old_x],
        )
    }
}
