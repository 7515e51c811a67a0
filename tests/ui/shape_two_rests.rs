use torch::prelude::*;

#[scoped]
fn policy(#[shape(.., 64, ..)] seen: &Tensor) -> Tensor {
    escape!(seen)
}

fn main() {}
