use torch::prelude::*;

#[scoped(budget)]
fn total(x: &Tensor) -> Tensor {
    escape!(x.sum())
}

fn main() {
    total(&torch::ones([3]));
}
