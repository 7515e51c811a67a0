//! Lowering: from a group and its sizes to kernels with their arguments.
//!
//! Sizes are arguments, so they reach a kernel's source only through a few coarse choices, such as
//! a tile or the use of quads. Small work gets the variant that suits any size.

mod attention;
mod builder;
mod conv;
mod custom;
mod elementwise;
mod matmul;
mod matvec;
mod operands;
mod rows;
mod tiling;

use std::sync::Arc;

use smallvec::SmallVec;
use torch_shaders::{ArgSpace, Body, Kernel, Level, MapPart, Order};

use self::builder::Builder;
use super::group::Group;
use super::schedule::SlotId;
use super::{Choices, FastPath, FastPaths, PORTABLE_WORKGROUP_BYTES, Schedule, Target, Trial};
use crate::error::Result;
use crate::graph::{NodeId, Shader, Sizes, Trace};

/// From this many elements on, a variant that needs aligned sizes is worth its compile time.
const LARGE_WORK: u32 = 1 << 16;

/// The dispatches of one group.
pub(crate) struct Step {
    pub(crate) launches: Vec<Launch>,
    /// Memory that they pass between them.
    pub(crate) scratch_bytes: u64,
    /// Set while kernel variants are being timed, if it has several.
    pub(crate) trial: Option<Trial>,
}

/// One dispatch.
pub(crate) struct Launch {
    pub(crate) kernel: Code,
    /// The memory behind each of the kernel's bindings.
    pub(crate) places: SmallVec<[Place; 8]>,
    pub(crate) workgroups: u32,
    args: Vec<u32>,
    patches: Vec<Patch>,
}

/// What a dispatch runs.
pub(crate) enum Code {
    Generated(Kernel),
    /// A user's shader, whose arguments each run takes from the invocation of `node`.
    Custom {
        shader: Arc<Shader>,
        node: NodeId,
        grid: [u32; 3],
    },
}

/// Memory that a kernel binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Slot(SlotId),
    Scratch,
}

/// An argument that each run takes from the trace's words.
struct Patch {
    arg: u16,
    node: NodeId,
    word: u8,
}

impl Code {
    /// The fast paths that it takes.
    pub(crate) fn fast_paths(&self) -> FastPaths {
        let Self::Generated(kernel @ Kernel { body, .. }) = self else { return FastPaths::NONE };
        let is_tiled = |part: &MapPart| part.order == Order::Tiles;
        let has_teams = matches!(body, Body::Rows(_) | Body::Matvec(_));
        let has_tiles = !body.is_cooperative()
            && matches!(body, Body::Matmul { .. } | Body::Conv { .. } | Body::Attention(_));
        FastPaths::of([
            (FastPath::MatrixUnits, body.is_cooperative()),
            (FastPath::FusedAttention, matches!(body, Body::Attention(_))),
            (FastPath::DirectConvolution, matches!(body, Body::Conv { .. })),
            (FastPath::TiledTransposes, matches!(body, Body::Map(it) if it.iter().any(is_tiled))),
            (FastPath::LargeTiles, body.tile_bytes() > PORTABLE_WORKGROUP_BYTES),
            (FastPath::ManyRegisters, has_tiles && !kernel.features.lean),
            (FastPath::UnrolledLoops, has_tiles && !kernel.features.rolled_loops),
            (FastPath::Subgroups, kernel.features.subgroups && has_teams),
            (FastPath::NativeHalves, kernel.has_native_halves()),
            (FastPath::Immediates, kernel.arg_space == ArgSpace::Immediate),
        ])
    }

    pub(crate) fn arg_space(&self) -> ArgSpace {
        match self {
            Self::Generated(kernel) => kernel.arg_space,
            Self::Custom { .. } => ArgSpace::Uniform,
        }
    }

    pub(crate) fn arg_words(&self) -> usize {
        match self {
            Self::Generated(kernel) => kernel.arg_words.into(),
            Self::Custom { shader, .. } => shader.arg_words as usize,
        }
    }
}

impl Step {
    /// The fast paths that its kernels take.
    pub(crate) fn fast_paths(&self) -> FastPaths {
        self.launches.iter().fold(FastPaths::NONE, |all, it| all.with(it.kernel.fast_paths()))
    }
}

impl Launch {
    /// Appends this run's argument words to `out`.
    pub(crate) fn write_args(&self, trace: &Trace, out: &mut Vec<u32>) {
        if let Code::Custom { node, .. } = self.kernel {
            return out.extend_from_slice(trace.invocation(node).args);
        }
        let start = out.len();
        out.extend_from_slice(&self.args);
        for Patch { arg, node, word } in &self.patches {
            out[start + usize::from(*arg)] = trace.words[*node as usize][usize::from(*word)];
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
struct Context<'a> {
    group: &'a Group,
    schedule: &'a Schedule,
    trace: &'a Trace,
    target: &'a Target,
    choices: &'a Choices,
}

impl Context<'_> {
    /// The storage bindings that the group's own values take.
    fn pages(self) -> u32 {
        let operands = self.group.nodes.iter().flat_map(|&id| &self.trace.node(id).operands);
        let values = operands.map(|edge| edge.node).chain(self.group.nodes.iter().copied());
        let mut bound: Vec<_> = values
            .filter_map(|id| Some((self.schedule.slot_of[id as usize]?, self.trace.node(id).pages)))
            .collect();
        bound.sort_unstable();
        bound.dedup();
        bound.iter().map(|&(_, pages)| u32::from(pages)).sum()
    }
}

pub(super) fn lower(
    group: &Group,
    schedule: &Schedule,
    trace: &Trace,
    target: &Target,
    choices: &Choices,
) -> Result<Step> {
    let cx = Context { group, schedule, trace, target, choices };
    match trace.geometry.extent(group.anchor).sizes {
        Sizes::Custom { grid } => Ok(custom::lower(cx, grid)),
        Sizes::Matmul(sizes) if sizes.m <= matvec::MAX_ROWS => matvec::lower(cx, sizes),
        Sizes::Matmul(sizes) => matmul::lower(cx, sizes),
        Sizes::Conv(sliding) => conv::lower(cx, sliding),
        Sizes::Attention { heads } => attention::lower(cx, heads),
        Sizes::Reduce(frame) => rows::lower(cx, frame),
        _ if group.levels.contains(&Level::Row) => rows::lower(cx, rows::spread_frame(cx)),
        _ => elementwise::lower(cx),
    }
}
