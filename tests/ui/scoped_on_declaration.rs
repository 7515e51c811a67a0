use torch::prelude::*;

trait Layer {
    #[scoped]
    fn forward(&self, x: &Tensor) -> Tensor;
}

fn main() {}
