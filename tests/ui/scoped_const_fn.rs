use torch::prelude::*;

#[scoped]
const fn three() -> usize {
    3
}

fn main() {}
