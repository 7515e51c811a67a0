//! The flock against one that compares every pair in `f64`, and the picture against the flock.

use torch::{ColorSpace, ImageLayout, Tensor, TextureOptions};

use super::*;
use crate::flock::{DT, SPEEDS, WEIGHTS};

type Boid = [f64; 4];

fn start(count: usize) -> (Engine, Boids) {
    let engine = Engine::headless().unwrap();
    engine.torch.manual_seed(1);
    let game = Boids::new(&engine, screen::HEADLESS_FORMAT, count).unwrap();
    (engine, game)
}

fn read(game: &Boids) -> Vec<Boid> {
    game.flock.boids.to_pod_vec::<[f32; 4]>().iter().map(|boid| boid.map(f64::from)).collect()
}

fn wrapped(offset: f64, side: f64) -> f64 {
    offset - side * (offset / side).round()
}

fn step(own: &Boid, all: &[Boid], side: f64) -> Boid {
    let ([towards, along, away], dt) = (WEIGHTS.map(f64::from), f64::from(DT));
    let neighbours = all.iter().map(|other| {
        let offset = [0, 1].map(|axis| wrapped(other[axis] - own[axis], side));
        (other, offset, offset[0].powi(2) + offset[1].powi(2))
    });
    let neighbours: Vec<_> = neighbours.filter(|&(_, _, square)| square < 1.0).collect();
    let total: f64 = neighbours.iter().map(|(_, _, square)| 1.0 - square).sum();
    let velocity = [0, 1].map(|axis| {
        let pulls = neighbours.iter().map(|(other, offset, square)| {
            let shared = towards * offset[axis] + along * (other[2 + axis] - own[2 + axis]);
            (1.0 - square) * (shared / total - away * offset[axis] / (square + 0.05))
        });
        own[2 + axis] + dt * pulls.sum::<f64>()
    });
    let speed = velocity[0].hypot(velocity[1]);
    let [x, y] =
        velocity.map(|part| part * speed.clamp(SPEEDS[0].into(), SPEEDS[1].into()) / speed);
    [own[0] + x * dt, own[1] + y * dt, x, y]
}

#[test]
fn a_frame_moves_the_flock_as_all_pairs_would_and_draws_it_with_no_read() {
    let (mut engine, mut game) = start(700);
    let side = game.flock.side as f64;
    screen::play_headless(&mut engine, &mut game, [256; 2], 10).unwrap();
    let warm = (engine.torch.counters(), engine.torch.memory_stats());
    screen::play_headless(&mut engine, &mut game, [256; 2], 20).unwrap();
    let later = (engine.torch.counters(), engine.torch.memory_stats());
    // A read would need a buffer, or a submit.
    assert_eq!(later.0.submits, warm.0.submits);
    assert_eq!(later.0.pipelines_compiled, warm.0.pipelines_compiled);
    assert_eq!(later.1.device_allocs, warm.1.device_allocs);

    let before = read(&game);
    let picture = screen::play_headless(&mut engine, &mut game, [256; 2], 1).unwrap();
    let options = TextureOptions::new(ImageLayout::Chw, ColorSpace::Raw);
    let red = engine.torch.with(|| Tensor::from_texture(&picture, options)).unwrap();
    let red = red.select(0, 0).to_vec::<f32>();
    for (old, new) in before.iter().zip(read(&game)) {
        let expected = step(old, &before, side);
        let error = (0..4).map(|at| new[at] - expected[at]).enumerate();
        let mut error = error.map(|(at, error)| if at < 2 { wrapped(error, side) } else { error });
        assert!(error.all(|error| error.abs() < 1e-3), "{new:?} is not {expected:?}");
        let [x, y] = [new[0], new[1]].map(|at| ((at / side * 256.0) as usize).min(255));
        assert!(red[y * 256 + x] > 0.0, "{new:?} is not in the picture");
    }
    // A boid's triangle covers 0.15 of a cell.
    let lit = red.iter().filter(|&&red| red > 0.0).count() as f64 / red.len() as f64;
    assert!(lit < 700.0 * 0.16 / (side * side), "{lit} of the picture is lit");
}

#[test]
fn an_empty_flock_flies_too() {
    let (mut engine, mut game) = start(0);
    screen::play_headless(&mut engine, &mut game, [30, 20], 2).unwrap();
    assert_eq!(game.flock.boids.shape(), [0, 4]);
}
