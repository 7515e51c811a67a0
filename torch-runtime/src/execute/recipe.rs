//! All that wgpu needs to make a generated kernel's pipeline. Unlike a [`KernelSpec`], a recipe can be saved.

use torch_shaders::{ArgSpace, Binding, Body, KernelSpec, Space, TexelAccess, TexelFormat, Texels};

use super::layouts::{Layouts, Signature, Textures, pipeline_layout};
use super::pipelines::{Pipeline, Stage};
use crate::gpu::{Gpu, KernelSource, binding_type, texture_format};

/// Equal recipes give the same pipeline.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Recipe {
    pub(crate) source: KernelSource,
    pub(crate) has_bounds_checks: bool,
    /// The number of bindings before the arguments.
    pub(crate) bindings: u32,
    /// Those that are textures, each with its number.
    pub(crate) textures: Vec<(u32, Texels)>,
    /// The size of the arguments if they are immediate data, or else 0.
    pub(crate) immediate_bytes: u32,
    /// The format that the kernel renders to, if it is a fragment shader.
    pub(crate) attachment: Option<TexelFormat>,
}

impl Recipe {
    pub(super) fn of(kernel: &KernelSpec, gpu: &Gpu) -> Self {
        let numbered = |next: &mut u32, binding: &Binding| {
            let number = std::mem::replace(next, *next + binding.pages());
            Some(match binding.space {
                // A curve changes the source, and nothing of the binding.
                Space::Texture(texels) if binding.pages() > 0 => {
                    Some((number, Texels { curve: None, ..texels }))
                }
                _ => None,
            })
        };
        Self {
            source: gpu.kernel_source(kernel),
            has_bounds_checks: kernel.features.bounds_checks,
            bindings: kernel.storage_bindings(),
            textures: kernel.bindings.iter().scan(0, numbered).flatten().collect(),
            immediate_bytes: match kernel.arg_space {
                ArgSpace::Immediate => 4 * u32::from(kernel.arg_words),
                ArgSpace::Uniform => 0,
            },
            attachment: match kernel.body {
                Body::Draw(draw) if draw.texels.access == TexelAccess::Render => {
                    Some(draw.texels.format)
                }
                _ => None,
            },
        }
    }

    /// Makes the pipeline, which the GPU's tools show as `name`. The caller catches wgpu's errors.
    pub(super) fn compile(
        &self,
        gpu: &Gpu,
        layouts: &Layouts,
        name: &str,
    ) -> Result<Pipeline, String> {
        let args = if self.immediate_bytes > 0 { ArgSpace::Immediate } else { ArgSpace::Uniform };
        let typed = |&(number, texels): &(u32, Texels)| Some((number, binding_type(texels)?));
        let textures = Textures {
            bindings: self.textures.iter().filter_map(typed).collect(),
            is_for_a_render_pass: self.attachment.is_some(),
        };
        let (signature, layout) = layouts.find(gpu, Signature::own(self.bindings, args), textures);

        let (label, source) = (Some(name), gpu.shader_source(&self.source)?);
        let descriptor = wgpu::ShaderModuleDescriptor { label, source };
        let checks = match self.has_bounds_checks {
            true => wgpu::ShaderRuntimeChecks::checked(),
            false => wgpu::ShaderRuntimeChecks::unchecked(),
        };
        #[allow(unsafe_code)]
        // SAFETY: wgpu's checks cost up to 12% of a matmul. Our kernels stay inside their bindings
        // without them: addresses come from layouts that ops have checked, edges are clamped, and
        // gathers check their indices. Every loop is bounded by a size, and no divisor is zero.
        // A recipe from a file is dispatched only once the generator has given an equal one.
        let module = unsafe { gpu.device.create_shader_module_trusted(descriptor, checks) };
        let stage =
            self.stage(gpu, label, &module, &pipeline_layout(gpu, &layout, self.immediate_bytes));
        Ok(Pipeline { stage, layout, signature })
    }

    fn stage(
        &self,
        gpu: &Gpu,
        label: Option<&str>,
        module: &wgpu::ShaderModule,
        layout: &wgpu::PipelineLayout,
    ) -> Stage {
        let cache = gpu.driver_cache();
        let Some(format) = self.attachment else {
            let descriptor = wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(layout),
                module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: cache.as_ref(),
            };
            return Stage::Compute(gpu.device.create_compute_pipeline(&descriptor));
        };
        Stage::Render(gpu.device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label,
            layout: Some(layout),
            vertex: wgpu::VertexState {
                module,
                entry_point: Some("cover"),
                compilation_options: Default::default(),
                buffers: &[],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: Some("main"),
                compilation_options: Default::default(),
                targets: &[Some(texture_format(format).into())],
            }),
            primitive: Default::default(),
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: cache.as_ref(),
        }))
    }
}
