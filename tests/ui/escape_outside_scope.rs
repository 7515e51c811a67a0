use torch::prelude::*;

fn double(x: Temp) -> Tensor {
    escape!(x * 2.0)
}

fn main() {}
