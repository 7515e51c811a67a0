//! Weights in the block formats that model files have, which kernels unpack as they multiply.

mod format;
mod planes;

use torch_macros::tensor_ops;
use torch_shaders::{Blocks, Coding, DType};

pub use self::format::BlockFormat;
pub(super) use self::planes::Planes;
use super::Quantization;
use crate::error::{Error, Result};
use crate::scope::Call;
use crate::shape::Shape;
use crate::tensor::guard::Guard;
use crate::tensor::{Param, Temp, Tensor, misuse};

/// The longest block that is not a whole row.
const MAX_BLOCK: usize = 1024;

/// A weight of the shape `[out, in]` as a file has quantised it: small codes, with scales for each block of a
/// row. How it lies in memory is private.
///
/// [`Temp::linear_blocks`] and [`Temp::embedding_blocks`] use it as it lies. Clones are the same weight, as
/// those of a [`Param`] are. It is a module, so it goes into checkpoints.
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
    planes: Planes<Param>,
    format: Option<BlockFormat>,
}

impl BlockWeight {
    pub(super) fn new(planes: Planes<Tensor>, format: Option<BlockFormat>) -> Self {
        Self { planes: planes.map(|plane| Param::buffer(plane.clone()).keep_dtype()), format }
    }

    /// Uploads rows of blocks as a GGUF file has them, to the default device.
    ///
    /// # Errors
    /// [`Error::Quantized`], if the rows are not whole blocks or `bytes` has another length than theirs.
    #[track_caller]
    pub fn from_bytes(format: BlockFormat, shape: [usize; 2], bytes: &[u8]) -> Result<Self> {
        let needed = format.bytes_of(shape)?;
        if bytes.len() != needed {
            let reason =
                format!("{format} of the shape {shape:?} has {needed} bytes, not {}", bytes.len());
            return Err(Error::Quantized { reason });
        }
        Ok(Self::new(format.upload(shape, bytes)?, Some(format)))
    }

    /// A weight of zeros on the default device, for [`assign_rows`](Self::assign_rows) or a checkpoint to fill.
    ///
    /// # Errors
    /// As for [`from_bytes`](Self::from_bytes), and those of a `try` scope.
    #[track_caller]
    pub fn zeros(format: BlockFormat, shape: [usize; 2]) -> Result<Self> {
        let _call = Call::enter("BlockWeight::zeros");
        format.bytes_of(shape)?;
        let guard = Guard::for_op(crate::Device::current()?);
        let zeros = |&(dtype, width): &(DType, usize)| {
            let plane = guard.scope().constant(
                crate::tensor::operand::Scalar::Int(0),
                dtype,
                [shape[0], width].into(),
            );
            crate::tensor::Escape::escape(plane)
        };
        let planes = format.widths(shape[1]).map(zeros);
        Ok(Self::new(guard.finish(planes)?, Some(format)))
    }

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
        let length = (scales.size(1) > 1).then(|| (cols / scales.size(1)) as u16);
        let blocks = Blocks { length, ..quantization.format().blocks() };
        scales.device().with(|| {
            let codes =
                Tensor::from_le_bytes::<u32>(codes, [rows, cols / quantization.per_word()])?;
            let mut planes = Planes::plain(blocks, codes, scales.clone());
            if zero_points.iter().any(|&zero| u32::from(zero) != blocks.middle()) {
                let halves =
                    zero_points.iter().flat_map(|&zero| half::f16::from(zero).to_le_bytes());
                let halves = Tensor::from_le_bytes::<half::f16>(
                    &halves.collect::<Vec<_>>(),
                    scales.shape(),
                )?;
                (planes.zero_points, planes.blocks.coding) = (Some(halves), Coding::ZeroPoint);
            }
            Ok(Self::new(planes, None))
        })
    }

    /// `[out, in]`.
    pub fn shape(&self) -> Shape {
        self.planes.shape(Param::shape)
    }

    /// Its format, unless it is from [`affine`](Self::affine).
    pub fn format(&self) -> Option<BlockFormat> {
        self.format
    }

    /// Replaces the rows from `start` on, in place, so that a large weight can be made piece by piece.
    ///
    /// # Panics
    /// If `rows` has another format or width, or does not fit.
    #[track_caller]
    pub fn assign_rows(&self, start: usize, rows: &Self) {
        let _call = Call::enter("assign_rows");
        let ([own, given], count) = ([self.shape(), rows.shape()], rows.shape()[0]);
        if self.planes.blocks != rows.planes.blocks
            || own[1] != given[1]
            || start.saturating_add(count) > own[0]
        {
            misuse!(
                "rows in {:?} of the shape {given} do not fit from {start} on in {:?} of the shape {own}",
                rows.format,
                self.format
            );
        }
        let guard = Guard::for_op(self.planes.codes.tensor().device());
        for ((_, own), (_, given)) in self.planes.named().zip(rows.planes.named()) {
            own.assign_at(0, start, given);
        }
        crate::error::or_panic(guard.finish(()));
    }

    /// The values that it stands for, as `F32`.
    #[track_caller]
    pub fn dequantize(&self) -> Tensor {
        self.planes.map(Param::tensor).dequantize()
    }

    /// Its buffers, each under the name that a checkpoint gives it.
    #[doc(hidden)]
    pub fn buffers(&self) -> impl Iterator<Item = (String, &Param)> {
        let format = self.format.map_or("affine".to_owned(), |it| it.to_string().to_lowercase());
        self.planes.named().map(move |(name, plane)| (format!("{format}.{name}"), plane))
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// [`linear`](Self::linear) with a weight in blocks, in this value's own dtype. The weight is never
    /// unpacked in memory, except for a gradient.
    pub fn linear_blocks(self, weight: &BlockWeight) -> Self {
        weight.planes.map(Param::tensor).multiply(self)
    }

    /// [`embedding`](Self::embedding) from a table in blocks, as `F32`. Only the rows that are picked are unpacked.
    pub fn embedding_blocks(self, weight: &BlockWeight) -> Self {
        weight.planes.map(Param::tensor).look_up(self)
    }
}
