//! Sends a small game's GPU work and memory to Tracy. Start it, and connect Tracy's viewer to it.
//!
//! `cargo run --example tracy --features torch-examples/tracy [FRAMES]`

use std::time::Duration;

use torch::prelude::*;
use torch::profiler::FrameProfiler;

const AGENTS: usize = 4096;

#[scoped]
#[profiled]
fn simulate(policy: &nn::Linear, positions: &Tensor) -> Tensor {
    let steering = {
        profile_span!("steer");
        policy.forward(positions).tanh()
    };
    profile_span!("move");
    let moved = positions + steering * 0.01;
    escape!(moved - moved.mean_dim(0, true))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let frames = std::env::args().nth(1).map_or(Ok(u64::MAX), |count| count.parse());
    let frames = frames.map_err(|error| format!("FRAMES must be a whole number: {error}"))?;
    let (policy, mut positions) = (nn::Linear::new(2, 2), torch::randn([AGENTS, 2]));
    // With the feature `tracy`, a frame profiler is all that it takes.
    let mut profiler = FrameProfiler::start();
    for _ in 0..frames {
        positions = simulate(&policy, &positions);
        std::thread::sleep(Duration::from_millis(16));
        profiler.end_frame();
    }
    println!("{profiler}");
    Ok(())
}
