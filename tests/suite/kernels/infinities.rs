//! An infinity reaches the results that it belongs to, with its sign, and no others.
//!
//! Kernels fill their tiles with repeated elements and with weights of 0, and 0 times an infinity is NaN.

use torch::Recurrence;
use torch::prelude::*;

use super::blocks::large_weight;
use super::matrix_units::convolved;
use crate::reference::Dense;
use crate::support::{Rng, alone, assert_within, on_both_paths, on_matrix_units};

const INF: f64 = f64::INFINITY;

fn halves(dense: &Dense) -> Tensor {
    dense.upload().to_dtype(DType::F16)
}

#[test]
fn one_pixel_under_a_stride_of_two_reaches_one_output() {
    let mut x = Dense::from_fn(&[1, 1, 9, 9], |_| 1.0);
    x.data[3 * 9 + 3] = INF;
    let mut expected = [9.0; 16];
    expected[5] = INF;
    on_matrix_units(|| {
        let weight = torch::ones([1, 1, 3, 3]).to_dtype(DType::F16);
        assert_eq!(halves(&x).conv2d(weight, Conv::default().stride(2)).to_vec::<f64>(), expected);
    });
}

#[test]
fn pixels_in_any_channel_and_phase() {
    let (one, two) = ([1; 2], [2; 2]);
    for (image, window, stride) in [
        ([2, 3, 9, 10], [5, 3, 3], one),
        ([2, 7, 12, 21], [18, 3, 3], two),
        ([1, 3, 14, 14], [4, 5, 4], two),
        ([1, 9, 6, 20], [4, 2, 3], [1, 2]),
    ] {
        let mut rng = Rng::new(1);
        let mut x = Dense::random(&image, &mut rng);
        // The last channel is the one that fills a chunk.
        let (last, plane) = (x.data.len() - 1, image[2] * image[3]);
        x.data[last - rng.below(plane)] = INF;
        for spike in [-INF, INF, f64::NAN] {
            x.data[rng.below(last)] = spike;
        }
        let weight = Dense::random(&[window[0], image[1], window[1], window[2]], &mut rng);
        let expected = convolved(&x, &weight, [stride, one, one, one]);
        let check = || {
            let y = halves(&x).conv2d(halves(&weight), Conv::default().stride(stride).padding(1));
            assert_within(&format!("{image:?} with {window:?}"), &y.to_vec(), &expected.data, 2e-3);
        };
        on_matrix_units(check);
        alone(check);
    }
}

#[test]
fn pixels_in_either_part_of_a_convolutions_input() {
    let mut rng = Rng::new(2);
    let [mut x, weight] = [[1, 8, 8, 12], [3, 8, 3, 3]].map(|it| Dense::random(&it, &mut rng));
    (x.data[4 * 96 + 13], x.data[7 * 96 + 69]) = (INF, -INF);
    let expected = convolved(&x, &weight, [[2; 2], [1; 2], [1; 2], [1; 2]]);
    on_matrix_units(|| {
        let [first, second, weight] = [&x.narrow(1, 0, 5), &x.narrow(1, 5, 3), &weight].map(halves);
        let y = scope!(<first, second> {
            escape!(torch::cat(&[first, second], 1).conv2d(&weight, Conv::default().stride(2).padding(1)))
        });
        assert_within("two parts", &y.to_vec(), &expected.data, 2e-3);
    });
}

/// No length here is a whole number of rounds, so the last cell is fetched more than once.
#[test]
fn an_element_of_a_row_times_a_large_weight() {
    let mut rng = Rng::new(3);
    for (m, k, bits) in [(1, 288, 4), (1, 288, 8), (4, 160, 4), (4, 160, 8), (3, 1056, 4)] {
        let (values, weight) = large_weight([65_536 / k + 1, k], bits, 32, &mut rng);
        let mut x = Dense::random(&[m, k], &mut rng);
        x.data[m * k - 2] = -INF;
        x.data[rng.below(k - 8)] = INF;
        let expected = x.matmul(&values.transpose(0, 1)).data;
        let what = format!("{m}x{k} with {bits} bits");
        on_both_paths(|| {
            let (x, weight) = (x.upload(), weight());
            // With one row, the kernel computes it in a prologue.
            let y = scope!(<x> { escape!((x * 1).linear(&weight)) });
            assert_within(&what, &y.to_vec(), &expected, 1e-3);
            assert_within(&what, &x.linear(values.upload()).to_vec(), &expected, 1e-3);
        });
        on_matrix_units(|| {
            assert_within(&what, &halves(&x).linear(weight()).to_vec(), &expected, 2e-2);
        });
    }
}

#[test]
fn a_recurrent_weight_saturates_its_own_unit() {
    for hidden in [6, 8] {
        let mut within = Dense::from_fn(&[hidden, hidden], |_| 0.0);
        within.data[hidden - 1] = -INF;
        let expected: Vec<_> = (0..hidden).map(|unit| if unit == 0 { -1.0 } else { 0.0 }).collect();
        on_both_paths(|| {
            let within = within.upload();
            let last = scope!(<within> {
                let layer = Recurrence::new(torch::zeros([hidden, 1]), within);
                escape!(torch::ones([1, 1, 1]).rnn_tanh(layer, torch::ones([1, hidden])).1)
            });
            assert_within("the state", &last.to_vec(), &expected, 1e-6);
        });
    }
}
