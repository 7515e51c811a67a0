//! `input_work`, `channels_last` and `unseen_taps`: what a convolution or a product takes on from its neighbours.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::support::with_matrix_units;

/// One of two kinds of elementwise work.
fn work<'s>(kind: usize, x: Temp<'s>, scale: Temp<'s>) -> Temp<'s> {
    if kind == 0 { x.silu() } else { (x * scale + 0.25).relu() }
}

/// `sizes` are the channels before and after, the groups, the window's side and the picture's.
fn layer_after_work(trial: &Trial, seed: u64, sizes: [usize; 5], dtype: DType) -> bool {
    let [inputs, outputs, groups, window, side] = sizes;
    trial.compare(seed, if dtype == DType::F16 { 4e-3 } else { 1e-5 }, |rng, data| {
        let (images, stride, padding) = (1 + rng.below(2), 1 + rng.below(2), rng.below(window));
        let x = noise(data, &[images, inputs, side, side], dtype);
        let scale = noise(data, &[[1, images][rng.below(2)], inputs, 1, 1], dtype);
        let weight = noise(data, &[outputs, inputs / groups, window, window], dtype) * 0.25;
        let options = Conv::default().stride(stride).padding(padding).groups(groups);
        vec![scope!(<x, scale> { escape!(work(seed as usize % 2, x, scale).conv2d(&weight, options)) })]
    })
}

#[test]
fn work_on_images_joins_their_convolution() {
    let trial = Trial::of("input_work", DeviceOptions::default());
    let (depthwise, pointwise, padded_product) =
        ([12, 12, 12, 3, 16], [70, 40, 1, 1, 13], [66, 40, 1, 3, 11]);
    for sizes in [depthwise, pointwise, padded_product, [6, 6, 3, 5, 11]] {
        for seed in 0..4 {
            assert!(layer_after_work(&trial, seed, sizes, DType::F32), "{sizes:?}");
        }
    }
    // Groups of 16 channels are staged.
    assert!(trial.compare(0, 1e-5, |_, data| {
        let [x, scale, weight] = [[2, 32, 33, 32], [2, 32, 1, 1], [32, 16, 3, 3]].map(|it| noise(data, &it, DType::F32));
        vec![scope!(<x, scale> { escape!(work(1, x, scale).conv2d(&weight, Conv::default().padding(1).groups(2))) })]
    }));
}

#[test]
fn work_joins_a_convolution_on_matrix_units() {
    if with_matrix_units().is_some() {
        let trial = Trial::of(
            "input_work",
            DeviceOptions::default().portable(false).force_matrix_units(true),
        );
        for (seed, inputs) in [(1, 3), (3, 20), (2, 40), (5, 4)] {
            assert!(layer_after_work(&trial, seed, [inputs, 16, 1, 3, 12], DType::F16));
        }
        assert!(layer_after_work(&trial, 7, [72, 40, 1, 1, 12], DType::F16));
    }
}

#[test]
fn work_on_a_matrix_joins_its_product() {
    let trial = Trial::of("input_work", DeviceOptions::default());
    for seed in 0..6 {
        assert!(trial.compare(seed, 1e-5, |rng, data| {
            let (batch, rows, k) = (1 + rng.below(3), 17 + rng.below(60), 65 + rng.below(30));
            let (x, scale) = (
                noise(data, &[batch, rows, k], DType::F32),
                noise(data, &[batch, 1, k], DType::F32),
            );
            let (weight, kind) = (noise(data, &[batch, k, 70], DType::F32), rng.below(2));
            vec![scope!(<x, scale> { escape!(work(kind, x, scale).matmul(&weight)) })]
        }));
    }
}

/// Their plans have one structure and the same sizes.
#[test]
fn layers_that_differ_only_in_their_input_work_keep_their_own() {
    crate::support::alone(|| {
        let (x, weight) = (torch::full([1, 4, 8, 8], -2.0f32), torch::ones([4, 4, 1, 1]));
        let (rows, matrix) = (torch::full([32, 4], -2.0f32), torch::ones([4, 4]));
        let works: [for<'s> fn(Temp<'s>) -> Temp<'s>; 2] = [|x| x.abs(), |x| x.relu()];
        for (work, sum) in works.into_iter().zip([8.0, 0.0]) {
            assert_eq!(
                scope!(<x> { escape!(work(x).conv2d(&weight, Conv::default())) })
                    .max()
                    .item::<f32>(),
                sum
            );
            assert_eq!(
                scope!(<rows> { escape!(work(rows).matmul(&matrix)) }).max().item::<f32>(),
                sum
            );
        }
    });
}

#[test]
fn work_after_a_cat_or_a_norm_joins_too_and_an_epilogue_stays() {
    let trial = Trial::of("input_work", DeviceOptions::default().portable(false));
    let fires = |side: usize, before: for<'s> fn(Temp<'s>, Temp<'s>) -> Temp<'s>| {
        trial.compare(1, 1e-4, |_, data| {
            let (x, scale) = (noise(data, &[1, 2, side, side], DType::F32), noise(data, &[1, 2, 1, 1], DType::F32));
            let weight = noise(data, &[2, 1, 1, 1], DType::F32);
            vec![scope!(<x, scale> { escape!(before(x, scale).conv2d(&weight, Conv::default().groups(2))) })]
        })
    };
    assert!(fires(200, |x, scale| x
        .group_norm(2, scale.reshape([2]), scale.reshape([2]), 1e-5)
        .relu()));
    assert!(fires(20, |x, _| x / x.abs().max_dim(3, true).max_dim(2, true)));
    assert!(!fires(20, |x, scale| x.cumsum(3) * scale));
}

#[test]
fn images_between_convolutions_have_their_channels_last() {
    if with_matrix_units().is_none() {
        return;
    }
    let trial = Trial::of(
        "channels_last",
        DeviceOptions::default().portable(false).force_matrix_units(true),
    );
    let fires = |seed, escapes_inside: bool| {
        trial.compare(seed, 4e-3, |rng, data| {
            let (images, wide, size) =
                (1 + rng.below(2), 16 + 8 * rng.below(2), [7 + rng.below(4), 9 + rng.below(9)]);
            let (first, stride) = (1 + 2 * (seed as usize % 2), 1 + rng.below(2));
            let x = noise(data, &[images, 66, size[0], size[1]], DType::F16);
            let [w1, w2, w3] = [[wide, 66, first, first], [wide, wide, 3, 3], [9, wide, 3, 3]]
                .map(|it| noise(data, &it, DType::F16) * 0.125);
            let bias = noise(data, &[wide, 1, 1], DType::F16);
            let [result, inside] = scope!(<x, bias> {
                let hidden = (x.conv2d(&w1, Conv::default().padding(first / 2)) + bias).silu();
                let sum = hidden + hidden.conv2d(&w2, Conv::default().padding(1));
                let result = sum.conv2d(&w3, Conv::default().padding(1).stride(stride));
                escape!([result, if escapes_inside { sum } else { result }])
            });
            vec![result, inside]
        })
    };
    (0..4).for_each(|seed| assert!(fires(seed, false)));
    assert!(!fires(0, true));
}

#[test]
fn taps_that_see_only_padding_are_dropped() {
    let trial = Trial::of("unseen_taps", DeviceOptions::default());
    let fired = (0..24).filter(|&seed| {
        trial.compare(seed, 1e-5, |rng, data| {
            let [size, window, dilation, stride] =
                [4, 4, 5, 3].map(|most| [(); 2].map(|()| 1 + rng.below(most)));
            let reach = [0, 1].map(|axis| dilation[axis] * (window[axis] - 1));
            let before = reach.map(|it| rng.below(it + 2));
            let after = [0, 1].map(|axis| reach[axis].saturating_sub(before[axis]) + rng.below(2));
            let options =
                Conv::default().stride(stride).dilation(dilation).uneven_padding(before, after);
            let weight = noise(data, &[3, 2, window[0], window[1]], DType::F32);
            vec![noise(data, &[1, 2, size[0], size[1]], DType::F32).conv2d(&weight, options)]
        })
    });
    assert!((8..24).contains(&fired.count()));
}
