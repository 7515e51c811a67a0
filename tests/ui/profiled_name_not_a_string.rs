use torch::prelude::*;

#[profiled(name = frame)]
fn frame() {
    println!("frame");
}

fn main() {}
