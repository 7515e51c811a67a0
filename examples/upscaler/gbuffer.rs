//! The engine's side: a G-buffer in the formats that engines use, of which each frame fills as much as it has time for.

use torch::wgpu::{self, TextureFormat};

use crate::engine::Engine;
use crate::screen;

/// Colour, normal, motion, a reactive mask, and depth.
const FORMATS: [TextureFormat; 5] = [
    TextureFormat::Rgba16Float,
    TextureFormat::Rgb10a2Unorm,
    TextureFormat::Rg16Float,
    TextureFormat::R8Unorm,
    TextureFormat::Depth32Float,
];

pub(crate) struct Renderer(wgpu::RenderPipeline);

pub(crate) struct GBuffer {
    /// In the order of [`FORMATS`].
    pub(crate) textures: [wgpu::Texture; 5],
    /// The width and the height of the part that the last frame filled.
    pub(crate) filled: [u32; 2],
}

impl GBuffer {
    pub(crate) fn new(engine: &Engine, size: [u32; 2]) -> Self {
        Self {
            textures: FORMATS.map(|format| screen::render_target(engine, format, size)),
            filled: size,
        }
    }
}

impl Renderer {
    pub(crate) fn new(engine: &Engine) -> Self {
        let module = &engine.device.create_shader_module(wgpu::include_wgsl!("scene.wgsl"));
        let [colors @ .., depth] = FORMATS;
        Self(engine.device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: None,
            layout: None,
            vertex: wgpu::VertexState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                buffers: &[],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                targets: &colors.map(|format| Some(format.into())),
            }),
            primitive: Default::default(),
            depth_stencil: Some(wgpu::DepthStencilState {
                format: depth,
                depth_write_enabled: Some(true),
                depth_compare: Some(wgpu::CompareFunction::Always),
                stencil: Default::default(),
                bias: Default::default(),
            }),
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        }))
    }

    /// Draws a frame into the part of the G-buffer that is to be `filled`.
    pub(crate) fn draw(&self, encoder: &mut wgpu::CommandEncoder, gbuffer: &GBuffer, frame: u32) {
        let [colors @ .., depth] =
            &gbuffer.textures.each_ref().map(|it| it.create_view(&Default::default()));
        let attach = |view| {
            Some(wgpu::RenderPassColorAttachment {
                view,
                depth_slice: None,
                resolve_target: None,
                ops: Default::default(),
            })
        };
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &colors.each_ref().map(attach),
            depth_stencil_attachment: Some(wgpu::RenderPassDepthStencilAttachment {
                view: depth,
                depth_ops: Some(Default::default()),
                stencil_ops: None,
            }),
            ..Default::default()
        });
        let [width, height] = gbuffer.filled.map(|it| it as f32);
        pass.set_viewport(0.0, 0.0, width, height, 0.0, 1.0);
        pass.set_pipeline(&self.0);
        pass.draw(0..3, frame..frame + 1);
    }
}
