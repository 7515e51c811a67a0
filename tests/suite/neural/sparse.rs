//! Steps that leave the rows alone which a batch did not touch.

use torch::prelude::*;

use crate::fixtures::values;
use crate::support::{alone, assert_close};

const FIRST: [f64; 8] = [0.5, -1.0, 2.0, 0.25, -0.75, 1.5, 1.0, -2.0];
/// The gradients of a table of `[4, 2]`. Row 1 has one zero, row 2 is touched once, and row 3 never.
const GRADS: [[f64; 8]; 3] = [
    [1.0, -2.0, 0.0, 3.0, 0.5, -0.5, 0.0, 0.0],
    [0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0],
    [-1.0, 4.0, 0.0, 2.0, 0.0, 0.0, 0.0, 0.0],
];

/// Checks a sparse table and a plain one against `update`, which takes an element's value and state, its gradient
/// and the step's number.
fn check<O: Optimizer>(
    make: impl Fn(&Vec<Param>, optim::ParamGroup) -> O,
    update: impl Fn(&mut [f64; 3], f64, i32),
) {
    let tables: Vec<_> = (0..2).map(|_| Param::new(torch::tensor(&FIRST, [4, 2]))).collect();
    let mut optimizer = make(&tables, optim::ParamGroup::default().sparse(true));
    let mut expected = [FIRST.map(|value| [value, 0.0, 0.0]); 2];
    for (step, grads) in (1..).zip(GRADS) {
        tables.iter().for_each(|it| it.set_grad(Some(torch::tensor(&grads, [4, 2]))));
        scope!({ optimizer.step_if(torch::scalar(false)) });
        optimizer.step();
        for at in 0..8 {
            if grads[at / 2 * 2..][..2] != [0.0; 2] {
                update(&mut expected[0][at], grads[at], step);
            }
            update(&mut expected[1][at], grads[at], step);
        }
    }
    for (table, expected) in tables.iter().zip(expected) {
        assert_close("table", &values(&table.tensor()), &expected.map(|it| it[0]), 1e-5);
    }
    assert_eq!(values(&tables[0].tensor())[6..], FIRST[6..]);
}

#[test]
fn adam_updates_only_the_rows_that_have_a_gradient() {
    alone(|| {
        check(
            |tables, group| optim::Adam::adamw(tables, 0.1).param_group(|name| name == "0", group),
            |[value, mean, square], grad, step| {
                (*mean, *square) =
                    (0.9 * *mean + 0.1 * grad, 0.999 * *square + 0.001 * grad * grad);
                let size = (*square / (1.0 - 0.999f64.powi(step))).sqrt() + 1e-8;
                *value =
                    *value * (1.0 - 0.1 * 0.01) - 0.1 * *mean / (1.0 - 0.9f64.powi(step)) / size;
            },
        );
    });
}

#[test]
fn sgd_updates_only_the_rows_that_have_a_gradient() {
    alone(|| {
        check(
            |tables, group| {
                let sgd = optim::Sgd::new(tables, 0.1).momentum(0.9).weight_decay(0.01);
                sgd.param_group(|name| name == "0", group)
            },
            |[value, velocity, _], grad, _| {
                *velocity = 0.9 * *velocity + grad + 0.01 * *value;
                *value -= 0.1 * *velocity;
            },
        );
    });
}
