//! A conv net inks the outlines of a rendered scene, in the frame that draws it and at whatever size
//! the window has.

#[path = "../common/engine.rs"]
mod engine;
mod ink;
#[path = "../common/screen.rs"]
mod screen;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use torch::prelude::*;
use torch::{ColorSpace, ImageLayout, TextureOptions, wgpu};

use crate::engine::{Engine, Result};
use crate::ink::Ink;
use crate::screen::Game;

const USAGE: &str = "\
Usage: post_process [OPTIONS]

  --frames N  stop after this many frames (default: never, or 30 of each size with no window)
  --headless  draw to textures of several sizes, and print what a frame costs";

const SCENE_FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba16Float;
/// The net sees colours as a picture file would hold them, whatever the textures' formats.
const PIXELS: TextureOptions = TextureOptions::new(ImageLayout::Chw, ColorSpace::Srgb);

struct PostProcess {
    pipeline: wgpu::RenderPipeline,
    scene: wgpu::Texture,
    ink: Ink,
    frame: u32,
}

impl PostProcess {
    fn new(engine: &Engine) -> Self {
        Self {
            pipeline: screen::pipeline(engine, include_str!("scene.wgsl"), &[], SCENE_FORMAT),
            scene: screen::render_target(engine, SCENE_FORMAT, [1, 1]),
            ink: engine.torch.with(Ink::new),
            frame: 0,
        }
    }

    #[scoped(try)]
    #[profiled]
    fn apply(&self, screen: &wgpu::Texture) -> torch::Result<()> {
        let scene = lift!(Tensor::from_texture(&self.scene, PIXELS)?);
        let colors = scene.narrow(0, 0, 3).unsqueeze(0);
        self.ink.forward(colors).copy_to_texture(screen, PIXELS)
    }
}

impl Game for PostProcess {
    fn frame(
        &mut self,
        engine: &Engine,
        encoder: &mut wgpu::CommandEncoder,
        screen: &wgpu::Texture,
    ) -> Result {
        if self.scene.size() != screen.size() {
            let size = [screen.width(), screen.height()];
            self.scene = screen::render_target(engine, SCENE_FORMAT, size);
            // Otherwise the pool would keep what the largest size needed.
            engine.torch.empty_cache();
        }
        let mut pass = screen::begin_pass(encoder, &self.scene);
        pass.set_pipeline(&self.pipeline);
        pass.draw(0..3, self.frame..self.frame + 1);
        drop(pass);
        self.frame += 1;
        Ok(engine.torch.record(encoder, || self.apply(screen))?)
    }
}

fn main() -> ExitCode {
    engine::exit_code(run())
}

fn run() -> Result {
    use lexopt::prelude::*;
    let (mut frames, mut headless) = (None, false);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("frames") => frames = Some(parser.value()?.parse()?),
            Long("headless") => headless = true,
            other => return Err(format!("{}\n\n{USAGE}", other.unexpected()).into()),
        }
    }
    if !headless {
        return screen::play_in_window("post_process", frames, |it, _| Ok(PostProcess::new(it)));
    }
    let mut engine = Engine::headless()?;
    let mut game = PostProcess::new(&engine);
    for size in [[1280, 720], [1920, 1080], [1001, 603], [1280, 720]] {
        screen::play_headless(&mut engine, &mut game, size, frames.unwrap_or(30))?;
    }
    Ok(())
}
