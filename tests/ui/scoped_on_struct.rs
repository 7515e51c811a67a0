use torch::prelude::*;

#[scoped]
struct Layer(Tensor);

fn main() {}
