//! Reductions over all pairs of short vectors, which must not store the pairs.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, assert_within, on_both_paths};

fn attractions(points: Temp) -> Temp {
    let apart = points.unsqueeze(0) - points.unsqueeze(1);
    (apart * (apart.square().sum_dim(2, true) + 0.25).pow(-1.5)).sum_dim(1, false)
}

fn nearest<'s>(points: Temp<'s>, centres: Temp<'s>) -> Temp<'s> {
    (points.unsqueeze(1) - centres).square().sum_dim(-1, false).argmin(1, false)
}

#[test]
fn they_agree_with_their_definitions() {
    for (count, size) in [(151, 3), (184, 2)] {
        let points = Dense::random(&[count, size], &mut Rng::new(7));
        let centres = Dense::random(&[200, size], &mut Rng::new(8));
        let rows = points.reshape(&[count, 1, size]);
        let apart = points.zip(&rows, |a, b| a - b);
        let strengths = apart.map(|it| it * it).sum(2).map(|it| (it + 0.25).powf(-1.5));
        let forces = apart.zip(&strengths, |a, b| a * b).sum(1);
        let distances = rows.zip(&centres, |a, b| (a - b).powi(2)).sum(2).data;
        let least = |row: &[f64]| (0..200).min_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap();
        let widest = rows.zip(&centres, |a, b| (a - b).abs()).reduce(2, f64::max);
        on_both_paths(|| {
            let (points, centres) = (points.upload(), centres.upload());
            let [pulls, picks, reach] = scope!(<points, centres> {
                let reach = (points.to_dtype(DType::F16).unsqueeze(1) - centres.to_dtype(DType::F16)).abs().max_dim(2, false);
                escape!([attractions(points), nearest(points, centres), reach])
            });
            assert_within("forces", &pulls.to_vec(), &forces.data, 1e-4);
            assert!(picks.to_vec::<usize>().into_iter().eq(distances.chunks(200).map(least)));
            assert_eq!(reach.to_vec::<f64>(), widest.data);
        });
    }
}

#[test]
fn no_pair_is_stored() {
    // There, all the pairs would take several bindings.
    crate::support::open(torch::DeviceOptions::default().fusion(true).portable(true)).with(|| {
        let points = torch::zeros([8192, 3]);
        for dry in [
            torch::dry_run(|| scope!(<points> { escape!(attractions(points)) })),
            torch::dry_run(
                || scope!(<points> { escape!(nearest(points, points.narrow(0, 0, 500))) }),
            ),
        ] {
            assert!(dry.arena_bytes() < 1 << 20, "{}", dry.describe());
        }
    });
}

#[test]
fn gradients_pass_through_them_and_stop_where_they_are_cut() {
    let points = Param::new(torch::rand([160, 3]));
    scope!(<points> {
        let squares = (points.unsqueeze(0) - points.unsqueeze(1)).square();
        assert!(!squares.detach().sum_dim(2, false).requires_grad());
        squares.sum_dim(2, false).sum().backward();
    });
    let points_less_mean = points.tensor() - points.tensor().mean_dim(0, true);
    assert_within(
        "slopes",
        &points.grad().unwrap().to_vec(),
        &(points_less_mean * 640).to_vec(),
        1e-3,
    );
}
