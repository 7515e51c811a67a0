//! `fused_mlp`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::support::{Rng, with_matrix_units};

/// A bias and an activation, in one of many spellings.
fn between<'s>(x: Temp<'s>, bias: Temp<'s>, kind: usize, slope: f64) -> Temp<'s> {
    match kind {
        0 => (bias + x).relu(),
        1 => (x + bias).silu(),
        2 => (x + bias).leaky_relu(slope),
        3 => x.gt(0).where_cond(x, x * bias),
        4 => (x.reshape([2, -1, x.size(-1) as i64]) + bias).hardswish(),
        5 => ((x + bias) * slope).sin(),
        6 => x + (x + bias).tanh(),
        _ => x,
    }
}

fn compare(trial: &Trial, seed: u64, dtype: DType, tolerance: f64) {
    let program = |rng: &mut Rng, data: &mut Rng| {
        let mut widths = [0; 4].map(|_| 1 + rng.below(24));
        if seed.is_multiple_of(4) {
            widths[2 + (seed as usize / 4) % 2] = 1;
        }
        let weights =
            [0, 1, 2].map(|at| Param::new(noise(data, &[widths[at + 1], widths[at]], dtype) * 0.5));
        let biases = [1, 2].map(|at| Param::new(noise(data, &[widths[at]], dtype)));
        let (x, kinds, slope) = (
            noise(data, &[4098, widths[0]], dtype),
            [seed as usize % 8, rng.below(8)],
            data.unit(),
        );
        vec![scope!(<x> {
            let hidden = (0..2).fold(x, |x, at| between(x.linear(&weights[at]), lift!(biases[at]), kinds[at], slope));
            escape!((hidden.linear(&weights[2]) + 4.0).reshape([4098, -1]).detach())
        })]
    };
    assert!(trial.compare(seed, tolerance, program), "seed {seed}");
}

#[test]
fn layers_that_could_learn_are_fused_with_any_activation() {
    let trial = Trial::of("fused_mlp", DeviceOptions::default());
    (0..8).for_each(|seed| compare(&trial, seed, DType::F32, 1e-5));
    (8..12).for_each(|seed| compare(&trial, seed, DType::F16, 4e-3));
}

#[test]
fn on_matrix_units_too() {
    if with_matrix_units().is_some() {
        let trial = Trial::of(
            "fused_mlp",
            DeviceOptions::default().portable(false).force_matrix_units(true),
        );
        (1..4).for_each(|seed| compare(&trial, seed, DType::F16, 4e-3));
    }
}

#[test]
fn layers_whose_gradient_is_taken_keep_their_results() {
    let program = |_: &mut Rng, data: &mut Rng| {
        let weights = [0; 2].map(|_| Param::new(noise(data, &[8, 8], DType::F32)));
        let x = noise(data, &[4096, 8], DType::F32);
        scope!(<x> { x.linear(&weights[0]).relu().linear(&weights[1]).square().mean().backward() });
        weights.iter().map(|it| it.grad().unwrap()).collect()
    };
    assert!(!Trial::of("fused_mlp", DeviceOptions::default()).compare(0, 1e-6, program));
}
