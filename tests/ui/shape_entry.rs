use torch::prelude::*;

#[scoped]
fn policy(#[shape(agents, 2 * 32)] seen: &Tensor) -> Tensor {
    escape!(seen)
}

fn main() {}
