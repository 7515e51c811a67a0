//! Lowering: from a group and its sizes to kernels with their arguments.
//!
//! Sizes are arguments, so they reach a kernel's source only through a few coarse choices, such as
//! a tile or the use of quads. Small work gets the variant that suits any size.

mod builder;
pub(crate) mod bundle;
mod elementwise;
pub(crate) mod live;
pub(crate) mod rows;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;
use torch_shaders::{ArgSpace, KernelSpec, Level};

pub(crate) use self::builder::Builder;
pub(crate) use self::bundle::Share;
use crate::error::Result;
use crate::ir::{NodeId, Shader, Trace};
use crate::passes::{Group, SlotId};
use crate::{Choices, FastPaths, Schedule, Target, Trial};

/// From this many elements on, a variant that needs aligned sizes is worth its compile time.
pub(crate) const LARGE_WORK: u32 = 1 << 16;

/// The dispatches of one group.
#[derive(Clone)]
pub struct Step {
    pub launches: Vec<Launch>,
    /// Memory that the launches pass between them.
    pub scratch_bytes: u64,
    /// Set while kernel variants are being timed, if the step has several.
    pub trial: Option<Trial>,
}

/// A dispatch.
#[derive(Clone, PartialEq)]
pub struct Launch {
    pub kernel: Code,
    /// The memory behind each of the kernel's bindings.
    pub places: SmallVec<[Place; 8]>,
    pub workgroups: u32,
    /// The fast paths that the kernel takes.
    pub fast_paths: FastPaths,
    /// Whether this launch is the first of its step, and only puts weights into scratch for the rest to read.
    pub(crate) is_packing: bool,
    /// Set if the launch can stop at a count of rows: the number of its grid among [`Place::Grids`].
    pub live_grid: Option<u32>,
    bands: Option<live::Bands>,
    args: Vec<u32>,
    run_time_args: Vec<RunTimeArgs>,
}

/// What a dispatch runs.
#[derive(Clone, PartialEq)]
pub enum Code {
    Generated(Arc<KernelSpec>),
    /// A user's shader.
    Custom {
        shader: Arc<Shader>,
        grid: [u32; 3],
    },
}

/// Memory that a kernel binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Slot(SlotId),
    Scratch,
    /// The scratch of one of several kernels that share a step.
    PartOfScratch {
        offset: u32,
        bytes: u32,
    },
    /// The table that faults are raised in.
    Faults,
    /// The grids of the launches that stop at a count, in a buffer of their own.
    Grids,
}

/// A run's entries in the table of faults: one for each of its schedule's checks.
#[derive(Clone, Copy, Default)]
pub struct FaultEntries {
    pub first: u32,
    /// What a fault leaves in its entry. No other run has it, so the table is never cleared.
    pub stamp: u32,
}

/// Arguments that each run fills in.
#[derive(Clone, Copy, PartialEq)]
struct RunTimeArgs {
    arg: u16,
    source: Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// A range of the trace's values.
    Values { at: u32, len: u16 },
    /// The run's [`FaultEntries`]. The first argument starts as the number of its check.
    Faults,
}

impl Code {
    #[inline]
    pub fn arg_space(&self) -> ArgSpace {
        match self {
            Self::Generated(kernel) => kernel.arg_space,
            Self::Custom { .. } => ArgSpace::Uniform,
        }
    }

    #[inline]
    pub fn arg_words(&self) -> usize {
        match self {
            Self::Generated(kernel) => kernel.arg_words.into(),
            Self::Custom { shader, .. } => shader.arg_words as usize,
        }
    }
}

impl Step {
    /// The same step on other slots and other run-time values.
    pub(crate) fn repeated(
        &self,
        slot: impl Fn(SlotId) -> SlotId,
        value: impl Fn(u32) -> u32,
    ) -> Self {
        let mut launches = self.launches.clone();
        for Launch { places, run_time_args, .. } in &mut launches {
            for place in places {
                if let Place::Slot(it) = place {
                    *it = slot(*it);
                }
            }
            for RunTimeArgs { source, .. } in run_time_args {
                if let Source::Values { at, .. } = source {
                    *at = value(*at);
                }
            }
        }
        Self { launches, trial: self.trial.clone(), ..*self }
    }

    /// The fast paths that the step's kernels take.
    pub fn fast_paths(&self) -> FastPaths {
        self.launches.iter().fold(FastPaths::NONE, |all, it| all.with(it.fast_paths))
    }
}

impl Launch {
    /// The anchor as a user's shader. Its operands are its bindings, and its values its arguments.
    pub(crate) fn custom(cx: Context, shader: Arc<Shader>, grid: [u32; 3]) -> Self {
        let (id, len) = (cx.group.anchor, shader.arg_words as u16);
        Self {
            kernel: Code::Custom { shader, grid },
            places: cx.trace.node(id).operands.iter().map(|edge| cx.place_of(edge.node)).collect(),
            workgroups: grid.into_iter().fold(1, u32::saturating_mul),
            fast_paths: FastPaths::NONE,
            is_packing: false,
            live_grid: None,
            bands: None,
            args: vec![0; len.into()],
            run_time_args: vec![RunTimeArgs {
                arg: 0,
                source: Source::Values { at: cx.trace.values_at(id) as u32, len },
            }],
        }
    }

    /// Whether the last of its places is no binding, and holds the size of its grid.
    #[inline]
    pub fn is_indirect(&self) -> bool {
        matches!(&self.kernel, Code::Custom { shader, .. } if self.places.len() > shader.bindings as usize)
    }

    /// A bit for each of its places that wgpu takes for read-only: some bindings of a user's kernel, and an indirect grid.
    pub fn read_only_places(&self) -> u32 {
        match &self.kernel {
            Code::Generated(_) => 0,
            Code::Custom { shader, .. } => {
                u32::from(shader.read_only) | u32::from(self.is_indirect()) << shader.bindings
            }
        }
    }

    pub(crate) fn packing(self) -> Self {
        Self { is_packing: true, ..self }
    }

    /// Hashes all that decides what a generated kernel does, but for its memory and its run-time values.
    pub(crate) fn hash_work(&self, hasher: &mut impl Hasher) {
        if let Code::Generated(kernel) = &self.kernel {
            (kernel, &self.args, self.workgroups).hash(hasher);
        }
        self.run_time_args.iter().for_each(|it| it.arg.hash(hasher));
    }

    /// The trace's values that the launch takes as arguments.
    pub(crate) fn run_time_values(&self, trace: &Trace) -> impl Iterator<Item = u32> {
        self.run_time_args
            .iter()
            .flat_map(|it| match it.source {
                Source::Values { at, len } => &trace.values[at as usize..][..len.into()],
                Source::Faults => &[],
            })
            .copied()
    }

    /// The left, the top and the width of the rectangle that a [`Draw`](crate::prims::Draw) writes.
    pub fn rectangle(&self, trace: &Trace) -> [u32; 3] {
        let mut origin = self.run_time_values(trace);
        [origin.next(), origin.next(), self.args.first().copied()].map(|it| it.expect("it draws"))
    }

    /// Appends this run's argument words to `out`, for a dispatch from `first_workgroup` on.
    #[inline]
    pub fn write_args(
        &self,
        trace: &Trace,
        faults: FaultEntries,
        first_workgroup: u32,
        out: &mut Vec<u32>,
    ) {
        let start = out.len();
        out.extend_from_slice(&self.args);
        for &RunTimeArgs { arg, source } in &self.run_time_args {
            let out = &mut out[start + usize::from(arg)..];
            match source {
                Source::Values { at, len: 1 } => out[0] = trace.values[at as usize],
                Source::Values { at, len } => {
                    out[..len.into()].copy_from_slice(&trace.values[at as usize..][..len.into()]);
                }
                Source::Faults => (out[0], out[1]) = (out[0] + faults.first, faults.stamp),
            }
        }
        if let (Code::Generated(_), Some(last)) = (&self.kernel, out.last_mut()) {
            *last = first_workgroup;
        }
    }
}

impl From<Launch> for Step {
    fn from(launch: Launch) -> Self {
        Self { launches: vec![launch], scratch_bytes: 0, trial: None }
    }
}

/// What every lowering works from.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) group: &'a Group,
    pub(crate) schedule: &'a Schedule,
    pub(crate) trace: &'a Trace,
    pub(crate) target: &'a Target,
    pub(crate) choices: &'a Choices,
    pub(crate) sharing: Share,
}

impl<'a> Context<'a> {
    pub(crate) fn new(
        group: &'a Group,
        schedule: &'a Schedule,
        trace: &'a Trace,
        target: &'a Target,
        choices: &'a Choices,
    ) -> Self {
        Self { group, schedule, trace, target, choices, sharing: Share::Whole }
    }

    /// The cores that the group's kernel is to fill.
    pub(crate) fn cores(self) -> u32 {
        if let Share::Cores { cores, .. } = self.sharing {
            cores
        } else {
            self.target.profile.cores
        }
    }
    fn place_of(self, id: NodeId) -> Place {
        Place::Slot(self.schedule.slot_of[id as usize].expect("what is bound has a slot"))
    }

    /// The storage bindings that the group's own values and its faults take.
    pub(crate) fn pages(self) -> u32 {
        let operands = self.group.nodes.iter().flat_map(|&id| &self.trace.node(id).operands);
        let values = operands.map(|edge| edge.node).chain(self.group.nodes.iter().copied());
        let mut bound: Vec<_> = values
            .filter_map(|id| Some((self.schedule.slot_of[id as usize]?, self.trace.node(id).pages)))
            .collect();
        bound.sort_unstable();
        bound.dedup();
        bound.iter().map(|&(_, pages)| u32::from(pages)).sum::<u32>()
            + u32::from(self.group.raises(&self.trace.nodes))
    }
}

/// Lowers a group that has no reduction and no kernel of its own.
pub(crate) fn pointwise(cx: Context) -> Result<Step> {
    match cx.group.levels.contains(&Level::Row) {
        true => rows::lower(cx, rows::spread_shape(cx)),
        false => elementwise::lower(cx),
    }
}

/// Pairs each variable with its name, for [`Builder::finish_template`].
macro_rules! params {
    ($($name:ident),* $(,)?) => { [$((stringify!($name), $name)),*] };
}
pub(crate) use params;
