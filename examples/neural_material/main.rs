//! A hash grid and two layers learn a picture while a fragment shader draws them, a few steps in each frame. The network
//! is written once, as layers, and `torch::shader_fn` makes its WGSL.

mod by_hand;
#[path = "../common/engine.rs"]
mod engine;
mod material;
mod picture;
#[path = "../common/screen.rs"]
mod screen;
#[cfg(test)]
mod tests;
mod timing;

use std::path::PathBuf;
use std::process::ExitCode;

use torch::{ShaderFn, Tensor, wgpu};

use crate::engine::{Engine, Result};
use crate::material::Material;
use crate::screen::Game;

const USAGE: &str = "\
Usage: neural_material [OPTIONS]

  --picture FILE  learn this PNG, JPEG or WebP (default: a wall of marble tiles)
  --steps N       steps of training in each frame (default: 2)
  --half          pack the weights as halves
  --frames N      stop after this many frames (default: never, or 300 with no window)
  --headless      draw to a texture, and print what a frame costs and what is left to learn
  --wgsl          print the function that is generated
  --time          time that function against WGSL written by hand, at 1080p and with no window
  --only TEXT     of the 30 forms written by hand, time those whose line has this text; it can be repeated";

const DRAW: &str = include_str!("draw.wgsl");

#[derive(Clone, Copy)]
struct Settings {
    steps: u32,
    batch: usize,
    half: bool,
}

struct NeuralMaterial {
    material: Material,
    shader: ShaderFn,
    pipeline: wgpu::RenderPipeline,
    settings: Settings,
}

impl NeuralMaterial {
    fn new(
        engine: &Engine,
        format: wgpu::TextureFormat,
        picture: Tensor,
        settings: Settings,
    ) -> Result<Self> {
        let material = engine.torch.with(|| Material::new(picture));
        let shader = material.shader(settings.half)?;
        let pipeline = screen::pipeline(engine, &(shader.wgsl(0, 0) + DRAW), &[], format);
        Ok(Self { material, shader, pipeline, settings })
    }
}

impl Game for NeuralMaterial {
    fn frame(
        &mut self,
        engine: &Engine,
        encoder: &mut wgpu::CommandEncoder,
        screen: &wgpu::Texture,
    ) -> Result {
        let weights = engine.torch.record(encoder, || {
            for _ in 0..self.settings.steps {
                self.material.learn(self.settings.batch)?;
            }
            self.shader.update()?;
            self.shader.weights().export()
        })?;
        draw(
            engine,
            &mut screen::begin_pass(encoder, screen),
            &self.pipeline,
            &[weights.binding()],
        );
        Ok(())
    }
}

/// Covers the pass's target, with these resources at the bindings from 0 on.
fn draw(
    engine: &Engine,
    pass: &mut wgpu::RenderPass,
    pipeline: &wgpu::RenderPipeline,
    resources: &[wgpu::BindingResource],
) {
    let entries = (0..)
        .zip(resources.iter().cloned())
        .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource });
    let group = engine.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &entries.collect::<Vec<_>>(),
    });
    pass.set_pipeline(pipeline);
    pass.set_bind_group(0, &group, &[]);
    pass.draw(0..3, 0..1);
}

fn main() -> ExitCode {
    engine::exit_code(run())
}

fn run() -> Result {
    use lexopt::prelude::*;
    let mut settings = Settings { steps: 2, batch: 1 << 14, half: false };
    let (mut path, mut frames, mut only) = (None, None, Vec::new());
    let (mut headless, mut prints_wgsl, mut times) = (false, false, false);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("picture") => path = Some(PathBuf::from(parser.value()?)),
            Long("steps") => settings.steps = parser.value()?.parse()?,
            Long("half") => settings.half = true,
            Long("frames") => frames = Some(parser.value()?.parse()?),
            Long("headless") => headless = true,
            Long("wgsl") => prints_wgsl = true,
            Long("time") => times = true,
            Long("only") => only.push(parser.value()?.string()?),
            other => return Err(format!("{}\n\n{USAGE}", other.unexpected()).into()),
        }
    }
    let image = path.map_or_else(|| Ok(picture::tiles(1024)), |path| picture::open(&path))?;
    let start = |engine: &Engine, format| {
        NeuralMaterial::new(engine, format, engine.torch.with(|| picture::upload(&image)), settings)
    };
    if !(headless || prints_wgsl || times) {
        return screen::play_in_window("neural_material", frames, start);
    }
    let mut engine = Engine::headless()?;
    let mut game = start(&engine, screen::HEADLESS_FORMAT)?;
    if prints_wgsl {
        print!("{}", game.shader.wgsl(0, 0));
    } else if times {
        timing::report(&mut engine, &game.material, frames.unwrap_or(50), &only)?;
    } else {
        screen::play_headless(&mut engine, &mut game, [1920, 1080], frames.unwrap_or(300))?;
        let error = engine.torch.with(|| game.material.error(1 << 16));
        println!("PSNR: {:.1} dB", -10.0 * error.log10());
    }
    Ok(())
}
