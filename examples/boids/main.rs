//! A flock that never leaves the GPU: two kernels and some tensor ops move it, and the render pass
//! draws straight from its tensor.

#[path = "../common/engine.rs"]
mod engine;
mod flock;
#[path = "../common/screen.rs"]
mod screen;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use torch::wgpu;

use crate::engine::{Engine, Result};
use crate::flock::Flock;
use crate::screen::Game;

const USAGE: &str = "\
Usage: boids [OPTIONS]

  --boids N   how many (default: 100000)
  --frames N  stop after this many frames (default: never, or 300 with no window)
  --headless  draw to a texture, and print what a frame costs";

struct Boids {
    flock: Flock,
    pipeline: wgpu::RenderPipeline,
}

impl Boids {
    fn new(engine: &Engine, format: wgpu::TextureFormat, count: usize) -> Result<Self> {
        let flock = engine.torch.with(|| Flock::new(count))?;
        let source = format!("const SIDE = {}.0;\n{}", flock.side, include_str!("draw.wgsl"));
        let rows = wgpu::VertexBufferLayout {
            array_stride: 16,
            step_mode: wgpu::VertexStepMode::Instance,
            attributes: &wgpu::vertex_attr_array![0 => Float32x2, 1 => Float32x2],
        };
        Ok(Self { flock, pipeline: screen::pipeline(engine, &source, &[Some(rows)], format) })
    }
}

impl Game for Boids {
    fn frame(
        &mut self,
        engine: &Engine,
        encoder: &mut wgpu::CommandEncoder,
        screen: &wgpu::Texture,
    ) -> Result {
        let rows = engine.torch.record(encoder, || {
            self.flock.step()?;
            self.flock.boids.export()
        })?;
        let mut pass = screen::begin_pass(encoder, screen);
        // The world is square, and covers the screen.
        let side = screen.width().max(screen.height()) as f32;
        pass.set_viewport(0.0, 0.0, side, side, 0.0, 1.0);
        pass.set_pipeline(&self.pipeline);
        pass.set_vertex_buffer(0, rows.slice());
        pass.draw(0..3, 0..self.flock.boids.size(0) as u32);
        Ok(())
    }
}

fn main() -> ExitCode {
    engine::exit_code(run())
}

fn run() -> Result {
    use lexopt::prelude::*;
    let (mut count, mut frames, mut headless) = (100_000, None, false);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("boids") => count = parser.value()?.parse()?,
            Long("frames") => frames = Some(parser.value()?.parse()?),
            Long("headless") => headless = true,
            other => return Err(format!("{}\n\n{USAGE}", other.unexpected()).into()),
        }
    }
    if !headless {
        let start = |engine: &Engine, format| Boids::new(engine, format, count);
        return screen::play_in_window("boids", frames, start);
    }
    let mut engine = Engine::headless()?;
    let mut game = Boids::new(&engine, screen::HEADLESS_FORMAT, count)?;
    screen::play_headless(&mut engine, &mut game, [1280, 720], frames.unwrap_or(300))?;
    Ok(())
}
