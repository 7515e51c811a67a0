use torch::prelude::*;

#[scoped]
fn policy(#[shape(agents, 64)] seen: &Tensor) -> Tensor {
    let turned = seen.t();
    expect_shape!(turned, [32, agents]);
    escape!(turned)
}

fn main() {}
