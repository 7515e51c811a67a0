//! Turns a device's fast paths off, when its driver refuses them or gets them wrong.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::plans::Refusal;
use super::{CompiledPlan, Executor, KernelName, Names, Occasion};
use crate::error::{Error, Result};
use crate::util::lock;
use torch_plan::Trace;
use torch_plan::{FastPath, FastPaths, Step, Target};

/// The paths that have cost an adapter a device. Its later devices start without them, so that a
/// game which recovers from the loss does not meet it again.
static FATAL: Mutex<Vec<(wgpu::AdapterInfo, FastPath)>> = Mutex::new(Vec::new());

/// Blames the rarest of the paths that a kernel took, whose compilation lost the device.
pub(super) fn note_fatal(adapter: &wgpu::AdapterInfo, taken: FastPaths) {
    lock(&FATAL).extend(taken.iter().next().map(|path| (adapter.clone(), path)));
}

pub(super) fn fatal_paths(adapter: &wgpu::AdapterInfo) -> FastPaths {
    FastPaths::of(lock(&FATAL).iter().map(|(known, path)| (*path, known == adapter)))
}

impl Executor {
    /// What the planner may use now.
    #[inline]
    pub(crate) fn target(&self) -> Target {
        self.target_once_proven().without(FastPaths(self.unproven.load(Relaxed)))
    }

    /// The same, with the paths that wait for a trial on this device.
    #[inline]
    pub(crate) fn target_once_proven(&self) -> Target {
        let profile = torch_plan::Profile { cores: self.cores.load(Relaxed) };
        Target { profile, ..self.offered.without(FastPaths(self.turned_off.load(Relaxed))) }
    }

    pub(crate) fn set_unproven(&self, paths: FastPaths) {
        self.unproven.store(paths.0, Relaxed);
    }

    /// Later plans do without `paths`. `why` goes into the log.
    pub(crate) fn turn_off(&self, paths: FastPaths, why: &str) {
        if self.turned_off.fetch_or(paths.0, Relaxed) & paths.0 != paths.0 {
            log::warn!(target: "torch", "torch-scope: {} goes without {paths}: {why}", self.gpu.info.name);
        }
    }

    /// Compiles the pipelines that the plan of `trace` lacks. If the driver refuses one that has a
    /// portable twin, this gives a new plan with the twin.
    pub(crate) fn compile(
        &self,
        mut compiled: Arc<CompiledPlan>,
        trace: &Trace,
        names: Names,
        occasion: Occasion,
    ) -> Result<Arc<CompiledPlan>> {
        while let Err(refusal) = compiled.compile(&self.pipelines, &self.gpu, names, occasion) {
            if self.gpu.check().is_err() || matches!(refusal.error, Error::LateCompile { .. }) {
                return Err(refusal.error);
            }
            let name = &names(&compiled.plan)[refusal.step];
            self.avoid(&compiled, trace, refusal, name, occasion)?;
            compiled = self.plan(trace)?;
        }
        Ok(compiled)
    }

    /// Turns off the fewest paths that let the refused step compile, or else gives its error.
    fn avoid(
        &self,
        compiled: &CompiledPlan,
        trace: &Trace,
        Refusal { step: at, error }: Refusal,
        name: &KernelName,
        occasion: Occasion,
    ) -> Result<()> {
        let (taken, why) = (compiled.plan.steps[at].fast_paths(), error.to_string());
        let compiles = |step: Step| {
            step.launches.iter().all(|it| self.pipelines.get(&self.gpu, it, name, occasion).is_ok())
        };
        // Their twins are other nodes, which only a new rewrite can select.
        let recorded = [FastPath::FusedAttention, FastPath::FusedTraining];
        let recorded = FastPaths::of(recorded.map(|path| (path, taken.has(path))));
        let works = |&paths: &FastPaths| {
            compiled.plan.step_for(at, trace, &self.target().without(paths)).is_ok_and(compiles)
        };
        let remedy = taken.without(recorded).remedies().find(works);
        // So is that of a direct convolution which reads its images in parts.
        let direct = [(FastPath::DirectConvolution, taken.has(FastPath::DirectConvolution))];
        self.turn_off(remedy.unwrap_or(recorded.with(FastPaths::of(direct))), &why);
        remedy.map(drop).ok_or(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Gpu;
    use crate::{Device, DeviceOptions};

    /// A portable device that is said to have `features`, so that wgpu refuses what uses them.
    fn boasting(features: wgpu::Features) -> Device {
        let options = DeviceOptions::default().portable(true).fusion(true);
        let mut gpu = pollster::block_on(Gpu::open(&options)).unwrap();
        gpu.features |= features;
        gpu.limits.max_immediate_size = 256;
        Device::on(Arc::new(gpu), &options)
    }

    #[test]
    fn a_warm_up_plans_its_sizes_again_without_a_path_that_is_refused() {
        let device = boasting(wgpu::Features::SUBGROUP);
        device.with(|| {
            crate::warm_up(1..=9, |length| crate::zeros([length]).sum()).finish().unwrap();
            assert!(!device.fast_paths().contains(&FastPath::Subgroups));
            device.set_late_compile_policy(crate::LateCompilePolicy::Forbid);
            for length in 1..=9 {
                let sum = crate::tensor(&vec![1.0f32; length], [length]).sum();
                assert_eq!(sum.item::<f32>(), length as f32);
            }
        });
    }

    #[test]
    fn a_refused_kernel_gives_way_to_its_twin_within_the_same_call() {
        use wgpu::Features;
        let halves = |x: &crate::Tensor| x.to_dtype(crate::DType::F16);
        for (features, refused) in [
            (Features::SUBGROUP, &[FastPath::Subgroups][..]),
            (Features::SHADER_F16, &[FastPath::NativeHalves]),
            (
                Features::IMMEDIATES | Features::SUBGROUP,
                &[FastPath::Subgroups, FastPath::Immediates],
            ),
        ] {
            let device = boasting(features);
            let before = device.fast_paths();
            device.with(|| {
                let x = crate::tensor(&[1.0f32, 2.0, 3.0], [3]);
                crate::dry_run(|| x.max()).compile().unwrap();
                assert_eq!(halves(&x).sum().item::<f32>(), 6.0);
            });
            let gone = before.into_iter().filter(|path| !device.fast_paths().contains(path));
            assert_eq!(gone.collect::<Vec<_>>(), refused);
        }
    }
}
