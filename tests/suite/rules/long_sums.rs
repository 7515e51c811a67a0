//! `long_sums`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::support::Rng;

#[test]
fn a_step_on_a_large_batch_is_the_same_in_less_memory() {
    let trial = Trial::of("long_sums", DeviceOptions::default().without_rule("fused_training"));
    let step = |_: &mut Rng, data: &mut Rng| {
        let weights = [[2, 64], [64, 2]].map(|it| Param::new(noise(data, &it, DType::F32)));
        let (mut sgd, x) = (optim::Sgd::new(&weights, 0.1), noise(data, &[1 << 16, 2], DType::F32));
        scope!(<x> {
            x.matmul(&weights[0]).relu().matmul(&weights[1]).square().mean().backward();
            sgd.step();
            sgd.zero_grad();
        });
        weights.iter().map(Param::tensor).collect::<Vec<_>>()
    };
    assert!(trial.compare(0, 1e-5, step));
    let rng = || Rng::new(0);
    let arena = || torch::dry_run(|| step(&mut rng(), &mut rng())).arena_bytes();
    let [with, without] = trial.devices.each_ref().map(|device| device.with(arena));
    assert!(3 * with < 2 * without, "{with} bytes with the rule, and {without} without");
}
