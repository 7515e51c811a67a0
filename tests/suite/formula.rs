//! Weights that need no file. The examples' tests include this too.

use torch::{Shape, Tensor};

/// The values from -0.5 to 0.5 that `by_formula` in `scripts/fixtures/common.py` gives PyTorch.
pub(crate) fn by_formula(name: &str, shape: impl Into<Shape>) -> Tensor {
    let (first, shape) = (name.bytes().map(usize::from).sum::<usize>(), shape.into());
    let values: Vec<_> = (first..)
        .take(shape.numel())
        .map(|at| (at * at * 7919 % 1009) as f64 / 1009.0 - 0.5)
        .collect();
    torch::tensor(&values, shape)
}
