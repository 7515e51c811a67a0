use torch::prelude::*;

#[scoped]
fn reader(x: &Tensor) -> Box<dyn Fn() -> f32> {
    Box::new(move || x.item())
}

fn main() {}
