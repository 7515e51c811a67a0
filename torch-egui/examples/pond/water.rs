//! Rain on a pond, with two bugs that can be turned off.

use torch::prelude::*;

pub(crate) const SIDE: usize = 128;
const BUDGET: u64 = 6 << 20;
const FRAMES_A_DROP: u64 = 45;

pub(crate) struct Water {
    pub(crate) height: Tensor,
    speed: Tensor,
    /// Meant for a replay of the last six seconds.
    history: Vec<Tensor>,
    frame: u64,
    pub(crate) leaks: bool,
    pub(crate) divides_by_zero: bool,
}

impl Water {
    pub(crate) fn new() -> Self {
        let (height, speed) = (torch::zeros([SIDE, SIDE]), torch::zeros([SIDE, SIDE]));
        height.device().set_budget(Some(BUDGET));
        Self { height, speed, history: Vec::new(), frame: 0, leaks: true, divides_by_zero: true }
    }

    /// Simulates a frame, and perhaps keeps a thumbnail of it.
    pub(crate) fn advance(&mut self, keeps_thumbnail: bool) {
        let (drop, turn) = (self.frame.is_multiple_of(FRAMES_A_DROP), self.frame as f32);
        let place = [turn.sin(), (turn * 1.7).cos()].map(|it| (0.5 + 0.2 * it) * SIDE as f32);
        let (height, speed, thumbnail) = step(self, place, if drop { 1.0 } else { 0.0 });
        (self.height, self.speed, self.frame) = (height, speed, self.frame + 1);
        self.history.extend(keeps_thumbnail.then_some(thumbnail));
        // The leak would end the program at its budget, so it starts again before that.
        let is_full = torch::memory_stats().active_bytes > BUDGET * 2 / 3;
        if !self.leaks || is_full {
            self.history.drain(..self.history.len().saturating_sub(60));
        }
    }
}

#[scoped]
#[profiled]
fn step(water: &Water, [x, y]: [f32; 2], splash: f32) -> (Tensor, Tensor, Tensor) {
    let (mut height, mut speed) = (lift!(water.height), lift!(water.speed));
    {
        profile_span!("waves");
        let along = torch::arange(SIDE);
        let distance = ((along - x).square() + (along - y).square().unsqueeze(1)).sqrt();
        height += (1 - distance / 5).relu() * splash;
        let nearby =
            height.reshape([1, 1, SIDE, SIDE]).avg_pool2d(Window::new(3).stride(1).padding(1));
        speed = (speed + (nearby.reshape([SIDE, SIDE]) - height) * 0.3) * 0.995;
        height += speed;
    }
    current(height, water.divides_by_zero).watch("current");
    speed.flatten(0, 1).watch("speed");
    let small = height.reshape([1, 1, SIDE, SIDE]).avg_pool2d(Window::new(2));
    let thumbnail = escape!(small);
    (escape!(height), escape!(speed), thumbnail)
}

/// The cosine of the direction that the water runs in.
#[profiled]
fn current(height: Temp, divides_by_zero: bool) -> Temp {
    let [across, down] = [1, 0].map(|dim| height.roll(1, dim) - height);
    let steepness = (across.square() + down.square()).sqrt();
    // Still water has no slope.
    across / if divides_by_zero { steepness } else { steepness + 1e-6 }
}
