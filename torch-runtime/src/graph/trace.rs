//! One run's live nodes, in three parts that change at different rates.
//!
//! The *structure* decides fusion and keys the plan cache. The *geometry* holds sizes, which decide
//! kernels' arguments and the memory layout. The *words* hold scalars, seeds and offsets, and
//! decide nothing.

use std::hash::{Hash, Hasher};

use smallvec::SmallVec;
use torch_shaders::{DType, MapOp, MatmulParams, ReduceOp};

use super::{Frame, Invocation, Invocations, Walk};

/// A position in [`Trace::nodes`].
pub(crate) type NodeId = u32;

/// A node's operands' offsets, or a constant's bits. After four offsets, attention has its scale,
/// the position of its first query, and its number of keys, and a standardisation its epsilon.
pub(crate) type Words = [u32; 7];

/// What a scope asks the device to run.
#[derive(Clone, Default)]
pub(crate) struct Trace {
    /// The structure: every node after its operands.
    pub(crate) nodes: Vec<Node>,
    pub(crate) geometry: Geometry,
    /// One set for each node.
    pub(crate) words: Vec<Words>,
    /// One for each [`Op::Custom`], whose first word is its position here.
    pub(crate) invocations: Invocations,
}

/// One primitive op, without its sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node {
    pub(crate) op: Op,
    pub(crate) dtype: DType,
    /// The storage bindings that its result takes.
    pub(crate) pages: u8,
    /// Whether its result outlives the run.
    pub(crate) output: bool,
    pub(crate) operands: SmallVec<[Edge; 4]>,
}

/// A trace is hashed on every run, so this takes only what tells most traces apart.
impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.op.hash(state);
        let sources =
            self.operands.iter().fold(0u64, |all, edge| all.rotate_left(19) ^ u64::from(edge.node));
        state.write_u64(sources << 4 | (self.dtype as u64) << 1 | u64::from(self.output));
    }
}

/// The primitives. Every other op is composed of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// Memory that exists already. It is `donated` when nothing can see it after this run.
    Input { donated: bool },
    /// A number in the run's words.
    Const,
    /// `0, 1, 2, …`, never stored.
    Iota,
    /// Elementwise on operands of one shape.
    Map(MapOp),
    /// Operands: a table at index 0 of the gathered axis, and indices of the same shape.
    Gather,
    /// Nodes with the same `frame` number reduce the same shape. A `split` one takes two dispatches.
    Reduce { op: ReduceOp, frame: u32, split: bool, one_row: bool },
    /// Divides each row of a whole frame by its root mean square, after taking off its mean if it is
    /// `centred`. As a composition, that would be most of a transformer's nodes.
    Standardise { frame: u32, centred: bool, one_row: bool },
    /// A batched matrix product. With `bits`, the right matrix is codes of that size, and a third
    /// operand has their scales. With `vector`, the left one is a whole, short vector.
    Matmul { bits: Option<u8>, vector: bool },
    /// A direct convolution. Operands: the images and the weight.
    Conv,
    /// Operands: queries, keys, values, and perhaps a mask. Gives `[…, queries, heads, size]`.
    Attention,
    /// Memory with no contents yet, for a `Write`.
    Empty,
    /// Its operand's memory, or failing that new memory, for one `Write`.
    /// With `keep`, the old contents are needed.
    Claim { keep: bool },
    /// Operands: a region of an `Empty` or a `Claim`, what to put there, and for a scatter the
    /// indices, as a `Gather` has them. Gives the whole.
    Write(Writing),
    /// A user's shader, by its id. It has no value. Its operands are its bindings: whole values to
    /// read, and an `Empty` or a `Claim` for each that it writes.
    Custom { shader: u64 },
    /// Operands: an `Empty` or a `Claim`, and the `Custom` that writes it. Gives what it then holds.
    Written,
}

impl Op {
    /// Whether it reduces the rows of a frame, whatever it then gives.
    pub(crate) fn reduces_rows(self) -> bool {
        matches!(self, Self::Reduce { .. } | Self::Standardise { .. })
    }

    /// The number of the frame whose rows it reduces within one dispatch.
    pub(crate) fn whole_frame(self) -> Option<u32> {
        match self {
            Self::Reduce { frame, split: false, .. } | Self::Standardise { frame, .. } => {
                Some(frame)
            }
            _ => None,
        }
    }

    /// Whether its kernel takes its operands from memory, and runs elementwise work on its results.
    pub(crate) fn has_epilogue(self) -> bool {
        matches!(self, Self::Matmul { .. } | Self::Conv | Self::Attention)
    }
}

/// How a convolution's window moves, along the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sliding {
    pub(crate) stride: [u16; 2],
    pub(crate) padding: [u16; 2],
    pub(crate) dilation: [u16; 2],
}

/// How a write places its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Writing {
    Region,
    Scatter,
    ScatterAdd,
}

/// The size and stride of the axis that indices pick from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) size: u32,
    pub(crate) stride: u32,
}

/// A use of one node by another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Edge {
    pub(crate) node: NodeId,
    pub(crate) link: Link,
}

/// How a user's index relates to its operand's, as far as fusion cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Link {
    /// They are equal, or the operand is a constant.
    Same,
    /// The operand has a value for each row of the frame with this number.
    Spread(u32),
    /// The user writes a range of the operand's elements, in order.
    Range,
    /// Any other view.
    Strided,
}

/// The sizes of a trace.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Geometry {
    /// One for each node.
    pub(crate) extents: Vec<Extent>,
    /// One for each edge whose link is not [`Link::Same`].
    pub(crate) walks: Vec<Walk>,
}

/// The sizes of one node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Extent {
    /// The elements of its result.
    pub(crate) numel: u32,
    pub(crate) sizes: Sizes,
    /// The position of its first walk.
    pub(crate) first_walk: u32,
    /// A bit for each operand that has a walk. A product has three for each: all its batch axes come
    /// first, then its rows or columns, then its `k` axes. Attention has its batch axes in bits 0 to
    /// 3, and its last two in bits 4 to 7.
    pub(crate) walked: u8,
}

/// The sizes that only some primitives have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sizes {
    None,
    Gather(Axis),
    Reduce(Frame),
    Matmul(MatmulParams),
    Conv(Sliding),
    Attention { heads: u32 },
    Write { count: u32, axis: Axis },
    Custom { grid: [u32; 3] },
}

impl Geometry {
    pub(crate) fn extent(&self, node: NodeId) -> &Extent {
        &self.extents[node as usize]
    }

    pub(crate) fn walk(&self, node: NodeId, operand: usize) -> Option<&Walk> {
        let Extent { first_walk, walked, .. } = *self.extent(node);
        let before = (walked & !(u8::MAX << operand)).count_ones();
        (walked >> operand & 1 != 0).then(|| &self.walks[(first_walk + before) as usize])
    }

    /// All the walks of a node.
    pub(crate) fn walks_of(&self, node: NodeId) -> &[Walk] {
        let Extent { first_walk, walked, .. } = *self.extent(node);
        &self.walks[first_walk as usize..][..walked.count_ones() as usize]
    }

    /// The elements that the node computes.
    pub(crate) fn count(&self, node: NodeId) -> u32 {
        match self.extent(node) {
            Extent { sizes: Sizes::Write { count, .. }, .. } => *count,
            Extent { numel, .. } => *numel,
        }
    }

    /// Whether a node has the same sizes in `other`, which has the same structure.
    pub(crate) fn agrees_on(&self, other: &Self, node: NodeId) -> bool {
        self.extent(node) == other.extent(node) && self.walks_of(node) == other.walks_of(node)
    }
}

impl Trace {
    pub(crate) fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    /// The exact size of a node's result.
    pub(crate) fn bytes(&self, id: NodeId) -> u64 {
        u64::from(self.geometry.extent(id).numel) * self.node(id).dtype.size() as u64
    }

    /// A node's arithmetic: two for each multiply-add, and one for each element of any other op.
    pub(crate) fn flops(&self, id: NodeId) -> u64 {
        let count = u64::from(self.geometry.count(id));
        match self.geometry.extent(id).sizes {
            Sizes::Matmul(sizes) => 2 * count * u64::from(sizes.k),
            Sizes::Conv(_) => {
                let taps = self.geometry.walks_of(id)[1].axes().skip(1);
                2 * count * taps.map(|(size, _)| u64::from(size)).product::<u64>()
            }
            Sizes::Attention { .. } => 4 * count * u64::from(self.words[id as usize][6]),
            Sizes::Reduce(frame) => u64::from(frame.rows()) * u64::from(frame.cols),
            Sizes::None if self.node(id).op != Op::Written => count,
            Sizes::None | Sizes::Gather(_) | Sizes::Write { .. } | Sizes::Custom { .. } => 0,
        }
    }

    pub(crate) fn invocation(&self, custom: NodeId) -> Invocation<'_> {
        self.invocations.get(self.words[custom as usize][0])
    }

    pub(crate) fn clear(&mut self) {
        self.nodes.clear();
        self.geometry.extents.clear();
        self.geometry.walks.clear();
        self.words.clear();
        self.invocations.clear();
    }
}
