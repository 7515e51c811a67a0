use torch::prelude::*;

#[profiled]
#[scoped]
fn total(x: &Tensor) -> Tensor {
    let y = x.;
    escape!(y.sum())
}

fn main() {
    total(&torch::ones([3]));
}
