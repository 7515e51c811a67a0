//! Fourier transforms against their definition, at lengths that take each method.

use std::f64::consts::TAU;

use torch::prelude::*;

use crate::fixtures::values;
use crate::reference::Dense;
use crate::support::{Rng, alone, assert_says, assert_within, counted, on_both_paths, panic_of};

/// One bin of one line of `[lines, length, 2]`.
fn bin(x: &Dense, line: usize, k: usize) -> [f64; 2] {
    let length = x.shape[1];
    (0..length).fold([0.0; 2], |[real, imaginary], at| {
        let (sin, cos) = (-TAU * (at * k % length) as f64 / length as f64).sin_cos();
        let [a, b] = [0, 1].map(|part| x.get(&[line, at, part]));
        [real + a * cos - b * sin, imaginary + a * sin + b * cos]
    })
}

#[test]
fn every_kind_of_length_agrees_with_the_definition() {
    // One kernel, with each radix and with several lines in a workgroup; two rounds; and chirps.
    let lengths = [1, 2, 45, 61, 343, 400, 1001, 1024, 1025, 6000, 1 << 16, 127, 1021, 70_001];
    for length in lengths {
        let (lines, mut rng) = (if length < 500 { 29 } else { 2 }, Rng::new(length as u64));
        let x = Dense::random(&[lines, length, 2], &mut rng);
        let picks: Vec<_> = (0..40).map(|at| (at % lines, rng.below(length))).collect();
        let expected: Vec<_> = picks.iter().flat_map(|&(line, k)| bin(&x, line, k)).collect();
        on_both_paths(|| {
            let spectra = x.upload().fft(1);
            let all = values(&spectra);
            let picked = picks
                .iter()
                .flat_map(|&(line, k)| [0, 1].map(|part| all[(line * length + k) * 2 + part]));
            let what = format!("a length of {length}");
            assert_within(
                &what,
                &picked.collect::<Vec<_>>(),
                &expected,
                2e-5 * (length as f64).sqrt(),
            );
            x.assert_matches(&what, &spectra.ifft(1), 3e-5);
        });
    }
}

#[test]
fn real_transforms_of_any_length_come_back_with_their_gradient() {
    for length in [9, 2050, 2187, 1031] {
        let x = Dense::random(&[length, 3], &mut Rng::new(1));
        alone(|| {
            let param = Param::new(x.upload());
            let again = scope!(<param> {
                let again = param.rfft(0).irfft(length, 0);
                (again.square().sum() / 2).backward();
                escape!(again.detach())
            });
            x.assert_matches("there and back", &again, 3e-5);
            x.assert_matches("the gradient", &param.grad().unwrap(), 6e-5);
        });
    }
}

#[test]
fn the_work_grows_as_n_log_n() {
    alone(|| {
        let dispatches = |length: usize| {
            let x = torch::ones([4, length, 2]);
            counted(|| drop(x.fft(1))).dispatches
        };
        assert_eq!(dispatches(1024), 1);
        assert_eq!(dispatches(1 << 12), dispatches(1 << 16));
        let flops = |length: usize| {
            let x = torch::ones([length, 2]);
            let (_, profile) = torch::profiler::profile(|| x.fft(0));
            profile.key_averages().get("fft").unwrap().flops
        };
        assert!(flops(40_000) < 14 * flops(4000));
        assert!(flops(65_521) < 25 * flops(4093));
    });
}

#[test]
fn misuse_names_its_cause() {
    alone(|| {
        assert_says(&panic_of(|| torch::ones([4, 3]).fft(0)), &["fft", "[4, 3]", "imaginary"]);
        assert_says(&panic_of(|| torch::ones([0]).rfft(0)), &["a length of 0"]);
        let short = || torch::ones([7]).stft(torch::ones([8]), torch::Stft::new(8).center(false));
        assert_says(&panic_of(short), &["[7] is shorter than a frame of 8"]);
    });
}
