//! One row by a weight in blocks that is large for the device, so that threads hold the row in their registers.

use torch::prelude::*;
use torch::{Device, FastPath, Rotary, RotaryPairs};

use super::blocks::large_weight;
use super::tuning::write;
use crate::reference::Dense;
use crate::support::{Rng, alone, assert_within, counted};

/// Runs `product` on a device with one core, and fails unless it holds the row wherever a device can.
fn on_one_core(product: impl Fn() -> Tensor) -> Vec<f64> {
    let (device, file) = (Device::current().unwrap(), tempfile::NamedTempFile::new().unwrap());
    write(file.path(), "cores 1");
    device.load_tuning(file.path()).unwrap();
    let paths = device.fast_paths();
    let can_hold =
        [FastPath::IntegerProducts, FastPath::Subgroups].iter().all(|it| paths.contains(it));
    let plan = torch::dry_run(&product).describe();
    assert_eq!(plan.contains("a row in registers"), can_hold, "{plan}");
    product().to_vec()
}

/// There is one round or several, there are spare threads or none, and the last workgroup is short of columns.
#[test]
fn any_shape() {
    let mut rng = Rng::new(1);
    for ([n, k], bits) in [([12, 8192], 4), ([181, 1280], 4), ([530, 512], 8), ([37, 4480], 8)] {
        let (values, weight) = large_weight([n, k], bits, 32, &mut rng);
        let x = Dense::random(&[1, k], &mut rng);
        let expected = x.matmul(&values.transpose(0, 1));
        let actual = alone(|| {
            let (x, weight) = (x.upload(), weight());
            on_one_core(|| x.linear(&weight))
        });
        assert_within(&format!("{n}x{k}"), &actual, &expected.data, 1e-4);
    }
}

#[test]
fn with_a_norm_before_it_and_a_gate_after_it() {
    let (mut rng, [n, k]) = (Rng::new(2), [300, 1536]);
    let (values, weight) = large_weight([n, k], 4, 32, &mut rng);
    let [x, bias] = [[1, k], [1, n]].map(|shape| Dense::random(&shape, &mut rng));
    let normal = x.zip(&x.map(|it| it * it / k as f64).sum(1), |x, mean| x / (mean + 1e-5).sqrt());
    let sums = normal.matmul(&values.transpose(0, 1)).zip(&bias, |sum, bias| sum + bias);
    let gated = |pair: &[f64]| pair[0] / (1.0 + (-pair[0]).exp()) * pair[1];
    let expected: Vec<_> = sums.data.chunks(2).map(gated).collect();
    let actual = alone(|| {
        let (x, gain, bias, weight) = (x.upload(), torch::ones([k]), bias.upload(), weight());
        on_one_core(|| {
            scope!(<x> {
                let pairs = (x.rms_norm(&gain, 1e-5).linear(&weight) + &bias).unflatten(1, [n / 2, 2]);
                escape!(pairs.select(2, 0).silu() * pairs.select(2, 1))
            })
        })
    });
    // The row keeps 15 bits, and a gate multiplies two sums of up to 30.
    assert_within("gated", &actual, &expected, 2e-2);
}

/// Qwen3's queries and keys in one format, and its values in another. One norm comes before both products.
#[test]
fn mixed_formats_and_a_norm_of_each_head_share_a_dispatch() {
    let (mut rng, k) = (Rng::new(4), 1024);
    for (heads, size) in [(3, 128), (7, 24)] {
        let [(turning, first), (plain, second)] =
            [(heads * size, 4), (70, 8)].map(|(n, bits)| large_weight([n, k], bits, 32, &mut rng));
        let [x, gains] = [[1, k], [1, size]].map(|shape| Dense::random(&shape, &mut rng));
        let normed = |x: &[f64], eps: f64| {
            let mean_square = x.iter().map(|it| it * it).sum::<f64>() / x.len() as f64;
            x.iter().map(|it| it / (mean_square + eps).sqrt()).collect::<Vec<_>>()
        };
        let row = Dense { data: normed(&x.data, 1e-5), ..x.clone() };
        let [sums, values] = [turning, plain].map(|it| row.matmul(&it.transpose(0, 1)).data);
        alone(|| {
            let (x, ones, gains) = (x.upload(), torch::ones([k]), (gains.upload(), &gains.data));
            let (first, second) = (first(), second());
            // The second call must not keep the first one's epsilon.
            for eps in [1e-6, 30.0] {
                let both = || {
                    scope!(<x> {
                        let x = x.rms_norm(&ones, 1e-5);
                        let heads = x.linear(&first).reshape([heads, size]).rms_norm(gains.0.squeeze(0), eps);
                        let turned = heads.rotary_embedding(torch::scalar(1), Rotary::base(1.0, RotaryPairs::Interleaved));
                        escape!([turned, x.linear(&second)])
                    })
                };
                let turned = |head: &[f64]| {
                    let head: Vec<_> =
                        normed(head, eps).iter().zip(gains.1).map(|(x, gain)| x * gain).collect();
                    let (sin, cos) = 1f64.sin_cos();
                    head.chunks(2)
                        .flat_map(|it| [it[0] * cos - it[1] * sin, it[1] * cos + it[0] * sin])
                        .collect::<Vec<_>>()
                };
                let expected = [sums.chunks(size).flat_map(turned).collect(), values.clone()];
                for (which, expected) in expected.iter().enumerate() {
                    assert_within("heads", &on_one_core(|| both()[which].clone()), expected, 1e-3);
                }
                let paths = Device::current().unwrap().fast_paths();
                if paths.contains(&FastPath::IntegerProducts)
                    && paths.contains(&FastPath::Subgroups)
                {
                    assert_eq!(
                        counted(|| drop(both())).dispatches,
                        1,
                        "{}",
                        torch::dry_run(both).describe()
                    );
                }
            }
        });
    }
}

#[test]
fn an_infinity_has_the_sign_of_its_weight() {
    let mut rng = Rng::new(3);
    let (values, weight) = large_weight([100, 1024], 4, 32, &mut rng);
    let mut x = Dense::random(&[1, 1024], &mut rng);
    x.data[77] = f64::NEG_INFINITY;
    let actual = alone(|| {
        let (x, weight) = (x.upload(), weight());
        on_one_core(|| x.linear(&weight))
    });
    assert!(actual.iter().all(|it| !it.is_finite()));
    for (col, actual) in actual.into_iter().enumerate().filter(|(_, it)| !it.is_nan()) {
        assert_eq!(actual, f64::NEG_INFINITY * values.get(&[col, 77]), "column {col}");
    }
}
