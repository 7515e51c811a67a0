use torch::prelude::*;

fn main() {
    scope!(limit = 1024, { escape!(torch::ones([3])) });
}
