use torch::prelude::*;

#[scoped(bugdet = 1024)]
fn total(x: &Tensor) -> Tensor {
    escape!(x.sum())
}

fn main() {
    total(&torch::ones([3]));
}
