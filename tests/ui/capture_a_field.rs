use torch::prelude::*;

struct Layer {
    weight: Tensor,
}

fn norm(layer: &Layer) -> Tensor {
    scope!(<layer.weight> { escape!(layer.weight.sum()) })
}

fn main() {}
