use torch::prelude::*;

fn scale<'s>(x: Temp<'s>, gain: &Tensor) -> Temp<'s> {
    lift!(gain) * x
}

fn main() {}
