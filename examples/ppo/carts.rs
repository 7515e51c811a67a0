//! Poles balanced on carts, all on the GPU. The constants are those of Barto, Sutton and Anderson (1983).

use torch::prelude::*;

/// A cart's position and speed, and its pole's angle and spin.
pub(crate) const FEATURES: usize = 4;
/// Push left, or push right.
pub(crate) const ACTIONS: usize = 2;

const GRAVITY: f32 = 9.8;
const FORCE: f32 = 10.0;
const MASS: f32 = 1.1;
const POLE_MASS: f32 = 0.1;
const HALF_POLE: f32 = 0.5;
const TICK: f32 = 0.02;
const TRACK: f32 = 2.4;
const MAX_ANGLE: f32 = 0.21;

/// The next states, and which carts have failed. Those start again, near the middle and nearly upright.
pub(crate) fn step<'s>(states: Temp<'s>, actions: Temp<'s>) -> (Temp<'s>, Temp<'s>) {
    expect_shape!(states, [let carts, FEATURES]);
    expect_shape!(actions, [carts]);
    let [_, speed, angle, spin] = [0, 1, 2, 3].map(|at| states.select(1, at));
    let (sin, cos, force) = (angle.sin(), angle.cos(), actions.eq(1).where_cond(FORCE, -FORCE));
    let push = (force + POLE_MASS * HALF_POLE * spin.square() * sin) / MASS;
    let turn =
        (GRAVITY * sin - cos * push) / (HALF_POLE * (4.0 / 3.0 - POLE_MASS / MASS * cos.square()));
    let slide = push - POLE_MASS * HALF_POLE / MASS * turn * cos;
    let next = states + torch::stack(&[speed, slide, spin, turn], 1) * TICK;

    let has_failed = next.select(1, 0).abs().gt(TRACK) | next.select(1, 2).abs().gt(MAX_ANGLE);
    (has_failed.unsqueeze(1).where_cond(states.rand_like() * 0.1 - 0.05, next), has_failed)
}
