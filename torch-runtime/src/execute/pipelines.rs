//! Compiles kernels, and keeps the pipelines.

use std::hash::Hash;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use torch_shaders::{ArgSpace, Binding, Body, KernelSpec, Space, TexelAccess, Texels};

use crate::error::{Error, Result};
use crate::gpu::{Gpu, binding_type, fixed_pipeline, texture_format};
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
    /// Which of the [`Textures`] that have been met it has. 0 is none.
    textures: u32,
}

/// What a layout has to do with textures.
#[derive(Default, PartialEq, Eq, Hash)]
struct Textures {
    /// The bindings that are no buffers, each with its number.
    bindings: Vec<(u32, wgpu::BindingType)>,
    is_for_a_render_pass: bool,
}

impl Textures {
    fn of(kernel: &KernelSpec) -> Self {
        let typed = |number: &mut u32, binding: &Binding| {
            let ty = if let Space::Texture(texels) = binding.space {
                binding_type(texels)
            } else {
                None
            };
            *number += binding.pages();
            Some(ty.map(|ty| (*number - 1, ty)))
        };
        let bindings = kernel.bindings.iter().scan(0, typed).flatten().collect();
        Self { bindings, is_for_a_render_pass: attachment(kernel).is_some() }
    }
}

/// The texture that a kernel renders to, if it is a fragment shader.
fn attachment(kernel: &KernelSpec) -> Option<Texels> {
    let Body::Draw(draw) = kernel.body else { return None };
    Some(draw.texels).filter(|it| it.access == TexelAccess::Render)
}

impl Signature {
    pub(super) fn has_textures(self) -> bool {
        self.textures != 0
    }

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
    pub(super) stage: Stage,
    /// Shared by all kernels with the same signature, as are bind groups.
    pub(super) layout: wgpu::BindGroupLayout,
    pub(super) signature: Signature,
}

pub(super) enum Stage {
    Compute(wgpu::ComputePipeline),
    Render(wgpu::RenderPipeline),
}

/// Each layout, with the signature that stands for it.
type Layouts = FxHashMap<(Signature, Textures), (Signature, wgpu::BindGroupLayout)>;

pub(super) struct Pipelines {
    compiled: Mutex<Cache<KernelSpec, Arc<Pipeline>>>,
    custom: Mutex<Cache<u64, Arc<Pipeline>>>,
    layouts: Mutex<Layouts>,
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
                    textures: 0,
                };
                let layout = || (signature, Textures::of(kernel));
                self.find(gpu, &self.compiled, &**kernel, layout, |layout| {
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
        let (pages, read_only) = (shader.bindings, shader.read_only);
        let signature =
            Signature { pages, args: ArgSpace::Uniform, custom: true, read_only, textures: 0 };
        let layout = || {
            let bindings = if shader.has_resources {
                crate::custom::binding_types(shader)
            } else {
                Vec::new()
            };
            (signature, Textures { bindings, is_for_a_render_pass: false })
        };
        self.find(gpu, &self.custom, &shader.id, layout, |layout| {
            super::custom::compile(gpu, shader, layout).map(Stage::Compute)
        })
    }

    /// The kernel that copies its first binding to its second.
    pub(super) fn copier(&self, gpu: &Gpu) -> Result<Arc<Pipeline>> {
        /// No user's shader has this number.
        const ID: u64 = u64::MAX;
        let signature = Signature {
            pages: 2,
            args: ArgSpace::Immediate,
            custom: false,
            read_only: 0,
            textures: 0,
        };
        let layout = || (signature, Textures::default());
        self.find(gpu, &self.custom, &ID, layout, |layout| {
            let make = || {
                let layout = pipeline_layout(gpu, layout, 0);
                fixed_pipeline(&gpu.device, None, include_str!("copy.wgsl"), Some(&layout))
            };
            gpu.compile(make).map(Stage::Compute).map_err(|reason| Error::Device { reason })
        })
    }

    /// No lock is held while compiling, so other threads' warm scopes go on.
    fn find<K: Clone + Eq + Hash>(
        &self,
        gpu: &Gpu,
        cache: &Mutex<Cache<K, Arc<Pipeline>>>,
        key: &K,
        describe: impl FnOnce() -> (Signature, Textures),
        compile: impl FnOnce(&wgpu::BindGroupLayout) -> Result<Stage>,
    ) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(cache).get(key) {
            return Ok(pipeline);
        }
        let (signature, layout) = {
            let (description, mut layouts) = (describe(), lock(&self.layouts));
            let number =
                if description.1 == Textures::default() { 0 } else { 1 + layouts.len() as u32 };
            let make = |(signature, textures): &(Signature, Textures)| {
                (
                    Signature { textures: number, ..*signature },
                    bind_group_layout(gpu, *signature, textures),
                )
            };
            layouts.entry(description).or_insert_with_key(make).clone()
        };
        let pipeline = Arc::new(Pipeline { stage: compile(&layout)?, layout, signature });
        gpu.tally.pipelines_compiled.fetch_add(1, Relaxed);
        lock(cache).insert(key.clone(), pipeline.clone());
        Ok(pipeline)
    }
}

/// Our own kernels bind every tensor read-write. wgpu tracks usage by whole buffers and refuses one that is
/// both read-only and writable in a dispatch; this way an arena or a slab can hold a kernel's
/// inputs and its outputs.
fn bind_group_layout(
    gpu: &Gpu,
    signature: Signature,
    textures: &Textures,
) -> wgpu::BindGroupLayout {
    let visibility = if textures.is_for_a_render_pass {
        wgpu::ShaderStages::FRAGMENT
    } else {
        wgpu::ShaderStages::COMPUTE
    };
    let entry = |binding, ty, has_dynamic_offset, min_bytes| wgpu::BindGroupLayoutEntry {
        binding,
        visibility,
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
    textures.bindings.iter().for_each(|&(number, ty)| entries[number as usize].ty = ty);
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

fn compile(gpu: &Gpu, kernel: &KernelSpec, layout: &wgpu::BindGroupLayout) -> Stage {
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
    let (label, layout) = (Some("torch-scope"), pipeline_layout(gpu, layout, immediate_size));
    if let Some(texels) = attachment(kernel) {
        return Stage::Render(gpu.device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label,
            layout: Some(&layout),
            vertex: wgpu::VertexState {
                module: &module,
                entry_point: Some("cover"),
                compilation_options: Default::default(),
                buffers: &[],
            },
            fragment: Some(wgpu::FragmentState {
                module: &module,
                entry_point: Some("main"),
                compilation_options: Default::default(),
                targets: &[Some(texture_format(texels.format).into())],
            }),
            primitive: Default::default(),
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        }));
    }
    Stage::Compute(gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&layout),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    }))
}
