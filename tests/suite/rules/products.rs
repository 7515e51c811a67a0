//! `paired_results`, `normed_heads` and `shared_input`.

use torch::prelude::*;
use torch::{Device, DeviceOptions, FastPath, Rotary, RotaryPairs};

use super::{Trial, noise};
use crate::reference::Dense;
use crate::support::{Rng, alone, assert_within, counted, on_both_paths};

/// A gate or a rotation, after a product and perhaps more.
fn combined<'s>(product: Temp<'s>, vector: Temp<'s>, before: usize, is_gate: bool) -> Temp<'s> {
    let y = match before {
        0 => product,
        1 => vector + product,
        _ => (product * vector + 0.5).tanh(),
    };
    let pairs = y.unflatten(-1, [-1, 2]);
    match is_gate {
        true => pairs.select(-1, 0).silu() * pairs.select(-1, 1),
        false => pairs * 0.5 - pairs.flip(-1),
    }
}

#[test]
fn neighbouring_results_meet_in_their_products_kernel() {
    let trial = Trial::of("paired_results", DeviceOptions::default());
    for seed in 0..18 {
        let dtype = if seed % 4 == 3 { DType::F16 } else { DType::F32 };
        let program = |rng: &mut Rng, data: &mut Rng| {
            let (rows, inputs, outputs) =
                (*rng.pick(&[1, 5, 40]), 1 + rng.below(40), 8 + 8 * rng.below(5));
            let [x, weight, vector] = [&[rows, inputs][..], &[outputs, inputs], &[outputs]]
                .map(|shape| noise(data, shape, dtype));
            vec![
                scope!(<x, weight, vector> { escape!(combined(x.linear(weight), vector, seed as usize % 3, seed % 2 == 0) + 16.0) }),
            ]
        };
        assert!(
            trial.compare(seed, if dtype == DType::F16 { 2e-3 } else { 1e-5 }, program),
            "seed {seed}"
        );
    }
    alone(|| {
        let (x, weight, bias) = (torch::ones([3, 16]), torch::ones([32, 16]), torch::ones([32]));
        for is_gate in [false, true] {
            let work = counted(|| {
                drop(scope!(<x, bias> { escape!(combined(x.linear(&weight), bias, 1, is_gate)) }))
            });
            assert_eq!(work.dispatches, 1);
        }
    });
}

/// As in Qwen2, which has a bias, and Qwen3, which has a norm's weight on each head.
#[test]
fn a_bias_and_a_scale_before_a_rotary_embedding_take_no_dispatch() {
    let program = |_: &mut Rng, data: &mut Rng| {
        let [x, weight, bias, scale] =
            [&[3, 16][..], &[32, 16], &[32], &[8]].map(|shape| noise(data, shape, DType::F16));
        vec![scope!(<x, weight, bias, scale> {
            let heads = (x.linear(weight).to_dtype(DType::F32) + bias).unflatten(1, [4, 8]);
            let rotary = Rotary::base(100.0, RotaryPairs::Interleaved).position_dim(0);
            escape!((heads * scale).rotary_embedding(5, rotary) + 16.0)
        })]
    };
    assert!(Trial::of("paired_results", DeviceOptions::default()).compare(0, 1e-5, program));
    alone(|| {
        let (x, weight, scale) = (torch::ones([3, 16]), torch::ones([32, 16]), torch::ones([32]));
        let rotary = || Rotary::base(100.0, RotaryPairs::Interleaved);
        let work = counted(|| {
            drop(scope!(<x, scale> {
                escape!(((x.linear(&weight) + scale) * scale).rotary_embedding(5, rotary()))
            }))
        });
        assert_eq!(work.dispatches, 1);
    });
}

#[test]
fn a_norm_of_each_head_and_a_rotary_embedding_are_one_kernel() {
    let trial = Trial::of("normed_heads", DeviceOptions::default());
    for seed in 0..8 {
        let dtype = if seed % 4 == 3 { DType::F16 } else { DType::F32 };
        let pairs = if seed % 2 == 0 { RotaryPairs::Interleaved } else { RotaryPairs::Halves };
        let program = |rng: &mut Rng, data: &mut Rng| {
            let (shape, eps) = ([1 + rng.below(9), 6, 8 + 4 * rng.below(12)], 1.0 + data.unit());
            let (all, weight) = (noise(data, &shape, dtype), noise(data, &shape[2..], dtype));
            let (first, rotary) = (data.below(3), || Rotary::base(100.0, pairs).position_dim(0));
            let turn = || {
                scope!(<all> {
                    escape!(all.narrow(1, first, 4).rms_norm(&weight, eps).rotary_embedding(5, rotary()) + 4.0)
                })
            };
            let plan = torch::dry_run(turn).describe();
            assert_ne!(plan.contains("rule normed_heads"), plan.contains("step 1:"), "{plan}");
            vec![turn()]
        };
        assert!(
            trial.compare(seed, if dtype == DType::F16 { 2e-3 } else { 1e-5 }, program),
            "seed {seed}"
        );
    }
}

#[test]
fn products_of_one_row_share_the_norm_before_them() {
    let mut rng = Rng::new(0);
    let x = Dense::random(&[1, 256], &mut rng);
    let weights = [300, 40, 7].map(|outputs| Dense::random(&[outputs, 256], &mut rng));
    let normal = x.zip(&x.map(|it| it * it / 256.0).sum(1), |x, mean| x / (mean + 1e-5).sqrt());
    on_both_paths(|| {
        let (x, gain, own) =
            (x.upload(), torch::ones([256]), weights.each_ref().map(Dense::upload));
        let products = || {
            scope!(<x> {
                let x = x.rms_norm(&gain, 1e-5);
                escape!(own.each_ref().map(|weight| x.linear(weight)))
            })
        };
        for (weight, product) in weights.iter().zip(products()) {
            assert_within(
                "product",
                &product.to_vec(),
                &normal.matmul(&weight.transpose(0, 1)).data,
                1e-5,
            );
        }
    });
    alone(|| {
        let (x, gain, own) =
            (x.upload(), torch::ones([256]), weights.each_ref().map(Dense::upload));
        let work = counted(|| {
            drop(scope!(<x> {
                let x = x.rms_norm(&gain, 1e-5);
                escape!(own.each_ref().map(|weight| x.linear(weight)))
            }))
        });
        let can_share = Device::current().unwrap().fast_paths().contains(&FastPath::UnrolledLoops);
        assert_eq!(work.dispatches, if can_share { 1 } else { 3 });
    });
}

#[test]
fn small_products_of_one_input_share_a_dispatch() {
    let trial = Trial::of("shared_input", DeviceOptions::default());
    for seed in 0..8 {
        let program = |rng: &mut Rng, data: &mut Rng| {
            let x = noise(data, &[*rng.pick(&[1, 7, 33]), 1 + rng.below(40)], DType::F32);
            let weights: Vec<_> = (0..2 + rng.below(3))
                .map(|_| noise(data, &[1 + rng.below(40), x.size(1)], DType::F32))
                .collect();
            scope!(<x> { escape!(weights.iter().map(|weight| x.linear(weight) + 16.0).collect::<Vec<_>>()) })
        };
        assert!(trial.compare(seed, 1e-6, program), "seed {seed}");
    }
}
