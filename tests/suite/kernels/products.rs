//! Matrix products: tiles, splits, few rows, and vectors that the product computes itself.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, counted, has_matrix_units, on_both_paths};

/// A view with the values of `dense`, whose last two axes are stored the other way round if asked.
pub(super) fn stored<'s>(scope: torch::Scope<'s>, dense: &Dense, transposed: bool) -> Temp<'s> {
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
fn few_rows_by_a_large_weight() {
    for (m, k, n, dtype) in
        [(2, 2056, 35, DType::F16), (5, 1024, 70, DType::F32), (16, 8, 8200, DType::F16)]
    {
        let mut rng = Rng::new(12);
        let [x, weight, bias] = [&[m, k][..], &[n, k], &[n]].map(|it| Dense::random(it, &mut rng));
        let expected = x.map(|it| -it).matmul(&weight.transpose(0, 1)).zip(&bias, |a, b| a + b);
        on_both_paths(|| {
            let [x, weight, bias] = [&x, &weight, &bias].map(|it| it.upload().to_dtype(dtype));
            let actual = scope!(<x> { escape!((-x).linear(&weight) + &bias) });
            let error = if dtype == DType::F16 { 2e-3 } else { 5e-5 };
            crate::support::assert_within(
                &format!("{m}x{k}x{n}"),
                &actual.to_vec(),
                &expected.data,
                error,
            );
        });
    }
}

#[test]
fn small_tiles() {
    check_matmul(&[36, 20], &[20, 44], EVERY_ORDER);
    check_matmul(&[2, 17, 35], &[2, 35, 67], EVERY_ORDER);
}

#[test]
fn larger_tiles() {
    check_matmul(&[16, 260, 64], &[16, 64, 264], &EVERY_ORDER[1..3]);
    check_matmul(&[515, 259], &[259, 517], &EVERY_ORDER[..1]);
}

#[test]
fn large_odd_matrices_are_realigned_and_keep_their_gradients() {
    let mut rng = Rng::new(4);
    let (a, b) = (Dense::random(&[513, 515], &mut rng), Dense::random(&[514, 515], &mut rng));
    alone(|| {
        let (left, right) = (Param::new(a.upload()), b.transpose(0, 1).upload());
        let product = scope!(<right> {
            let product = lift!(left).matmul(right);
            product.sum().backward();
            escape!(product.detach())
        });
        a.matmul(&b.transpose(0, 1)).assert_matches("the product", &product, 1e-4);
        b.sum(0).expand(&a.shape).assert_matches("the gradient", &left.grad().unwrap(), 1e-4);
    });
}

#[test]
fn what_follows_a_row_of_a_view_reaches_no_result() {
    for (m, k, n) in [(1, 7, 5), (3, 9, 6), (21, 33, 19)] {
        let mut rng = Rng::new(6);
        let (a, b) = (Dense::random(&[m, k], &mut rng), Dense::random(&[k, n], &mut rng));
        on_both_paths(|| {
            let wide = |dense: &Dense| dense.upload().pad(&[0, 40 - dense.shape[1]], f32::NAN);
            let (left, right, turned) = (wide(&a), wide(&b), wide(&b.transpose(0, 1)));
            let products = scope!(<left, right, turned> {
                let left = left.narrow(1, 0, k);
                escape!([left.matmul(right.narrow(1, 0, n)), left.linear(turned.narrow(1, 0, k))])
            });
            products
                .iter()
                .for_each(|product| a.matmul(&b).assert_matches("a view", product, 1e-5));
        });
    }
}

#[test]
fn a_long_sum_is_split() {
    check_matmul(&[20, 8192], &[8192, 24], &EVERY_ORDER[..2]);
    check_matmul(&[2, 19, 4099], &[2, 4099, 21], &EVERY_ORDER[3..]);
    alone(|| {
        let x = torch::ones([20, 8192]);
        assert_eq!(counted(|| drop(x.linear(&x))).dispatches, 2);
    });
}

#[test]
fn products_of_halves_sum_in_f32() {
    alone(|| {
        let x = torch::ones([260, 1024]).to_dtype(DType::F16);
        let plan = torch::dry_run(|| scope!(<x> { escape!(x.linear(x)) })).describe();
        assert_eq!(plan.contains("subgroups"), has_matrix_units("products of halves"), "{plan}");
    });
    let mut rng = Rng::new(11);
    for [m, k, n] in
        [[33, 50, 47], [260, 1024, 264], [515, 259, 517], [24, 8192, 20], [3, 768, 100]]
    {
        let (a, b) = (Dense::random(&[m, k], &mut rng), Dense::random(&[k, n], &mut rng));
        let expected = a.matmul(&b).map(|x| x.max(0.0));
        alone(|| {
            let orders = if torch::Device::current().unwrap().is_software() {
                &EVERY_ORDER[1..2]
            } else {
                EVERY_ORDER
            };
            for &(a_transposed, b_transposed) in orders {
                let one = torch::scalar(1.0);
                let product = scope!(<one> {
                    let half = |dense, transposed| match stored(one.scope(), dense, transposed) {
                        view if transposed => view.t().to_dtype(DType::F16).t(),
                        view => view.to_dtype(DType::F16),
                    };
                    escape!(half(&a, a_transposed).matmul(half(&b, b_transposed)).relu())
                });
                expected.assert_matches(&format!("{m}×{k}×{n}"), &product, 1e-3);
            }
        });
    }
}

#[test]
fn a_product_computes_its_own_vector() {
    for width in [8, 768, 1000] {
        let mut rng = Rng::new(5);
        let [x, gain, weight] =
            [&[1, width][..], &[width], &[width, 37]].map(|shape| Dense::random(shape, &mut rng));
        let centred = x.zip(&x.sum(1), |x, sum| x - sum / width as f64);
        let variance = centred.map(|x| x * x / width as f64).sum(1);
        let normal = centred.zip(&variance, |x, variance| x / (variance + 1e-5).sqrt());
        let expected = normal.zip(&gain, |x, gain| x * gain + gain).matmul(&weight);
        let run = || {
            let [x, gain, weight] = [&x, &gain, &weight].map(Dense::upload);
            let work = counted(|| {
                let y = scope!(<x> { escape!(x.layer_norm(&gain, &gain, 1e-5).matmul(&weight)) });
                expected.assert_matches(&format!("a width of {width}"), &y, 1e-4);
            });
            work.dispatches
        };
        on_both_paths(|| _ = run());
        assert_eq!(alone(run), 1);
    }
}

#[test]
fn a_product_writes_ranges_of_its_result_into_caches() {
    let mut rng = Rng::new(12);
    let [x, weight, old] =
        [&[1, 24][..], &[24, 30], &[2, 4, 5]].map(|shape| Dense::random(shape, &mut rng));
    let parts = x.matmul(&weight).reshape(&[3, 2, 1, 5]);
    let part = |at: usize| parts.narrow(0, at, 1).reshape(&[2, 1, 5]);
    let run = |dtype| {
        let [x, weight, mut keys, mut values] =
            [&x, &weight, &old, &old].map(|dense| dense.upload().to_dtype(dtype));
        let work = counted(|| {
            for position in [1, 3] {
                scope!(<x> {
                    let parts = x.matmul(&weight).reshape([3, 2, 1, 5]);
                    keys.assign_at(1, position, parts.select(0, 1));
                    values.assign_at(1, position, parts.select(0, 2));
                });
            }
        });
        for (cache, new) in [(&keys, part(1)), (&values, part(2))] {
            old.put(1, 1, &new).put(1, 3, &new).assert_matches("a cache", cache, 1e-3);
        }
        work.dispatches
    };
    for dtype in [DType::F32, DType::F16] {
        on_both_paths(|| _ = run(dtype));
        assert_eq!(alone(|| run(dtype)), 2);
    }
}

#[test]
fn small_products_of_one_input_share_a_dispatch() {
    for (rows, dtype) in [(1, DType::F32), (3, DType::F16), (40, DType::F32), (40, DType::F16)] {
        let mut rng = Rng::new(15);
        let x = Dense::random(&[rows, 256], &mut rng);
        let weights = [260, 33, 8].map(|outputs| Dense::random(&[outputs, 256], &mut rng));
        let [a, b, c] = weights.each_ref().map(|weight| x.matmul(&weight.transpose(0, 1)));
        let (rectified, doubled) = (b.map(|it| it.max(0.0)), c.map(|it| 2.0 * it));
        let check = || {
            let [x, first, second, third] =
                [&x, &weights[0], &weights[1], &weights[2]].map(|it| it.upload().to_dtype(dtype));
            let mut results = None;
            let work = counted(|| {
                results = Some(
                    scope!(<x> { escape!([x.linear(&first), x.linear(&second).relu(), x.linear(&third) * 2]) }),
                );
            });
            for (actual, expected) in results.unwrap().iter().zip([&a, &rectified, &doubled]) {
                crate::support::assert_within(
                    &format!("{rows} rows"),
                    &actual.to_vec(),
                    &expected.data,
                    1e-3,
                );
            }
            work.dispatches
        };
        on_both_paths(|| _ = check());
        // Three tiles may need more workgroup memory than a device has, and FXC gets no long code.
        let is_sure = rows <= 16
            && torch::Device::current()
                .unwrap()
                .fast_paths()
                .contains(&torch::FastPath::UnrolledLoops);
        assert!(alone(check) <= if is_sure { 1 } else { 3 });
    }
}

#[test]
fn a_product_that_needs_another_does_not_share_its_dispatch() {
    let x = Dense::random(&[4, 4], &mut Rng::new(16));
    let expected = x.matmul(&x.matmul(&x).transpose(0, 1));
    on_both_paths(|| {
        let x = x.upload();
        expected.assert_matches("in turn", &scope!(<x> { escape!(x.linear(x.matmul(x))) }), 1e-5);
    });
}
