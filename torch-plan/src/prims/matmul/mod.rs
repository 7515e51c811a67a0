//! The batched matrix product.

mod gemm;
mod matvec;
mod packets;
mod tiled;
mod tiling;

use std::num::NonZeroU16;
use std::ops::RangeInclusive;

use torch_shaders::{Blocks, DType, MatmulParams, THREADS};

pub(super) use self::gemm::{Elements, Gemm, Matrix};
use super::{Instance, Primitive, Prologue};
use crate::error::Result;
use crate::ir::{Class, Describer, Layout, Sharing};
use crate::lower::{Context, Step, bundle};
use crate::passes::PROLOGUE_REDUCTIONS;
use crate::{Shape, Target, product};

/// Operands: the left and right matrices, and for a packed right one its other planes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matmul {
    /// How many trailing axes are the rows and `k` of the left operand, and `k` and the columns of
    /// the right. Those before them are the batch.
    pub ranks: [u8; 4],
    /// Set if the right operand is codes. Its view then counts in codes.
    pub blocks: Option<Blocks>,
    /// Whether this product may join the dispatch of an earlier product of the same left operand.
    pub(crate) follows: bool,
    /// Work on the left operand, whose lines are its steps of `k`.
    pub(crate) prologue: Option<Prologue>,
    pub(crate) head_norm: Option<HeadNorm>,
}

/// Divides each `head` neighbouring results of a product by their root mean square.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HeadNorm {
    pub(crate) head: u16,
    /// The bits of what is added to the mean square: the product's one run-time value.
    pub(crate) eps: u32,
}

impl Matmul {
    pub const PLAIN: Self = Self::over([1; 4]);

    pub const fn over(ranks: [u8; 4]) -> Self {
        Self { ranks, blocks: None, follows: false, prologue: None, head_norm: None }
    }

    pub const fn by_blocks(blocks: Blocks) -> Self {
        Self { blocks: Some(blocks), ..Self::PLAIN }
    }

    /// Whether a product of these sizes gains more from rows that start at aligned quads than a copy costs.
    pub fn repays_aligned_rows(m: usize, n: usize, k: usize) -> bool {
        m.min(n).min(k) >= 512
    }

    /// Whether a kernel for one row by this `right` operand can have a [`HeadNorm`], and is the quicker for it.
    pub(crate) fn can_norm_heads(self, right: &Layout, head: u16, target: &Target) -> bool {
        let (&[k, n], Some(blocks)) = (&right.shape[..], self.blocks) else { return false };
        let sizes = MatmulParams { batch: 1, m: 1, n: n as u32, k: k as u32 };
        let is_whole = right.offset == 0 && right.strides[..2] == [1, sizes.k];
        // With fewer bindings, the weight is unpacked first.
        is_whole
            && target.max_bindings >= 8
            && packets::can_hold_heads(blocks, sizes, head, None, target)
    }

    /// The batch, the rows and `k` of a left operand of this shape.
    pub(crate) fn left_sizes(self, left: Shape) -> [usize; 3] {
        let (rest, k) = left.split_at(left.len() - usize::from(self.ranks[1]));
        let (batch, rows) = rest.split_at(rest.len() - usize::from(self.ranks[0]));
        [batch, rows, k].map(|sizes| sizes.iter().product())
    }

    /// The columns of a right operand of this shape.
    pub(crate) fn columns(self, right: Shape) -> usize {
        right[right.len() - usize::from(self.ranks[3])..].iter().product()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    blocks: Option<Blocks>,
    /// Whether the left operand is a whole, short vector.
    vector: bool,
    sharing: Sharing,
    prologue: Option<Prologue>,
    /// That of its [`HeadNorm`].
    head: Option<NonZeroU16>,
}

impl Primitive for Matmul {
    type Structure = Kind;
    type Sizes = MatmulParams;

    fn describe(&self, node: &mut Describer) -> (Kind, MatmulParams) {
        let [rows, left_k, right_k, cols] = self.ranks.map(usize::from);
        let (left, right) = (node.layout(0), node.layout(1));
        let start = left.shape.len() - rows - left_k;
        // Each matrix has its batch, then its rows or columns, and then its steps of `k`.
        let left_axes = [0..start, start..start + rows, start + rows..start + rows + left_k];
        let right_axes =
            [0..start, start + right_k..start + right_k + cols, start..start + right_k];
        let [batch, m, k] =
            left_axes.clone().map(|axes| product(left.shape[axes].iter().copied()) as u32);
        let n = product(right.shape[right_axes[1].clone()].iter().copied()) as u32;

        let run = if node.dtype == DType::F16 { 8 } else { 4 };
        for (view, [batch, lines, steps]) in [(left, left_axes), (right, right_axes)] {
            let part = |axes, offset| view.strides_of(axes).aligned_to(offset, run);
            node.in_memory(&[part(batch, view.offset), part(lines, 0), part(steps, 0)]);
        }
        match self.prologue {
            Some(prologue) => prologue.describe(node),
            None => (2..node.operands()).for_each(|_| node.in_memory(&[])),
        }
        let sizes = MatmulParams { batch, m, n, k };
        let mut vector =
            has_room_for_vector(sizes, right.strides[start] == 1, node.target) && node.is_whole(0);
        if let (Some(HeadNorm { head, eps }), Some(blocks)) = (self.head_norm, self.blocks) {
            node.values(&[eps]);
            vector &= packets::can_hold_heads(
                blocks,
                sizes,
                head,
                Some(PROLOGUE_REDUCTIONS),
                node.target,
            );
        }
        let sharing = if self.follows { Sharing::Follows } else { Sharing::Leads };
        let head = self.head_norm.and_then(|it| NonZeroU16::new(it.head));
        (Kind { blocks: self.blocks, vector, sharing, prologue: self.prologue, head }, sizes)
    }

    fn class(kind: Kind) -> Class {
        Class::Epilogue { prologue: kind.vector, sharing: kind.sharing }
    }

    fn flops(node: Instance<Self>) -> u64 {
        2 * u64::from(node.numel()) * u64::from(node.sizes.k)
    }

    fn reach(&self, position: usize, view: &Layout) -> Option<RangeInclusive<i64>> {
        let per_word =
            self.blocks.filter(|_| position == 1).map_or(1, |it| 32 / i64::from(it.bits));
        view.addresses().map(|codes| codes.start().div_euclid(per_word)..=codes.end() / per_word)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let Instance { trace, id, structure, sizes } = node;
        if cx
            .group
            .parts()
            .get(1)
            .is_some_and(|part| matches!(trace.node(part.anchor).class(), Class::Epilogue { .. }))
        {
            return bundle::products(cx, sizes.m);
        }
        let right = structure.blocks.map_or(Elements::Plain, Elements::Codes);
        let matrices = [(0, Elements::Plain), (1, right)].map(|(position, elements)| {
            let strides = [0, 1, 2].map(|part| trace.strides(id, position)[part]);
            Matrix { position, strides, elements, dtype: trace.node(node.operand(position)).dtype }
        });
        let prologue = structure.prologue.map(|it| (it, 1));
        let gemm = Gemm { id, dtype: node.dtype(), sizes, matrices, has_channels: false, prologue };
        match structure.head {
            Some(head) => matvec::lower(&gemm, Some(head.get()), cx),
            None => gemm.lower(cx),
        }
    }
}

/// Whether each workgroup of a product can afford to compute the left operand for itself. There are fewer workgroups
/// where the right matrix lies `along_k`.
fn has_room_for_vector(
    MatmulParams { batch, m, n, k }: MatmulParams,
    along_k: bool,
    target: &Target,
) -> bool {
    /// The workgroup memory for combining sums, the product's own and the vector's.
    const EXCHANGE_BYTES: u32 = 8192;
    (batch, m, k % 4) == (1, 1, 0)
        && n <= if along_k { 32_768 } else { 8192 }
        && k <= 4096
        && 4 * k.next_multiple_of(4 * THREADS) + EXCHANGE_BYTES <= target.workgroup_bytes()
}
