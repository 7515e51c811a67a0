//! Real spherical harmonics, as polynomials in a direction's coordinates.

use std::f64::consts::{PI, SQRT_2};

use super::coordinates;
use crate::Temp;
use crate::nn::{Forward, Module};

/// The real spherical harmonics of directions, which must have length 1.
///
/// `[.., 3]` becomes `[.., bands * bands]`. The harmonic of degree `l` and order `m` is at `l * (l + 1) + m`. They are
/// orthonormal, have `z` as their pole, and carry the Condon–Shortley sign, so the second band is `0.4886 * (-y, z, -x)`.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct SphericalHarmonics {
    bands: usize,
}

impl SphericalHarmonics {
    /// The harmonics of the degrees below `bands`.
    ///
    /// # Panics
    /// Unless there are 1 to 8 bands.
    #[track_caller]
    pub fn new(bands: usize) -> Self {
        assert!((1..=8).contains(&bands), "SphericalHarmonics: it has 1 to 8 bands, not {bands}");
        Self { bands }
    }

    /// The number of features for a direction.
    pub fn outputs(&self) -> usize {
        self.bands * self.bands
    }
}

impl Forward for SphericalHarmonics {
    fn forward<'s>(&self, directions: Temp<'s>) -> Temp<'s> {
        let exact = coordinates("SphericalHarmonics", directions, 3);
        let [x, y, z] = [0, 1, 2].map(|axis| exact.select(-1, axis));
        let mut features = vec![z; self.outputs()];
        // The real and imaginary parts of (x + iy)^order.
        let (mut real, mut imaginary) = (x, y);
        for order in 0..self.bands {
            if order > 1 {
                (real, imaginary) = (real * x - imaginary * y, real * y + imaginary * x);
            }
            for (degree, polar) in (order..).zip(polar_factors(z, order, self.bands)) {
                let middle = degree * (degree + 1);
                if order == 0 {
                    features[middle] = polar;
                } else {
                    features[middle + order] = polar * real;
                    features[middle - order] = polar * imaginary;
                }
            }
        }
        crate::stack(&features, -1).to_dtype(directions.dtype())
    }
}

/// For each degree from `order` up to `bands`, the factor of its harmonics that depends on `z` alone. That is the
/// normalised Legendre function without its powers of the sine, by the recurrence over degrees.
fn polar_factors(z: Temp<'_>, order: usize, bands: usize) -> Vec<Temp<'_>> {
    let steps = (1..=order).map(|m| -(1.0 + 0.5 / m as f64).sqrt());
    let first = steps.product::<f64>() * if order == 0 { 1.0 } else { SQRT_2 } / (4.0 * PI).sqrt();
    let growth = |degree: usize| {
        ((4 * degree * degree - 1) as f64 / (degree * degree - order * order) as f64).sqrt()
    };
    let mut factors = vec![z.full_like(first)];
    for degree in order + 1..bands {
        factors.push(match factors[..] {
            [.., older, last] => (z * last - older * growth(degree - 1).recip()) * growth(degree),
            _ => z * (first * growth(degree)),
        });
    }
    factors
}
