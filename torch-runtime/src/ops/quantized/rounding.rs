//! Rounds floats to codes of 8 or 4 bits.

use torch_shaders::DType;

use super::{BlockFormat, Planes, Quantized};
use crate::error::{Error, Result};
use crate::scope::Call;
use crate::tensor::guard::Guard;
use crate::tensor::{Temp, Tensor, misuse};

/// How many neighbours in a row share a scale.
const GROUP: usize = 32;
/// About how many weights are rounded at a time, which bounds the arena.
const PIECE: usize = 1 << 22;

/// The size of a [`Quantized`] weight's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits a weight, with its share of a scale.
    Int8,
    /// 4.5 bits a weight, with its share of a scale.
    Int4,
}

impl Quantization {
    /// The block format that has the same codes and scales.
    pub fn format(self) -> BlockFormat {
        match self {
            Self::Int8 => BlockFormat::Q8_0,
            Self::Int4 => BlockFormat::Q4_0,
        }
    }

    pub(super) fn bits(self) -> usize {
        match self {
            Self::Int8 => 8,
            Self::Int4 => 4,
        }
    }

    pub(super) fn per_word(self) -> usize {
        32 / self.bits()
    }

    /// The code of 0.
    fn middle(self) -> usize {
        1 << (self.bits() - 1)
    }

    /// The words and the scales of a matrix.
    #[track_caller]
    fn round(self, matrix: Temp<'_>) -> (Temp<'_>, Temp<'_>) {
        let ([rows, cols], middle) = ([matrix.size(0), matrix.size(1)], self.middle());
        let groups = matrix.reshape([rows, cols / GROUP, GROUP]);
        // There is one more code below the middle than above, so the largest value gets that one.
        let (most, least) =
            (groups.max_dim(-1, true).widened(), groups.min_dim(-1, true).widened());
        let scales =
            (most.gt(-least).where_cond(most, least) / -(middle as f32)).to_dtype(DType::F16);
        let steps = scales.eq(0).where_cond(0, groups.widened() / scales).round();
        let codes = (steps + middle).clamp(0, 2 * middle - 1).to_dtype(DType::U32);
        let codes = codes.reshape([rows, cols / self.per_word(), self.per_word()]);
        let shifts = (codes.positions(-1) * self.bits()).to_dtype(DType::U32);
        (codes.bitwise_left_shift(shifts).sum_dim(-1, false), scales.squeeze(-1))
    }
}

impl Quantized {
    /// Rounds a float matrix, whose rows are a multiple of 32 long, to the nearest codes.
    ///
    /// Each 32 neighbours in a row share an `F16` scale, and a value is `(code - 2^(bits - 1)) * scale`.
    #[track_caller]
    pub fn new(weight: &Tensor, quantization: Quantization) -> Self {
        let _call = Call::enter("Quantized::new");
        let (rows, cols) = match weight.shape()[..] {
            [rows, cols]
                if weight.numel() > 0
                    && cols % GROUP == 0
                    && weight.dtype().is_floating_point() =>
            {
                (rows, cols)
            }
            _ => misuse!(
                "it takes a float matrix whose rows are a multiple of {GROUP} long, not {} of the shape {}",
                weight.dtype(),
                weight.shape()
            ),
        };
        let guard = Guard::for_op(weight.device());
        let (matrix, piece) = (guard.scope().lift(weight), (PIECE / cols).max(1));
        let mut pieces = (Vec::new(), Vec::new());
        for start in (0..rows).step_by(piece) {
            let (words, scales) =
                quantization.round(matrix.narrow(0, start, piece.min(rows - start)));
            pieces.0.push(words);
            pieces.1.push(scales);
        }
        let whole =
            |pieces: Vec<_>| if let [only] = pieces[..] { only } else { crate::cat(&pieces, 0) };
        let (codes, scales) = guard.finish_op((whole(pieces.0), whole(pieces.1)));
        Self::of(codes, scales, quantization)
    }

    /// Puts together what [`codes`](Self::codes) and [`scales`](Self::scales) gave, as from a file.
    pub fn from_parts(codes: Tensor, scales: Tensor, quantization: Quantization) -> Result<Self> {
        let fits = matches!(
            (&codes.shape()[..], &scales.shape()[..]),
            (&[rows, words], &[scaled, groups])
                if rows == scaled && codes.numel() > 0 && words * quantization.per_word() == groups * GROUP
        );
        let reason = match (codes.dtype(), scales.dtype()) {
            _ if codes.device() != scales.device() => "they are on two devices".to_owned(),
            (DType::U32, DType::F16) if fits => return Ok(Self::of(codes, scales, quantization)),
            (DType::U32, DType::F16) => {
                format!(
                    "{quantization:?} codes of the shape {} do not fit scales of the shape {}",
                    codes.shape(),
                    scales.shape()
                )
            }
            (codes, scales) => format!("codes are u32 and scales f16, not {codes} and {scales}"),
        };
        Err(Error::Quantized { reason })
    }

    fn of(codes: Tensor, scales: Tensor, quantization: Quantization) -> Self {
        let format = quantization.format();
        Self::of_planes(Planes::plain(format.blocks(), codes, scales), Some(format))
    }
}
