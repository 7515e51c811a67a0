//! Where a game draws: a window, or a texture in its place.

use std::sync::Arc;
use std::time::Instant;

use torch::wgpu::{self, CurrentSurfaceTexture, TextureFormat, TextureUsages};
use winit::application::ApplicationHandler;
use winit::event::WindowEvent;
use winit::event_loop::{ActiveEventLoop, EventLoop};
use winit::window::{Window, WindowId};

use crate::engine::{self, Engine, Result};

/// The format of the texture that stands in for a window.
pub(crate) const HEADLESS_FORMAT: TextureFormat = TextureFormat::Bgra8UnormSrgb;

pub(crate) trait Game {
    /// Encodes one frame, which ends with a picture on `screen`.
    fn frame(
        &mut self,
        engine: &Engine,
        encoder: &mut wgpu::CommandEncoder,
        screen: &wgpu::Texture,
    ) -> Result;
}

pub(crate) fn render_target(
    engine: &Engine,
    format: TextureFormat,
    [width, height]: [u32; 2],
) -> wgpu::Texture {
    engine.device.create_texture(&wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format,
        usage: TextureUsages::RENDER_ATTACHMENT | TextureUsages::TEXTURE_BINDING,
        view_formats: &[],
    })
}

/// A render pass that starts by clearing `target` to black.
pub(crate) fn begin_pass<'a>(
    encoder: &'a mut wgpu::CommandEncoder,
    target: &wgpu::Texture,
) -> wgpu::RenderPass<'a> {
    encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
        color_attachments: &[Some(wgpu::RenderPassColorAttachment {
            view: &target.create_view(&Default::default()),
            depth_slice: None,
            resolve_target: None,
            ops: wgpu::Operations {
                load: wgpu::LoadOp::Clear(wgpu::Color::BLACK),
                store: wgpu::StoreOp::Store,
            },
        })],
        ..Default::default()
    })
}

/// A pipeline from a shader that has one vertex function and one fragment function.
pub(crate) fn pipeline(
    engine: &Engine,
    source: &str,
    buffers: &[Option<wgpu::VertexBufferLayout>],
    format: TextureFormat,
) -> wgpu::RenderPipeline {
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let module =
        &engine.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    engine.device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState {
            module,
            entry_point: None,
            compilation_options: Default::default(),
            buffers,
        },
        fragment: Some(wgpu::FragmentState {
            module,
            entry_point: None,
            compilation_options: Default::default(),
            targets: &[Some(format.into())],
        }),
        primitive: Default::default(),
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    })
}

/// Plays `frames` frames on a texture of this size, prints what the later ones cost, and gives it.
pub(crate) fn play_headless(
    engine: &mut Engine,
    game: &mut impl Game,
    size: [u32; 2],
    frames: u32,
) -> Result<wgpu::Texture> {
    let screen = render_target(engine, HEADLESS_FORMAT, size);
    let mut play = |frames: u32| -> Result<f64> {
        let start = Instant::now();
        for _ in 0..frames {
            engine.frame(|engine, encoder| game.frame(engine, encoder, &screen))?;
        }
        engine.wait_until_in_flight(0)?;
        Ok(start.elapsed().as_secs_f64() * 1e3 / f64::from(frames))
    };
    // The first may compile kernels.
    play(frames.min(1))?;
    if frames > 1 {
        let millis = play(frames - 1)?;
        let stats = engine.torch.memory_stats();
        let megabytes = (stats.active_bytes + stats.pooled_bytes) as f64 / f64::from(1 << 20);
        println!("{}×{}: {millis:.3} ms a frame, {megabytes:.2} MB held", size[0], size[1]);
    }
    Ok(screen)
}

/// Plays in a window until that is closed, or for `frames` frames. `start` is given its format.
pub(crate) fn play_in_window<G: Game>(
    title: &str,
    frames: Option<u32>,
    start: impl Fn(&Engine, TextureFormat) -> Result<G>,
) -> Result {
    let events = EventLoop::new()
        .map_err(|error| format!("there is no display; try --headless\n{error}"))?;
    let mut app = App { title, frames, start: &start, open: None, outcome: Ok(()) };
    events.run_app(&mut app)?;
    app.outcome
}

struct App<'a, G> {
    title: &'a str,
    frames: Option<u32>,
    start: &'a dyn Fn(&Engine, TextureFormat) -> Result<G>,
    open: Option<Open<G>>,
    outcome: Result,
}

struct Open<G> {
    game: G,
    surface: wgpu::Surface<'static>,
    config: wgpu::SurfaceConfiguration,
    engine: Engine,
    window: Arc<Window>,
}

impl<G: Game> App<'_, G> {
    fn open(&self, events: &ActiveEventLoop) -> Result<Open<G>> {
        let attributes = Window::default_attributes().with_title(self.title);
        let (window, instance) = (Arc::new(events.create_window(attributes)?), engine::instance());
        let surface = instance.create_surface(window.clone())?;
        let adapter = engine::adapter(&instance, Some(&surface))?;
        let formats = surface.get_capabilities(&adapter).formats;
        let format = formats.into_iter().find(TextureFormat::is_srgb);
        let (Some(format), Some(config)) = (format, surface.get_default_config(&adapter, 0, 0))
        else {
            return Err("the adapter cannot draw sRGB to this window".into());
        };
        let engine = Engine::new(&adapter)?;
        let present_mode = wgpu::PresentMode::AutoVsync;
        let config = wgpu::SurfaceConfiguration { format, present_mode, ..config };
        Ok(Open { game: (self.start)(&engine, format)?, surface, config, engine, window })
    }

    fn stop(&mut self, events: &ActiveEventLoop, outcome: Result) {
        (self.open, self.outcome) = (None, outcome);
        events.exit();
    }
}

impl<G: Game> Open<G> {
    /// Whether there was anything to draw on.
    fn draw(&mut self) -> Result<bool> {
        let Self { game, surface, config, engine, window } = self;
        let size = window.inner_size();
        if size.width == 0 || size.height == 0 {
            return Ok(false);
        }
        window.request_redraw();
        if [size.width, size.height] != [config.width, config.height] {
            [config.width, config.height] = [size.width, size.height];
            surface.configure(&engine.device, config);
        }
        let screen = match surface.get_current_texture() {
            CurrentSurfaceTexture::Success(screen) | CurrentSurfaceTexture::Suboptimal(screen) => {
                screen
            }
            CurrentSurfaceTexture::Timeout | CurrentSurfaceTexture::Occluded => return Ok(false),
            CurrentSurfaceTexture::Outdated => {
                surface.configure(&engine.device, config);
                return Ok(false);
            }
            failure => return Err(format!("the window's surface failed: {failure:?}").into()),
        };
        engine.frame(|engine, encoder| game.frame(engine, encoder, &screen.texture))?;
        engine.queue.present(screen);
        Ok(true)
    }
}

impl<G: Game> ApplicationHandler for App<'_, G> {
    fn resumed(&mut self, events: &ActiveEventLoop) {
        match self.open(events) {
            Ok(open) => self.open.insert(open).window.request_redraw(),
            Err(error) => self.stop(events, Err(error)),
        }
    }

    fn window_event(&mut self, events: &ActiveEventLoop, _: WindowId, event: WindowEvent) {
        let Some(open) = &mut self.open else { return };
        match event {
            WindowEvent::CloseRequested => self.stop(events, Ok(())),
            WindowEvent::RedrawRequested if self.frames == Some(0) => self.stop(events, Ok(())),
            WindowEvent::RedrawRequested => match open.draw() {
                Ok(drawn) => self.frames = self.frames.map(|left| left - u32::from(drawn)),
                Err(error) => self.stop(events, Err(error)),
            },
            WindowEvent::Resized(_) => open.window.request_redraw(),
            _ => {}
        }
    }
}
