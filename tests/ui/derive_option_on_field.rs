use torch::prelude::*;

#[derive(Escape)]
struct Out<T> {
    loss: T,
    #[escape(skip)]
    step: usize,
}

fn main() {}
