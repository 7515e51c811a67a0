use torch::prelude::*;

#[scoped]
fn policy(#[shape(agents, 64)] seen: &Tensor, #[shape(32, hidden)] w: &Tensor) -> Tensor {
    let h = seen.relu();
    escape!(h.matmul(w).tanh())
}

fn main() {}
