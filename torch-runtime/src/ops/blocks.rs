//! Weights in the block formats that model files have, which kernels unpack as they multiply.

use torch_macros::tensor_ops;
use torch_plan::{Layout, prims};
use torch_shaders::{Blocks, DType};

use super::Quantization;
use crate::error::{Error, Result};
use crate::scope::Call;
use crate::shape::{Shape, ShapeEdits};
use crate::tensor::guard::Guard;
use crate::tensor::{Scope, Temp, Tensor, misuse};

/// The longest block that is not a whole row.
const MAX_BLOCK: usize = 1024;

/// A weight of the shape `[out, in]` as a file has quantised it: small codes, with a scale and a zero point
/// for each block of a row. How it lies in memory is private.
///
/// [`Temp::linear_blocks`] and [`Temp::embedding_blocks`] use it as it lies. Clones share memory.
///
/// ```
/// use torch::{BlockWeight, Quantization};
///
/// let (codes, scales) = ([1, 2, 3, 4], torch::full([1, 1], 0.5));
/// let weight = BlockWeight::affine([1, 4], Quantization::Int8, &codes, scales, &[2])?;
/// assert_eq!(weight.dequantize().to_vec::<f32>(), [-0.5, 0.0, 0.5, 1.0]);
/// # Ok::<(), torch::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BlockWeight {
    /// `U32` words, `[out, in * bits / 32]`.
    pub(super) codes: Tensor,
    /// These two are floats, `[out, blocks]`. Without zero points, each is the middle code.
    pub(super) scales: Tensor,
    pub(super) zero_points: Option<Tensor>,
    pub(super) quantization: Quantization,
}

impl BlockWeight {
    /// Uploads a weight whose values are `(code - zero point) * scale`, to the device of its `scales`.
    ///
    /// `codes` has no signs, and of two in a byte, the first is in the low bits. `scales` is floats of
    /// the shape `[out, blocks]`, and `zero_points` has as many entries.
    ///
    /// # Errors
    /// [`Error::Quantized`], if the parts do not fit each other or [`takes`](Self::takes) refuses their sizes.
    #[track_caller]
    pub fn affine(
        shape: [usize; 2],
        quantization: Quantization,
        codes: &[u8],
        scales: Tensor,
        zero_points: &[u8],
    ) -> Result<Self> {
        let [rows, cols] = shape;
        let fits = |blocks: usize| blocks > 0 && cols.is_multiple_of(blocks);
        let reason = match scales.shape()[..] {
            [scaled, blocks]
                if scaled == rows && fits(blocks) && scales.dtype().is_floating_point() =>
            {
                let bytes = rows.saturating_mul(cols / (8 / quantization.bits()));
                if rows == 0 || !Self::takes(quantization, cols, cols / blocks) {
                    format!(
                        "{quantization:?} cannot have the shape {shape:?} in blocks of {}",
                        cols / blocks
                    )
                } else if codes.len() != bytes {
                    format!("the shape {shape:?} has {bytes} bytes of codes, not {}", codes.len())
                } else if zero_points.len() != scales.numel() {
                    format!(
                        "there are {} scales and {} zero points",
                        scales.numel(),
                        zero_points.len()
                    )
                } else {
                    return Self::upload(shape, quantization, codes, scales, zero_points);
                }
            }
            _ => format!(
                "the shape {shape:?} cannot have scales of {} and the shape {}",
                scales.dtype(),
                scales.shape()
            ),
        };
        Err(Error::Quantized { reason })
    }

    /// Whether rows of `cols` codes can be in blocks of `block`. A row has to fill 32-bit words, and a block
    /// has to be the whole row, or a multiple of 4 up to 1,024 that divides it.
    pub fn takes(quantization: Quantization, cols: usize, block: usize) -> bool {
        let divides = block <= MAX_BLOCK && block.is_multiple_of(4) && cols.is_multiple_of(block);
        cols > 0 && cols.is_multiple_of(quantization.per_word()) && (block == cols || divides)
    }

    #[track_caller]
    fn upload(
        [rows, cols]: [usize; 2],
        quantization: Quantization,
        codes: &[u8],
        scales: Tensor,
        zero_points: &[u8],
    ) -> Result<Self> {
        let (codes, zero_points) = scales.device().with(|| -> Result<_> {
            let codes =
                Tensor::from_le_bytes::<u32>(codes, [rows, cols / quantization.per_word()])?;
            if zero_points.iter().all(|&zero| usize::from(zero) == quantization.middle()) {
                return Ok((codes, None));
            }
            let halves = zero_points.iter().flat_map(|&zero| half::f16::from(zero).to_le_bytes());
            let halves: Vec<_> = halves.collect();
            Ok((codes, Some(Tensor::from_le_bytes::<half::f16>(&halves, scales.shape())?)))
        })?;
        Ok(Self { codes, scales, zero_points, quantization })
    }

    /// `[out, in]`.
    pub fn shape(&self) -> Shape {
        [self.codes.size(0), self.codes.size(1) * self.quantization.per_word()].into()
    }

    /// The values that it stands for, as `F32`.
    #[track_caller]
    pub fn dequantize(&self) -> Tensor {
        let _call = Call::enter("dequantize");
        let guard = Guard::for_op(self.codes.device());
        guard.finish_op(self.values(guard.scope()))
    }

    /// How many codes share a scale.
    fn block(&self) -> usize {
        self.shape()[1] / self.scales.size(1)
    }

    #[track_caller]
    fn values<'s>(&self, scope: Scope<'s>) -> Temp<'s> {
        self.unpacked(|plane| scope.lift(plane)).reshape(self.shape())
    }

    /// The values of the rows that `pick` takes from each plane, with a block in each line.
    #[track_caller]
    fn unpacked<'s>(&self, pick: impl Fn(&Tensor) -> Temp<'s>) -> Temp<'s> {
        let (words, scales) = (pick(&self.codes), pick(&self.scales));
        let (quantization, column) = (self.quantization, [scales.numel(), 1]);
        let words =
            words.reshape([words.numel(), 1]).expand([words.numel(), quantization.per_word()]);
        let middle = quantization.middle();
        let codes = words.bitwise_right_shift(quantization.shifts(words)) & (2 * middle - 1);
        let codes = codes.to_dtype(DType::F32).reshape([scales.numel(), self.block()]);
        let steps = match &self.zero_points {
            Some(zero_points) => codes - pick(zero_points).reshape(column),
            None => codes - middle,
        };
        steps * scales.reshape(column)
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// [`linear`](Self::linear) with a weight in blocks, in this value's own dtype. The weight is never
    /// unpacked in memory, except for a gradient.
    pub fn linear_blocks(self, weight: &BlockWeight) -> Self {
        let (mut shape, [outputs, inputs]) =
            (self.shape(), [0, 1].map(|axis| weight.shape()[axis]));
        if shape.last() != Some(&inputs) || !self.dtype().is_floating_point() {
            misuse!(
                "{} of the shape {shape} cannot be multiplied by a weight of the shape {}",
                self.dtype(),
                weight.shape()
            );
        }
        let (scope, rows) = (self.scope(), self.numel() / inputs);
        let codes = scope.lift(&weight.codes).contiguous();
        let codes = codes.relayout(Layout::contiguous(weight.shape()).transpose(0, 1));
        let zero_points = weight.zero_points.as_ref().map(|it| scope.lift(it).contiguous());
        let operands = [
            self.detach().reshape([rows, inputs]).in_memory(),
            codes,
            scope.lift(&weight.scales).contiguous(),
            zero_points.unwrap_or(codes),
        ];
        let length = (weight.scales.size(1) > 1).then(|| weight.block() as u16);
        let blocks = Some(Blocks { bits: weight.quantization.bits() as u8, length });
        shape[self.dim() - 1] = outputs;
        let operands = &operands[..3 + usize::from(zero_points.is_some())];
        let product =
            scope.record(prims::Matmul { ranks: [1; 4], blocks }, self.dtype(), shape, operands);
        let weight = weight.clone();
        product.with_backward([self], move |grad, _, _| {
            [grad.matmul(weight.values(grad.scope()).to_dtype(grad.dtype()))]
        })
    }

    /// [`embedding`](Self::embedding) from a table in blocks, as `F32`. Only the rows that are picked are unpacked.
    pub fn embedding_blocks(self, weight: &BlockWeight) -> Self {
        let mut shape = self.shape();
        shape.push(weight.shape()[1]);
        self.expect_indices();
        weight.unpacked(|plane| self.embedding(plane)).reshape(shape)
    }
}
