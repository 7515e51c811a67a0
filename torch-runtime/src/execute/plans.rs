//! The plan cache: schedules by structure, and under each the plans and the rewrites of its latest sizes.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::costs::Submits;
use super::late::{KernelName, Occasion};
use super::pipelines::{Pipeline, Pipelines};
use super::rewrites::Rewrite;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::util::{Cache, lock};
use torch_plan::{Choices, FastPaths, Launch, Plan, Schedule, Target};
use torch_plan::{Invocations, Node, Rewritten, Shaped, Trace};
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
    pub(super) submits: Submits,
    /// Those that it could choose from.
    fast_paths: FastPaths,
    /// How many times the tuned choices had changed when it was made.
    generation: u32,
    /// Whether its trace is known to need no rewriting.
    is_as_recorded: AtomicBool,
}

/// What a scope has recorded, with all that rewriting it takes.
pub(crate) struct Source<'a, S> {
    pub(crate) recorded: &'a Trace,
    pub(crate) shaped: &'a S,
    pub(crate) invocations: &'a Invocations,
}

/// Gives the name of each of a plan's steps.
pub(crate) type Names<'a> = &'a dyn Fn(&Plan) -> Vec<KernelName>;

/// A step whose kernel did not compile.
pub(super) struct Refusal {
    pub(super) step: usize,
    pub(super) error: Error,
}

/// Each list has the most recently used first.
#[derive(Default)]
struct CachedStructure {
    /// A structure that is always rewritten has none.
    schedule: OnceLock<Arc<Schedule>>,
    sizes: Mutex<Vec<Arc<CompiledPlan>>>,
    rewrites: Mutex<Vec<Arc<Rewrite>>>,
}

/// The first of `recent` that is `wanted`, which moves to the front.
fn recall<T>(recent: &mut [Arc<T>], wanted: impl Fn(&T) -> bool) -> Option<Arc<T>> {
    let at = recent.iter().position(|it| wanted(it))?;
    recent[..=at].rotate_right(1);
    Some(recent[0].clone())
}

fn remember<T>(recent: &mut Vec<Arc<T>>, new: T) -> Arc<T> {
    recent.truncate(SIZES_PER_SCHEDULE - 1);
    recent.insert(0, Arc::new(new));
    recent[0].clone()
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
        for family in lock(&self.families).values() {
            lock(&family.sizes).clear();
            lock(&family.rewrites).clear();
        }
    }

    pub(super) fn generation(&self) -> u32 {
        self.generation.load(Relaxed)
    }

    pub(super) fn is_current(&self, plan: &CompiledPlan, target: &Target) -> bool {
        (plan.fast_paths, plan.generation) == (target.fast_paths, self.generation.load(Relaxed))
    }

    /// See [`Executor::plan_recorded`](super::Executor::plan_recorded).
    pub(super) fn find_recorded(
        &self,
        Source { recorded, shaped, invocations }: Source<impl Shaped>,
        target: &Target,
        gpu: &Gpu,
        limit: u64,
    ) -> Result<(Arc<CompiledPlan>, Option<Arc<Rewrite>>)> {
        let family = self.family(recorded);
        let is_own = |it: &CompiledPlan| {
            it.is_as_recorded.load(Relaxed)
                && it.fast_paths == target.fast_paths
                && it.plan.geometry == recorded.geometry
                && it.plan.needed_bytes() <= limit
        };
        if let Some(plan) = recall(&mut lock(&family.sizes), is_own) {
            return Ok((plan, None));
        }
        let suits = |it: &Rewrite| {
            it.plan.fast_paths == target.fast_paths
                && it.is_best_within(limit)
                && it.geometry == recorded.geometry
                && it.rewritten.suits(recorded)
        };
        if let Some(rewrite) = recall(&mut lock(&family.rewrites), suits) {
            return Ok((rewrite.plan.clone(), Some(rewrite)));
        }

        let keep = |rewritten: Rewritten| {
            let plan = self.find(&rewritten.trace, target, gpu)?;
            let rewrite = Rewrite::new(recorded, rewritten, plan.clone(), limit);
            Ok((plan, Some(remember(&mut lock(&family.rewrites), rewrite))))
        };
        let choices = &*self.choices();
        if limit == u64::MAX {
            let whole = match torch_plan::rewrite(recorded, shaped, invocations, target, choices) {
                Some(rewritten) => keep(rewritten),
                None => self.size(&family, recorded, target, gpu).map(|plan| {
                    plan.is_as_recorded.store(true, Relaxed);
                    (plan, None)
                }),
            };
            // Work that is past the device's own limits is cut without being asked.
            if !matches!(whole, Err(Error::TooLarge { .. } | Error::TooManyBindings { .. })) {
                return whole;
            }
        }
        keep(torch_plan::fit(recorded, shaped, invocations, target, choices, limit)?)
    }

    pub(super) fn find(
        &self,
        trace: &Trace,
        target: &Target,
        gpu: &Gpu,
    ) -> Result<Arc<CompiledPlan>> {
        self.size(&self.family(trace), trace, target, gpu)
    }

    fn family(&self, trace: &Trace) -> Arc<CachedStructure> {
        let mut families = lock(&self.families);
        families.get(&trace.nodes).unwrap_or_else(|| {
            let family = Arc::<CachedStructure>::default();
            families.insert(trace.nodes.clone(), family.clone());
            family
        })
    }

    /// The plan of a trace of this family.
    fn size(
        &self,
        family: &CachedStructure,
        trace: &Trace,
        target: &Target,
        gpu: &Gpu,
    ) -> Result<Arc<CompiledPlan>> {
        let schedule = family.schedule.get_or_init(|| {
            gpu.tally.plans_built.fetch_add(1, Relaxed);
            Arc::new(Schedule::new(&trace.nodes, target))
        });
        let mut sizes = lock(&family.sizes);
        let is_wanted = |it: &CompiledPlan| {
            it.fast_paths == target.fast_paths && it.plan.geometry == trace.geometry
        };
        if let Some(known) = recall(&mut sizes, is_wanted) {
            return Ok(known);
        }

        // Other threads go on meanwhile, with this structure's warm calls or with planning other sizes of it.
        let (previous, generation) = (sizes.first().cloned(), self.generation());
        drop(sizes);
        let previous = previous.as_ref().filter(|it| self.is_current(it, target));
        let plan = Plan::new(
            schedule.clone(),
            trace,
            target,
            &self.choices(),
            previous.map(|it| &it.plan),
        )?;
        let mut pipelines: Vec<StepPipelines> = Vec::with_capacity(plan.steps.len());
        for (at, step) in plan.steps.iter().enumerate() {
            let kept = previous.filter(|old| Arc::ptr_eq(&old.plan.steps[at], step));
            let repeated = plan.originals[at].map(|original| &pipelines[original]);
            let known = kept.map(|old| &old.pipelines[at]).or(repeated);
            pipelines.push(known.cloned().unwrap_or_default());
        }
        let compiled = CompiledPlan {
            pipelines,
            is_trial: (0..plan.steps.len()).any(|at| plan.trials(at, trace).next().is_some()),
            has_uniforms: (plan.steps.iter().flat_map(|step| &step.launches))
                .any(|launch| launch.kernel.arg_space() == ArgSpace::Uniform),
            submits: Submits::of(&plan, trace, gpu.info.device_type),
            fast_paths: target.fast_paths,
            generation,
            is_as_recorded: AtomicBool::new(false),
            plan,
            compiled: OnceLock::new(),
        };
        let mut sizes = lock(&family.sizes);
        if let Some(known) = recall(&mut sizes, is_wanted) {
            return Ok(known);
        }
        gpu.tally.layouts_built.fetch_add(1, Relaxed);
        // Tuning may have chosen anew since.
        Ok(if generation == self.generation() {
            remember(&mut sizes, compiled)
        } else {
            Arc::new(compiled)
        })
    }
}

impl CompiledPlan {
    /// The launches of the step `at`, each with its pipeline. The plan must have been compiled.
    pub(super) fn launches(&self, at: usize) -> impl Iterator<Item = (&Launch, &Arc<Pipeline>)> {
        let pipelines = self.pipelines[at].get().expect("a plan is compiled before it runs");
        self.plan.steps[at].launches.iter().zip(pipelines)
    }

    /// Gives each step the pipelines that `cache` has ready, and lists the steps that still lack one.
    pub(super) fn lacking(&self, cache: &Pipelines) -> Vec<usize> {
        let lacks = |&at: &usize| {
            let ready = || self.plan.steps[at].launches.iter().map(|it| cache.ready(it)).collect();
            let pipelines = &self.pipelines[at];
            pipelines.get().is_none() && Option::map(ready(), |all| pipelines.set(all)).is_none()
        };
        (0..self.pipelines.len()).filter(lacks).collect()
    }

    /// Compiles the pipelines that are missing.
    pub(super) fn compile(
        &self,
        cache: &Pipelines,
        gpu: &Gpu,
        names: Names,
        occasion: Occasion,
    ) -> Result<(), Refusal> {
        if self.compiled.get().is_some() {
            return Ok(());
        }
        let lacking = self.lacking(cache);
        let names = if lacking.is_empty() { Vec::new() } else { names(&self.plan) };
        let launches = |at: usize| {
            let name = &names[at];
            self.plan.steps[at].launches.iter().map(move |launch| (launch, name))
        };
        let originals = lacking.iter().filter(|&&at| self.plan.originals[at].is_none());
        cache.compile_together(gpu, originals.flat_map(|&at| launches(at)), occasion);
        for at in lacking {
            let compiled = launches(at).map(|(it, name)| cache.get(gpu, it, name, occasion));
            let compiled = compiled.collect::<Result<_>>();
            let _ = self.pipelines[at].set(compiled.map_err(|error| Refusal { step: at, error })?);
        }
        if let Some(&step) = self.plan.read_only_steps.first() {
            cache.copier(gpu).map_err(|error| Refusal { step, error })?;
        }
        let _ = self.compiled.set(());
        Ok(())
    }
}
