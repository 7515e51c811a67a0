use torch::prelude::*;

struct Filter {
    history: Tensor,
}

impl Filter {
    #[scoped]
    fn step(&mut self, x: &Tensor) {
        self.history = x * 0.9;
    }
}

fn main() {}
