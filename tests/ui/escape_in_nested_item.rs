use torch::prelude::*;

#[scoped]
fn outer(x: &Tensor) -> Tensor {
    fn inner(x: Temp) -> Tensor {
        escape!(x)
    }
    inner(x)
}

fn main() {}
