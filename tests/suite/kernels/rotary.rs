//! Rotary embedding against `f64`, with each kind of position, angle and pair.

use torch::prelude::*;
use torch::{Rotary, RotaryPairs, RotaryScaling};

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

/// The frequencies and the magnitudes are those of transformers' `ROPE_INIT_FUNCTIONS`, for heads of 12.
#[test]
fn each_scaling_turns_as_in_transformers() {
    let cases = [
        (
            RotaryScaling::linear(4.0),
            [0.25, 0.08838834, 0.03125, 0.01104854, 0.00390625, 0.001381068],
            1.0,
        ),
        (
            RotaryScaling::llama3(8.0, 256),
            [1.0, 0.3535534, 0.125, 0.0158444, 0.001953125, 0.000690534],
            1.0,
        ),
        (
            RotaryScaling::yarn(4.0, 256),
            [1.0, 0.2872621, 0.07812499, 0.01933495, 0.00390625, 0.001381068],
            1.1386294,
        ),
        (
            RotaryScaling::yarn(4.0, 256).turns(0.5, 8.0).truncate(false),
            [1.0, 0.3535534, 0.1097305, 0.026366, 0.004927258, 0.001381068],
            1.1386294,
        ),
        (
            RotaryScaling::long_rope(4.0, 256, &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0]),
            [1.0, 0.2357022, 0.06249999, 0.01473139, 0.00390625, 0.001104855],
            1.118034,
        ),
    ];
    let (x, pairs) = (Dense::random(&[3, 12], &mut Rng::new(5)), RotaryPairs::Halves);
    for (scaling, frequencies, magnitude) in cases {
        let expected = Dense::from_fn(&x.shape, |at| {
            let (sin, cos) = f64::sin_cos((20 + at[0]) as f64 * frequencies[at[1] % 6]);
            let partner = x.get(&[at[0], (at[1] + 6) % 12]) * if at[1] < 6 { -1.0 } else { 1.0 };
            magnitude * (x.get(at) * cos + partner * sin)
        });
        let own = torch::tensor(&scaling.frequencies(BASE, 12).unwrap(), [6]);
        let each = torch::tensor(&[scaling.magnitude(); 6], [6]);
        let all = scope!({
            let table = Rotary::table(torch::arange(23), &own, pairs);
            let forms = [
                Rotary::scaled(BASE, scaling.clone(), pairs),
                table.clone().magnitude(scaling.magnitude()),
                table.magnitude(&each),
            ];
            escape!(forms.map(|it| lift!(x.upload()).rotary_embedding(20, it)))
        });
        for actual in all {
            assert_within(&format!("{scaling:?}"), &actual.to_vec(), &expected.data, 1e-5);
        }
    }
    let short = Rotary::scaled(BASE, RotaryScaling::long_rope(4.0, 256, &[1.0]), pairs);
    assert_says(&panic_of(|| drop(x.upload().rotary_embedding(0, short))), &["1 factors for 6"]);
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
