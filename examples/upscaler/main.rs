//! A temporal upscaler in the engine's encoder: a G-buffer goes in as it is, at a resolution that changes, and a storage
//! texture comes out. The network learns at start-up, from small frames that it draws twice.

#[path = "../common/engine.rs"]
mod engine;
mod gbuffer;
mod net;
#[allow(dead_code)]
#[path = "../common/screen.rs"]
mod screen;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use torch::prelude::*;
use torch::wgpu::{self, TextureUsages};

use crate::engine::{Engine, Result};
use crate::gbuffer::{GBuffer, Renderer};
use crate::net::{Net, PIXELS};
use crate::screen::Game;

const USAGE: &str = "\
Usage: upscaler [OPTIONS]

  --frames N  stop after this many frames (default: never, or 90 with no window)
  --steps N   steps of learning at start-up (default: 600)
  --fit MIB   the memory that a frame may take (default: 32)
  --headless  draw to a texture of 3840×2160, and print what a frame costs";

/// The share of the screen's width and height that is drawn, in percent. An engine would follow its frame time.
const SCALES: [u32; 3] = [50, 42, 33];
/// The size of the pictures that the network learns from.
const LESSON_SIZE: [u32; 2] = [128, 72];

struct Upscaler {
    renderer: Renderer,
    net: Net,
    limit: u64,
    frames_of_each_scale: u32,
    gbuffer: GBuffer,
    /// The last picture, and the texture for the next.
    pictures: [wgpu::Texture; 2],
    frame: u32,
}

fn picture(engine: &Engine, [width, height]: [u32; 2]) -> wgpu::Texture {
    engine.device.create_texture(&wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format: wgpu::TextureFormat::Rgba16Float,
        usage: TextureUsages::STORAGE_BINDING | TextureUsages::TEXTURE_BINDING,
        view_formats: &[],
    })
}

impl Upscaler {
    fn new(engine: &Engine, steps: u32, limit: u64) -> Result<Self> {
        let mut own = Self {
            renderer: Renderer::new(engine),
            net: engine.torch.with(Net::new),
            limit,
            frames_of_each_scale: 30,
            gbuffer: GBuffer::new(engine, LESSON_SIZE),
            pictures: [(); 2].map(|()| picture(engine, LESSON_SIZE)),
            frame: 0,
        };
        engine.torch.with(|| own.learn(engine, steps))?;
        engine.torch.with(|| own.net.half());
        Ok(own)
    }

    /// Draws the next frame, at this scale of the pictures' size.
    fn draw(&mut self, encoder: &mut wgpu::CommandEncoder, scale: u32) {
        self.frame += 1;
        self.pictures.swap(0, 1);
        self.gbuffer.filled = [self.pictures[0].width(), self.pictures[0].height()]
            .map(|it| (it * scale).div_ceil(100));
        self.renderer.draw(encoder, &self.gbuffer, self.frame);
    }

    /// The truth of each step is the same frame with 16 samples in a pixel.
    fn learn(&mut self, engine: &Engine, steps: u32) -> Result {
        let (sharp, mut adam) =
            (GBuffer::new(engine, LESSON_SIZE.map(|it| 4 * it)), optim::Adam::new(&self.net, 0.0));
        for step in 0..steps as usize {
            let mut encoder = engine.device.create_command_encoder(&Default::default());
            // The camera jumps now and then, so that the network sees the scene from all round.
            self.frame += if step % 12 == 0 { 250 } else { 0 };
            self.draw(&mut encoder, SCALES[step / 4 % SCALES.len()]);
            self.renderer.draw(&mut encoder, &sharp, self.frame);
            adam.set_lr(0.003 * (1.0 - step as f64 / f64::from(steps)));
            let Self { net, gbuffer, pictures: [last, next], .. } = &*self;
            engine.torch.record(&mut encoder, || {
                scope!({
                    let truth = lift!(Tensor::from_texture(&sharp.textures[0], PIXELS)?)
                        .narrow(0, 0, 3)
                        .unsqueeze(0);
                    let picture =
                        net.forward(truth.scope(), &gbuffer.textures, gbuffer.filled, last)?;
                    (picture - truth.avg_pool2d(Window::new(4))).abs().mean().backward();
                    adam.step();
                    adam.zero_grad();
                    picture.copy_to_texture(next, PIXELS)
                })
            })?;
            engine.queue.submit([encoder.finish()]);
        }
        Ok(())
    }

    #[scoped(try, fit = self.limit)]
    #[profiled]
    fn upscale(&self) -> torch::Result<()> {
        let (Self { net, gbuffer, pictures: [last, next], .. }, scope) =
            (self, torch::zeros([]).scope());
        torch::no_grad(|| net.forward(scope, &gbuffer.textures, gbuffer.filled, last))?
            .copy_to_texture(next, PIXELS)
    }

    #[scoped(try)]
    fn present(&self, screen: &wgpu::Texture) -> torch::Result<()> {
        let shown = PIXELS.region([0, 0], [screen.width(), screen.height()]);
        lift!(Tensor::from_texture(&self.pictures[1], shown)?).copy_to_texture(screen, PIXELS)
    }
}

impl Game for Upscaler {
    fn frame(
        &mut self,
        engine: &Engine,
        encoder: &mut wgpu::CommandEncoder,
        screen: &wgpu::Texture,
    ) -> Result {
        // Strips divide the picture best if its sides have many factors.
        let size = [screen.width(), screen.height()].map(|it| it.next_multiple_of(8));
        if [self.pictures[0].width(), self.pictures[0].height()] != size {
            self.gbuffer = GBuffer::new(engine, size.map(|it| it / 2));
            self.pictures = [(); 2].map(|()| picture(engine, size));
            engine.torch.empty_cache();
        }
        self.draw(
            encoder,
            SCALES[(self.frame / self.frames_of_each_scale) as usize % SCALES.len()],
        );
        Ok(engine.torch.record(encoder, || self.upscale().and_then(|()| self.present(screen)))?)
    }
}

fn main() -> ExitCode {
    engine::exit_code(run())
}

fn run() -> Result {
    use lexopt::prelude::*;
    let (mut frames, mut steps, mut mebibytes, mut headless) = (None, 600, 32.0f64, false);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("frames") => frames = Some(parser.value()?.parse()?),
            Long("steps") => steps = parser.value()?.parse()?,
            Long("fit") => mebibytes = parser.value()?.parse()?,
            Long("headless") => headless = true,
            other => return Err(format!("{}\n\n{USAGE}", other.unexpected()).into()),
        }
    }
    let limit = (mebibytes * f64::from(1 << 20)) as u64;
    if !headless {
        return screen::play_in_window("upscaler", frames, |engine, _| {
            Upscaler::new(engine, steps, limit)
        });
    }
    let mut engine = Engine::headless()?;
    let mut game = Upscaler::new(&engine, steps, limit)?;
    // The first round meets each scale for the first time.
    for _ in 0..2 {
        screen::play_headless(&mut engine, &mut game, [3840, 2160], frames.unwrap_or(90))?;
    }
    engine.torch.arenas().iter().filter(|it| it.fit.is_some()).for_each(|it| println!("{it}"));
    Ok(())
}
