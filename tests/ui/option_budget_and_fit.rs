use torch::prelude::*;

#[scoped(budget = 1, fit = 2)]
fn total(x: &Tensor) -> Tensor {
    escape!(x.sum())
}

fn main() {
    total(&torch::ones([3]));
}
