//! What a warm-up asks of the executor: which kernels a plan needs, and to compile each of them.

use std::cell::LazyCell;
use std::sync::Arc;

use torch_plan::{Code, FastPaths, Target};

use super::{CompiledPlan, Executor, KnownKernel, Names, Recipe};
use crate::error::Result;

impl Executor {
    /// Keeps the generated kernels of `compiled` for as long as the device lasts. It gives those that are not compiled.
    pub(crate) fn pin_kernels(
        &self,
        compiled: &CompiledPlan,
        names: Names,
    ) -> Result<Vec<Arc<KnownKernel>>> {
        let (plan, mut lacking) = (&compiled.plan, Vec::new());
        let names = LazyCell::new(|| names(plan));
        for at in (0..plan.steps.len()).filter(|&at| plan.originals[at].is_none()) {
            for launch in &plan.steps[at].launches {
                match &launch.kernel {
                    Code::Generated(spec) => {
                        let kernel =
                            self.pipelines.kernel(&self.gpu, spec, launch, || &names[at].name);
                        kernel.pin();
                        lacking.extend((!kernel.is_compiled()).then_some(kernel));
                    }
                    // This finds it compiled, unless it was made on another device.
                    Code::Custom { shader, .. } => self.compile_shader(shader)?,
                }
            }
        }
        Ok(lacking)
    }

    /// Adds a kernel from a file, unless it takes a fast path that is turned off.
    ///
    /// A plan finds it only by generating the very same recipe. So whatever a file holds, no other kernels run than
    /// would without it.
    pub(crate) fn pin_saved_kernel(
        &self,
        recipe: Arc<Recipe>,
        name: &str,
        paths: FastPaths,
    ) -> Option<Arc<KnownKernel>> {
        let usable = self.target_once_proven().fast_paths;
        let kernel =
            (usable.with(paths) == usable).then(|| self.pipelines.known.add(recipe, name, paths));
        kernel.inspect(|kernel| kernel.pin())
    }

    /// The kernels that a later process should compile ahead, the most recently used first.
    pub(crate) fn kernels_to_save(&self) -> Vec<Arc<KnownKernel>> {
        self.pipelines.known.worth_saving()
    }

    pub(crate) fn compile_kernel(&self, kernel: &KnownKernel) -> Result<()> {
        self.pipelines.compile(&self.gpu, kernel).map(drop)
    }

    /// Like [`Self::compile_kernel`], and waits for the browser's verdict. A refusal leaves the device working.
    #[cfg(target_family = "wasm")]
    pub(crate) async fn compile_kernel_in_browser(&self, kernel: &KnownKernel) -> Result<()> {
        self.pipelines.compile_in_browser(&self.gpu, kernel).await
    }

    /// A value that changes whenever plans would choose other kernels than before.
    pub(crate) fn planning_state(&self) -> PlanningState {
        PlanningState(self.target().fast_paths, self.plans.generation())
    }

    /// Text that is equal for devices which can compile each other's kernels.
    pub(crate) fn kind_of_device(&self) -> String {
        let Target {
            max_bindings,
            max_workgroup_bytes,
            max_threads,
            max_immediate_bytes,
            fast_paths,
            bounds_checks,
            kind_of_matrix_units,
            ..
        } = self.offered;
        let limits = [max_bindings, max_workgroup_bytes, max_threads, max_immediate_bytes];
        let backend = self.gpu.info.backend;
        format!("{backend}, {limits:?}, {fast_paths}, {kind_of_matrix_units:?}, {bounds_checks}")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PlanningState(FastPaths, u32);
