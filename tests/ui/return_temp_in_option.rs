use torch::prelude::*;

#[scoped]
fn mean(x: &Tensor) -> Option<Tensor> {
    if x.numel() == 0 { None } else { Some(x.mean()) }
}

fn main() {}
