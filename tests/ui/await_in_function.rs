use torch::prelude::*;

#[scoped]
async fn total(x: &Tensor) -> f32 {
    x.sum().read::<f32>().await.unwrap()[0]
}

fn main() {}
