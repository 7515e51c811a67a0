use torch::prelude::*;

#[profiled]
mod layers {}

fn main() {}
