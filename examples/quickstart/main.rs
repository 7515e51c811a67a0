//! A small network in a scope: its result, where its GPU time went, and what memory it took.

use torch::prelude::*;

struct Layer {
    weight: Tensor,
    bias: Tensor,
}

impl Layer {
    fn new(inputs: usize, outputs: usize) -> Self {
        Self {
            weight: torch::randn([outputs, inputs]) * (inputs as f32).powf(-0.5),
            bias: torch::zeros([outputs]),
        }
    }

    // A helper works on `Temp`s, and needs no scope of its own.
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        x.linear(&self.weight) + &self.bias
    }
}

#[scoped]
#[profiled]
fn policy(
    #[shape(agents, 64)] observations: &Tensor,
    [first, second, head]: &[Layer; 3],
) -> Tensor {
    let hidden = first.forward(observations).relu();
    let hidden = second.forward(hidden).gelu();
    let probabilities = head.forward(hidden).softmax(-1);
    expect_shape!(probabilities, [agents, 4]);
    // Only this outlives the call.
    escape!(probabilities.mean_dim(0, false))
}

fn main() -> torch::Result<()> {
    println!("Running on {}\n", torch::Device::current()?.name());
    torch::manual_seed(0);
    let layers = [Layer::new(64, 256), Layer::new(256, 256), Layer::new(256, 4)];
    let observations = torch::randn([128, 64]);

    // The first call compiles the scope's kernels. Every later one replays them.
    println!("Mean action probabilities: {}\n", policy(&observations, &layers));

    let ((), profile) = torch::profiler::profile(|| {
        for _frame in 0..10 {
            policy(&observations, &layers);
        }
    });
    println!("{}\n", profile.key_averages().table());
    println!("{}\n", torch::arenas());
    println!("{}", torch::memory_summary());
    Ok(())
}
