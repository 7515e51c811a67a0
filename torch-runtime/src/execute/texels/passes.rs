//! TexelPipelines that do what a copy would, for render targets and surfaces that allow none.

use std::num::NonZeroU64;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use wgpu::TextureFormat;
use wgpu::TextureViewDimension::{D2, D2Array};

use super::{Plane, Texel};
use crate::error::{Error, Result};
use crate::gpu::{Gpu, is_srgb};
use crate::memory::Block;
use crate::util::lock;

const LABEL: Option<&str> = Some("torch-scope texels");
/// As in the shader.
const WORKGROUP_SIZE: u32 = 64;

/// A texture's format, and whether it has several layers.
type Kind = (TextureFormat, bool);

/// The pipelines of each kind of texture that has needed one.
#[derive(Default)]
pub(crate) struct TexelPipelines {
    loads: Mutex<FxHashMap<Kind, wgpu::ComputePipeline>>,
    draws: Mutex<FxHashMap<Kind, wgpu::RenderPipeline>>,
}

impl TexelPipelines {
    pub(super) fn loader(&self, gpu: &Gpu, plane: &Plane) -> Result<wgpu::ComputePipeline> {
        compiled(gpu, &self.loads, plane, |module| {
            gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: LABEL,
                layout: None,
                module,
                entry_point: Some("load"),
                compilation_options: Default::default(),
                cache: None,
            })
        })
    }

    pub(super) fn drawer(&self, gpu: &Gpu, plane: &Plane) -> Result<wgpu::RenderPipeline> {
        compiled(gpu, &self.draws, plane, |module| {
            gpu.device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
                label: LABEL,
                layout: None,
                vertex: wgpu::VertexState {
                    module,
                    entry_point: Some("cover"),
                    compilation_options: Default::default(),
                    buffers: &[],
                },
                fragment: Some(wgpu::FragmentState {
                    module,
                    entry_point: Some("draw"),
                    compilation_options: Default::default(),
                    targets: &[Some(plane.texture.format().into())],
                }),
                primitive: Default::default(),
                depth_stencil: None,
                multisample: Default::default(),
                multiview_mask: None,
                cache: None,
            })
        })
    }
}

/// The pipeline for the plane's format, which `make` makes from its shader if there is none yet.
fn compiled<P: Clone>(
    gpu: &Gpu,
    known: &Mutex<FxHashMap<Kind, P>>,
    plane: &Plane,
    make: impl FnOnce(&wgpu::ShaderModule) -> P,
) -> Result<P> {
    let kind = (plane.texture.format(), is_layered(plane));
    if let Some(pipeline) = lock(known).get(&kind) {
        return Ok(pipeline.clone());
    }
    match gpu.compile(|| make(&shader(gpu, plane))) {
        Ok(pipeline) => Ok(lock(known).entry(kind).or_insert(pipeline).clone()),
        Err(why) => gpu.check().and(Err(Error::Texture {
            reason: format!(
                "with no usage for a copy it needs a shader, which did not compile: {why}"
            ),
        })),
    }
}

/// DX12 and OpenGL can show a shader one layer of such a texture only as an array.
fn is_layered(plane: &Plane) -> bool {
    plane.texture.depth_or_array_layers() > 1
}

pub(super) fn load(
    gpu: &Gpu,
    encoder: &mut wgpu::CommandEncoder,
    pipeline: &wgpu::ComputePipeline,
    plane: &Plane,
    block: &Block,
) {
    let view = view(plane, if is_layered(plane) { D2Array } else { D2 });
    let texture =
        wgpu::BindGroupEntry { binding: 0, resource: wgpu::BindingResource::TextureView(&view) };
    let group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: LABEL,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[texture, words(1, plane, block)],
    });
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(pipeline);
    pass.set_bind_group(0, &group, &[]);
    pass.dispatch_workgroups(plane.width.div_ceil(WORKGROUP_SIZE), plane.height, 1);
    gpu.tally.dispatches.fetch_add(1, Relaxed);
}

pub(super) fn draw(
    gpu: &Gpu,
    encoder: &mut wgpu::CommandEncoder,
    pipeline: &wgpu::RenderPipeline,
    plane: &Plane,
    block: &Block,
) {
    let group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: LABEL,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[words(2, plane, block)],
    });
    let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
        label: LABEL,
        color_attachments: &[Some(wgpu::RenderPassColorAttachment {
            view: &view(plane, D2),
            depth_slice: None,
            resolve_target: None,
            ops: wgpu::Operations::default(),
        })],
        ..Default::default()
    });
    pass.set_pipeline(pipeline);
    pass.set_bind_group(0, &group, &[]);
    // The instance's number carries the pitch, which saves a uniform buffer.
    pass.draw(0..3, plane.pitch()..plane.pitch() + 1);
}

fn shader(gpu: &Gpu, plane: &Plane) -> wgpu::ShaderModule {
    let is = |texel| plane.texel == texel;
    let (picture, layer) =
        if is_layered(plane) { ("texture_2d_array", "0, ") } else { ("texture_2d", "") };
    let source = format!(
        "const BGRA = {}; const HALVES = {}; const FLOAT = {}; const SRGB = {};
@group(0) @binding(0) var picture: {picture}<f32>;
fn texel(at: vec2u) -> vec4f {{ return textureLoad(picture, at, {layer}0); }}
{}",
        is(Texel::Bgra8),
        is(Texel::Rgba16F),
        is(Texel::R32F),
        is_srgb(plane.texture.format()),
        include_str!("texels.wgsl")
    );
    gpu.tally.pipelines_compiled.fetch_add(1, Relaxed);
    log::trace!(target: "torch::wgsl", "{source}");
    let source = wgpu::ShaderSource::Wgsl(source.into());
    gpu.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: LABEL, source })
}

fn view(plane: &Plane, dimension: wgpu::TextureViewDimension) -> wgpu::TextureView {
    plane.texture.create_view(&wgpu::TextureViewDescriptor {
        label: LABEL,
        dimension: Some(dimension),
        base_mip_level: plane.mip_level,
        mip_level_count: Some(1),
        base_array_layer: plane.layer,
        array_layer_count: Some(1),
        ..Default::default()
    })
}

fn words<'a>(binding: u32, plane: &Plane, block: &'a Block) -> wgpu::BindGroupEntry<'a> {
    let (buffer, offset, size) = (block.buffer(), block.offset(), NonZeroU64::new(plane.bytes()));
    let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
    wgpu::BindGroupEntry { binding, resource }
}
