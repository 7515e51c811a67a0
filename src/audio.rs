//! Resampling, and windows and mel filters for [`Temp::stft`](crate::Temp::stft). A window or a filter is worked out on
//! the CPU and uploaded as `F32`, so make it once.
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

use std::f64::consts::{PI, TAU};
use std::ops::Range;

use crate::{Conv, Tensor, escape, scope};

/// Changes the sample rate of the last dimension from `orig_freq` to `new_freq`, with the defaults of torchaudio's
/// `resample`: a sinc of six zero crossings in a Hann window, which cuts at 0.99 of the lower Nyquist frequency.
///
/// ```
/// let microphone = torch::zeros([4800]);
/// assert_eq!(torch::audio::resample(&microphone, 48_000, 16_000).shape(), [1600]);
/// ```
///
/// # Panics
/// If `waveform` has no dimension or a rate is 0. Or if the rates have so small a common divisor that the filters would
/// take over 2²⁴ numbers.
#[track_caller]
pub fn resample(waveform: &Tensor, orig_freq: usize, new_freq: usize) -> Tensor {
    const ZERO_CROSSINGS: f64 = 6.0;
    const ROLLOFF: f64 = 0.99;
    let mut shape = waveform.shape();
    assert!(
        !shape.is_empty() && orig_freq > 0 && new_freq > 0,
        "resample: the shape {shape} cannot go from {orig_freq} Hz to {new_freq} Hz"
    );
    let (mut divisor, mut rest) = (orig_freq, new_freq);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    // Every `stride` samples become `phases`, and each of those has a filter of its own.
    let (stride, phases, last) = (orig_freq / divisor, new_freq / divisor, shape.len() - 1);
    let cutoff = ROLLOFF * stride.min(phases) as f64;
    let reach = (ZERO_CROSSINGS * stride as f64 / cutoff).ceil() as usize;
    let taps = reach.saturating_mul(2).saturating_add(stride);
    assert!(
        phases.saturating_mul(taps) <= 1 << 24,
        "resample: {orig_freq} Hz and {new_freq} Hz have too small a common divisor"
    );
    let length = shape[last];
    shape[last] = (length as u64 * phases as u64).div_ceil(stride as u64) as usize;
    if stride == phases || waveform.numel() == 0 {
        return waveform.reshape(shape);
    }

    let weight = |at: usize| {
        let (phase, tap) = ((at / taps) as f64, (at % taps) as f64 - reach as f64);
        let time = cutoff * (tap / stride as f64 - phase / phases as f64);
        let angle = PI * time.clamp(-ZERO_CROSSINGS, ZERO_CROSSINGS);
        let sinc = if angle == 0.0 { 1.0 } else { angle.sin() / angle };
        sinc * (angle / ZERO_CROSSINGS / 2.0).cos().powi(2) * cutoff / stride as f64
    };
    let weights: Vec<_> = (0..phases * taps).map(weight).collect();
    let (device, rows) = (waveform.device(), waveform.numel() / length);
    let filters = device.with(|| crate::tensor(&weights, [phases, 1, taps]));
    scope!(device = &device, <waveform> {
        let padded = waveform.reshape([rows, 1, length]).pad(&[reach, reach + stride], 0);
        let samples = padded.conv1d(&filters, Conv::default().stride(stride)).transpose(1, 2);
        escape!(samples.flatten(1, 2).narrow(1, 0, shape[last]).reshape(shape))
    })
}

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
