//! The recurrent kernel against an LSTM in `f64`, and its gradients against those of the steps spelt out.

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

/// A layer's outputs and last states as one tensor, a step at a time. `gates` tells its kind, and 0 is `relu`.
fn spelt_out<'s>(
    gates: usize,
    [x, into, within, bias, first]: [Temp<'s>; 5],
    is_reversed: bool,
) -> Temp<'s> {
    let (mut states, mut all) = ([first.i(0), first.i(1)], vec![first.i(0); 4]);
    let gate = |all: Temp<'s>, at: usize| all.narrow(1, 6 * at, 6);
    for time in (0..4).map(|step| if is_reversed { 3 - step } else { step }) {
        let [hidden, cell] = states;
        let (input, own) = (x.i(time).linear(into) + bias.i(0), hidden.linear(within) + bias.i(1));
        let opened = |at| gate(input + own, at).sigmoid();
        let next = match gates {
            0 => [(input + own).relu(), cell],
            1 => [(input + own).tanh(), cell],
            3 => [(gate(input, 2) + opened(0) * gate(own, 2)).tanh().lerp(hidden, opened(1)), cell],
            _ => {
                let cell = opened(1) * cell + opened(0) * gate(input + own, 2).tanh();
                [opened(3) * cell.tanh(), cell]
            }
        };
        let is_running = x.scope().tensor(&LENGTHS, [5, 1]).gt(time);
        all[time] = is_running.where_cond(next[0], 0);
        states = [0, 1].map(|at| is_running.where_cond(next[at], states[at]));
    }
    all.extend(&states[..if gates == 4 { 2 } else { 1 }]);
    torch::stack(&all, 0)
}

fn as_one_node<'s>(
    gates: usize,
    [x, into, within, bias, first]: [Temp<'s>; 5],
    is_reversed: bool,
) -> Temp<'s> {
    let layer = Recurrence::new(into, within).bias(bias.i(0), bias.i(1)).reverse(is_reversed);
    let layer = layer.lengths(x.scope().tensor(&LENGTHS, [5]));
    let (all, last) = match gates {
        0 => x.rnn_relu(layer, first.i(0)),
        1 => x.rnn_tanh(layer, first.i(0)),
        3 => x.gru(layer, first.i(0)),
        _ => {
            let (all, (hidden, cell)) = x.lstm(layer, (first.i(0), first.i(1)));
            return torch::cat(&[all, torch::stack(&[hidden, cell], 0)], 0);
        }
    };
    torch::cat(&[all, last.unsqueeze(0)], 0)
}

#[test]
fn first_and_second_gradients_are_those_of_the_steps() {
    for (gates, is_reversed) in [(0, false), (1, true), (3, false), (4, true)] {
        let (rows, mut rng) = (6 * usize::max(gates, 1), Rng::new(2));
        let given = [&[4, 5, 3][..], &[rows, 3], &[rows, 6], &[2, rows], &[2, 5, 6]]
            .map(|shape| Dense::random(shape, &mut rng).map(|it| it / 2.0));
        let [ours, expected] = [as_one_node, spelt_out].map(|layer| {
            alone(|| {
                let params = given.each_ref().map(|it| Param::new(it.upload()));
                let results = scope!({
                    let mut operands = params.each_ref().map(|it| lift!(it));
                    operands[0] = operands[0].with_grad();
                    let results = layer(gates, operands, is_reversed);
                    let loss = (results.cumsum(0) + 0.5).square().sum();
                    let [slope] = torch::autograd::grad(loss, [operands[0]]);
                    (loss + slope.square().sum()).backward();
                    escape!(results.detach())
                });
                let grads = params.iter().flat_map(|it| values(&it.grad().unwrap()));
                grads.chain(values(&results)).collect::<Vec<_>>()
            })
        });
        assert_close(&format!("{gates} gates, {is_reversed}"), &ours, &expected, 1e-4);
    }
}

#[test]
fn a_training_step_takes_three_dispatches_for_each_time_step() {
    alone(|| {
        let [into, within] = [4, 8].map(|cols| Param::new(torch::ones([32, cols])));
        let run = |steps: usize| {
            let x = torch::ones([steps, 20, 4]);
            let work = counted(|| {
                scope!(<x, into, within> {
                    let zeros = torch::zeros([20, 8]);
                    x.lstm(Recurrence::new(into, within), (zeros, zeros)).0.sum().backward();
                })
            });
            work.dispatches
        };
        run(30);
        // The sums over all steps may be split too, once there are more of them.
        assert_eq!((run(60) - run(30)) / 30, 3);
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
