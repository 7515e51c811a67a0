//! Nearest and bilinear resizing in one pass, and their gradients.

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
        let Self { sampling, is_adjoint, step: [step_y, step_x], to } = node.sizes;
        let [centre, shift] = match sampling {
            Sampling::Nearest | Sampling::LinearAligned => ["0.0", "0.0"],
            Sampling::NearestCentre => ["0.5", "0.0"],
            Sampling::Linear => ["0.5", "0.5"],
        };
        let vars = Vars::default()
            .set_each(["CENTRE", "SHIFT"], [centre, shift])
            .set_each(["BLENDS", "IS_ADJOINT"], [sampling.blends(), is_adjoint]);
        lower_planes(
            node,
            Builder::new(cx),
            (wgsl::image::RESIZE, vars),
            to,
            !is_adjoint,
            &params![step_y, step_x],
        )
    }
}
