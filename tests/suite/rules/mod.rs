//! Each of the planner's rules, on random programs, against a device without it.

mod convolutions;
mod folded_norm;
mod fused_mlp;
mod fused_training;
mod indexed_reads;
mod layers_between;
mod live_rows;
mod long_sums;
mod parallel_convs;
mod permuted_results;
mod pooled_layers;
mod products;
mod reuse;
mod texel_channels;
mod vectors;
mod widened_reads;

use torch::prelude::*;
use torch::{Device, DeviceOptions};

use crate::fixtures::values;
use crate::support::{Rng, assert_close, assert_says, open, panic_of};

/// A device with a rule, and one without.
struct Trial {
    rule: &'static str,
    devices: [Device; 2],
}

impl Trial {
    fn of(rule: &'static str, options: DeviceOptions) -> Self {
        let options = options.fusion(true);
        Self { rule, devices: [options.clone(), options.without_rule(rule)].map(open) }
    }

    /// Runs a program on both, and says whether the rule fired. `program` draws its shape from the first generator,
    /// and its data from the second. It runs twice, so that the second call reuses the first one's rewrite.
    #[track_caller]
    fn compare(
        &self,
        seed: u64,
        tolerance: f64,
        program: impl Fn(&mut Rng, &mut Rng) -> Vec<Tensor>,
    ) -> bool {
        let run = |data| program(&mut Rng::new(seed), &mut Rng::new(seed + data));
        let [plan, plain] = self
            .devices
            .each_ref()
            .map(|device| device.with(|| torch::dry_run(|| run(1000)).describe()));
        for data in [1000, 2000] {
            let [with, without] = self.devices.each_ref().map(|device| device.with(|| run(data)));
            for (with, without) in with.iter().zip(&without) {
                assert_eq!((with.shape(), with.dtype()), (without.shape(), without.dtype()));
                assert_close(
                    &format!("seed {seed}:\n{plan}"),
                    &values(with),
                    &values(without),
                    tolerance,
                );
            }
        }
        let line = format!("rule {}:", self.rule);
        assert!(!plain.contains(&line));
        plan.contains(&line)
    }
}

/// Numbers from -1 to 1.
fn noise(rng: &mut Rng, shape: &[usize], dtype: DType) -> Tensor {
    let numbers: Vec<_> = (0..shape.iter().product()).map(|_| rng.unit()).collect();
    match dtype {
        DType::F16 => {
            torch::tensor(&numbers.into_iter().map(torch::f16::from_f64).collect::<Vec<_>>(), shape)
        }
        _ => torch::tensor(&numbers, shape),
    }
}

#[test]
fn an_unknown_rule_is_refused_with_the_names_that_there_are() {
    let message = panic_of(|| DeviceOptions::default().without_rule("fused_mpl"));
    assert_says(&message, &["\"fused_mpl\"", "\"fused_mlp\""]);
}
