//! `folded_norm`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::support::{Rng, alone};

#[test]
fn steps_that_scale_channels_become_one() {
    let trial = Trial::of("folded_norm", DeviceOptions::default());
    for seed in 0..16 {
        let program = |rng: &mut Rng, data: &mut Rng| {
            let (channels, dtype) = (2 + rng.below(6), *rng.pick(&[DType::F32, DType::F16]));
            let x = noise(data, &[2, channels, 32, 33], dtype);
            let vector = |_| Param::buffer(noise(data, &[channels], DType::F32).abs() + 0.5);
            let [a, b, c, d] = [0; 4].map(vector);
            let mut steps: Vec<_> = (0..1 + rng.below(3)).map(|_| rng.below(6)).collect();
            steps.extend([0; 2].map(|_| 3 + rng.below(3)));
            vec![scope!(<x> {
                if seed % 2 == 0 {
                    return vec![escape!(x.batch_norm(&a, &b, &c, &d, 1e-3).to_dtype(DType::F32) + 8.0)];
                }
                let vectors = [&a, &b, &c, &d].map(|it| lift!(it).reshape([-1, 1, 1]));
                let mut y = x.to_dtype(DType::F32);
                for (at, &kind) in steps.iter().enumerate() {
                    let other = vectors[at % 4];
                    y = [y + other, other + y, y - other, y * other, other * y, y / other][kind];
                }
                escape!(y + 64.0)
            })]
        };
        assert!(
            trial.compare(seed, if seed % 2 == 0 { 1e-3 } else { 1e-6 }, program),
            "seed {seed}"
        );
    }
}

#[test]
fn a_large_mean_and_a_deviation_of_zero_give_what_the_steps_do() {
    alone(|| {
        let [mean, deviation, weight] = [[1e7f32, 1.0], [3.0, 0.0], [0.7, -2.0]]
            .map(|it| Param::buffer(torch::tensor(&it, [2, 1])));
        let x = torch::tensor(&[1e7f32 + 3.0, 5.0], [2, 1]).expand([2, 4096]);
        let norm = || scope!(<x> { escape!((x - &mean) / &deviation * &weight + 1) });
        assert!(torch::dry_run(norm).describe().contains("rule folded_norm"));
        let ends = norm().select(1, 0).to_vec::<f32>();
        assert!((ends[0] - 1.7).abs() < 1e-6 && ends[1] == f32::NEG_INFINITY, "{ends:?}");
    });
}

#[test]
fn statistics_of_the_data_are_not_folded() {
    let program = |_: &mut Rng, data: &mut Rng| {
        let (x, norm) = (noise(data, &[2, 3, 32, 32], DType::F32), nn::BatchNorm::new(3));
        vec![scope!(<x> { escape!(norm.forward(x).detach()) })]
    };
    assert!(!Trial::of("folded_norm", DeviceOptions::default()).compare(0, 1e-6, program));
}
