//! Ops that change their method with size, and those that draw at random.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_close, on_both_paths};

#[test]
fn a_long_sort_is_stable_in_both_directions() {
    let keys = Dense::random(&[2, 5000], &mut Rng::new(1));
    alone(|| {
        for descending in [false, true] {
            let expected = keys.data.chunks(5000).flat_map(|row| {
                let mut order: Vec<i32> = (0..5000).collect();
                order.sort_by(|&a, &b| {
                    if descending {
                        row[b as usize].total_cmp(&row[a as usize])
                    } else {
                        row[a as usize].total_cmp(&row[b as usize])
                    }
                });
                order
            });
            assert!(keys.upload().argsort(1, descending).to_vec::<i32>().into_iter().eq(expected));
        }
    });
}

#[test]
fn a_long_running_sum_is_exact_in_integers() {
    let sums = torch::arange(40_000).cumsum(0).to_vec::<i64>();
    assert!(sums.into_iter().eq((0..40_000).map(|n| n * (n + 1) / 2)));
}

#[test]
fn a_large_scatter_add_loses_nothing_to_collisions() {
    on_both_paths(|| {
        let (floats, ints) = scope!({
            let index = torch::arange(30_000) % 3 * 2000;
            escape!((
                torch::zeros([5000]).scatter_add(0, index, 0.5),
                torch::full([5000], 1).scatter_add(0, index, -1)
            ))
        });
        assert!(floats.to_vec::<f32>().into_iter().eq((0..5000).map(|at| if at % 2000 == 0 {
            5000.0
        } else {
            0.0
        })));
        assert!(ints.to_vec::<i32>().into_iter().eq((0..5000).map(|at| if at % 2000 == 0 {
            -9999
        } else {
            1
        })));
    });
}

#[test]
fn a_tiled_convolution_is_a_sum_over_its_window() {
    let mut rng = Rng::new(2);
    let (x, w) = (Dense::random(&[1, 3, 9, 11], &mut rng), Dense::random(&[20, 3, 3, 3], &mut rng));
    let expected = Dense::from_fn(&[1, 20, 7, 9], |at| {
        (0..27)
            .map(|tap| {
                x.get(&[0, tap / 9, at[2] + tap / 3 % 3, at[3] + tap % 3])
                    * w.get(&[at[1], tap / 9, tap / 3 % 3, tap % 3])
            })
            .sum()
    });
    on_both_paths(|| {
        expected.assert_matches("conv2d", &x.upload().conv2d(w.upload(), Conv::default()), 1e-5)
    });
}

#[test]
fn multinomial_draws_in_proportion_and_never_a_zero_weight() {
    alone(|| {
        torch::manual_seed(3);
        let weights = torch::tensor(&[0.0, 1.0, 0.0, 3.0, 4.0, 0.0], [6]);
        let many = weights.expand([20_000, 6]);
        let pairs = many.multinomial(2, false);
        assert!(!pairs.select(1, 0).eq(pairs.select(1, 1)).any().item::<bool>());
        for draws in [
            weights.multinomial(20_000, true),
            many.multinomial(1, false).squeeze(1),
            pairs.select(1, 0),
        ] {
            let shares = (draws.one_hot(6).sum_dim(0, false) / 20_000).to_vec::<f64>();
            assert_close("shares", &shares, &[0.0, 0.125, 0.0, 0.375, 0.5, 0.0], 0.015);
            assert_eq!([shares[0], shares[2], shares[5]], [0.0; 3]);
        }
    });
}

#[test]
fn dropout_keeps_the_mean_masks_the_gradient_alike_and_differs_on_each_replay() {
    alone(|| {
        torch::manual_seed(4);
        let x = Param::new(torch::ones([20_000]));
        let run = || {
            x.set_grad(None);
            scope!(<x> {
                let dropped = x.dropout(0.25, true);
                dropped.sum().backward();
                escape!(dropped).to_vec::<f64>()
            })
        };
        let (first, second) = (run(), run());
        assert_ne!(first, second);
        assert_eq!(x.grad().unwrap().to_vec::<f64>(), second);
        let zeros = first.iter().filter(|&&x| x == 0.0).count() as f64;
        assert_close(
            "dropout",
            &[zeros / 20_000.0, first.iter().sum::<f64>() / 20_000.0],
            &[0.25, 1.0],
            0.015,
        );
        assert_eq!(
            [(0.25, false), (1.0, true)].map(|(p, training)| x
                .tensor()
                .dropout(p, training)
                .mean()
                .item::<f32>()),
            [1.0, 0.0]
        );
    });
}
