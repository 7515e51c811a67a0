use torch::prelude::*;

#[scoped]
fn double(x: &Tensor) -> Temp<'_> {
    x * 2.0
}

fn main() {}
