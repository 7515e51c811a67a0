//! `permuted_results`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::support::{Rng, alone, counted};

#[test]
fn a_transposed_layer_is_computed_transposed_unless_it_is_also_needed_as_it_is() {
    let trial = Trial::of("permuted_results", DeviceOptions::default());
    for seed in 0..8 {
        let is_kept = seed % 4 == 3;
        let program = |rng: &mut Rng, data: &mut Rng| {
            let (images, inputs, outputs) =
                (1 + rng.below(2), 8 + rng.below(30), 32 + rng.below(9));
            let [height, width] = [0; 2].map(|_| 6 + rng.below(3));
            let [x, weight, bias, skip] = [
                &[images, height, width, inputs][..],
                &[outputs, inputs],
                &[outputs],
                &[images, outputs, height, width],
            ]
            .map(|shape| noise(data, shape, DType::F32));
            scope!(<x, skip> {
                let sums = x.linear(&weight) + &bias;
                let layer = [sums, sums.relu() * &bias, sums * sums.sigmoid(), sums.relu()][seed as usize % 4];
                let result = layer.permute([0, 3, 1, 2]) + skip;
                escape!(if is_kept { vec![result, sums * 2] } else { vec![result] })
            })
        };
        assert_eq!(trial.compare(seed, 1e-5, program), !is_kept, "seed {seed}");
    }
}

#[test]
fn a_result_is_stored_in_its_permuted_places_where_runs_are_long() {
    let trial = Trial::of("permuted_results", DeviceOptions::default());
    for seed in 0..9 {
        let run = [16, 20, 6][seed as usize / 3];
        let program = |rng: &mut Rng, data: &mut Rng| {
            let (side, dtype) = (2 + rng.below(3), *rng.pick(&[DType::F32, DType::F16]));
            let [x, weight] =
                [&[side, 3, 5, run][..], &[run, run]].map(|it| noise(data, it, dtype));
            vec![scope!(<x> {
                let result = match seed % 3 {
                    0 => x.linear(&weight).relu(),
                    1 => x.rms_norm(lift!(weight).select(0, 0), 1e-3),
                    _ => x.softmax(3),
                };
                escape!(result.transpose(1, 2).reshape([side, 15 * run]))
            })]
        };
        assert_eq!(trial.compare(seed, 0.0, program), run >= 16, "seed {seed}");
    }
}

#[test]
fn a_block_that_mixes_channels_last_has_no_transposing_kernel() {
    alone(|| {
        let (x, weight) = (torch::ones([1, 6, 6, 8]), torch::ones([32, 8]));
        let skip = torch::arange(32 * 36).to_dtype(DType::F32).reshape([1, 32, 6, 6]);
        let block =
            || scope!(<x, skip> { escape!(x.linear(&weight).permute([0, 3, 1, 2]) + skip) });
        let expected: Vec<_> = (8..32 * 36 + 8).map(|it| it as f32).collect();
        assert_eq!(block().to_vec::<f32>(), expected);
        assert_eq!(counted(|| drop(block())).dispatches, 1);
    });
}
