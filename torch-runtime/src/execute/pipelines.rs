//! Compiles kernels, and keeps the pipelines.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use torch_shaders::{ArgSpace, Kernel};

use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::plan::MAX_ARG_BYTES;
use crate::util::{Cache, lock};

const PIPELINES: usize = 2048;

pub(super) struct Pipeline {
    pub(super) pipeline: wgpu::ComputePipeline,
    /// Shared by all kernels with as many pages and the same argument space, as are bind groups.
    pub(super) layout: wgpu::BindGroupLayout,
}

pub(super) struct Pipelines {
    compiled: Mutex<Cache<Kernel, Arc<Pipeline>>>,
    layouts: Mutex<FxHashMap<(u32, ArgSpace), wgpu::BindGroupLayout>>,
}

impl Pipelines {
    pub(super) fn new() -> Self {
        Self { compiled: Mutex::new(Cache::new(PIPELINES)), layouts: Mutex::default() }
    }

    /// No lock is held while compiling, so other threads' warm scopes go on.
    pub(super) fn get(&self, gpu: &Gpu, kernel: &Kernel) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.compiled).get(kernel) {
            return Ok(pipeline);
        }
        let key = (kernel.pages(), kernel.arg_space);
        let layout =
            lock(&self.layouts).entry(key).or_insert_with(|| bind_group_layout(gpu, key)).clone();
        let pipeline = Arc::new(Pipeline { pipeline: compile(gpu, kernel, &layout)?, layout });
        gpu.tally.pipelines_compiled.fetch_add(1, Relaxed);
        lock(&self.compiled).insert(kernel.clone(), pipeline.clone());
        Ok(pipeline)
    }
}

/// Every tensor is bound read-write. wgpu tracks usage by whole buffers and refuses one that is
/// both read-only and writable in a dispatch; this way an arena or a slab can hold a kernel's
/// inputs and its outputs.
fn bind_group_layout(gpu: &Gpu, (pages, args): (u32, ArgSpace)) -> wgpu::BindGroupLayout {
    let entry = |binding, ty, has_dynamic_offset, min_bytes| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset,
            min_binding_size: NonZeroU64::new(min_bytes),
        },
        count: None,
    };
    let storage = wgpu::BufferBindingType::Storage { read_only: false };
    let mut entries: Vec<_> = (0..pages).map(|page| entry(page, storage, false, 16)).collect();
    if args == ArgSpace::Uniform {
        entries.push(entry(pages, wgpu::BufferBindingType::Uniform, true, MAX_ARG_BYTES));
    }
    gpu.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

fn compile(
    gpu: &Gpu,
    kernel: &Kernel,
    layout: &wgpu::BindGroupLayout,
) -> Result<wgpu::ComputePipeline> {
    let source = kernel.wgsl();
    log::trace!("compiling a kernel:\n{source}");
    let scope = gpu.device.push_error_scope(wgpu::ErrorFilter::Validation);
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(source.into()),
    };
    #[allow(unsafe_code)]
    // SAFETY: wgpu's checks cost up to 12% of a matmul. Our kernels stay inside their bindings
    // without them: addresses come from layouts that ops have checked, edges are clamped, and
    // gathers check their indices. Every loop is bounded by a size, and no divisor is zero.
    let module = unsafe {
        gpu.device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
    };
    let layout = gpu.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(layout)],
        immediate_size: match kernel.arg_space {
            ArgSpace::Immediate => 4 * u32::from(kernel.arg_words),
            ArgSpace::Uniform => 0,
        },
    });
    let pipeline = gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some("torch-scope"),
        layout: Some(&layout),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    match pollster::block_on(scope.pop()) {
        Some(error) => Err(Error::Device { reason: format!("a kernel did not compile: {error}") }),
        None => gpu.check().map(|()| pipeline),
    }
}
