use torch::prelude::*;

#[scoped]
fn both(x: &Tensor) -> (Tensor, Tensor) {
    escape!(x.sum(), x.mean())
}

fn main() {}
