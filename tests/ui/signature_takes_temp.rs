use torch::prelude::*;

#[scoped]
fn swish(x: Temp) -> Temp {
    x * x.sigmoid()
}

fn main() {}
