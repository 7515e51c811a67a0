//! The plan cache: schedules by structure, and under each the plans of its latest sizes.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::costs::submit_starts;
use super::pipelines::{Pipeline, Pipelines};
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::util::{Cache, lock};
use torch_plan::{Choices, FastPaths, Launch, Plan, Schedule, Target};
use torch_plan::{Node, Trace};
use torch_shaders::ArgSpace;

const SCHEDULES: usize = 512;
const SIZES_PER_SCHEDULE: usize = 16;

/// The pipelines of one step's launches.
type StepPipelines = Arc<OnceLock<Vec<Arc<Pipeline>>>>;

/// A plan, with the pipelines of its steps once they are compiled.
pub(crate) struct CompiledPlan {
    pub(crate) plan: Plan,
    pipelines: Vec<StepPipelines>,
    /// Set once every step has its own.
    compiled: OnceLock<()>,
    /// Whether a step tries a variant that is to be timed.
    pub(super) is_trial: bool,
    /// Whether any launch takes its arguments from a uniform buffer.
    pub(super) has_uniforms: bool,
    /// The steps that start a new submit, so that none outlasts a driver's watchdog.
    pub(super) submit_starts: Vec<usize>,
    /// Those that it could choose from.
    fast_paths: FastPaths,
    /// How many times the tuned choices had changed when it was made.
    generation: u32,
}

/// A step whose kernel did not compile.
pub(super) struct Refusal {
    pub(super) step: usize,
    pub(super) error: Error,
}

struct CachedStructure {
    schedule: Arc<Schedule>,
    /// The most recently used first.
    sizes: Mutex<Vec<Arc<CompiledPlan>>>,
}

pub(super) struct Plans {
    families: Mutex<Cache<Vec<Node>, Arc<CachedStructure>>>,
    choices: Mutex<Arc<Choices>>,
    generation: AtomicU32,
}

impl Plans {
    pub(super) fn new() -> Self {
        Self {
            families: Mutex::new(Cache::new(SCHEDULES)),
            choices: Mutex::default(),
            generation: AtomicU32::new(0),
        }
    }

    pub(super) fn choices(&self) -> Arc<Choices> {
        lock(&self.choices).clone()
    }

    /// Every plan is sized anew on its next use.
    pub(super) fn set_choices(&self, choices: Choices) {
        *lock(&self.choices) = Arc::new(choices);
        self.generation.fetch_add(1, Relaxed);
        lock(&self.families).values().for_each(|family| lock(&family.sizes).clear());
    }

    pub(super) fn is_current(&self, plan: &CompiledPlan, target: &Target) -> bool {
        (plan.fast_paths, plan.generation) == (target.fast_paths, self.generation.load(Relaxed))
    }

    pub(super) fn find(
        &self,
        trace: &Trace,
        target: &Target,
        gpu: &Gpu,
    ) -> Result<Arc<CompiledPlan>> {
        let tally = &gpu.tally;
        let known = lock(&self.families).get(&trace.nodes);
        let family = known.unwrap_or_else(|| {
            tally.plans_built.fetch_add(1, Relaxed);
            let schedule = Arc::new(Schedule::new(&trace.nodes, target));
            let family = Arc::new(CachedStructure { schedule, sizes: Mutex::default() });
            lock(&self.families).insert(trace.nodes.clone(), family.clone());
            family
        });

        let mut sizes = lock(&family.sizes);
        if sizes.first().is_some_and(|latest| latest.fast_paths != target.fast_paths) {
            sizes.clear();
        }
        if let Some(at) = sizes.iter().position(|replay| replay.plan.geometry == trace.geometry) {
            sizes[..=at].rotate_right(1);
        } else {
            tally.layouts_built.fetch_add(1, Relaxed);
            let previous = sizes.first();
            let plan = Plan::new(
                family.schedule.clone(),
                trace,
                target,
                &self.choices(),
                previous.map(|replay| &replay.plan),
            )?;
            let inherited = |(at, step): (usize, _)| match previous {
                Some(previous) if Arc::ptr_eq(&previous.plan.steps[at], step) => {
                    previous.pipelines[at].clone()
                }
                _ => StepPipelines::default(),
            };
            let pipelines = plan.steps.iter().enumerate().map(inherited).collect();
            sizes.truncate(SIZES_PER_SCHEDULE - 1);
            sizes.insert(
                0,
                Arc::new(CompiledPlan {
                    is_trial: plan.steps.iter().any(|step| step.trial.is_some()),
                    has_uniforms: (plan.steps.iter().flat_map(|step| &step.launches))
                        .any(|launch| launch.kernel.arg_space() == ArgSpace::Uniform),
                    submit_starts: submit_starts(&plan, trace, gpu.info.device_type),
                    fast_paths: target.fast_paths,
                    generation: self.generation.load(Relaxed),
                    plan,
                    pipelines,
                    compiled: OnceLock::new(),
                }),
            );
        }
        Ok(sizes[0].clone())
    }
}

impl CompiledPlan {
    /// The launches of the step `at`, each with its pipeline. The plan must have been compiled.
    pub(super) fn launches(&self, at: usize) -> impl Iterator<Item = (&Launch, &Arc<Pipeline>)> {
        let pipelines = self.pipelines[at].get().expect("a plan is compiled before it runs");
        self.plan.steps[at].launches.iter().zip(pipelines)
    }

    /// Compiles the pipelines that are missing.
    pub(super) fn compile(&self, cache: &Pipelines, gpu: &Gpu) -> Result<(), Refusal> {
        if self.compiled.get().is_some() {
            return Ok(());
        }
        let steps = self.plan.steps.iter().zip(&self.pipelines).enumerate();
        let missing = steps.filter(|(_, (_, pipelines))| pipelines.get().is_none());
        let launches = missing.clone().flat_map(|(_, (step, _))| &step.launches);
        cache.compile_ahead(gpu, launches);
        for (at, (step, pipelines)) in missing {
            let compiled = step.launches.iter().map(|launch| cache.get(gpu, launch));
            let compiled = compiled.collect::<Result<_>>();
            let _ = pipelines.set(compiled.map_err(|error| Refusal { step: at, error })?);
        }
        if let Some(&step) = self.plan.read_only_steps.first() {
            cache.copier(gpu).map_err(|error| Refusal { step, error })?;
        }
        let _ = self.compiled.set(());
        Ok(())
    }
}
