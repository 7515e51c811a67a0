//! The option `fit`, and `recompute`.

mod random;

use torch::prelude::*;

use crate::support::Rng;

fn noise(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = Rng::new(seed);
    torch::tensor(&Vec::from_iter((0..shape.iter().product()).map(|_| rng.unit() as f32)), shape)
}

/// The arena of some work's largest run, and its results.
fn needed<R>(work: impl FnOnce() -> R) -> u64 {
    let plan = torch::dry_run(work).describe();
    let runs =
        plan.lines().filter_map(|line| line.split_once("an arena of ")).map(|(_, sizes)| sizes);
    let total = |sizes: &str| sizes.split(' ').filter_map(|word| word.parse::<u64>().ok()).sum();
    runs.map(total).max().unwrap()
}
