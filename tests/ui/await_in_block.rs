use torch::prelude::*;

async fn total(x: &Tensor) -> f32 {
    scope!(<x> { x.sum().read::<f32>().await.unwrap()[0] })
}

fn main() {}
