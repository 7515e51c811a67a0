use torch::prelude::*;

#[scoped]
fn shift(x: &Tensor) -> Tensor {
    escape!(x.maximum("zero"))
}

fn main() {}
