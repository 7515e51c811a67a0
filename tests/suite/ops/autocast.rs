//! Under `autocast`, any float may have come from a product, and so be halves.

use torch::prelude::*;

use super::{for_each_case, inputs};
use crate::fixtures::values;
use crate::support::assert_within;

#[test]
fn every_op_takes_any_mixture_of_floats() {
    for_each_case(|_, op, fixture| {
        let inputs = inputs(fixture);
        // Nothing escapes, so the ops and their gradients are only recorded.
        for halves in 0..1 << inputs.len() {
            scope!({
                let mixed = inputs.iter().enumerate().map(|(at, input)| match lift!(input) {
                    x if !x.dtype().is_floating_point() => x,
                    x if halves >> at & 1 == 1 => x.to_dtype(DType::F16).with_grad(),
                    x => x.with_grad(),
                });
                let mixed: Vec<_> = mixed.collect();
                let output = torch::autocast(true, || op(&mixed));
                if output.requires_grad() {
                    output.sum().backward();
                }
            });
        }
    });
}

#[test]
fn a_recurrent_layer_takes_its_first_state_from_a_product() {
    let (first, options) = (nn::Linear::new(3, 4), nn::Rnn::default());
    let (gru, lstm) = (nn::Gru::new(3, 4, options), nn::Lstm::new(3, 4, options));
    let x = torch::linspace(-1.0, 1.0, 30).reshape([5, 2, 3]);
    let run = |is_on| {
        scope!(<x> {
            let outputs = torch::autocast(is_on, || {
                let state = first.forward(x.narrow(0, 0, 1));
                gru.forward(x, Some(state)).0 + lstm.forward(x, Some((state, state))).0
            });
            escape!(outputs.detach())
        })
    };
    assert_within("the outputs", &values(&run(true)), &values(&run(false)), 5e-3);
}

#[test]
fn a_rule_of_the_users_own_runs_under_the_autocast_that_it_was_given_in() {
    let w = Param::new(torch::full([2, 2], 3.0));
    scope!(<w> {
        let y = torch::autocast(true, || {
            w.matmul(w).with_backward([w], |grad, [w], _| [grad.matmul(w.t()) + w.t().matmul(grad)])
        });
        y.sum().backward();
    });
    assert_eq!(w.grad().unwrap().to_vec::<f32>(), [12.0; 4]);
}
