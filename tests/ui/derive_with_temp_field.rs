use torch::prelude::*;

#[derive(Escape)]
struct Out<'s> {
    loss: Temp<'s>,
}

fn main() {}
