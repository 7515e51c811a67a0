use torch::prelude::*;

#[scoped(device = "cuda")]
fn total(x: &Tensor) -> Tensor {
    escape!(x.sum())
}

fn main() {
    total(&torch::ones([3]));
}
