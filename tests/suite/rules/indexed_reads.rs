//! `indexed_reads`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::convolutions::padded;
use super::{Trial, noise};
use crate::support::{Rng, alone, counted};

#[test]
fn stencils_and_reductions_index_through_any_padding() {
    let trial = Trial::of("indexed_reads", DeviceOptions::default());
    for seed in 0..20 {
        let program = |rng: &mut Rng, data: &mut Rng| {
            let ([height, width], dtype) =
                ([0; 2].map(|_| 4 + rng.below(9)), *rng.pick(&[DType::F32, DType::F16]));
            let (x, padding) =
                (noise(data, &[2, width, height], dtype), [0; 4].map(|_| rng.below(3)));
            let (padding, readers) =
                ([padding[0] + 1, padding[1], padding[2], padding[3]], 1 + rng.below(4));
            vec![scope!(<x> {
                let x = x.transpose(1, 2);
                let all = if seed % 5 == 4 { x.pad(&padding, 0.5) } else { padded(x, &padding, seed % 5) };
                let mut window = || {
                    let starts = [2, 0].map(|at| rng.below(padding[at] + padding[at + 1] + 1));
                    all.narrow(1, starts[0], height).narrow(2, starts[1], width)
                };
                escape!(match seed / 5 {
                    0 => all.flatten(0, -1) * 2,
                    1 => all.max_dim(2, false),
                    _ => (0..readers).fold(x, |sum, _| sum - window()),
                })
            })]
        };
        assert!(trial.compare(seed, 0.0, program), "seed {seed}");
    }
}

#[test]
fn elementwise_work_indexes_through_a_cat_of_stored_parts() {
    let trial = Trial::of("indexed_reads", DeviceOptions::default());
    for seed in 0..9 {
        let program = |rng: &mut Rng, data: &mut Rng| {
            let (axis, mut shape) = (seed as usize % 3, [3, 4, 5]);
            let part = |_| {
                shape[axis] = 3 + rng.below(4);
                noise(data, &shape, DType::F32)
            };
            let parts: Vec<_> = (0..2 + seed / 3).map(part).collect();
            vec![scope!({
                let all = torch::cat(
                    &parts.iter().map(|it| lift!(it).flip((axis + 1) % 3)).collect::<Vec<_>>(),
                    axis,
                );
                escape!(all.narrow(axis, 1, all.size(axis) - 2).transpose(0, 2).relu())
            })]
        };
        assert!(trial.compare(seed, 0.0, program), "seed {seed}");
    }
}

#[test]
fn a_laplacian_is_one_dispatch_with_no_arena() {
    let heights = [1.0f32, 2.0, 4.0, 8.0, 16.0, 32.0];
    let laplacian = |x: &Tensor| {
        scope!(<x> {
            let all = x.pad(&[1; 4], 0);
            let at = |row: usize, col: usize| all.narrow(0, row, 2).narrow(1, col, 3);
            escape!(at(0, 1) + at(2, 1) + at(1, 0) + at(1, 2) - x * 4)
        })
    };
    alone(|| {
        let x = torch::tensor(&heights, [2, 3]);
        assert_eq!(counted(|| drop(laplacian(&x))).dispatches, 1);
        assert_eq!(torch::dry_run(|| laplacian(&x)).arena_bytes(), 0);
        assert_eq!(laplacian(&x).to_vec::<f32>(), [6.0, 13.0, 18.0, -15.0, -22.0, -108.0]);
    });
}
