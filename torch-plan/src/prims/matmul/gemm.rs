//! A batch of products, and how its matrices lie in memory. Convolutions are lowered to one too.

use torch_shaders::{
    Addressing, Blocks, DType, MatmulParams, MatrixOperand, Packing, PaddedWindows,
};

use super::{matvec, tiled};
use crate::FastPath;
use crate::error::Result;
use crate::ir::{NodeId, Strides};
use crate::lower::{Builder, Context, Step};
use crate::prims::Prologue;

pub(crate) struct Gemm {
    pub(crate) id: NodeId,
    pub(crate) dtype: DType,
    pub(crate) sizes: MatmulParams,
    /// The left and the right matrix.
    pub(crate) matrices: [Matrix; 2],
    /// Whether the rows of each result are the channels of an image.
    pub(crate) has_channels: bool,
    /// Work on the node's first operand, and how many steps of `k` each of its lines has.
    pub(crate) prologue: Option<(Prologue, u32)>,
}

pub(crate) struct Matrix {
    /// Which of the node's operands holds the matrix.
    pub(crate) position: usize,
    /// The strides of the matrix's batch, of its lines (rows on the left, columns on the right), and of its steps of
    /// `k`.
    pub(crate) strides: [Strides; 3],
    pub(crate) elements: Elements,
    /// An `F32` product may read halves.
    pub(crate) dtype: DType,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Elements {
    Plain,
    /// Codes, whose other planes are the next operands.
    Codes(Blocks),
    /// The size and the arguments of a [`PaddedWindows`].
    Padded([u32; 2], [u32; 12]),
}

impl Gemm {
    pub(crate) fn lower(&self, cx: Context) -> Result<Step> {
        // An image has pixels enough to fill tiles of few channels, and its sums are too short for teams.
        let is_image = self.has_channels && self.sizes.n >= 1024;
        // Teams cannot split their sums, so a few very long ones would leave most cores idle.
        let MatmulParams { batch, m, n, k } = self.sizes;
        let is_deep =
            k >= 1 << 14 && batch * n <= 256 && self.matrices[1].elements == Elements::Plain;
        let needs_tiles = is_image || (is_deep && m * n >= 32) || self.prologue.is_some();
        if m <= matvec::MAX_ROWS && !needs_tiles {
            matvec::lower(self, None, cx)
        } else {
            tiled::lower(self, cx)
        }
    }

    /// What tells apart products whose quickest variants may differ.
    pub(super) fn name(&self, MatmulParams { batch, m, n, k }: MatmulParams) -> String {
        let [a, b] = [0, 1].map(|side| match self.orientation(side) {
            (true, 1) => "k",
            (true, _) => "K",
            (false, 1) => "l",
            (false, _) => "L",
        });
        let bits = match self.matrices[1].elements {
            Elements::Codes(Blocks { bits, .. }) => format!("q{bits}"),
            _ => String::new(),
        };
        format!("matmul-{}{bits}-{batch}x{m}x{n}x{k}-{a}{b}", self.dtype)
    }

    /// Whether a matrix lies along `k`, and the longest aligned runs that it is made of.
    pub(super) fn orientation(&self, side: usize) -> (bool, u32) {
        let (Matrix { strides: [batch, line, step], elements, .. }, sizes) =
            (&self.matrices[side], self.sizes);
        let (line_stride, k_stride) = (line.innermost_stride(), step.innermost_stride());
        let along_k = line_stride == 0 || (k_stride != 0 && k_stride < line_stride);
        let (len, near, far) =
            if along_k { (sizes.k, step, line) } else { ([sizes.m, sizes.n][side], line, step) };
        let fits = |&run: &u32| {
            !matches!(elements, Elements::Padded(..))
                && run <= batch.alignment()
                && near.axes().eq([(len, 1)])
                && batch.axes().chain(far.axes()).all(|(_, stride)| stride % run == 0)
        };
        (along_k, [8, 4].into_iter().find(fits).unwrap_or(1))
    }

    /// The elements in 16 bytes of the right matrix, if it is made of such packets along `k`.
    pub(super) fn right_packet(&self) -> Option<u32> {
        let (along_k, run) = self.orientation(1);
        let packet = match self.matrices[1].elements {
            Elements::Codes(blocks) => blocks.packet()?,
            _ if self.matrices[1].dtype != self.dtype => return None,
            _ => Some(16 / self.dtype.size() as u32).filter(|&packet| packet <= run)?,
        };
        (along_k && self.sizes.k.is_multiple_of(packet)).then_some(packet)
    }

    pub(super) fn operand(
        &self,
        builder: &mut Builder,
        side: usize,
        longest_run: u32,
    ) -> MatrixOperand {
        let Matrix { position, strides: [batch, line, step], elements, .. } = self.matrices[side];
        let (node, (along_k, run)) = (builder.cx.trace.node(self.id), self.orientation(side));
        let batch = builder.strided(&batch, Some((self.id, position)));
        let (mut packing, mut padded) = (None, None);
        match elements {
            Elements::Plain => {}
            Elements::Codes(blocks) => {
                let others = &node.operands[position + 1..];
                let plane = |at: usize| others.get(at).map_or(0, |it| builder.bind_node(it.node));
                let planes = std::array::from_fn(plane);
                let has_half_scales = builder.cx.trace.node(others[0].node).dtype == DType::F16
                    && builder.cx.target.has(FastPath::NativeHalves);
                packing = Some(Packing { blocks, planes, has_half_scales });
            }
            Elements::Padded(size, args) => {
                padded = Some(PaddedWindows { size, args: builder.push_args(&args) });
            }
        }
        let [line, step] = [line, step].map(|strides| match padded {
            Some(_) => Addressing::Flat,
            None => builder.strided(&strides, None),
        });
        MatrixOperand {
            binding: builder.bind_node(node.operand(position)),
            batch,
            line,
            step,
            along_k,
            run: run.min(if packing.is_some() { 4 } else { longest_run }),
            packing,
            padded,
        }
    }
}
