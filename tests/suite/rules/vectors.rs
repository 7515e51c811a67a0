//! `short_axis` and `all_pairs`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::frames::{cross, rotate};
use crate::support::Rng;

/// One step on vectors of three along `axis`.
fn step<'s>(a: Temp<'s>, b: Temp<'s>, axis: usize, kind: usize, number: f64) -> Temp<'s> {
    let part = |of: Temp<'s>, at: usize| of.select(axis, at);
    match kind {
        0 => torch::stack(&[part(a, 2), part(b, 0) * number, part(a, 1) - part(b, 1)], axis),
        1 => (a * number + b).tanh(),
        2 => a.flip(axis) - b,
        3 => b * (a * b).sum_dim(axis, true).cos(),
        4 => torch::cat(&[a.narrow(axis, 1, 2), b.max_dim(axis, true)], axis),
        5 => cross(a.transpose(axis, -1), b.transpose(axis, -1)).transpose(axis, -1),
        6 => a - b.mean_dim(if axis == 0 { 1 } else { 0 }, true),
        7 => (a.flatten(0, -1) * 0.5).reshape(a.shape()),
        8 => a.gt(b).where_cond(a, b.narrow(axis, 0, 1)),
        _ => torch::stack(&[part(a, 0), part(a, 0).full_like(number), part(b, 2)], axis),
    }
}

#[test]
fn work_on_short_vectors_stays_in_registers() {
    let (trial, mut fired) = (Trial::of("short_axis", DeviceOptions::default()), 0);
    for seed in 0..60 {
        let dtype = if seed % 4 == 3 { DType::F16 } else { DType::F32 };
        let program = |rng: &mut Rng, data: &mut Rng| {
            let (axis, mut shape) = (rng.below(3), [0; 3].map(|_| 1 + rng.below(6)));
            shape[axis] = 3;
            let inputs = [0; 2].map(|_| noise(data, &shape, dtype));
            scope!({
                let mut all = inputs.each_ref().map(|it| lift!(it)).to_vec();
                all.push(step(all[0], all[1], axis, 0, data.unit()));
                for _ in 0..1 + rng.below(7) {
                    let (a, b) = (all[all.len() - 1], *rng.pick(&all));
                    all.push(step(a, b, axis, rng.below(10), data.unit()));
                }
                // Adding keeps a sum that cancels from being compared by its own size.
                escape!(vec![all[all.len() - 1] + 4.0, *rng.pick(&all) + 4.0, *rng.pick(&all[..3])])
            })
        };
        fired +=
            u32::from(trial.compare(seed, if dtype == DType::F16 { 4e-3 } else { 1e-5 }, program));
    }
    assert!(fired >= 50, "{fired}");
}

#[test]
fn a_chain_that_fills_several_kernels() {
    let program = |_: &mut Rng, data: &mut Rng| {
        let turns = noise(data, &[7, 12, 4], DType::F32).normalize(2, 1e-6);
        let arm = noise(data, &[7, 3], DType::F32);
        vec![scope!(<turns, arm> { escape!(turns.unbind(1).into_iter().fold(arm, rotate) + 4.0) })]
    };
    assert!(Trial::of("short_axis", DeviceOptions::default()).compare(0, 1e-5, program));
}

#[test]
fn reductions_over_all_pairs_store_no_pair() {
    let trial = Trial::of("all_pairs", DeviceOptions::default());
    for seed in 0..12 {
        let dtype = if seed % 3 == 2 { DType::F16 } else { DType::F32 };
        let program = |rng: &mut Rng, data: &mut Rng| {
            let width = 2 + rng.below(3);
            let [a, b] =
                [0; 2].map(|_| Param::new(noise(data, &[190 + rng.below(9), width], dtype)));
            vec![scope!(<a, b> {
                let apart = a.unsqueeze(1) - b;
                let result = match seed % 4 {
                    0 => apart.square().sum_dim(2, false).min_dim(1, false),
                    1 => (b - a.unsqueeze(1)).abs().flatten(0, 1).max_dim(1, false),
                    2 => (((apart * apart).sum_dim(2, true) + 1.0).reciprocal() * apart).mean_dim(1, false),
                    _ => (apart * ((apart * apart).sum_dim(2, true) * -1.0).exp()).max_dim(0, false),
                };
                escape!(result.detach() + 4.0)
            })]
        };
        assert!(
            trial.compare(seed, if dtype == DType::F16 { 2e-3 } else { 1e-5 }, program),
            "seed {seed}"
        );
    }
}
