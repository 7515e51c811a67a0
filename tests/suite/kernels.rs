//! Each kernel variant against the interpreter, at the sizes where its edges are.

use torch::DType;
use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, on_both_paths};

/// A view with the values of `dense`, whose last two axes are stored the other way round if asked.
fn stored<'s>(scope: torch::Scope<'s>, dense: &Dense, transposed: bool) -> Temp<'s> {
    let rank = dense.shape.len();
    match transposed {
        true => scope.lift(dense.transpose(rank - 2, rank - 1).upload()).transpose(-2, -1),
        false => scope.lift(dense.upload()),
    }
}

fn check_matmul(a: &[usize], b: &[usize], orders: &[(bool, bool)]) {
    let mut rng = Rng::new(7);
    let (a, b, bias) = (
        Dense::random(a, &mut rng),
        Dense::random(b, &mut rng),
        Dense::random(&b[b.len() - 1..], &mut rng),
    );
    let expected = a.matmul(&b).zip(&bias, |x, bias| (x + bias).max(-1.0));
    on_both_paths(|| {
        for &(a_transposed, b_transposed) in orders {
            let bias = bias.upload();
            let product = scope!(<bias> {
                let product = stored(bias.scope(), &a, a_transposed).matmul(stored(bias.scope(), &b, b_transposed));
                escape!((product + bias).maximum(-1.0))
            });
            expected.assert_matches(
                &format!(
                    "{:?} × {:?}, transposed {a_transposed} and {b_transposed}",
                    a.shape, b.shape
                ),
                &product,
                1e-4,
            );
        }
    });
}

const EVERY_ORDER: &[(bool, bool)] = &[(false, false), (false, true), (true, false), (true, true)];

#[test]
fn matrix_vector_products() {
    check_matmul(&[1, 768], &[768, 36], &EVERY_ORDER[..2]);
    check_matmul(&[1, 1], &[1, 1], &EVERY_ORDER[..1]);
    check_matmul(&[7, 4101], &[4101, 5], EVERY_ORDER);
    check_matmul(&[3, 1, 16, 8], &[2, 8, 12], EVERY_ORDER);
    check_matmul(&[2, 301, 33], &[2, 33, 1], EVERY_ORDER);
}

#[test]
fn small_tiles() {
    check_matmul(&[36, 20], &[20, 44], EVERY_ORDER);
    check_matmul(&[2, 17, 35], &[2, 35, 67], EVERY_ORDER);
}

#[test]
fn medium_tiles() {
    check_matmul(&[30, 68, 20], &[30, 20, 72], &EVERY_ORDER[1..3]);
    check_matmul(&[30, 65, 37], &[30, 37, 67], &EVERY_ORDER[..1]);
}

#[test]
fn large_tiles() {
    check_matmul(&[32, 132, 36], &[32, 36, 136], &EVERY_ORDER[..2]);
    check_matmul(&[32, 129, 19], &[32, 19, 131], &EVERY_ORDER[2..3]);
}

#[test]
fn reductions_over_each_axis() {
    let shapes: [&[usize]; 9] = [
        &[3],
        &[70_001],
        &[3, 1025],
        &[17, 4096],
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
    let expected: Vec<_> = values.iter().map(|&value| torch::f16::from_f32(value)).collect();
    on_both_paths(|| {
        assert_eq!(
            torch::tensor(&values, [values.len()]).to_dtype(DType::F16).to_vec::<torch::f16>(),
            expected
        )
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
