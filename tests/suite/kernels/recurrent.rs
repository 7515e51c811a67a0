//! The recurrent kernel against an LSTM in `f64`, and against the steps that a gradient spells out.

use torch::Recurrence;
use torch::prelude::*;

use crate::fixtures::values;
use crate::reference::Dense;
use crate::support::{Rng, alone, assert_close, assert_says, counted, on_both_paths, panic_of};

/// Past a workgroup's units and its staged state, and with a last group of samples that is not full.
const HIDDEN: usize = 133;
const LENGTHS: [i32; 5] = [4, 0, 2, 4, 1];

#[test]
fn a_reversed_lstm_stops_at_each_length() {
    let mut rng = Rng::new(1);
    let [x, into, within, first] =
        [&[4, 5, 3][..], &[4 * HIDDEN, 3], &[4 * HIDDEN, HIDDEN], &[2, 5, HIDDEN]]
            .map(|shape| Dense::random(shape, &mut rng).map(|it| it / 4.0));
    let (mut outputs, mut last) = (Dense::from_fn(&[4, 5, HIDDEN], |_| 0.0), first.clone());
    for (sample, &length) in LENGTHS.iter().enumerate() {
        for time in (0..length as usize).rev() {
            let before = last.clone();
            for unit in 0..HIDDEN {
                let [admit, keep, candidate, show] = [0, 1, 2, 3].map(|gate| {
                    let row = gate * HIDDEN + unit;
                    (0..3).map(|k| into.get(&[row, k]) * x.get(&[time, sample, k])).sum::<f64>()
                        + (0..HIDDEN)
                            .map(|k| within.get(&[row, k]) * before.get(&[0, sample, k]))
                            .sum::<f64>()
                });
                let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
                let cell = sigmoid(keep) * before.get(&[1, sample, unit])
                    + sigmoid(admit) * candidate.tanh();
                last.data[(5 + sample) * HIDDEN + unit] = cell;
                last.data[sample * HIDDEN + unit] = sigmoid(show) * cell.tanh();
                outputs.data[(time * 5 + sample) * HIDDEN + unit] = sigmoid(show) * cell.tanh();
            }
        }
    }
    on_both_paths(|| {
        let [x, into, within, first] = [&x, &into, &within, &first].map(Dense::upload);
        let (all, states) = scope!(<x, into, within, first> {
            let layer = Recurrence::new(into, within).reverse(true).lengths(torch::tensor(&LENGTHS, [5]));
            let (all, (hidden, cell)) = x.lstm(layer, (first.i(0), first.i(1)));
            escape!((all, torch::stack(&[hidden, cell], 0)))
        });
        outputs.assert_matches("the outputs", &all, 1e-5);
        last.assert_matches("the last states", &states, 1e-5);
    });
}

#[test]
fn a_gru_is_the_same_with_a_gradient() {
    alone(|| {
        let [x, into, within, bias, first] =
            [&[4, 5, 3][..], &[60, 3], &[60, 20], &[2, 60], &[5, 20]].map(torch::randn);
        for is_reversed in [false, true] {
            let [fused, spelt_out] = scope!(<x, into, within, bias, first> {
                let layer = Recurrence::new(into, within * 0.2).bias(bias.i(0), bias.i(1));
                let layer = layer.reverse(is_reversed).lengths(torch::tensor(&LENGTHS, [5]));
                escape!([x, x.with_grad()].map(|x| {
                    let (all, last) = x.gru(layer, first);
                    torch::cat(&[all, last.unsqueeze(0)], 0).detach()
                }))
            });
            assert_close("a GRU", &values(&fused), &values(&spelt_out), 1e-5);
        }
    });
}

#[test]
fn any_length_has_one_plan_and_a_dispatch_a_step() {
    alone(|| {
        let (into, within) = (torch::ones([24, 4]), torch::ones([24, 8]));
        let run = |steps: usize| {
            let x = torch::ones([steps, 2, 4]);
            counted(|| {
                let _last = scope!(<x, into, within> {
                    escape!(x.gru(Recurrence::new(into, within), torch::zeros([2, 8])).1)
                });
            })
        };
        let (short, long) = (run(20), run(200));
        assert_eq!((long.plans_built, long.pipelines_compiled), (0, 0));
        assert_eq!(long.dispatches - short.dispatches, 180);
    });
}

#[test]
fn a_weight_that_does_not_fit_is_named() {
    alone(|| {
        let message = panic_of(|| {
            scope!({
                let (layer, state) = (
                    Recurrence::new(torch::ones([6, 4]), torch::ones([6, 2])),
                    torch::ones([1, 2]),
                );
                escape!(torch::ones([3, 1, 4]).lstm(layer, (state, state)).0)
            })
        });
        assert_says(&message, &["lstm", "`weight_ih`", "[8, 4]", "[6, 4]"]);
    });
}
