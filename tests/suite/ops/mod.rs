//! Every op's values and gradients against PyTorch's.

mod autocast;
mod cases;
mod counting;
mod counts;
mod differences;
mod edges;
mod generators;
mod indices;
mod large;
mod linalg;
mod random;
mod second_order;
mod sweep;

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::Value;
use torch::DeviceOptions;
use torch::prelude::*;

use self::cases::{CASES, Op};
use crate::fixtures::{assert_matches, lines, tensor, values};
use crate::limits::least::on_downlevel;
use crate::support::{assert_close, open};

const TOLERANCE: f64 = 2e-5;

/// Runs `check` on every case, on the default device, and reports all that fail.
fn for_each_case(check: impl Fn(&str, Op, &Value)) {
    let fixtures = lines(include_str!("../../fixtures/ops.jsonl"));
    assert!(
        fixtures
            .iter()
            .map(|fixture| fixture["name"].as_str().unwrap())
            .eq(CASES.iter().map(|&(name, _)| name))
    );
    let fails = |&((name, op), fixture): &(&(&str, Op), &Value)| {
        catch_unwind(AssertUnwindSafe(|| check(name, *op, fixture))).is_err()
    };
    let failed: Vec<_> =
        CASES.iter().zip(&fixtures).filter(fails).map(|((name, _), _)| name).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

fn inputs(fixture: &Value) -> Vec<Tensor> {
    fixture["inputs"].as_array().unwrap().iter().map(tensor).collect()
}

/// Each input is held as `store` makes it, and reaches the op through `view`, which undoes that.
fn check_through(
    name: &str,
    op: Op,
    fixture: &Value,
    store: fn(&Tensor) -> Tensor,
    view: fn(Temp) -> Temp,
) {
    let param = |input: &Tensor| {
        if input.dtype().is_floating_point() {
            Param::new(store(input))
        } else {
            Param::buffer(store(input))
        }
    };
    let params: Vec<_> = inputs(fixture).iter().map(param).collect();
    let output = scope!({
        let output = op(&params.iter().map(|param| view(lift!(param))).collect::<Vec<_>>());
        assert_eq!(output.requires_grad(), fixture["grads"].is_array(), "{name}");
        if output.requires_grad() {
            output.backward_with((torch::arange(output.numel()) % 5 - 1.5).reshape(output.shape()));
        }
        escape!(output)
    });
    assert_matches(name, &output, &fixture["output"], TOLERANCE);
    for (at, param) in params
        .iter()
        .enumerate()
        .filter(|&(at, param)| !fixture["grads"][at].is_null() && param.shape().numel() > 0)
    {
        let grad = param.grad().unwrap_or_else(|| panic!("{name}: input {at} has no gradient"));
        assert_matches(
            &format!("{name}, gradient {at}"),
            &scope!(<grad> { escape!(view(grad)) }),
            &fixture["grads"][at],
            TOLERANCE,
        );
    }
}

#[test]
fn transposed_and_offset_with_the_least_limits_and_no_features() {
    fn reversed(x: Temp) -> Temp {
        x.permute((0..x.dim()).rev().collect::<Vec<_>>())
    }
    let store = |x: &Tensor| scope!(<x> { escape!(reversed(x).unsqueeze(-1).pad(&[1, 1], 1)) });
    on_downlevel(|| {
        for_each_case(|name, op, fixture| {
            check_through(name, op, fixture, store, |x| reversed(x.select(-1, 1)))
        })
    });
}

#[test]
fn expanded_gives_what_its_copy_gives() {
    fn expanded(x: Temp) -> Temp {
        if x.dim() < 2 { x } else { x.narrow(0, 0, 1).expand(x.shape()) }
    }
    let check = |name: &str, op: Op, fixture: &Value| {
        let inputs = inputs(fixture);
        if inputs.iter().any(|input| input.dim() >= 2) {
            let copies: Vec<_> =
                inputs.iter().map(|input| scope!(<input> { escape!(expanded(input)) })).collect();
            let of_views = scope!({
                escape!(op(&inputs.iter().map(|input| expanded(lift!(input))).collect::<Vec<_>>()))
            });
            let of_copies =
                scope!({ escape!(op(&copies.iter().map(|copy| lift!(copy)).collect::<Vec<_>>())) });
            assert_close(name, &values(&of_views), &values(&of_copies), TOLERANCE);
        }
    };
    open(DeviceOptions::default()).with(|| for_each_case(check));
}
