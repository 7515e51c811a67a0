use torch::prelude::*;

#[profiled]
#[scoped]
fn total(x: &Tensor) -> Tensor {
    let rows: String = x.size(0);
    escape!(x.sum() / rows.len())
}

fn main() {}
