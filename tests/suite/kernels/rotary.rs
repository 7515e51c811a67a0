//! Rotary embedding against `f64`, with each kind of position, angle and pair.

use torch::prelude::*;
use torch::{Rotary, RotaryPairs};

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_says, assert_within, counted, on_both_paths, panic_of};

const BASE: f64 = 512.0;
/// Those of [`BASE`], for heads of 6.
const FREQUENCIES: [f64; 3] = [1.0, 0.125, 0.015_625];

fn turned(x: &Dense, pairs: RotaryPairs, position: impl Fn(&[usize]) -> usize) -> Dense {
    Dense::from_fn(&x.shape, |at| {
        let (pair, partner) = match pairs {
            RotaryPairs::Halves => (at[2] % 3, (at[2] + 3) % 6),
            _ => (at[2] / 2, at[2] ^ 1),
        };
        let (sin, cos) = (position(at) as f64 * FREQUENCIES[pair]).sin_cos();
        x.get(at) * cos + x.get(&[at[0], at[1], partner]) * if partner > at[2] { -sin } else { sin }
    })
}

#[test]
fn every_form_turns_by_the_same_angles() {
    let (x, each) = (Dense::random(&[2, 3, 6], &mut Rng::new(2)), [7, 19]);
    for pairs in [RotaryPairs::Halves, RotaryPairs::Interleaved] {
        let expected = [
            turned(&x, pairs, |at| 5 + at[1]),
            turned(&x, pairs, |at| 5 + at[0]),
            turned(&x, pairs, |at| each[at[0]]),
        ];
        for form in ["base", "frequencies", "table"] {
            on_both_paths(|| {
                let actual = scope!({
                    let (x, frequencies) = (lift!(x.upload()), torch::tensor(&FREQUENCIES, [3]));
                    let rotary = match form {
                        "base" => Rotary::base(BASE, pairs),
                        "frequencies" => Rotary::frequencies(frequencies, pairs),
                        _ => Rotary::table(torch::arange(20), frequencies, pairs),
                    };
                    escape!([
                        x.rotary_embedding(5, &rotary),
                        x.rotary_embedding(5, rotary.clone().position_dim(0)),
                        x.rotary_embedding(torch::tensor(&each, [2, 1]), rotary),
                    ])
                });
                for (expected, actual) in expected.iter().zip(&actual) {
                    let what = format!("{pairs:?} by {form}");
                    assert_within(&what, &actual.to_vec(), &expected.data, 1e-5);
                }
            });
        }
    }
}

#[test]
fn frequencies_stay_exact_at_a_late_position() {
    let (x, positions) = (Dense::random(&[2, 3, 6], &mut Rng::new(3)), [7, 1000]);
    for pairs in [RotaryPairs::Halves, RotaryPairs::Interleaved] {
        let rotary = Rotary::frequencies(torch::tensor(&FREQUENCIES, [3]), pairs);
        let actual = x.upload().rotary_embedding(torch::tensor(&positions, [2, 1]), rotary);
        turned(&x, pairs, |at| positions[at[0]]).assert_matches("late", &actual, 1e-5);
    }
}

#[test]
fn interleaved_pairs_turn_in_the_kernel_of_their_product() {
    alone(|| {
        for dtype in [DType::F32, DType::F16] {
            let [x, weight] = [[5, 32], [16, 32]].map(|it| torch::ones(it).to_dtype(dtype));
            let work = counted(|| {
                drop(scope!(<x> {
                    let rotary = Rotary::base(BASE, RotaryPairs::Interleaved).position_dim(0);
                    escape!(x.linear(&weight).unflatten(1, [2, 8]).rotary_embedding(3, rotary))
                }));
            });
            assert_eq!(work.dispatches, 1, "{dtype}");
        }
    });
}

#[test]
fn what_does_not_fit_is_named() {
    let (x, pairs) = (torch::ones([2, 3, 6]), RotaryPairs::Halves);
    let by_table = |first: i32, half: usize| {
        panic_of(|| {
            scope!({
                let table = Rotary::table(torch::arange(4), torch::ones([half]), pairs);
                escape!(lift!(x).rotary_embedding(first, table))
            })
        })
    };
    let too_few = Rotary::frequencies(torch::ones([2]), pairs);
    let last = Rotary::from(BASE).position_dim(-1);
    for (message, cause) in [
        (panic_of(|| torch::ones([2, 5]).rotary_embedding(0, BASE)), "even size"),
        (panic_of(|| x.rotary_embedding(0.5, BASE)), "whole number"),
        (panic_of(|| x.rotary_embedding(torch::arange(2), BASE)), "positions of the shape [2]"),
        (panic_of(|| x.rotary_embedding(0, too_few)), "frequencies of the shape [2]"),
        (panic_of(|| x.rotary_embedding(0, last)), "cannot count positions"),
        (by_table(2, 3), "3 positions from 2 do not fit in a table of 4 rows"),
        (by_table(-1, 3), "from -1"),
        (by_table(0, 2), "a table of 2 frequencies"),
    ] {
        assert_says(&message, &["rotary_embedding", cause]);
    }
}
