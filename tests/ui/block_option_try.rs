use torch::prelude::*;

fn main() {
    scope!(try, { escape!(torch::ones([3])) });
}
