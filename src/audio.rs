//! Windows and mel filters, for [`Temp::stft`](crate::Temp::stft). Each is worked out on the CPU and uploaded
//! as `F32`, so make it once.
//!
//! ```
//! use torch::audio::{MelScale, melscale_fbanks};
//! use torch::prelude::*;
//!
//! // Whisper's features.
//! let window = torch::hann_window(400, true);
//! let filters = melscale_fbanks(201, 0.0..8000.0, 80, 16_000, MelScale::Slaney, true);
//! let voice = torch::randn([16_000]);
//! let mels = scope!(<voice, filters> {
//!     let power = voice.stft(&window, torch::Stft::new(400).hop_length(160)).square().sum_dim(-1, false);
//!     escape!(filters.t().matmul(power).clamp_min(1e-10).log10())
//! });
//! assert_eq!(mels.shape(), [80, 101]);
//! ```

use std::f64::consts::TAU;
use std::ops::Range;

use crate::Tensor;

/// A Hann window. A `periodic` one, which a short-time transform wants, is the start of one that is a sample longer.
#[track_caller]
pub fn hann_window(length: usize, periodic: bool) -> Tensor {
    cosine_window(length, periodic, [0.5, 0.5, 0.0])
}

/// A Hamming window, as [`hann_window`] makes its own.
#[track_caller]
pub fn hamming_window(length: usize, periodic: bool) -> Tensor {
    cosine_window(length, periodic, [0.54, 0.46, 0.0])
}

/// A Blackman window, as [`hann_window`] makes its own.
#[track_caller]
pub fn blackman_window(length: usize, periodic: bool) -> Tensor {
    cosine_window(length, periodic, [0.42, 0.5, 0.08])
}

#[track_caller]
fn cosine_window(length: usize, periodic: bool, [constant, first, second]: [f64; 3]) -> Tensor {
    let period = length as f64 - if periodic { 0.0 } else { 1.0 };
    let sample = |at: usize| match TAU * at as f64 / period {
        _ if length == 1 => 1.0,
        angle => constant - first * angle.cos() + second * (2.0 * angle).cos(),
    };
    crate::tensor(&(0..length).map(sample).collect::<Vec<_>>(), [length])
}

/// How hertz become mels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MelScale {
    /// HTK's logarithm, which is torchaudio's default.
    Htk,
    /// Slaney's, which is linear up to 1 kHz. It is librosa's default, and Whisper's.
    Slaney,
}

impl MelScale {
    /// Slaney's scale has 15 mels up to 1 kHz, and then 27 for each factor of 6.4.
    fn mels(self, hertz: f64) -> f64 {
        match self {
            Self::Htk => 2595.0 * (1.0 + hertz / 700.0).log10(),
            Self::Slaney if hertz < 1000.0 => 15.0 * hertz / 1000.0,
            Self::Slaney => 15.0 + 27.0 * (hertz / 1000.0).log(6.4),
        }
    }

    fn hertz(self, mels: f64) -> f64 {
        match self {
            Self::Htk => 700.0 * (10f64.powf(mels / 2595.0) - 1.0),
            Self::Slaney if mels < 15.0 => 1000.0 * mels / 15.0,
            Self::Slaney => 1000.0 * 6.4f64.powf((mels - 15.0) / 27.0),
        }
    }
}

/// Triangular filters as `[n_freqs, n_mels]`, evenly spaced in mels over a range of `hertz`. If they are
/// `normalized`, each has an area of 1: torchaudio's `norm="slaney"`.
///
/// # Panics
/// If there are fewer than two frequencies, or the range is empty or starts below 0.
#[track_caller]
pub fn melscale_fbanks(
    n_freqs: usize,
    hertz: Range<f64>,
    n_mels: usize,
    sample_rate: usize,
    scale: MelScale,
    normalized: bool,
) -> Tensor {
    assert!(
        n_freqs >= 2 && 0.0 <= hertz.start && hertz.start < hertz.end,
        "melscale_fbanks: {n_freqs} frequencies and the range {hertz:?} make no filters"
    );
    let (low, high) = (scale.mels(hertz.start), scale.mels(hertz.end));
    let corner = |at: usize| scale.hertz(low + (high - low) * at as f64 / (n_mels + 1) as f64);
    let corners: Vec<_> = (0..n_mels + 2).map(corner).collect();
    let weight = |at: usize| {
        let frequency = (at / n_mels) as f64 * (sample_rate / 2) as f64 / (n_freqs - 1) as f64;
        let [start, peak, end] = [0, 1, 2].map(|offset| corners[at % n_mels + offset]);
        let height =
            ((frequency - start) / (peak - start)).min((end - frequency) / (end - peak)).max(0.0);
        if normalized { height * 2.0 / (end - start) } else { height }
    };
    crate::tensor(&(0..n_freqs * n_mels).map(weight).collect::<Vec<_>>(), [n_freqs, n_mels])
}
