//! Resampling: of whole planes in the commonest modes, and otherwise one axis at a time.

use torch_macros::tensor_ops;
use torch_plan::prims::{Resize, Sampling};
use torch_shaders::DType;

use super::window::narrowed;
use crate::autograd::is_grad_enabled;
use crate::shape::Shape;
use crate::tensor::{Temp, misuse};

/// In the gradient of the kernel for planes, one thread goes through all the new pixels of an old one. Past this
/// many, the two axes take turns. Past this many along one axis, the op is made of gathers.
const MAX_GROWTH: usize = 256;

/// How [`Temp::interpolate`] finds the values between pixels.
///
/// ```
/// use torch::Interpolation;
///
/// let ramp = torch::tensor(&[0.0f32, 3.0], [2]);
/// let finer = ramp.interpolate([4], Interpolation::linear().align_corners(true));
/// assert_eq!(finer.round().to_vec::<f32>(), [0.0, 1.0, 2.0, 3.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Interpolation {
    mode: Mode,
    align_corners: bool,
    antialias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Nearest,
    NearestExact,
    Area,
    Linear,
    Cubic,
}

impl Interpolation {
    const fn of(mode: Mode) -> Self {
        Self { mode, align_corners: false, antialias: false }
    }

    /// The pixel under each new pixel's first corner.
    pub const fn nearest() -> Self {
        Self::of(Mode::Nearest)
    }

    /// The pixel under each new pixel's centre: PyTorch's `"nearest-exact"`.
    pub const fn nearest_exact() -> Self {
        Self::of(Mode::NearestExact)
    }

    /// The mean of the pixels that each new pixel touches.
    pub const fn area() -> Self {
        Self::of(Mode::Area)
    }

    /// A blend of two neighbours along each axis: `"linear"`, `"bilinear"` and `"trilinear"`.
    pub const fn linear() -> Self {
        Self::of(Mode::Linear)
    }

    /// Keys's cubic through four neighbours along each axis: `"bicubic"`. It can overshoot.
    pub const fn cubic() -> Self {
        Self::of(Mode::Cubic)
    }

    /// Whether the centres of the corner pixels stay in place, and not the corners. For linear and cubic only.
    pub const fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// Whether the filter widens as the image shrinks, as Pillow's does. For linear and cubic only.
    pub const fn antialias(self, antialias: bool) -> Self {
        Self { antialias, ..self }
    }

    /// How the kernel for planes does it, if it does.
    fn sampling(self) -> Option<Sampling> {
        match self.mode {
            Mode::Nearest => Some(Sampling::Nearest),
            Mode::NearestExact => Some(Sampling::NearestCentre),
            Mode::Linear if self.antialias => None,
            Mode::Linear if self.align_corners => Some(Sampling::LinearAligned),
            Mode::Linear => Some(Sampling::Linear),
            Mode::Area | Mode::Cubic => None,
        }
    }

    /// How many old pixels lie between two new ones.
    fn step(self, from: usize, to: usize) -> f64 {
        match self.align_corners {
            true if to <= 1 => 0.0,
            true => from.saturating_sub(1) as f64 / (to - 1) as f64,
            false => from as f64 / to.max(1) as f64,
        }
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Resizes the last dimensions to `size`, which has an entry for each.
    pub fn interpolate(self, size: impl Into<Shape>, how: Interpolation) -> Self {
        let size = size.into();
        let Some(first) = self.dim().checked_sub(size.len()) else {
            misuse!("the shape {} has fewer dimensions than the size {size}", self.shape())
        };
        if (how.align_corners || how.antialias) && !matches!(how.mode, Mode::Linear | Mode::Cubic) {
            misuse!("`align_corners` and `antialias` are for linear and cubic, not {:?}", how.mode);
        }
        let picks = matches!(how.mode, Mode::Nearest | Mode::NearestExact);
        let has_planes = size.len() >= 2 && self.numel() > 0 && size.numel() > 0;
        let is_too_steep = |at: usize| size[at] / self.size(first + at) > MAX_GROWTH;
        let learns = self.requires_grad() && is_grad_enabled();
        let sampling = how
            .sampling()
            .filter(|_| has_planes && !(learns && (size.len() - 2..size.len()).any(is_too_steep)));
        let axes = size.len() - if sampling.is_some() { 2 } else { 0 };
        let is_kept =
            (picks && !(learns && sampling.is_none())) || (axes == 0 && self.dtype() == DType::F16);
        let mut image = if is_kept { self } else { self.widened() };
        for (axis, &to) in (first..).zip(&size[..axes]) {
            let (from, at) = (self.size(axis), self.scope().arange(to));
            let step = how.step(from, to);
            image = match how.mode {
                Mode::Nearest => image.pixels(axis, at * (from as f32 / to as f32)),
                Mode::NearestExact => image.pixels(axis, (at + 0.5) * (from as f32 / to as f32)),
                Mode::Area if from == 0 || to == 0 => image.pixels(axis, at),
                Mode::Area => image.adaptive_means(axis, to),
                _ if how.antialias => image.filtered(axis, (at + 0.5) * step, step, how.mode),
                mode => {
                    let source =
                        if how.align_corners { at * step } else { (at + 0.5) * step - 0.5 };
                    match mode {
                        Mode::Linear => image.blended(axis, source.clamp_min(0)),
                        _ => image.cubic(axis, source),
                    }
                }
            };
        }
        if let Some(sampling) = sampling {
            let to = narrowed([size[axes], size[axes + 1]]);
            let step = [axes, axes + 1].map(|at| how.step(self.size(first + at), size[at]) as f32);
            let resize = Resize {
                sampling,
                is_adjoint: false,
                step: step.map(f32::to_bits),
                to,
                skipped: [[0; 2]; 2],
            };
            image = image.planes_through(resize, to, image.dtype(), None);
        }
        image.to_dtype(self.dtype())
    }

    /// From the gradient of the result of `resize`, that of its operand.
    pub(crate) fn resizing_gradient(self, resize: Resize, x: Self) -> Self {
        let to = narrowed([x.size(-2), x.size(-1)]);
        let back = Resize { is_adjoint: !resize.is_adjoint, to, ..resize };
        let growth = [-2, -1].map(|axis| self.size(axis) / x.size(axis));
        if resize.is_adjoint || growth[0] * growth[1] <= MAX_GROWTH || growth.contains(&1) {
            return self.planes_through(back, to, x.dtype(), None);
        }
        // Rows first and then columns, so that a thread sums a line and not an area.
        let (same, narrow) = (1f32.to_bits(), [narrowed([self.size(-2); 2])[0], to[1]]);
        let across = Resize { step: [same, back.step[1]], to: narrow, ..back };
        let down = Resize { step: [back.step[0], same], ..back };
        self.planes_through(across, narrow, DType::F32, None).planes_through(
            down,
            to,
            x.dtype(),
            None,
        )
    }

    /// The pixels at the whole parts of these positions, or at the edge for those past it.
    fn pixels(self, axis: usize, at: Self) -> Self {
        let last = self.size(axis).saturating_sub(1);
        self.index_select_or_zero(axis, at.to_dtype(DType::I32).clamp(0, last))
    }

    fn blended(self, axis: usize, source: Self) -> Self {
        let low = source.to_dtype(DType::I32).clamp_max(self.size(axis).saturating_sub(1));
        let weight = (source - low).along(axis, self.dim());
        self.index_select_or_zero(axis, low).blend(self.pixels(axis, low + 1), weight)
    }

    fn cubic(self, axis: usize, source: Self) -> Self {
        let [a, b, c, d] = [-1, 0, 1, 2].map(|offset| {
            let at = source.floor() + offset;
            self.pixels(axis, at) * keys((at - source).abs(), -0.75).along(axis, self.dim())
        });
        a + b + c + d
    }

    /// Weighs all the pixels under a filter around each centre, which is as wide as the `step` between them.
    fn filtered(self, axis: usize, centres: Self, step: f64, mode: Mode) -> Self {
        let (width, count) = (step.max(1.0), centres.size(0));
        let radius = if mode == Mode::Linear { width } else { 2.0 * width };
        let (taps, centres) = (2 * radius.ceil() as usize + 1, centres.unsqueeze(1));
        let at = (centres - radius + 0.5).floor().clamp_min(0) + self.scope().arange(taps);
        let is_under = at.lt((centres + radius + 0.5).floor().clamp_max(self.size(axis)));
        let distance = (at + 0.5 - centres).abs() / width;
        let weights = match mode {
            Mode::Linear => (1 - distance).clamp_min(0),
            _ => keys(distance, -0.5),
        };
        let weights = is_under.where_cond(weights, 0);
        let weights = (weights / weights.sum_dim(1, true)).flatten(0, 1).along(axis, self.dim());
        // An index of -1 reads as 0.
        let at = is_under.where_cond(at.to_dtype(DType::I32), -1).flatten(0, 1);
        let terms = self.index_select_or_zero(axis, at) * weights;
        terms.unflatten(axis, [count, taps]).sum_dim(axis + 1, false)
    }
}

/// Keys's cubic filter, whose slope at a distance of 1 is `a`.
pub(super) fn keys(d: Temp, a: f64) -> Temp {
    let near = (d * (a + 2.0) - (a + 3.0)) * d * d + 1;
    let far = (((d - 5) * d + 8) * d - 4) * a;
    d.le(1).where_cond(near, d.lt(2).where_cond(far, 0))
}
