//! Compiles users' kernels. Unlike ours, they keep all of wgpu's run-time checks.

use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::graph::Shader;

pub(super) fn compile(
    gpu: &Gpu,
    shader: &Shader,
    layout: &wgpu::BindGroupLayout,
) -> Result<wgpu::ComputePipeline> {
    log::trace!("compiling the kernel {:?}:\n{}", shader.name, shader.source);
    let label = Some(shader.name);
    let scopes = [wgpu::ErrorFilter::Internal, wgpu::ErrorFilter::Validation]
        .map(|filter| gpu.device.push_error_scope(filter));
    let source = wgpu::ShaderSource::Wgsl(shader.source.as_str().into());
    let module = gpu.device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source });
    let layout = gpu.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(layout)],
        immediate_size: 0,
    });
    let pipeline = gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&layout),
        module: &module,
        entry_point: Some(&shader.entry_point),
        compilation_options: wgpu::PipelineCompilationOptions::default(),
        cache: None,
    });
    let [internal, validation] = scopes;
    let errors = [validation, internal].map(|scope| gpu.caught(scope));
    match errors.into_iter().flatten().next() {
        Some(error) => {
            Err(Error::Kernel { name: shader.name, position: None, reason: error.to_string() })
        }
        None => gpu.check().map(|()| pipeline),
    }
}
