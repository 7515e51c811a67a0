//! Compiles kernels, and keeps the pipelines.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashSet;
use torch_plan::{Code, Launch, Shader};
use torch_shaders::{ArgSpace, KernelSpec};

use super::kernels::{KnownKernel, KnownKernels};
use super::late::{KernelName, LateCompiles, Occasion};
pub(super) use super::layouts::Signature;
use super::layouts::{Layouts, Textures, pipeline_layout};
use super::recipe::Recipe;
use crate::error::{Error, Result};
use crate::gpu::{Gpu, fixed_pipeline};
use crate::threads::{cores, on_threads};
use crate::util::{Cache, Instant, lock};

const CUSTOM_PIPELINES: usize = 512;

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

pub(super) struct Pipelines {
    pub(super) known: KnownKernels,
    pub(super) late: LateCompiles,
    custom: Mutex<Cache<u64, Arc<Pipeline>>>,
    layouts: Layouts,
}

thread_local! {
    /// Whether this thread has a kernel's turn. A logger that interrupts it must wait for no kernel, which might be that one.
    static HAS_A_TURN: Cell<bool> = const { Cell::new(false) };
}

/// Ends [`HAS_A_TURN`], after a panic too.
struct EndOfTurn;

impl Drop for EndOfTurn {
    fn drop(&mut self) {
        HAS_A_TURN.set(false);
    }
}

impl Pipelines {
    pub(super) fn new() -> Self {
        Self {
            known: KnownKernels::default(),
            late: LateCompiles::default(),
            custom: Mutex::new(Cache::new(CUSTOM_PIPELINES)),
            layouts: Layouts::default(),
        }
    }

    /// The pipeline of `launch`, if that takes no work.
    pub(super) fn ready(&self, launch: &Launch) -> Option<Arc<Pipeline>> {
        match &launch.kernel {
            Code::Generated(spec) => self.known.find(spec)?.pipeline.get().cloned(),
            Code::Custom { shader, .. } => lock(&self.custom).get(&shader.id),
        }
    }

    /// The pipeline of `launch`, which is compiled if need be.
    pub(super) fn get(
        &self,
        gpu: &Gpu,
        launch: &Launch,
        name: &KernelName,
        occasion: Occasion,
    ) -> Result<Arc<Pipeline>> {
        if let Code::Generated(spec) = &launch.kernel {
            self.kernel(gpu, spec, launch, || &name.name);
        }
        if let Some(pipeline) = self.ready(launch) {
            return Ok(pipeline);
        }
        if occasion == Occasion::Late {
            self.late.admit(name)?;
        }
        let start = Instant::now();
        let pipeline = match &launch.kernel {
            Code::Generated(spec) => {
                self.compile(gpu, &self.kernel(gpu, spec, launch, || &name.name))
            }
            Code::Custom { shader, .. } => self.custom(gpu, shader),
        }?;
        if occasion == Occasion::Late {
            self.late.note(gpu, name, start.elapsed());
        }
        Ok(pipeline)
    }

    /// The kernel that `launch` runs, whose description is `spec`. This generates its source if it is new.
    pub(super) fn kernel<'a>(
        &self,
        gpu: &Gpu,
        spec: &Arc<KernelSpec>,
        launch: &Launch,
        name: impl FnOnce() -> &'a String,
    ) -> Arc<KnownKernel> {
        self.known.find(spec).unwrap_or_else(|| {
            let kernel = self.known.add(Recipe::of(spec, gpu).into(), name(), launch.fast_paths);
            self.known.index(spec, &kernel);
            kernel
        })
    }

    /// Only this kernel's own lock is held meanwhile, so other threads' warm scopes go on.
    pub(super) fn compile(&self, gpu: &Gpu, kernel: &KnownKernel) -> Result<Arc<Pipeline>> {
        let _turn = (!HAS_A_TURN.replace(true)).then(|| (lock(&kernel.turn), EndOfTurn));
        if let Some(pipeline) = kernel.pipeline.get() {
            return Ok(pipeline.clone());
        }
        gpu.check()?;
        let made = gpu.compile(|| kernel.recipe.compile(gpu, &self.layouts, &kernel.name));
        keep(gpu, kernel, made.and_then(|made| made))
    }

    #[cfg(target_family = "wasm")]
    pub(super) async fn compile_in_browser(&self, gpu: &Gpu, kernel: &KnownKernel) -> Result<()> {
        gpu.check()?;
        if kernel.is_compiled() {
            return Ok(());
        }
        let scopes = [wgpu::ErrorFilter::Internal, wgpu::ErrorFilter::Validation];
        let [outer, inner] = scopes.map(|kind| gpu.device.push_error_scope(kind));
        let made = kernel.recipe.compile(gpu, &self.layouts, &kernel.name);
        let (invalid, internal) = (inner.pop(), outer.pop());
        let refusal = invalid.await.or(internal.await);
        keep(gpu, kernel, refusal.map_or(made, |error| Err(error.to_string()))).map(drop)
    }

    /// Compiles `launches` on several threads, since a driver takes up to a second over one. A failure is left for
    /// [`Self::get`] to meet again.
    pub(super) fn compile_together<'a>(
        &self,
        gpu: &Gpu,
        launches: impl Iterator<Item = (&'a Launch, &'a KernelName)>,
        occasion: Occasion,
    ) {
        let mut seen = FxHashSet::default();
        let is_new = |(launch, _): &(&'a Launch, _)| matches!(&launch.kernel, Code::Generated(spec) if seen.insert(spec));
        let new: Vec<_> = launches.filter(is_new).collect();
        if new.len() < 2 || HAS_A_TURN.get() {
            return;
        }
        let (threads, queue) = (cores().min(new.len()), Mutex::new(new.into_iter()));
        let next = || lock(&queue).next();
        on_threads(threads, || {
            std::iter::from_fn(next).for_each(|(it, name)| drop(self.get(gpu, it, name, occasion)));
        });
    }

    pub(super) fn custom(&self, gpu: &Gpu, shader: &Shader) -> Result<Arc<Pipeline>> {
        let describe = || {
            let bindings = match shader.has_resources {
                true => crate::custom::binding_types(shader),
                false => Vec::new(),
            };
            (Signature::custom(shader), Textures { bindings, is_for_a_render_pass: false })
        };
        self.written(gpu, shader.id, describe, |layout| super::custom::compile(gpu, shader, layout))
    }

    /// The kernel that copies its first binding to its second.
    pub(super) fn copier(&self, gpu: &Gpu) -> Result<Arc<Pipeline>> {
        /// No user's shader has this number.
        const ID: u64 = u64::MAX;
        let describe = || (Signature::own(2, ArgSpace::Immediate), Textures::default());
        self.written(gpu, ID, describe, |layout| {
            let make = || {
                let layout = pipeline_layout(gpu, layout, 0);
                fixed_pipeline(&gpu.device, Some("copy"), include_str!("copy.wgsl"), Some(&layout))
            };
            gpu.compile(make).map_err(|reason| Error::Device { reason })
        })
    }

    /// The pipeline of a shader that is not generated.
    fn written(
        &self,
        gpu: &Gpu,
        id: u64,
        describe: impl FnOnce() -> (Signature, Textures),
        compile: impl FnOnce(&wgpu::BindGroupLayout) -> Result<wgpu::ComputePipeline>,
    ) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.custom).get(&id) {
            return Ok(pipeline);
        }
        let (signature, textures) = describe();
        let (signature, layout) = self.layouts.find(gpu, signature, textures);
        let stage = Stage::Compute(compile(&layout)?);
        let pipeline = Arc::new(Pipeline { stage, layout, signature });
        gpu.tally.pipelines_compiled.fetch_add(1, Relaxed);
        lock(&self.custom).insert(id, pipeline.clone());
        Ok(pipeline)
    }
}

/// Gives `kernel` the pipeline that was `made` for it, or notes that the compiler refused.
fn keep(gpu: &Gpu, kernel: &KnownKernel, made: Result<Pipeline, String>) -> Result<Arc<Pipeline>> {
    let pipeline = made.map_err(|why| {
        kernel.was_refused.store(true, Relaxed);
        if gpu.check().is_err() {
            super::fallback::note_fatal(&gpu.info, kernel.fast_paths);
        }
        Error::Device { reason: format!("a kernel did not compile: {}: {why}", kernel.name) }
    })?;
    gpu.tally.pipelines_compiled.fetch_add(1, Relaxed);
    Ok(kernel.pipeline.get_or_init(|| Arc::new(pipeline)).clone())
}
