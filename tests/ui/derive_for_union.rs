use torch::prelude::*;

#[derive(Escape)]
union Bits {
    int: u32,
    float: f32,
}

fn main() {}
