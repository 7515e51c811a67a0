use torch::prelude::*;

fn main() {
    let x = torch::ones([3]);
    scope!(<x>);
}
