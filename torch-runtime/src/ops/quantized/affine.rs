//! Quantised weights with zero points and blocks of any length, as ONNX files have them.

use torch_shaders::{Blocks, Coding};

use super::{Planes, Quantization, Quantized};
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// The longest block that is not a whole row.
const MAX_BLOCK: usize = 1024;

impl Quantized {
    /// Uploads a weight whose values are `(code - zero point) * scale`, to the device of its `scales`.
    ///
    /// `codes` has no signs, and of two in a byte, the first is in the low bits. `scales` is floats of
    /// the shape `[out, blocks]`, and `zero_points` has as many entries.
    ///
    /// ```
    /// use torch::{Quantization, Quantized};
    ///
    /// let (codes, scales) = ([1, 2, 3, 4], torch::full([1, 1], 0.5));
    /// let weight = Quantized::affine([1, 4], Quantization::Int8, &codes, scales, &[2])?;
    /// assert_eq!(weight.dequantize().to_vec::<f32>(), [-0.5, 0.0, 0.5, 1.0]);
    /// # Ok::<(), torch::Error>(())
    /// ```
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
            Ok(Self::of_planes(planes, None))
        })
    }
}
