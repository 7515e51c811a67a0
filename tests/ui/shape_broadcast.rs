use torch::prelude::*;

#[scoped]
fn policy(#[shape(agents, 64)] seen: &Tensor) -> Tensor {
    let pairs = seen.reshape([agents, 32, 2]).sum_dim(-1, false);
    escape!(pairs + torch::randn([agents, 64]))
}

fn main() {}
