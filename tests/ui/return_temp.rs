use torch::prelude::*;

#[scoped]
fn double(x: &Tensor) -> Tensor {
    x * 2.0
}

fn main() {}
