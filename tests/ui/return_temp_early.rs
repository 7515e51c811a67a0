use torch::prelude::*;

#[scoped]
fn double(x: &Tensor, skip: bool) -> Tensor {
    if skip {
        return x;
    }
    escape!(x * 2.0)
}

fn main() {}
