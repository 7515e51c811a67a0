use torch::prelude::*;

fn main() {
    let (layer, x) = (nn::Linear::new(2, 2), torch::ones([2]));
    layer.forward(&x);
}
