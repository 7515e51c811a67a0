//! Compiles kernels, and keeps the pipelines.

use std::hash::Hash;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use torch_shaders::{ArgSpace, KernelSpec};

use crate::error::{Error, Result};
use crate::gpu::{Gpu, fixed_pipeline};
use crate::util::{Cache, lock};
use torch_plan::Shader;
use torch_plan::{Code, Launch, MAX_ARG_BYTES};

const PIPELINES: usize = 2048;
const CUSTOM_PIPELINES: usize = 512;

/// What decides a kernel's bind group layout.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    pages: u32,
    args: ArgSpace,
    /// Whether it is a user's, whose bindings have sizes of their own.
    custom: bool,
    /// A bit for each storage binding that is read-only.
    read_only: u16,
}

impl Signature {
    /// The start and size of each uniform binding, within one launch's arguments.
    pub(super) fn uniforms(self) -> &'static [(u64, u64)] {
        const LENGTHS: u64 = 4 * Shader::LENGTH_WORDS as u64;
        match self.args {
            ArgSpace::Immediate => &[],
            ArgSpace::Uniform if self.custom => &[(0, LENGTHS), (LENGTHS, MAX_ARG_BYTES - LENGTHS)],
            ArgSpace::Uniform => &[(0, MAX_ARG_BYTES)],
        }
    }
}

pub(super) struct Pipeline {
    pub(super) pipeline: wgpu::ComputePipeline,
    /// Shared by all kernels with the same signature, as are bind groups.
    pub(super) layout: wgpu::BindGroupLayout,
    pub(super) signature: Signature,
}

pub(super) struct Pipelines {
    compiled: Mutex<Cache<KernelSpec, Arc<Pipeline>>>,
    custom: Mutex<Cache<u64, Arc<Pipeline>>>,
    layouts: Mutex<FxHashMap<Signature, wgpu::BindGroupLayout>>,
}

impl Pipelines {
    pub(super) fn new() -> Self {
        Self {
            compiled: Mutex::new(Cache::new(PIPELINES)),
            custom: Mutex::new(Cache::new(CUSTOM_PIPELINES)),
            layouts: Mutex::default(),
        }
    }

    pub(super) fn get(&self, gpu: &Gpu, launch: &Launch) -> Result<Arc<Pipeline>> {
        match &launch.kernel {
            Code::Generated(kernel) => {
                let signature = Signature {
                    pages: kernel.storage_bindings(),
                    args: kernel.arg_space,
                    custom: false,
                    read_only: 0,
                };
                self.find(gpu, &self.compiled, &**kernel, signature, |layout| {
                    gpu.check()?;
                    gpu.compile(|| compile(gpu, kernel, layout)).map_err(|why| {
                        if gpu.check().is_err() {
                            super::fallback::note_fatal(&gpu.info, launch.fast_paths);
                        }
                        Error::Device { reason: format!("a kernel did not compile: {why}") }
                    })
                })
            }
            Code::Custom { shader, .. } => self.custom(gpu, shader),
        }
    }

    /// Compiles those of `launches` that are new on several threads, since a driver takes up to a second
    /// over one. A failure is left for [`Self::get`] to meet again.
    #[cfg(not(target_family = "wasm"))]
    pub(super) fn compile_ahead<'a>(&self, gpu: &Gpu, launches: impl Iterator<Item = &'a Launch>) {
        let mut seen = rustc_hash::FxHashSet::default();
        let new: Vec<&Launch> = launches
            .filter(|launch| {
                matches!(&launch.kernel, Code::Generated(kernel) if lock(&self.compiled).get(&**kernel).is_none() && seen.insert(kernel))
            })
            .collect();
        if new.len() < 2 {
            return;
        }
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(new.len());
        let queue = Mutex::new(new.into_iter());
        let next = || lock(&queue).next();
        let work = || std::iter::from_fn(next).for_each(|launch| drop(self.get(gpu, launch)));
        std::thread::scope(|scope| {
            // A driver's compiler recurses deeply. Where no thread starts, this one does the work.
            let spawn =
                || std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work);
            let helpers: Vec<_> = (1..threads).filter_map(|_| spawn().ok()).collect();
            work();
            // Unlike the scope's end, this waits until the driver has cleaned up after each thread.
            helpers
                .into_iter()
                .try_for_each(|helper| helper.join())
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
    }

    /// A browser compiles in the background by itself.
    #[cfg(target_family = "wasm")]
    pub(super) fn compile_ahead<'a>(&self, _: &Gpu, _: impl Iterator<Item = &'a Launch>) {}

    pub(super) fn custom(&self, gpu: &Gpu, shader: &Shader) -> Result<Arc<Pipeline>> {
        let (pages, read_only) = (shader.tensors, shader.read_only);
        let signature = Signature { pages, args: ArgSpace::Uniform, custom: true, read_only };
        self.find(gpu, &self.custom, &shader.id, signature, |layout| {
            super::custom::compile(gpu, shader, layout)
        })
    }

    /// The kernel that copies its first binding to its second.
    pub(super) fn copier(&self, gpu: &Gpu) -> Result<Arc<Pipeline>> {
        /// No user's shader has this number.
        const ID: u64 = u64::MAX;
        let signature =
            Signature { pages: 2, args: ArgSpace::Immediate, custom: false, read_only: 0 };
        self.find(gpu, &self.custom, &ID, signature, |layout| {
            let make = || {
                let layout = pipeline_layout(gpu, layout, 0);
                fixed_pipeline(&gpu.device, None, include_str!("copy.wgsl"), Some(&layout))
            };
            gpu.compile(make).map_err(|reason| Error::Device { reason })
        })
    }

    /// No lock is held while compiling, so other threads' warm scopes go on.
    fn find<K: Clone + Eq + Hash>(
        &self,
        gpu: &Gpu,
        cache: &Mutex<Cache<K, Arc<Pipeline>>>,
        key: &K,
        signature: Signature,
        compile: impl FnOnce(&wgpu::BindGroupLayout) -> Result<wgpu::ComputePipeline>,
    ) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(cache).get(key) {
            return Ok(pipeline);
        }
        let layout = lock(&self.layouts)
            .entry(signature)
            .or_insert_with(|| bind_group_layout(gpu, signature))
            .clone();
        let pipeline = Arc::new(Pipeline { pipeline: compile(&layout)?, layout, signature });
        gpu.tally.pipelines_compiled.fetch_add(1, Relaxed);
        lock(cache).insert(key.clone(), pipeline.clone());
        Ok(pipeline)
    }
}

/// Our own kernels bind every tensor read-write. wgpu tracks usage by whole buffers and refuses one that is
/// both read-only and writable in a dispatch; this way an arena or a slab can hold a kernel's
/// inputs and its outputs.
fn bind_group_layout(gpu: &Gpu, signature: Signature) -> wgpu::BindGroupLayout {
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
    let storage = |page: u32| wgpu::BufferBindingType::Storage {
        read_only: signature.read_only >> page & 1 != 0,
    };
    let (pages, least) = (signature.pages, if signature.custom { 0 } else { 16 });
    let mut entries: Vec<_> =
        (0..pages).map(|page| entry(page, storage(page), false, least)).collect();
    for (binding, &(_, bytes)) in (pages..).zip(signature.uniforms()) {
        entries.push(entry(binding, wgpu::BufferBindingType::Uniform, true, bytes));
    }
    gpu.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

pub(super) fn pipeline_layout(
    gpu: &Gpu,
    layout: &wgpu::BindGroupLayout,
    immediate_size: u32,
) -> wgpu::PipelineLayout {
    gpu.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(layout)],
        immediate_size,
    })
}

fn compile(
    gpu: &Gpu,
    kernel: &KernelSpec,
    layout: &wgpu::BindGroupLayout,
) -> wgpu::ComputePipeline {
    let source = gpu.shader_source(kernel);
    let descriptor = wgpu::ShaderModuleDescriptor { label: None, source };
    let checks = match kernel.features.bounds_checks {
        true => wgpu::ShaderRuntimeChecks::checked(),
        false => wgpu::ShaderRuntimeChecks::unchecked(),
    };
    #[allow(unsafe_code)]
    // SAFETY: wgpu's checks cost up to 12% of a matmul. Our kernels stay inside their bindings
    // without them: addresses come from layouts that ops have checked, edges are clamped, and
    // gathers check their indices. Every loop is bounded by a size, and no divisor is zero.
    let module = unsafe { gpu.device.create_shader_module_trusted(descriptor, checks) };
    let immediate_size = match kernel.arg_space {
        ArgSpace::Immediate => 4 * u32::from(kernel.arg_words),
        ArgSpace::Uniform => 0,
    };
    gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some("torch-scope"),
        layout: Some(&pipeline_layout(gpu, layout, immediate_size)),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    })
}
