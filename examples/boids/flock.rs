//! The simulation. The world wraps around, and is a grid of cells as wide as a boid can see, so a
//! counting sort by cell finds every boid's neighbours.

use torch::Kernel;
use torch::prelude::*;

/// Boids to a cell, on average.
const DENSITY: f32 = 2.0;
/// In seconds.
pub(crate) const DT: f32 = 1.0 / 60.0;
/// The slowest and the fastest, in cells a second.
pub(crate) const SPEEDS: [f32; 2] = [4.0, 8.0];
/// How hard a boid steers towards its neighbours, along with them, and away from each.
pub(crate) const WEIGHTS: [f32; 3] = [12.0, 10.0, 6.0];

pub(crate) struct Flock {
    /// `[count, 4]`: a position and a velocity.
    pub(crate) boids: Tensor,
    /// The world's width and height, in cells.
    pub(crate) side: usize,
    bin: Kernel,
    steer: Kernel,
}

impl Flock {
    #[scoped(try)]
    pub(crate) fn new(count: usize) -> torch::Result<Self> {
        let side = ((count as f32 / DENSITY).sqrt() as usize).max(3);
        let kernel = |name| Kernel::with_entry_point(name, include_str!("flock.wgsl"), name);
        let parts = [torch::rand([count, 2]) * side, torch::randn([count, 2]) * SPEEDS[0]];
        let boids = escape!(torch::cat(&parts, 1));
        Ok(Self { boids, side, bin: kernel("bin")?, steer: kernel("steer")? })
    }

    #[scoped(try)]
    #[profiled]
    pub(crate) fn step(&mut self) -> torch::Result<()> {
        let (boids, side) = (lift!(self.boids), self.side);
        let count = boids.size(0);
        let call = |kernel: &Kernel| {
            let call = kernel.on(boids.scope()).input("boids", boids);
            call.uniform("side", side).uniform("weights", WEIGHTS)
        };

        let [counts, places] = call(&self.bin)
            .output("counts", [side * side])
            .output_uninit("places", [count, 2])
            .run([count]);
        let ends = counts.cumsum(0);
        let rows = ends.gather(0, places.select(1, 0)) - places.select(1, 1) - 1;
        let sorted = boids.zeros_like().scatter(0, rows.unsqueeze(1).expand([count, 4]), boids);

        let [forces] = call(&self.steer)
            .input("sorted", sorted)
            .input("ends", ends)
            .output_uninit("forces", [count, 2])
            .run([count]);
        let velocity = boids.narrow(1, 2, 2) + forces * DT;
        let speed = velocity.norm_dim(2.0, 1, true).clamp_min(1e-6);
        let velocity = velocity * (speed.clamp(SPEEDS[0], SPEEDS[1]) / speed);
        let position = (boids.narrow(1, 0, 2) + velocity * DT) % side;
        self.boids.assign(torch::cat(&[position, velocity], 1));
        Ok(())
    }
}
