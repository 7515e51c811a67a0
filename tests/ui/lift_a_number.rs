use torch::prelude::*;

#[scoped]
fn scale(x: &Tensor, gain: f32) -> Tensor {
    escape!(lift!(gain) * x)
}

fn main() {}
