//! Gradients of gradients for each rule, against `scripts/fixtures/second_order.py`.

use torch::autograd::grad;
use torch::prelude::*;

use super::{for_each_case, inputs};
use crate::fixtures::{lines, numbers, values};
use crate::support::assert_within;

fn pattern(like: Temp<'_>, period: i32) -> Temp<'_> {
    (like.scope().arange(like.numel()) % period - 1.5).reshape(like.shape())
}

#[test]
fn gradients_of_gradients_are_pytorchs() {
    let expected = lines(include_str!("../../fixtures/second_order.jsonl"));
    for_each_case(|name, op, fixture| {
        let Some(expected) = expected.iter().find(|it| it["name"] == name) else { return };
        let param = |input: Tensor| match input.dtype().is_floating_point() {
            true => Param::new(input),
            false => Param::buffer(input),
        };
        let params: Vec<_> = inputs(fixture).into_iter().map(param).collect();
        scope!({
            let lifted: Vec<_> = params.iter().map(|param| lift!(param)).collect();
            let output = op(&lifted);
            let loss = (output.square() * pattern(output, 5)).sum();
            let terms = lifted.iter().filter(|it| it.requires_grad()).map(|&input| {
                let [slope] = grad(loss, [input]);
                (slope * pattern(slope, 3)).sum()
            });
            let penalty = terms.reduce(|sum, term| sum + term).unwrap();
            if penalty.requires_grad() {
                penalty.backward();
            }
        });
        for (at, param) in params.parameters().iter().enumerate() {
            let expected = numbers(&expected["grads"][at]["data"]);
            let actual = param.grad().map_or(vec![0.0; expected.len()], |it| values(&it));
            // Halves round each of the two passes.
            let error = if name == "to_half" { 2e-3 } else { 1e-4 };
            assert_within(&format!("{name}, gradient {at}"), &actual, &expected, error);
        }
    });
}
