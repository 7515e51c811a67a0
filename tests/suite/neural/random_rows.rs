//! Random programs that keep their rows apart, as a shader's function and as tensors.

use proptest::prelude::*;
use torch::prelude::*;

use super::shaders::{compare, noise};
use crate::support::{Rng, seeded};

const KINDS: usize = 22;

/// A new value of `[rows, width]` from two earlier ones. Each step is continuous, so that rounding stays small.
fn step<'s>(kind: usize, x: Temp<'s>, other: Temp<'s>, rng: &mut Rng) -> Temp<'s> {
    let (scope, rows, width, size) = (x.scope(), x.size(0), x.size(1), 1 + rng.below(9));
    let (choice, position) = (rng.below(4), rng.below(width));
    let mut weight = |shape: &[usize]| scope.lift(Param::new(noise(rng, shape)));
    let column = other.narrow(1, other.size(1) - 1, 1);
    let pairs = || x.unsqueeze(2) * other.unsqueeze(1);
    match kind {
        0 => x.linear(weight(&[size, width])) + weight(&[size]),
        1 => x.matmul(weight(&[width, 30]) * 0.5).relu().matmul(weight(&[30, 10 + size]) * 0.25),
        2 => weight(&[size, width]).matmul(x.t()).tanh().t(),
        3 => [x.sigmoid(), x.gelu(), x.silu(), x.cos()][choice],
        4 => [x * column, x - column, x.maximum(column), x / (column.square() + 1)][choice],
        5 => [x.softmax(1), x.log_softmax(1), x.cumsum(1), x.linear_scan(column.tanh(), 1, true)]
            [choice],
        6 => x.layer_norm(weight(&[width]), weight(&[width]), 0.1),
        7 => torch::no_grad(|| {
            [x.rms_norm(weight(&[width]), 0.1), x.layer_norm(weight(&[width]), 0, 0.1)]
        })[choice % 2],
        8 => [
            x.mean_dim(1, true),
            x.min_dim(1, true),
            x.tanh().prod_dim(1, true),
            x.norm_dim(2.0, 1, true),
        ][choice],
        9 => torch::cat(&[other, x.ones_like() * 2, weight(&[1, 2]).expand([rows, 2]), x], 1),
        10 => [
            x.flip(1),
            x.step_by(1, 2),
            x.roll(position, 1),
            x.narrow(1, position, width - position),
        ][choice],
        11 => [
            x.pad(&[2, 1], 0.5),
            x.pad_replicate(&[1, 2]),
            x.pad_reflect(&[position, 0]),
            x.pad_circular(&[1, position]),
        ][choice],
        12 => pairs().transpose(1, 2).reshape([rows, width * other.size(1)]),
        13 => pairs().permute([1, 0, 2]).max_dim(0, false),
        14 => pairs().matmul(other.unsqueeze(2)).squeeze(2).tanh(),
        15 => weight(&[size, width]).matmul(pairs()).mean_dim(2, false),
        16 => x.index_select(1, scope.tensor(&[position as i32, 0, width as i32 - 1], [3])),
        17 => x.gt(column).where_cond(x, column) + scope.arange(width) * 0.25,
        18 => x.reshape([rows * width, 1]).linear(weight(&[2, 1])).reshape([rows, 2 * width]),
        19 => torch::stack(&[x, x.sin()], 0).pad(&[1, 0, 0, 0, 0, 1], 1).sum_dim(0, false),
        20 => x.matmul(weight(&[size, 2, width]).select(1, 1).t().exp().flip(0) * 0.5),
        _ => {
            let x = x.with_grad();
            let sum = (x.narrow(1, position, 1).sin() * x.square().mean_dim(1, true).tanh()).sum();
            torch::autograd::grad(sum, [x])[0]
        }
    }
}

fn check(kinds: &[usize], seed: u64) {
    let mut rng = Rng::new(seed);
    // Widths are often the number of rows too.
    let (rows, widths) = (1 + rng.below(5), [0; 2].map(|_| 1 + rng.below(6)));
    let [x, y] = widths.map(|width| noise(&mut rng, &[rows, width]));
    let (table, kind) =
        (noise(&mut rng, &[5, 4]), (noise(&mut rng, &[rows, 1]) * 4 + 2).to_dtype(DType::I32));
    compare(&[&x, &y, &kind], 1e-4, |inputs| {
        let mut rng = rng.clone();
        let table = inputs[0].scope().lift(&table);
        let table = [table, table.flip(0), table.t(), table.narrow(1, 2, 2)][rng.below(4)];
        let looked_up = inputs[2].embedding_or_zero(table).flatten(1, 2)
            + inputs[1].gather_or_zero(1, inputs[2]);
        let mut values = vec![inputs[1], looked_up, inputs[0]];
        for &kind in kinds {
            let other = *rng.pick(&values);
            let new = step(kind, values[values.len() - 1], other, &mut rng);
            values.push(new.narrow(1, 0, new.size(1).min(20)));
        }
        [values[values.len() - 1], *rng.pick(&values)]
    });
}

#[test]
fn every_kind_of_step_is_drawn_as_it_is_computed() {
    (0..KINDS).for_each(|kind| check(&[kind, kind], kind as u64));
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 32, ..seeded(24) })]

    #[test]
    fn a_random_program_is_drawn_as_it_is_computed(kinds in prop::collection::vec(0..KINDS, 1..6), seed: u64) {
        check(&kinds, seed);
    }
}
