use torch::prelude::*;

#[scoped]
fn scale(x: &Tensor, gain: f64) -> Tensor {
    escape!(gain * x)
}

fn main() {}
