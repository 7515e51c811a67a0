//! One network chooses the moves of a crowd whose size changes in every frame. The game never waits
//! for it: questions ride in the frame's one submit, and answers are picked up when they are there.

#[path = "../common/engine.rs"]
mod engine;
mod policy;
#[cfg(test)]
mod tests;
mod town;

use std::collections::VecDeque;
use std::process::ExitCode;
use std::time::Instant;

use torch::Read;

use crate::engine::{Engine, Result};
use crate::policy::Policy;
use crate::town::{MAX_NPCS, Npc, Town};

const USAGE: &str = "\
Usage: npc_policy [OPTIONS]

  --frames N  how many frames to play, with no window (default: 10000)";

struct Game {
    town: Town,
    policy: Policy,
    /// The questions on their way, the oldest first: who asked, and the moves that they will get.
    asked: VecDeque<(Vec<Npc>, Read<i32>)>,
}

impl Game {
    /// Does a loading screen's work, so that no later frame compiles or allocates.
    fn load(engine: &mut Engine) -> Result<Self> {
        let policy = engine.torch.with(Policy::new);
        let mut game = Self { town: Town::new(), policy, asked: VecDeque::new() };
        // This finds the kernels for each number of NPCs, and runs nothing.
        let rehearse = |count| game.policy.choose(&vec![Default::default(); count]);
        engine.torch.with(|| torch::warm_up(0..=MAX_NPCS, rehearse)).finish()?;
        // The most frames in flight with the most NPCs take the most memory.
        for _ in 0..4 {
            engine.frame(|engine, encoder| {
                let views = [Default::default(); MAX_NPCS];
                let moves = engine.torch.record(encoder, || game.policy.ask(&views))?;
                game.asked.push_back((Vec::new(), moves));
                Ok(())
            })?;
        }
        engine.wait_until_in_flight(0)?;
        Ok(game)
    }

    fn frame(&mut self, engine: &Engine, encoder: &mut torch::wgpu::CommandEncoder) -> Result {
        while let Some(moves) = self.asked.front_mut().and_then(|(_, moves)| moves.try_take()) {
            let (npcs, _) = self.asked.pop_front().expect("it has just answered");
            self.town.make_moves(npcs, &moves?)?;
        }
        let npcs = self.town.take_undecided();
        let views: Vec<_> = npcs.iter().map(|npc| self.town.view(npc)).collect();
        let moves = engine.torch.record(encoder, || self.policy.ask(&views))?;
        self.asked.push_back((npcs, moves));
        Ok(())
    }
}

/// What the frames after loading did.
#[derive(Debug)]
struct Report {
    moves: u64,
    /// The least and the most, after any frame.
    crowd: [u64; 2],
    held_bytes: [u64; 2],
    buffers_created: u64,
    pipelines_compiled: u64,
    /// Besides the game's own.
    submits: u64,
    /// Of the host's time in a frame, before its submit.
    median_micros: u128,
    p99_micros: u128,
}

fn play(engine: &mut Engine, frames: usize) -> Result<Report> {
    let mut game = Game::load(engine)?;
    let (counters, stats) = (engine.torch.counters(), engine.torch.memory_stats());
    let [mut crowd, mut held_bytes] = [[u64::MAX, 0]; 2];
    let widen =
        |range: &mut [u64; 2], value: u64| *range = [range[0].min(value), range[1].max(value)];
    let mut micros = Vec::new();
    for _ in 0..frames {
        engine.frame(|engine, encoder| {
            let start = Instant::now();
            game.frame(engine, encoder).inspect(|()| micros.push(start.elapsed().as_micros()))
        })?;
        let now = engine.torch.memory_stats();
        widen(&mut crowd, game.asked.back().map_or(0, |(npcs, _)| npcs.len() as u64));
        widen(
            &mut held_bytes,
            now.active_bytes + now.pooled_bytes + now.slack_bytes + now.transfer_bytes,
        );
    }
    engine.wait_until_in_flight(0)?;
    micros.sort_unstable();
    Ok(Report {
        moves: game.town.moves,
        crowd,
        held_bytes,
        buffers_created: engine.torch.memory_stats().device_allocs - stats.device_allocs,
        pipelines_compiled: engine.torch.counters().pipelines_compiled
            - counters.pipelines_compiled,
        submits: engine.torch.counters().submits - counters.submits,
        median_micros: micros[frames / 2],
        p99_micros: micros[frames * 99 / 100],
    })
}

fn main() -> ExitCode {
    engine::exit_code(run())
}

fn run() -> Result {
    use lexopt::prelude::*;
    let mut frames = 10_000;
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("frames") => frames = parser.value()?.parse::<std::num::NonZeroUsize>()?.get(),
            other => return Err(format!("{}\n\n{USAGE}", other.unexpected()).into()),
        }
    }
    let report = play(&mut Engine::headless()?, frames)?;
    let ([fewest, most], [least, greatest]) = (report.crowd, report.held_bytes);
    println!("{frames} frames of {fewest} to {most} NPCs: {} moves, all legal", report.moves);
    println!(
        "Host time a frame:       median {} µs, p99 {} µs",
        report.median_micros, report.p99_micros
    );
    println!("GPU memory held:         {least} to {greatest} bytes");
    println!("Buffers created:         {}", report.buffers_created);
    println!("Pipelines compiled:      {}", report.pipelines_compiled);
    println!("Submits but the game's:  {}", report.submits);
    Ok(())
}
