use torch::prelude::*;

#[scoped]
fn halves(x: &Tensor) -> Vec<Tensor> {
    x.chunk(2, 0)
}

fn main() {}
