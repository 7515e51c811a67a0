use torch::prelude::*;

#[scoped]
fn policy(layer: &nn::Linear, seen: &Tensor, #[shape(32, moves)] w: &Param) -> Tensor {
    let h = layer.forward(seen);
    expect_shape!(h, [agents, 16]);
    escape!(h.matmul(w))
}

fn main() {}
