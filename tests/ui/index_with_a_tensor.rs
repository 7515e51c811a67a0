use torch::prelude::*;

#[scoped]
fn columns(x: &Tensor, chosen: &Tensor) -> Tensor {
    escape!(x.i((.., chosen)))
}

fn main() {}
