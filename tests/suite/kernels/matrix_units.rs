//! The kernels for matrix units, which are emulated where the adapter has none.

use torch::prelude::*;

use super::attention::Case;
use crate::reference::Dense;
use crate::support::{Rng, assert_within, counted, on_matrix_units, with_matrix_units};

fn halves(dense: &Dense) -> Tensor {
    dense.upload().to_dtype(DType::F16)
}

/// The options are the stride, the padding before and after, and the dilation.
pub(super) fn convolved(
    x: &Dense,
    weight: &Dense,
    [stride, before, after, dilation]: [[usize; 2]; 4],
) -> Dense {
    let [outputs, inputs, rows, cols] = weight.shape[..] else { panic!() };
    let side = |axis: usize| {
        let reach = dilation[axis] * (weight.shape[2 + axis] - 1);
        (x.shape[2 + axis] + before[axis] + after[axis] - reach - 1) / stride[axis] + 1
    };
    let windows = Dense::from_fn(&[x.shape[0], inputs, rows, cols, side(0), side(1)], |at| {
        let [y, x_at] = [0, 1].map(|axis| {
            (at[4 + axis] * stride[axis] + at[2 + axis] * dilation[axis]).wrapping_sub(before[axis])
        });
        if y < x.shape[2] && x_at < x.shape[3] { x.get(&[at[0], at[1], y, x_at]) } else { 0.0 }
    });
    let taps = inputs * rows * cols;
    let product = weight.reshape(&[outputs, taps]).matmul(&windows.reshape(&[
        x.shape[0],
        taps,
        side(0) * side(1),
    ]));
    product.reshape(&[x.shape[0], outputs, side(0), side(1)])
}

#[test]
fn convolutions() {
    let (one, two, none) = ([1; 2], [2; 2], [0; 2]);
    for (image, window, options) in [
        ([3, 19, 7, 7], [20, 3, 3], [one, one, one, one]),
        ([1, 5, 9, 140], [3, 3, 2], [one, [2, 0], [0, 1], [2, 1]]),
        ([2, 3, 21, 24], [33, 7, 7], [two, [3; 2], [3; 2], one]),
        ([2, 9, 9, 14], [16, 3, 3], [two, none, one, one]),
        ([1, 35, 9, 31], [70, 3, 3], [two, one, one, one]),
        ([1, 3, 10, 22], [18, 9, 9], [one, [4; 2], [4; 2], one]),
        ([1, 6, 7, 12], [3, 6, 5], [one, [3, 0], [2, 4], one]),
        ([2, 10, 1, 75], [5, 1, 4], [[1, 2], [0, 2], [0, 5], one]),
    ] {
        let mut rng = Rng::new(4);
        let x = Dense::random(&image, &mut rng);
        let weight = Dense::random(&[window[0], image[1], window[1], window[2]], &mut rng);
        let product = convolved(&x, &weight, options);
        let bias = Dense::random(&[window[0], 1, 1], &mut rng);
        let expected = product.zip(&bias, |sum, bias| (sum + bias).max(0.0));
        let [stride, before, after, dilation] = options;
        let conv = Conv::default().stride(stride).uneven_padding(before, after).dilation(dilation);
        on_matrix_units(|| {
            let (x, weight, bias) = (halves(&x.transpose(1, 3)), halves(&weight), halves(&bias));
            let layer = || scope!(<x> { escape!((x.transpose(1, 3).conv2d(&weight, conv) + &bias).relu()) });
            assert_eq!(counted(|| drop(layer())).dispatches, 2);
            assert_within(&format!("{image:?}, {conv:?}"), &layer().to_vec(), &expected.data, 2e-3);
        });
    }
}

#[test]
fn convolutions_drawn_at_random() {
    let Some((device, is_real)) = with_matrix_units() else { return };
    let cases = std::env::var("PROPTEST_CASES")
        .map_or(if is_real { 16 } else { 2 }, |it| it.parse().unwrap());
    for case in 0..cases {
        let mut rng = Rng::new(case);
        let mut pair =
            |least: usize, most: usize| [(); 2].map(|()| least + rng.below(most + 1 - least));
        let (stride, window, before, after) = (pair(1, 2), pair(1, 4), pair(0, 3), pair(0, 3));
        let (dilation, [images, wide], channels, sides) =
            (pair(1, 2), pair(1, 3), pair(1, 35), pair(7, 14));
        let dilation = [0, 1].map(|axis| if stride[axis] == 1 { dilation[axis] } else { 1 });
        let x = Dense::random(&[images, channels[0], sides[0], sides[1] * wide * wide], &mut rng);
        let weight = Dense::random(&[channels[1], channels[0], window[0], window[1]], &mut rng);
        let expected = convolved(&x, &weight, [stride, before, after, dilation]);
        let conv = Conv::default().stride(stride).uneven_padding(before, after).dilation(dilation);
        let actual = device.with(|| halves(&x).conv2d(halves(&weight), conv).to_vec());
        assert_within(
            &format!("{:?} with {:?}, {conv:?}", x.shape, weight.shape),
            &actual,
            &expected.data,
            1e-3,
        );
    }
}

#[test]
fn a_tall_window_with_few_outputs_is_summed_by_rows() {
    let mut rng = Rng::new(6);
    let [x, weight] = [[2, 16, 7, 12], [3, 16, 5, 2]].map(|it| Dense::random(&it, &mut rng));
    let expected = convolved(&x, &weight, [[1; 2], [2, 1], [1, 0], [1; 2]]);
    on_matrix_units(|| {
        let (x, weight) = (halves(&x), halves(&weight));
        let layer = || x.conv2d(&weight, Conv::default().uneven_padding([2, 1], [1, 0]));
        let plan = torch::dry_run(layer).describe();
        assert!(plan.contains(&format!("Conv f16[{}]", 2 * 15 * 10 * 12)), "{plan}");
        assert_within("by rows", &layer().to_vec(), &expected.data, 2e-3);
    });
}

#[test]
fn a_convolution_of_two_parts() {
    let mut rng = Rng::new(5);
    let [small, large, weight] =
        [[2, 19, 3, 10], [2, 6, 6, 20], [7, 25, 3, 3]].map(|it| Dense::random(&it, &mut rng));
    let both = Dense::from_fn(&[2, 25, 6, 20], |at| match at[1].checked_sub(19) {
        None => small.get(&[at[0], at[1], at[2] / 2, at[3] / 2]),
        Some(channel) => large.get(&[at[0], channel, at[2], at[3]]),
    });
    let expected = convolved(&both, &weight, [[1; 2]; 4]);
    on_matrix_units(|| {
        let [small, large, weight] = [&small, &large, &weight].map(halves);
        let actual = scope!(<small, large> {
            let both = torch::cat(&[small.upsample_nearest2d([6, 20]), large], 1);
            escape!(both.conv2d(&weight, Conv::default().padding(1)))
        });
        assert_within("two parts", &actual.to_vec(), &expected.data, 1e-3);
    });
}

#[test]
fn a_transposed_convolution_stores_its_phases_in_their_places() {
    let mut rng = Rng::new(6);
    let [x, weight] = [[2, 18, 5, 9], [18, 5, 4, 4]].map(|it| Dense::random(&it, &mut rng));
    let stuffed = Dense::from_fn(&[2, 18, 9, 17], |at| {
        if at[2] % 2 + at[3] % 2 == 0 { x.get(&[at[0], at[1], at[2] / 2, at[3] / 2]) } else { 0.0 }
    });
    let turned =
        Dense::from_fn(&[5, 18, 4, 4], |at| weight.get(&[at[1], at[0], 3 - at[2], 3 - at[3]]));
    let expected = convolved(&stuffed, &turned, [[1; 2], [2, 1], [3, 1], [1; 2]]);
    let conv = Conv::default().stride(2).padding([1, 2]).output_padding([1, 0]);
    let check = |dispatches| {
        let (x, weight) = (halves(&x), halves(&weight));
        assert_eq!(counted(|| drop(x.conv_transpose2d(&weight, conv))).dispatches, dispatches);
        assert_within("phases", &x.conv_transpose2d(&weight, conv).to_vec(), &expected.data, 1e-3);
    };
    on_matrix_units(|| check(3));
    let direct = torch::DeviceOptions::default().fusion(true).portable(true);
    crate::support::open(direct).with(|| check(2));
}

#[test]
fn attention() {
    let many = Case { heads: [1, 1], queries: 70, keys: 100, dtype: DType::F16, ..Case::PLAIN };
    for case in [
        Case { position: Some(30), size: 32, ..many },
        Case { position: Some(20), size: 32, learns: true, ..many },
        Case {
            heads: [2, 1],
            queries: 17,
            keys: 40,
            size: 32,
            mask: Some(DType::Bool),
            learns: true,
            ..many
        },
        Case { queries: 9, size: 48, mask: Some(DType::Bool), ..many },
        Case { queries: 110, position: Some(30), window: Some(25), size: 32, learns: true, ..many },
    ] {
        on_matrix_units(case.checker());
    }
}

/// Later keys score far above the first ones for some queries, and far below them for others.
#[test]
fn attention_rescales_its_results_when_scores_rise() {
    let mut rng = Rng::new(7);
    let query = Dense::from_fn(&[2, 40, 32], |at| (at[1] % 5) as f64 - 2.0);
    let key = Dense::from_fn(&[1, 130, 32], |at| (at[1] / 20) as f64 + (at[1] % 3) as f64 / 16.0);
    let value = Dense::random(&[1, 130, 32], &mut rng);
    let scores = query.narrow(0, 0, 1).narrow(1, 0, 5).matmul(&key.transpose(1, 2));
    let mixed = scores.map(|score| score / 32f64.sqrt()).softmax(2).matmul(&value);
    let expected = Dense::from_fn(&query.shape, |at| mixed.get(&[0, at[1] % 5, at[2]]));
    on_matrix_units(|| {
        let [query, key, value] = [&query, &key, &value].map(halves);
        let attend = || query.scaled_dot_product_attention(&key, &value, Attention::default());
        assert_within("rising scores", &attend().to_vec(), &expected.data, 1e-3);
    });
}
