//! The generated kernels that a device knows, whether or not they are compiled yet.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;
use torch_plan::FastPaths;
use torch_shaders::KernelSpec;

use super::pipelines::Pipeline;
use super::recipe::Recipe;
use crate::util::lock;

/// How many kernels are kept, besides those that have been warmed up.
const KEPT: usize = 2048;

pub(crate) struct KnownKernel {
    pub(crate) recipe: Arc<Recipe>,
    /// The profiler's name for the first step that needed it.
    pub(crate) name: String,
    pub(crate) fast_paths: FastPaths,
    pub(super) pipeline: OnceLock<Arc<Pipeline>>,
    /// Held while it compiles, so that another thread waits for that in place of compiling it again.
    pub(super) turn: Mutex<()>,
    /// Whether a warm-up has promised it, so that it is never forgotten.
    is_pinned: AtomicBool,
    pub(super) was_refused: AtomicBool,
    /// When a plan last asked for it, by the clock of [`KnownKernels`]. 0 is never.
    used: AtomicU64,
}

impl KnownKernel {
    pub(crate) fn is_compiled(&self) -> bool {
        self.pipeline.get().is_some()
    }

    pub(crate) fn pin(&self) {
        self.is_pinned.store(true, Relaxed);
    }
}

#[derive(Default)]
pub(super) struct KnownKernels {
    /// Finds a kernel without generating its source.
    by_spec: Mutex<FxHashMap<Arc<KernelSpec>, Arc<KnownKernel>>>,
    by_recipe: Mutex<FxHashMap<Arc<Recipe>, Arc<KnownKernel>>>,
    clock: AtomicU64,
}

impl KnownKernels {
    pub(super) fn find(&self, spec: &KernelSpec) -> Option<Arc<KnownKernel>> {
        lock(&self.by_spec).get(spec).inspect(|kernel| self.touch(kernel)).cloned()
    }

    /// Notes that `spec` generates the recipe of `kernel`.
    pub(super) fn index(&self, spec: &Arc<KernelSpec>, kernel: &Arc<KnownKernel>) {
        self.touch(kernel);
        lock(&self.by_spec).insert(spec.clone(), kernel.clone());
    }

    fn touch(&self, kernel: &KnownKernel) {
        kernel.used.store(1 + self.clock.fetch_add(1, Relaxed), Relaxed);
    }

    /// The kernel with this recipe, which is added if it is new.
    pub(super) fn add(
        &self,
        recipe: Arc<Recipe>,
        name: &str,
        paths: FastPaths,
    ) -> Arc<KnownKernel> {
        let mut all = lock(&self.by_recipe);
        if let Some(known) = all.get(&recipe) {
            return known.clone();
        }
        if all.len() >= KEPT {
            self.make_room(&mut all);
        }
        let kernel = Arc::new(KnownKernel {
            recipe,
            name: name.to_owned(),
            fast_paths: paths,
            pipeline: OnceLock::new(),
            turn: Mutex::default(),
            is_pinned: AtomicBool::new(false),
            was_refused: AtomicBool::new(false),
            used: AtomicU64::new(0),
        });
        all.insert(kernel.recipe.clone(), kernel.clone());
        kernel
    }

    /// Those that are compiled or are meant to be, the most recently used first.
    pub(super) fn worth_saving(&self) -> Vec<Arc<KnownKernel>> {
        let is_awaited =
            |it: &KnownKernel| it.is_pinned.load(Relaxed) && !it.was_refused.load(Relaxed);
        let mut all: Vec<_> = lock(&self.by_recipe).values().cloned().collect();
        all.retain(|kernel| kernel.is_compiled() || is_awaited(kernel));
        all.sort_by_cached_key(|kernel| std::cmp::Reverse(kernel.used.load(Relaxed)));
        all
    }

    /// Forgets the least recently used half of the kernels that are not pinned, if there are too many of those.
    fn make_room(&self, all: &mut FxHashMap<Arc<Recipe>, Arc<KnownKernel>>) {
        let loose = all.values().filter(|kernel| !kernel.is_pinned.load(Relaxed));
        let mut times: Vec<u64> = loose.map(|kernel| kernel.used.load(Relaxed)).collect();
        if times.len() >= KEPT {
            let (_, &mut median, _) = times.select_nth_unstable(KEPT / 2);
            let stays =
                |it: &KnownKernel| it.is_pinned.load(Relaxed) || it.used.load(Relaxed) > median;
            all.retain(|_, kernel| stays(kernel));
            lock(&self.by_spec).retain(|_, kernel| stays(kernel));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::KernelSource;

    fn recipe(number: usize) -> Recipe {
        Recipe {
            source: KernelSource { wgsl: number.to_string(), narrows_barriers: false },
            has_bounds_checks: false,
            bindings: 1,
            textures: Vec::new(),
            immediate_bytes: 0,
            attachment: None,
        }
    }

    #[test]
    fn any_number_of_other_kernels_leaves_a_pinned_one_known() {
        let known = KnownKernels::default();
        let add = |number| known.add(recipe(number).into(), "", FastPaths::NONE);
        let (pinned, loose) = (add(0), add(1));
        pinned.pin();
        (2..3 * KEPT).for_each(|number| known.touch(&add(number)));
        assert!(lock(&known.by_recipe).len() <= KEPT + 1);
        assert!(Arc::ptr_eq(&add(0), &pinned) && !Arc::ptr_eq(&add(1), &loose));
    }
}
