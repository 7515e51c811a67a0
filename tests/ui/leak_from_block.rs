use torch::prelude::*;

fn main() {
    let total = scope!({ torch::ones([3]).sum() });
    println!("{total}");
}
