use torch::prelude::*;

#[derive(Module)]
struct Agent {
    actor: nn::Linear,
    critic: nn::Linear,
}

fn clear(agent: &Agent) {
    agent.zero_grad();
}

fn main() {}
