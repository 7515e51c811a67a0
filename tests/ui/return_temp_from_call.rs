use torch::prelude::*;

#[scoped]
fn noise() -> Tensor {
    torch::randn([3])
}

fn main() {}
