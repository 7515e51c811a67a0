use torch::prelude::*;

struct Oops;

#[scoped(try)]
fn total(x: &Tensor) -> Result<Tensor, Oops> {
    Ok(escape!(x.sum()))
}

fn main() {}
