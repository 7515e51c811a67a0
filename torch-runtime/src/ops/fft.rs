//! Fourier transforms. A complex number is a last dimension of 2, as `torch.view_as_real` gives it.
//!
//! A short transform is one kernel. A long one is two rounds of shorter ones, and one whose length has
//! a large prime factor is a convolution, which transforms of a power of two then make.

use std::f64::consts::TAU;

use torch_macros::tensor_ops;
use torch_plan::prims::Fft;
use torch_shaders::DType;

use super::{Pair, axis, stack};
use crate::shape::{Int, Shape};
use crate::tensor::{Operand, Temp, misuse};

/// The kernel's cost and its error both grow with the largest prime factor of a length.
const MAX_RADIX: usize = 64;
/// Up to here, whole turns can be taken from an angle in 32-bit integers.
const MAX_LENGTH: usize = 1 << 23;

/// The options of [`Temp::stft`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Stft {
    n_fft: usize,
    hop_length: usize,
    center: bool,
}

impl Stft {
    /// Frames of `n_fft` samples. By default they are a quarter of that apart, and centred.
    pub fn new(n_fft: usize) -> Self {
        Self { n_fft, hop_length: n_fft / 4, center: true }
    }

    /// The distance between frames.
    pub fn hop_length(self, hop_length: usize) -> Self {
        Self { hop_length, ..self }
    }

    /// Whether the signal is first reflected by half a frame at each end, so that frame `t` has its
    /// centre at `t * hop_length`.
    pub fn center(self, center: bool) -> Self {
        Self { center, ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Forward,
    Inverse,
}

impl Direction {
    fn sign(self) -> f64 {
        if self == Self::Forward { -1.0 } else { 1.0 }
    }

    fn opposite(self) -> Self {
        if self == Self::Forward { Self::Inverse } else { Self::Forward }
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The Fourier transform of complex numbers, `[…, 2]`. `dim` counts among the dimensions before the pairs.
    ///
    /// ```
    /// let spike = torch::tensor(&[1.0f32, 0.0, 0.0, 0.0], [2, 2]); // 1 and 0
    /// assert_eq!(spike.fft(-1).to_vec::<f32>(), [1.0, 0.0, 1.0, 0.0]);
    /// ```
    pub fn fft(self, dim: impl Int) -> Self {
        let axis = axis(dim, self.complex_shape());
        self.widened().transform(axis, self.size(axis), Direction::Forward).to_dtype(self.dtype())
    }

    /// The inverse of [`fft`](Self::fft), which divides by the length.
    pub fn ifft(self, dim: impl Int) -> Self {
        let axis = axis(dim, self.complex_shape());
        let length = self.size(axis);
        (self.widened().transform(axis, length, Direction::Inverse) / length).to_dtype(self.dtype())
    }

    /// The transform of `n` real numbers along `dim`, as `n / 2 + 1` complex ones. The others mirror those.
    pub fn rfft(self, dim: impl Int) -> Self {
        let axis = axis(dim, self.shape());
        let bins = self.size(axis) / 2 + 1;
        let spectrum = self.widened().unsqueeze(-1).transform(axis, bins, Direction::Forward);
        spectrum.to_dtype(self.dtype())
    }

    /// The inverse of [`rfft`](Self::rfft), as `length` real numbers.
    pub fn irfft(self, length: usize, dim: impl Int) -> Self {
        let (axis, at) = (axis(dim, self.complex_shape()), self.scope().arange(length));
        // A bin that is missing reads as 0.
        let mirrored = self.widened().index_select_or_zero(axis, at.minimum(-at + length));
        let is_negated = at.gt(length / 2).along(axis, self.dim()) & mirrored.positions(-1).eq(1);
        is_negated.where_cond(-mirrored, mirrored).ifft(axis).select(-1, 0).to_dtype(self.dtype())
    }

    /// [`fft`](Self::fft) over `[…, height, width, 2]`.
    pub fn fft2(self) -> Self {
        self.widened().fft(-1).fft(-2).to_dtype(self.dtype())
    }

    /// The inverse of [`fft2`](Self::fft2).
    pub fn ifft2(self) -> Self {
        self.widened().ifft(-2).ifft(-1).to_dtype(self.dtype())
    }

    /// The transform of real `[…, height, width]`, as `[…, height, width / 2 + 1, 2]`.
    pub fn rfft2(self) -> Self {
        self.widened().rfft(-1).fft(-2).to_dtype(self.dtype())
    }

    /// The inverse of [`rfft2`](Self::rfft2), for an image that had this `size`.
    pub fn irfft2(self, size: impl Pair) -> Self {
        let ([height, width], rows) = (size.both(), axis(-2, self.complex_shape()));
        if height != self.size(rows) {
            misuse!("the shape {} is not that of a spectrum with {height} rows", self.shape());
        }
        self.widened().ifft(-2).irfft(width, -1).to_dtype(self.dtype())
    }

    /// The product of complex numbers, `[…, 2]`.
    pub fn complex_mul(self, other: impl Operand<'s>) -> Self {
        let other = self.scope().lift(other);
        let _ = (self.complex_shape(), other.complex_shape());
        let dtype = if self.dtype() == other.dtype() { self.dtype() } else { DType::F32 };
        let (a, b) = (self.widened(), other.widened());
        let turned = a.flip(-1) * (a.positions(-1) * 2 - 1);
        (a * b.narrow(-1, 0, 1) + turned * b.narrow(-1, 1, 1)).to_dtype(dtype)
    }

    /// The short-time transform of real `[…, samples]`, as `[…, n_fft / 2 + 1, frames, 2]`.
    /// A `window` that is shorter than a frame lies in its middle.
    pub fn stft(self, window: impl Operand<'s>, options: Stft) -> Self {
        let (Stft { n_fft, hop_length, center }, window) = (options, self.scope().lift(window));
        if window.dim() != 1 || !(1..=n_fft).contains(&window.numel()) || hop_length == 0 {
            misuse!("a window of the shape {} does not fit {options:?}", window.shape());
        }
        let signal = self.widened().pad_reflect(&[if center { n_fft / 2 } else { 0 }; 2]);
        let Some(room) = signal.size(-1).checked_sub(n_fft) else {
            misuse!("the shape {} is shorter than a frame of {n_fft}", self.shape())
        };
        let (count, spare) = (room / hop_length + 1, n_fft - window.numel());
        let grid = self.scope().zeros([count, n_fft]);
        let at = grid.positions(0) * hop_length + grid.positions(1);
        let frames =
            signal.index_select_or_zero(-1, at.flatten(0, 1)).unflatten(-1, [count, n_fft]);
        let faded = frames * window.widened().pad(&[spare / 2, spare.div_ceil(2)], 0);
        faded.rfft(-1).transpose(-3, -2).to_dtype(self.dtype())
    }

    /// The shape without its pairs.
    fn complex_shape(self) -> Shape {
        match self.shape()[..] {
            [ref numbers @ .., 2] => numbers.into(),
            _ => misuse!(
                "the shape {} does not end with the 2 of a real and an imaginary part",
                self.shape()
            ),
        }
    }

    /// The first `bins` along `axis`, with no scaling, from `F32` numbers of one or two parts.
    fn transform(self, axis: usize, bins: usize, direction: Direction) -> Self {
        let (length, last) = (self.size(axis), self.dim() - 2);
        if !(1..=MAX_LENGTH).contains(&length) {
            misuse!("a length of {length} is outside the limit of 1 to {MAX_LENGTH}");
        }
        let lines = self.transpose(axis, last);
        let mut shape = lines.shape();
        (shape[last], shape[last + 1]) = (bins, 2);
        if lines.numel() == 0 {
            return self.scope().zeros(shape).beside_empty(self).transpose(axis, last);
        }

        let signal = lines.detach();
        let spectra = if has_large_prime(length) {
            signal.by_chirps(direction).narrow(last, 0, bins)
        } else {
            signal.by_small_factors(bins, direction)
        };
        let spectra = spectra.with_backward([lines], move |grad, [lines], _| {
            let all_bins = grad.pad(&[0, 0, 0, length - bins], 0);
            [all_bins.transform(last, length, direction.opposite()).narrow(-1, 0, lines.size(-1))]
        });
        spectra.transpose(axis, last)
    }

    /// The first `bins` of `[…, length, parts]`, for a length with no large prime. It may be past [`MAX_LENGTH`].
    fn by_small_factors(self, bins: usize, direction: Direction) -> Self {
        let mut shape = self.shape();
        shape[self.dim() - 2..].copy_from_slice(&[bins, 2]);
        let prim = Fft { is_inverse: direction == Direction::Inverse };
        self.scope().record(prim, DType::F32, shape, &[self.in_memory()])
    }

    /// Bluestein's method, on `[…, length, parts]`. Since 2jk = j² + k² - (k - j)², the transform is a
    /// convolution with a chirp.
    fn by_chirps(self, direction: Direction) -> Self {
        let length = self.size(-2);
        let padded = (2 * length - 1).next_power_of_two();
        let chirp = |at: Self, direction| roots(squares(at, 2 * length), 2 * length, direction);
        let (at, around) = (self.scope().arange(length), self.scope().arange(padded));
        let distance = around.minimum(-around + padded);
        let filter = chirp(distance, direction.opposite()) * distance.lt(length).unsqueeze(1);
        let own = chirp(at, direction);
        let signal = if self.size(-1) == 1 { self * own } else { self.complex_mul(own) };
        let signal = signal.pad(&[0, 0, 0, padded - length], 0);
        let spectrum = signal.by_small_factors(padded, direction);
        let product = spectrum.complex_mul(filter.by_small_factors(padded, direction));
        product.by_small_factors(length, direction.opposite()).complex_mul(own) / padded
    }
}

fn has_large_prime(mut length: usize) -> bool {
    for factor in 2..=MAX_RADIX {
        while length.is_multiple_of(factor) {
            length /= factor;
        }
    }
    length > 1
}

/// The roots of 1 that are these many `parts` of a turn.
#[track_caller]
fn roots(counts: Temp, parts: usize, direction: Direction) -> Temp {
    let counts = counts.to_dtype(DType::I32);
    // The smaller an angle, the less it is rounded.
    let angles = counts.gt(parts / 2).where_cond(counts - parts, counts)
        * (direction.sign() * TAU / parts as f64);
    stack(&[angles.cos(), angles.sin()], -1)
}

/// `x² mod modulus`, for both up to 2²⁴. It takes seven bits at a time, so that nothing overflows.
#[track_caller]
fn squares(x: Temp, modulus: usize) -> Temp {
    let x = x.to_dtype(DType::U32);
    [21, 14, 7, 0].into_iter().fold(x.zeros_like(), |sum, shift| {
        (sum * 128 + x * (x.bitwise_right_shift(shift) & 127)).remainder(modulus)
    })
}
