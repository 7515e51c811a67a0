use torch::prelude::*;

#[scoped(try)]
fn mean(x: &Tensor) -> torch::Result<Tensor> {
    Ok(x.mean())
}

fn main() {}
