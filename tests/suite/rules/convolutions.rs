//! `conv_padding` and `conv_parts`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::support::{Rng, with_matrix_units};

/// Runs `test` with the direct kernel, and with the one for matrix units.
fn on_each_kernel(rule: &'static str, test: impl Fn(&Trial, DType, f64)) {
    test(&Trial::of(rule, DeviceOptions::default()), DType::F32, 1e-5);
    if with_matrix_units().is_some() {
        test(
            &Trial::of(rule, DeviceOptions::default().portable(false).force_matrix_units(true)),
            DType::F16,
            4e-3,
        );
    }
}

pub(super) fn padded<'s>(x: Temp<'s>, padding: &[usize], mode: u64) -> Temp<'s> {
    match mode % 4 {
        0 => x.pad(padding, 0),
        1 => x.pad_reflect(padding),
        2 => x.pad_replicate(padding),
        _ => x.pad_circular(padding),
    }
}

#[test]
fn a_convolution_reads_through_any_padding() {
    on_each_kernel("conv_padding", |trial, dtype, tolerance| {
        for seed in 0..12 {
            let program = |rng: &mut Rng, data: &mut Rng| {
                let (inputs, height, width) =
                    (1 + rng.below(5), 4 + rng.below(5), 4 + rng.below(17));
                let (padding, stride) = ([0; 4].map(|_| rng.below(3) + 1), 1 + rng.below(2));
                let (x, weight) = (
                    noise(data, &[2, inputs, height, width], dtype),
                    noise(data, &[3, inputs, 3, 3], dtype),
                );
                let options = Conv::default().stride(stride);
                vec![scope!(<x, weight> {
                    escape!(match seed / 4 {
                        0 => padded(x, &padding, seed).conv2d(weight, options),
                        1 => padded(x.select(2, 1), &padding[..2], seed).conv1d(weight.select(2, 0), options),
                        _ => padded(padded(x, &padding[..2], 0).select(0, 1), &padding, seed).conv2d(weight, options),
                    })
                })]
            };
            assert!(trial.compare(seed, tolerance, program), "seed {seed}");
        }
    });
}

#[test]
fn padding_that_a_convolution_cannot_take_on_is_stored() {
    let trial = Trial::of("conv_padding", DeviceOptions::default());
    for seed in 0..3 {
        let program = |_: &mut Rng, data: &mut Rng| {
            let (x, weight) =
                (noise(data, &[1, 2, 5, 6], DType::F32), noise(data, &[3, 2, 3, 3], DType::F32));
            vec![scope!(<x, weight> {
                escape!(match seed {
                    0 => x.pad(&[1; 4], 0.5).conv2d(weight, Conv::default()),
                    1 => x.pad_reflect(&[1; 4]).conv2d(weight, Conv::default().padding(1)),
                    _ => x.narrow(1, 0, 1).pad(&[0, 0, 0, 0, 1, 0], 0).conv2d(weight, Conv::default()),
                })
            })]
        };
        assert!(!trial.compare(seed, 1e-5, program), "seed {seed}");
    }
}

#[test]
fn a_convolution_reads_through_any_number_of_parts() {
    on_each_kernel("conv_parts", |trial, dtype, tolerance| {
        for seed in 0..7 {
            let program = |rng: &mut Rng, data: &mut Rng| {
                let size = [4 * (1 + rng.below(2)), 4 * (1 + rng.below(4))];
                let part = |at: u64| {
                    // One part alone has to grow, and of many the neighbours have to be alike.
                    let factor =
                        if seed == 0 || (seed < 4 && at % 2 == 1) { 2 << rng.below(2) } else { 1 };
                    noise(
                        data,
                        &[
                            2,
                            1 + rng.below(if seed < 3 { 18 } else { 9 }),
                            size[0] / factor,
                            size[1] / factor,
                        ],
                        dtype,
                    )
                };
                let parts: Vec<_> = (0..=seed).map(part).collect();
                let weight =
                    noise(data, &[5, parts.iter().map(|it| it.size(1)).sum(), 3, 3], dtype);
                let (stride, mode) = (1 + rng.below(2), rng.below(4) as u64);
                vec![scope!(<weight> {
                    let grown = |part: &Tensor| match part.size(2) == size[0] {
                        true => lift!(part),
                        false => lift!(part).upsample_nearest2d(size),
                    };
                    let all = torch::cat(&parts.iter().map(grown).collect::<Vec<_>>(), 1);
                    escape!(padded(all, &[1; 4], mode).conv2d(weight * 0.25, Conv::default().stride(stride)))
                })]
            };
            assert!(trial.compare(seed, tolerance, program), "seed {seed}");
        }
    });
}
