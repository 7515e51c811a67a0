//! Which steps of the transformer are done in halves.
//!
//! A half holds up to 65,504, and a few models' activations pass that. An overflow always ends in scores that are not
//! finite, which the sampler reports. The work is then done again with more of it in `F32`.

use torch::weights::Weight;
use torch::{DType, Temp};

/// The steps that are in `F32`. Each has those before it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InF32 {
    /// The sum that runs through the layers, and the norms.
    Sum,
    /// The gated activation and its product, where most overflows are.
    Gated,
    /// Every step, and the cache.
    Everything,
}

impl InF32 {
    pub(crate) fn wider(self) -> Option<Self> {
        match self {
            Self::Sum => Some(Self::Gated),
            Self::Gated => Some(Self::Everything),
            Self::Everything => None,
        }
    }

    /// The dtype of the queries and the cache.
    pub(crate) fn heads(self) -> DType {
        if self == Self::Everything { DType::F32 } else { DType::F16 }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub(crate) in_f32: InF32,
    /// What weights in blocks are multiplied in, where a step need not be in `F32`.
    pub(crate) blocks: DType,
}

impl Arithmetic {
    pub(crate) const F32: Self = Self { in_f32: InF32::Everything, blocks: DType::F32 };

    /// A product's input, for a step that is in `F32` from `from` on.
    pub(crate) fn input(self, x: Temp<'_>, from: InF32) -> Input<'_> {
        let is_f32 = self.in_f32 >= from;
        Input { x: x.to_dtype(if is_f32 { DType::F32 } else { self.blocks }), is_f32 }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Input<'s> {
    pub(crate) x: Temp<'s>,
    is_f32: bool,
}

impl<'s> Input<'s> {
    /// `x · weightᵀ`.
    pub(crate) fn times(self, weight: &Weight) -> Temp<'s> {
        /// The most elements of a matrix of halves that are converted at a time.
        const PIECE: usize = 1 << 24;
        let halves = match weight {
            Weight::Float(it) if self.is_f32 && it.dtype() == DType::F16 => self.x.scope().lift(it),
            _ => return self.x.linear(weight),
        };
        let (rows, most) = (halves.size(0), PIECE.div_ceil(halves.size(1)));
        let pieces = (0..rows).step_by(most).map(|first| {
            self.x.linear(halves.narrow(0, first, most.min(rows - first)).to_dtype(DType::F32))
        });
        match &pieces.collect::<Vec<_>>()[..] {
            [whole] => *whole,
            several => torch::cat(several, 1),
        }
    }
}
