use torch::prelude::*;

#[scoped]
fn policy(#[shape(agents, 64)] seen: &Tensor) -> Tensor {
    escape!(seen.mean_dim(0, false).softmax(1))
}

fn main() {}
