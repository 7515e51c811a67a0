use torch::prelude::*;

fn main() {
    let gain = 2.0f32;
    scope!(<gain> { escape!(gain) });
}
