use torch::prelude::*;

fn main() {
    let mut history = Vec::new();
    scope!({
        history.push(torch::ones([3]).sum());
    });
    println!("{history:?}");
}
