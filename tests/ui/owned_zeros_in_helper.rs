use torch::prelude::*;

fn first_step<'s>(cell: &nn::GruCell, x: Temp<'s>) -> Temp<'s> {
    cell.forward(x, torch::zeros([1, 4]))
}

fn main() {}
