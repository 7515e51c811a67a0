use torch::prelude::*;

struct Pair<T>(T, T);

#[scoped]
fn both(x: &Tensor) {
    escape!(Pair(x, x));
}

fn main() {}
