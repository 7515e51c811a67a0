//! The live nodes of a run, in three parts that change at different rates.
//!
//! The *structure* decides fusion and keys the plan cache. The *geometry* holds sizes, which decide
//! kernels' arguments and the memory layout. The *run-time values* are numbers, seeds and offsets,
//! which are copied into arguments and decide nothing.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use torch_shaders::{DType, Texels};

use super::{Class, Shader, Strides};
use crate::Trial;
use crate::lower::live::LiveRows;
use crate::prims::{Alarm, Hidden, Op, RowProgram, Sizes, Tenure};

/// A position in [`Trace::nodes`].
pub type NodeId = u32;

/// What a scope asks the device to run.
#[derive(Clone, Default)]
pub struct Trace {
    /// The structure: every node after its operands.
    pub nodes: Vec<Node>,
    pub geometry: Geometry,
    /// For each node, the offset of each operand that has strides, and then its own values.
    pub values: Vec<u32>,
    /// The users' shaders that the nodes run.
    pub(crate) shaders: Vec<Arc<Shader>>,
    /// The rules that made this trace, each with how many nodes it changed.
    pub(crate) rules: Vec<(&'static str, u32)>,
    /// The nodes that stand for a selection which is being timed.
    pub(crate) selections: BTreeMap<NodeId, Trial>,
    /// Set if this trace was made to fit in a limit.
    pub fitting: Option<Arc<crate::Fitting>>,
    /// The role of each node, unless all are whole.
    pub roles: Option<Arc<[crate::Role]>>,
}

/// A primitive with its operands, and without its sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub(crate) op: Op,
    pub dtype: DType,
    /// The storage bindings that the node's result takes.
    pub(crate) pages: u8,
    /// Whether the node's result outlives the run.
    pub output: bool,
    /// Whether only its first rows are needed, up to a count that is on the GPU.
    pub(crate) stops_at_a_count: bool,
    pub(crate) operands: SmallVec<[Edge; 4]>,
}

impl Node {
    /// The nodes that this node's operands are views of.
    pub fn sources(&self) -> impl Iterator<Item = NodeId> {
        self.operands.iter().map(|edge| edge.node)
    }

    #[inline]
    pub fn class(&self) -> Class {
        self.op.class()
    }

    /// Whether the node is an input that is expected to stay as it is from run to run.
    pub(crate) fn is_weight(&self) -> bool {
        self.op == Op::Input(Tenure::Weight)
    }

    /// How kernels use the node's memory, if that is a texture.
    #[inline]
    pub fn texels(&self) -> Option<Texels> {
        self.op.texels()
    }

    /// Whether the node takes an instruction or two in a kernel. Rounding to a half may take a dozen.
    pub(crate) fn is_simple(&self) -> bool {
        matches!(self.op, Op::Map(op) if op.is_simple()) && self.dtype != DType::F16
    }

    /// The node whose result is this node's operand at `position`.
    #[inline]
    pub fn operand(&self, position: usize) -> NodeId {
        self.operands[position].node
    }
}

impl Op {
    #[inline]
    pub(super) fn texels(self) -> Option<Texels> {
        match self {
            Self::Input(Tenure::Texture(texels)) | Self::Draw(texels) => Some(texels),
            _ => None,
        }
    }
}

/// A trace is hashed on every run, so this takes only what tells most traces apart.
impl Hash for Node {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.op.hash(state);
        let sources =
            self.operands.iter().fold(0u64, |all, edge| all.rotate_left(19) ^ u64::from(edge.node));
        state.write_u64(sources << 4 | (self.dtype as u64) << 1 | u64::from(self.output));
    }

    /// A long trace is told apart by a sample of its nodes. The last is among them, and names its operands by position.
    fn hash_slice<H: Hasher>(nodes: &[Self], state: &mut H) {
        const SAMPLES: usize = 64;
        nodes.iter().rev().step_by(1 + nodes.len() / SAMPLES).for_each(|node| node.hash(state));
    }
}

/// A use of one node by another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Edge {
    pub(crate) node: NodeId,
    pub(crate) link: Link,
    /// How many [`Strides`] the view has. A matrix has three: its batch, its lines and its steps.
    pub(crate) parts: u8,
}

/// How a user's index relates to its operand's, as far as fusion cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Link {
    /// The indices are equal, or the operand is a constant.
    Same,
    /// The operand has a value for each row of the reduction whose shape has this number.
    Spread(u32),
    /// The user writes a range of the operand's elements, in order.
    Range,
    /// The operand is a product, and the user takes the other result of each neighbouring pair, as a rotation does.
    Partner,
    /// The operand is a product, and the user has one element for each neighbouring pair. It takes the first or the
    /// `second` of the pair, as a gate does.
    Half { second: bool },
    /// Any other view.
    Strided,
}

/// The sizes of a trace.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Geometry {
    /// An extent for each node.
    pub(crate) extents: Vec<Extent>,
    /// The strides of each edge in turn.
    pub(crate) strides: Vec<Strides>,
    /// The hidden layers of each [`FusedMlp`](crate::prims::FusedMlp) and [`PooledMlp`](crate::prims::PooledMlp), and the
    /// terms of each [`Prologue`](crate::prims::Prologue).
    pub(crate) mlps: Vec<Arc<[Hidden]>>,
    /// The program of each [`FusedTraining`](crate::prims::FusedTraining).
    pub(crate) row_programs: Vec<Arc<RowProgram>>,
    pub(crate) live_rows: Vec<LiveRows>,
    /// The nodes of each stretch that gradients are to compute again.
    pub(crate) stretches: Vec<std::ops::Range<NodeId>>,
}

/// The sizes of one node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Extent {
    /// The elements of the node's result.
    pub(crate) numel: u32,
    pub(crate) sizes: Sizes,
    /// Where the node's part of [`Geometry::strides`] starts, and its part of [`Trace::values`].
    pub(crate) first_strides: u32,
    pub(crate) first_value: u32,
}

impl Geometry {
    pub(crate) fn extent(&self, node: NodeId) -> &Extent {
        &self.extents[node as usize]
    }

    /// The strides of all of a node's operands.
    pub(crate) fn strides_of(&self, node: NodeId) -> &[Strides] {
        let next = self.extents.get(node as usize + 1);
        let end = next.map_or(self.strides.len(), |next| next.first_strides as usize);
        &self.strides[self.extent(node).first_strides as usize..end]
    }

    /// Whether `node` has the sizes and strides that `twin` has in `other`. The two nodes have one structure.
    pub(crate) fn has_sizes_of(&self, node: NodeId, other: &Self, twin: NodeId) -> bool {
        let (own, theirs) = (self.extent(node), other.extent(twin));
        let may_have_layers = matches!(
            own.sizes,
            Sizes::FusedMlp(_) | Sizes::PooledMlp(_) | Sizes::Conv(_) | Sizes::Matmul(_)
        );
        (own.numel, own.sizes) == (theirs.numel, theirs.sizes)
            && self.strides_of(node) == other.strides_of(twin)
            && (!matches!(own.sizes, Sizes::FusedTraining(_))
                || self.row_programs == other.row_programs)
            && (!may_have_layers || std::ptr::eq(self, other) || self.mlps == other.mlps)
    }
}

impl Trace {
    #[inline]
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    /// The exact size of a node's result.
    #[inline]
    pub fn bytes(&self, id: NodeId) -> u64 {
        u64::from(self.geometry.extent(id).numel) * self.node(id).dtype.size() as u64
    }

    /// What a fault of one of the schedule's [checks](crate::Schedule::checks) says.
    pub fn alarm_of(&self, check: NodeId) -> Alarm {
        self.alarm(check).expect("a check has an alarm")
    }

    /// The parts of the view that is a node's operand. There is none if its link is [`Link::Same`].
    pub(crate) fn strides(&self, id: NodeId, position: usize) -> &[Strides] {
        let edges = &self.node(id).operands;
        let before: usize = edges[..position].iter().map(|edge| usize::from(edge.parts)).sum();
        &self.geometry.strides_of(id)[before..][..edges[position].parts.into()]
    }

    /// Where in [`Self::values`] the offset of a node's operand is.
    pub(crate) fn offset_at(&self, id: NodeId, position: usize) -> usize {
        let before = self.node(id).operands[..position].iter().filter(|edge| edge.parts > 0);
        self.geometry.extent(id).first_value as usize + before.count()
    }

    /// Where in [`Self::values`] a node's own values start.
    pub fn values_at(&self, id: NodeId) -> usize {
        self.offset_at(id, self.node(id).operands.len())
    }

    /// A node's part of [`Self::values`].
    pub(crate) fn values_of(&self, id: NodeId) -> Range<u32> {
        let next = self.geometry.extents.get(id as usize + 1);
        let end = next.map_or(self.values.len() as u32, |next| next.first_value);
        self.geometry.extent(id).first_value..end
    }

    pub(crate) fn clear(&mut self) {
        self.nodes.clear();
        self.geometry.extents.clear();
        self.geometry.strides.clear();
        self.geometry.stretches.clear();
        self.values.clear();
        self.shaders.clear();
    }
}
