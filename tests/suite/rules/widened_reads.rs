//! `widened_reads`.

use torch::prelude::*;
use torch::{DeviceOptions, GridPadding};

use super::{Trial, noise};
use crate::support::Rng;

#[test]
fn every_kind_of_reader_takes_the_halves() {
    for portable in [false, true] {
        let trial = Trial::of("widened_reads", DeviceOptions::default().portable(portable));
        for seed in 0..20 {
            let program = |rng: &mut Rng, data: &mut Rng| {
                let side = *rng.pick(&[5, 8, 24, 64]);
                let (halves, floats) = (
                    noise(data, &[1, 2, side, side], DType::F16),
                    noise(data, &[1, 2, side, side], DType::F32),
                );
                let start = data.below(3);
                vec![scope!(<halves, floats> {
                    let wide = halves.to_dtype(DType::F32);
                    let result = match seed % 10 {
                        0 => halves.grid_sample(floats.permute([0, 2, 3, 1]), GridPadding::Zeros, false).to_dtype(DType::F32),
                        1 => wide.matmul(floats),
                        2 => floats.select(1, 0).narrow(1, start, 1).linear(wide.select(0, 0).select(0, 1)),
                        3 => wide.conv2d(floats.narrow(2, 0, 3).narrow(3, start, 3), Conv::default().padding(1)),
                        4 => wide.narrow(3, start, 2).sum_dim(2, false),
                        5 => wide.avg_pool2d(Window::new(2)),
                        6 => wide.upsample_bilinear2d([side + 3, 7], false),
                        7 => wide.rfft(-1),
                        8 => halves.transpose(2, 3).to_dtype(DType::F32).transpose(1, 2) * 2.0,
                        _ if seed > 10 => wide.to_dtype(DType::F16).transpose(2, 3).matmul(halves).to_dtype(DType::F32),
                        _ => torch::cat(&[wide, floats, wide.narrow(1, 1, 1)], 1),
                    };
                    escape!(result + 64.0)
                })]
            };
            assert!(trial.compare(seed, 1e-6, program), "seed {seed}");
        }
    }
}
