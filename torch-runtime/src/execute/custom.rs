//! Compiles users' kernels. Unlike ours, they keep all of wgpu's run-time checks.

use super::layouts::pipeline_layout;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use torch_plan::Shader;

pub(super) fn compile(
    gpu: &Gpu,
    shader: &Shader,
    layout: &wgpu::BindGroupLayout,
) -> Result<wgpu::ComputePipeline> {
    log::trace!(target: "torch::wgsl", "{}", shader.source);
    let label = Some(shader.name);
    let source = wgpu::ShaderSource::Wgsl(shader.source.as_str().into());
    let make = || {
        gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout(gpu, layout, 0)),
            module: &gpu
                .device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: Some(&shader.entry_point),
            compilation_options: wgpu::PipelineCompilationOptions::default(),
            cache: gpu.driver_cache().as_ref(),
        })
    };
    gpu.compile(make).or_else(|reason| {
        gpu.check().and(Err(Error::Kernel { name: shader.name, position: None, reason }))
    })
}
