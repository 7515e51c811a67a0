//! `parallel_convs`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::support::{Rng, alone, counted, has_matrix_units};

/// Branches of two layers each, with windows of their own, that meet in a sum or a `cat`.
fn branches(rng: &mut Rng, data: &mut Rng, dtype: DType) -> impl Fn() -> Vec<Tensor> + use<> {
    let (inputs, side) = (65 + rng.below(20), 4 * (6 + rng.below(2)) + rng.below(2));
    let x = noise(data, &[1, inputs, side, side], dtype);
    let layers = |_| {
        let (window, wide) = (1 + 2 * rng.below(2), 65 + rng.below(30));
        [[wide, inputs, window, window], [70, wide, window, window]]
            .map(|it| noise(data, &it, dtype) * 0.1)
    };
    let (weights, is_summed): (Vec<_>, _) = ((0..4).map(layers).collect(), rng.below(2) == 0);
    move || {
        vec![scope!(<x> {
            let same = |weight: &Tensor| Conv::default().padding(weight.size(2) / 2);
            let ends = weights.iter().map(|[first, second]| x.conv2d(first, same(first)).relu().conv2d(second, same(second)));
            let ends: Vec<_> = ends.collect();
            escape!(if is_summed { ends[0] + ends[1] + ends[2] * ends[3] } else { torch::cat(&ends, 1) })
        })]
    }
}

#[test]
fn branches_of_products() {
    let trial = Trial::of("parallel_convs", DeviceOptions::default().portable(false));
    let shares = trial.devices[0].fast_paths().contains(&torch::FastPath::UnrolledLoops);
    for seed in 0..3 {
        assert_eq!(
            trial.compare(seed, 1e-4, |rng, data| branches(rng, data, DType::F32)()),
            shares
        );
    }
}

#[test]
fn branches_on_matrix_units_keep_their_packed_weights() {
    if !alone(|| has_matrix_units("branches")) {
        return;
    }
    let trial = Trial::of("parallel_convs", DeviceOptions::default().portable(false));
    for seed in 0..6 {
        assert!(trial.compare(seed, 2e-2, |rng, data| branches(rng, data, DType::F16)()));
    }
    alone(|| {
        let halves = |shape: &[usize]| noise(&mut Rng::new(1), shape, DType::F16);
        let (x, weights) =
            (halves(&[1, 64, 2000]), [3, 7, 11].map(|it| Param::new(halves(&[64, 64, it]))));
        let layers = || {
            torch::no_grad(
                || scope!(<x> { escape!(weights.each_ref().map(|it| x.conv1d(it, Conv::default()))) }),
            )
        };
        assert_eq!([(); 3].map(|()| counted(|| drop(layers())).dispatches), [2, 1, 1]);
    });
}
