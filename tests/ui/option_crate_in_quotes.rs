use torch::prelude::*;

#[scoped(crate = "torch")]
fn total(x: &Tensor) -> Tensor {
    escape!(x.sum())
}

fn main() {
    total(&torch::ones([3]));
}
