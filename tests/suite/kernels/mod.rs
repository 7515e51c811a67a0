//! Each kernel variant against the interpreter, at the sizes where its edges are.

pub(crate) mod attention;
mod blocks;
mod chains;
mod conv;
mod decoding;
mod fft;
mod held_rows;
mod images;
mod infinities;
mod matrix_units;
mod neighbours;
mod order;
mod pairs;
mod products;
mod quantized;
mod recurrent;
mod rotary;
pub(crate) mod tuning;

use torch::DType;
use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, counted, on_both_paths, open};

#[test]
fn reductions_over_each_axis() {
    let shapes: [&[usize]; 11] = [
        &[3],
        &[70_001],
        &[3, 1025],
        &[17, 4096],
        &[19, 3585],
        &[13, 5124],
        &[2, 40_000],
        &[5000, 3],
        &[40, 7, 50],
        &[3, 3000, 9],
        &[16_400, 4],
    ];
    for shape in shapes {
        let x = Dense::random(shape, &mut Rng::new(3));
        for axis in 0..shape.len() {
            let (sum, max, softmax) = (
                x.sum(axis),
                x.reduce(axis, f64::max),
                x.softmax(axis).map(|p| p * shape[axis] as f64),
            );
            on_both_paths(|| {
                let (x, what) = (x.upload(), format!("{shape:?} over {axis}"));
                sum.assert_matches(&what, &x.sum_dim(axis, true), 1e-4);
                max.assert_matches(&what, &x.max_dim(axis, true), 0.0);
                softmax.assert_matches(
                    &what,
                    &scope!(<x> { escape!(x.softmax(axis) * shape[axis]) }),
                    1e-4,
                );
            });
        }
    }
}

/// The rows are far from zero and drift, so that their pieces have different means.
#[test]
fn a_norm_of_a_few_long_rows_stores_no_wider_copy() {
    for cols in [60_000, 60_001] {
        let mut rng = Rng::new(9);
        let x = Dense::from_fn(&[2, cols], |at| {
            40.0 + (at[1] / 5000) as f64 + (rng.unit() * 16.0).round() / 8.0
        });
        let apart = x.zip(&x.sum(1), |x, sum| x - sum / cols as f64);
        let expected = apart
            .zip(&apart.map(|it| it * it).sum(1), |it, sum| it / (sum / cols as f64 + 1e-5).sqrt());
        on_both_paths(|| {
            let (x, ones) = (x.upload().to_dtype(DType::F16), torch::ones([cols]));
            let norm = || scope!(<x, ones> { escape!((x.to_dtype(DType::F32) + 3).layer_norm(ones, ones - 1, 1e-5)) });
            expected.assert_matches(&format!("{cols} columns"), &norm(), 1e-4);
        });
        alone(|| {
            let (x, ones) = (x.upload().to_dtype(DType::F16), torch::ones([cols]));
            let norm = || scope!(<x, ones> { escape!((x.to_dtype(DType::F32) + 3).layer_norm(ones, ones, 1e-5)) });
            let plan = torch::dry_run(norm);
            assert!(plan.arena_bytes() < 16 << 10, "{}", plan.describe());
        });
    }
}

#[test]
fn a_nan_spoils_its_own_row_of_a_softmax() {
    for cols in [3, 64, 1025, 40_000] {
        let mut x = Dense::random(&[4, cols], &mut Rng::new(3));
        x.data[0] = f64::NAN;
        x.data[3 * cols - 1] = f64::NAN;
        let expected = x.softmax(1);
        assert_eq!(expected.data.iter().filter(|p| p.is_nan()).count(), 2 * cols);
        on_both_paths(|| {
            let (x, what) = (x.upload(), format!("{cols} columns"));
            expected.assert_matches(&what, &x.softmax(1), 1e-5);
            expected.map(f64::ln).assert_matches(&what, &x.log_softmax(1), 1e-4);
        });
    }
}

#[test]
fn a_vector_that_rows_share_may_be_any_view() {
    for cols in [36, 37, 5124] {
        let mut rng = Rng::new(14);
        let [x, weight, line] =
            [&[20, 8][..], &[8, cols], &[2 * cols]].map(|shape| Dense::random(shape, &mut rng));
        let product = x.matmul(&weight);
        let views = [
            line.narrow(0, 4, cols),
            line.narrow(0, 1, cols),
            line.reshape(&[cols, 2]).narrow(1, 1, 1).reshape(&[cols]),
        ];
        on_both_paths(|| {
            let [x, weight, line] = [&x, &weight, &line].map(Dense::upload);
            for (at, view) in views.iter().enumerate() {
                let (shifted, normal) = scope!(<x, line> {
                    let view = [
                        line.narrow(0, 4, cols),
                        line.narrow(0, 1, cols),
                        line.reshape([cols, 2]).select(1, 1),
                    ][at];
                    let shifted = x.matmul(&weight) + view;
                    escape!((shifted, shifted.softmax(1) * cols + view))
                });
                let (expected, what) = (product.zip(view, |x, y| x + y), format!("{at} of {cols}"));
                expected.assert_matches(&what, &shifted, 1e-4);
                let expected = expected.softmax(1).zip(view, |p, y| p * cols as f64 + y);
                expected.assert_matches(&what, &normal, 1e-4);
            }
        });
    }
}

#[test]
fn half_precision_neighbours_do_not_overwrite_each_other() {
    let x = Dense::random(&[33, 7], &mut Rng::new(5));
    let patch = Dense::random(&[33, 3], &mut Rng::new(6));
    on_both_paths(|| {
        let mut half = x.upload().to_dtype(DType::F16);
        x.transpose(0, 1).assert_matches("transpose", &half.t(), 0.0);
        x.matmul(&x.transpose(0, 1)).assert_matches("matmul", &half.matmul(half.t()), 1e-3);
        half.assign_at(1, 1, patch.upload());
        x.put(1, 1, &patch).assert_matches("assign_at", &half, 0.0);
    });
}

#[test]
fn half_precision_rounds_as_the_half_crate_does() {
    let mut rng = Rng::new(9);
    let mut values = vec![
        0.0,
        65_504.0,
        65_519.9,
        65_520.0,
        -1e9,
        2049.0,
        2051.0,
        5.96e-8,
        2.98e-8,
        3e-8,
        6.1e-5,
        f32::INFINITY,
    ];
    values.extend(
        (0..500).map(|_| (rng.unit() * 1.000_3 * 2f64.powi(rng.below(44) as i32 - 26)) as f32),
    );
    // Each tie between two halves, with the floats on both sides of it.
    for bits in 0..0x7bff {
        let [low, high] = [bits, bits + 1].map(|bits| torch::f16::from_bits(bits).to_f32());
        let tie = f32::midpoint(low, high) * if bits % 3 == 0 { -1.0 } else { 1.0 };
        values.extend([tie.next_down(), tie, tie.next_up()]);
    }
    values.extend([-0.0, -1e-9, f32::NEG_INFINITY, f32::MAX, -2e34, 5e34]);
    let expected: Vec<_> = values.iter().map(|&value| torch::f16::from_f32(value)).collect();
    on_both_paths(|| {
        let x = torch::tensor(&values, [values.len()]);
        // The second is rounded in registers alone.
        let (stored, widened) = scope!(<x> {
            let halves = x.to_dtype(DType::F16);
            escape!((halves, halves.to_dtype(DType::F32)))
        });
        let (stored, widened) = (stored.to_vec::<torch::f16>(), widened.to_vec::<f32>());
        for (at, (value, expected)) in values.iter().zip(&expected).enumerate() {
            assert_eq!((stored[at], widened[at]), (*expected, expected.to_f32()), "{value:e}");
            assert_eq!(widened[at].is_sign_negative(), value.is_sign_negative(), "{value:e}");
        }
        assert!(torch::scalar(f32::NAN).to_dtype(DType::F16).item::<torch::f16>().is_nan());
    });
}

#[test]
fn random_numbers_have_their_distributions_and_follow_the_seed() {
    crate::support::alone(|| {
        let draw = || scope!({ escape!((torch::rand([100_000]), torch::randn([100_000]))) });
        torch::manual_seed(1);
        let (first, second) = (draw(), draw());
        torch::manual_seed(1);
        assert_eq!(draw().1.to_vec::<f32>(), first.1.to_vec::<f32>());
        assert_ne!(second.1.to_vec::<f32>(), first.1.to_vec::<f32>());

        let (uniform, normal) = (first.0.to_vec::<f64>(), first.1.to_vec::<f64>());
        let moment = |values: &[f64], power| {
            values.iter().map(|x| x.powi(power)).sum::<f64>() / values.len() as f64
        };
        assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)));
        crate::support::assert_close(
            "uniform",
            &[1, 2].map(|power| moment(&uniform, power)),
            &[0.5, 1.0 / 3.0],
            0.005,
        );
        crate::support::assert_close(
            "normal",
            &[1, 2, 3, 4].map(|power| moment(&normal, power)),
            &[0.0, 1.0, 0.0, 3.0],
            0.04,
        );
    });
}

#[test]
fn the_generator_is_threefry() {
    // This seed makes the first key 0. Random123's known answer for key 0 and counter 0 is 0x6b200159.
    crate::support::alone(|| {
        torch::manual_seed(0u64.wrapping_sub(0x9e37_79b9_7f4a_7c15));
        assert_eq!(
            torch::rand([1]).item::<f64>(),
            f64::from(0x6b20_0159u32 >> 8) / f64::from(1 << 24)
        );
    });
}

#[test]
fn transposes_in_tiles() {
    for (shape, axes) in
        [(&[257, 263][..], (0, 1)), (&[3, 150, 170], (1, 2)), (&[40, 50, 33], (0, 2))]
    {
        let x = Dense::random(shape, &mut Rng::new(4));
        let expected = x.transpose(axes.0, axes.1).map(|x| x + 1.0);
        on_both_paths(|| {
            let x = x.upload();
            let turned = scope!(<x> { escape!(x.transpose(axes.0, axes.1) + 1) });
            expected.assert_matches(&format!("{shape:?}"), &turned, 0.0);
        });
    }
}

#[test]
fn independent_elementwise_work_shares_a_dispatch() {
    let inputs = [&[5][..], &[300, 7], &[1025]].map(|shape| Dense::random(shape, &mut Rng::new(2)));
    alone(|| {
        let mut tensors = inputs.each_ref().map(Dense::upload);
        let work =
            counted(|| scope!({ tensors.iter_mut().for_each(|x| x.assign(lift!(x) * 2 - 1)) }));
        assert_eq!(work.dispatches, 1);
        for (input, tensor) in inputs.iter().zip(&tensors) {
            input.map(|x| 2.0 * x - 1.0).assert_matches("an update", tensor, 0.0);
        }
    });
}

#[test]
fn work_that_shares_a_dispatch_does_not_overwrite_what_its_neighbour_reads() {
    let x = Dense::random(&[40, 40], &mut Rng::new(8));
    let square = x.matmul(&x);
    let (a, b) = (square.map(|x| x + 1.0), square.transpose(0, 1).map(|x| x * 2.0));
    on_both_paths(|| {
        let x = x.upload();
        let product = scope!(<x> {
            let flipped = x.matmul(x).flip(0);
            let square = flipped.contiguous().flip(0).contiguous();
            escape!((square.t().t() + 1).matmul(square.t() * 2))
        });
        a.matmul(&b).assert_matches("a product of two maps", &product, 1e-4);
    });
}

#[test]
fn an_optimiser_updates_several_parameters_in_a_dispatch() {
    // Reporting accesses would take one of the bindings.
    open(torch::DeviceOptions::default().fusion(true).portable(true).bounds_checks(false)).with(
        || {
            let params: Vec<_> = (1..=8).map(|size| Param::new(torch::ones([size]))).collect();
            params.iter().for_each(|param| param.set_grad(Some(torch::ones(param.shape()))));
            let mut sgd = optim::Sgd::new(&params, 0.25);
            // Each takes two of the eight bindings.
            assert_eq!(counted(|| sgd.step()).dispatches, 2);
            assert_eq!(params[7].tensor().to_vec::<f32>(), [0.75; 8]);
        },
    );
}
