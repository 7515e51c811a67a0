//! What learning in a game needs, against `scripts/fixtures/toolbox.py`.

mod distributions;
mod halves;
mod precision;
mod replays;
mod scaler;

use serde_json::Value;
use torch::audio::{MelScale, melscale_fbanks};
use torch::optim::LrSchedule;

use crate::fixtures::{assert_matches, lines, numbers, values};
use crate::support::{assert_close, assert_within};

fn fixture(name: &str) -> Value {
    let mut all = lines(include_str!("../../fixtures/toolbox.jsonl")).into_iter();
    all.find(|fixture| fixture["name"] == name).unwrap()
}

#[test]
fn schedules() {
    for (name, schedule) in [
        ("step", LrSchedule::step_lr(4, 0.5)),
        ("multi_step", LrSchedule::multi_step_lr([2, 2, 9], 0.3)),
        ("exponential", LrSchedule::exponential_lr(0.9)),
        ("linear", LrSchedule::linear_lr(1.0, 0.2, 7)),
        ("cosine", LrSchedule::cosine_annealing_lr(8, 0.01)),
        (
            "warm_up",
            LrSchedule::linear_lr(0.1, 1.0, 3).then(3, LrSchedule::cosine_annealing_lr(9, 0.0)),
        ),
    ] {
        let expected: Vec<f64> = serde_json::from_value(fixture(name)["rates"].clone()).unwrap();
        assert_close(
            name,
            &(0..12).map(|step| schedule.lr(0.5, step)).collect::<Vec<_>>(),
            &expected,
            1e-12,
        );
    }
}

#[test]
fn resampling_keeps_a_low_tone_and_removes_one_that_would_alias() {
    let tone = |hertz: f64, rate: usize, length: usize| -> Vec<f64> {
        (0..length)
            .map(|at| (std::f64::consts::TAU * hertz * at as f64 / rate as f64).sin())
            .collect()
    };
    for (from, to, length) in [(48_000, 16_000, 334), (22_050, 16_000, 726), (8_000, 16_000, 2000)]
    {
        let tones = [tone(440.0, from, 1000), tone(10_800.0, from, 1000)].concat();
        let both = torch::audio::resample(&torch::tensor(&tones, [2, 1000]), from, to);
        assert_eq!(both.shape(), [2, length]);
        // The silence around the signal reaches its ends.
        let (both, inner) = (values(&both), 16..length - 16);
        let (low, high) = both.split_at(length);
        assert_within("low", &low[inner.clone()], &tone(440.0, to, length)[inner.clone()], 2e-3);
        assert!(from < to || high[inner].iter().all(|it| it.abs() < 0.02));
    }
    assert_eq!(torch::audio::resample(&torch::zeros([2, 0]), 3, 2).shape(), [2, 0]);
}

#[test]
fn windows_and_mel_filters() {
    let (fixture, mut windows) = (fixture("audio"), Vec::new());
    for make in [torch::hann_window, torch::hamming_window, torch::blackman_window] {
        windows.extend(
            [0, 1, 6, 7].into_iter().flat_map(|length| [make(length, true), make(length, false)]),
        );
    }
    assert_within(
        "windows",
        &values(&torch::cat(&windows, 0)),
        &numbers(&fixture["windows"]["data"]),
        1e-6,
    );
    let htk = melscale_fbanks(33, 100.0..7000.0, 6, 16_000, MelScale::Htk, false);
    assert_matches("htk", &htk, &fixture["htk"], 1e-6);
    let slaney = melscale_fbanks(33, 0.0..8000.0, 6, 16_000, MelScale::Slaney, true);
    assert_matches("slaney", &(slaney * 1000), &fixture["slaney"], 1e-6);
}
