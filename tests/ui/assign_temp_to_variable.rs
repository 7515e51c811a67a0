use torch::prelude::*;

fn main() {
    let (x, mut state) = (torch::ones([2]), torch::zeros([2]));
    scope!(<x> {
        let hidden = x + &state;
        state = hidden.tanh();
    });
}
