//! The block formats of GGUF files, and how each is taken apart into planes that a kernel can load from.

use std::fmt;

use half::f16;
use torch_shaders::{Blocks, Coding, DType};

use super::Planes;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// A block format of GGUF files. It prints as its name there.
///
/// On the GPU each takes the bits that it does in a file, except that `Q3K`, `Q4K` and `Q5K` take an eighth of a
/// bit more and `Iq4Xs` a sixteenth, for a byte in place of each 6-bit scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockFormat {
    /// 4.5 bits a weight. [`Quantization::Int4`](crate::Quantization::Int4) is this.
    Q4_0,
    /// 5 bits a weight, with offsets.
    Q4_1,
    /// 5.5 bits a weight.
    Q5_0,
    /// 6 bits a weight, with offsets.
    Q5_1,
    /// 8.5 bits a weight. [`Quantization::Int8`](crate::Quantization::Int8) is this.
    Q8_0,
    /// 4.5 bits a weight, in blocks of 256 with scales and offsets for their parts.
    Q4K,
    /// The same with 5.5 bits.
    Q5K,
    /// 6.56 bits a weight, in blocks of 256 with scales for their parts.
    Q6K,
    /// 4.5 bits a weight, whose codes stand for uneven levels.
    Iq4Nl,
    /// 2.63 bits a weight, in blocks of 256 with scales and offsets for their parts.
    Q2K,
    /// 3.44 bits a weight, in blocks of 256 with scales for their parts.
    Q3K,
    /// 4.25 bits a weight, with the levels of `Iq4Nl`, in blocks of 256 with scales for their parts.
    Iq4Xs,
}

/// The planes of some blocks, as bytes.
#[derive(Default)]
struct Parts {
    codes: Vec<u8>,
    scales: Vec<u8>,
    high: Vec<u8>,
    subscales: Vec<u8>,
}

impl BlockFormat {
    /// Its name, the bytes of a block, and how that lies on the GPU.
    fn facts(self) -> (&'static str, usize, Blocks) {
        use Coding::{Centred, Levels, Offset};
        let (name, bytes, bits, high_bits, length, coding) = match self {
            Self::Q4_0 => ("Q4_0", 18, 4, 0, 32, Centred),
            Self::Q4_1 => ("Q4_1", 20, 4, 0, 32, Offset),
            Self::Q5_0 => ("Q5_0", 22, 4, 1, 32, Centred),
            Self::Q5_1 => ("Q5_1", 24, 4, 1, 32, Offset),
            Self::Q8_0 => ("Q8_0", 34, 8, 0, 32, Centred),
            Self::Q4K => ("Q4_K", 144, 4, 0, 256, Offset),
            Self::Q5K => ("Q5_K", 176, 4, 1, 256, Offset),
            Self::Q6K => ("Q6_K", 210, 4, 2, 256, Centred),
            Self::Iq4Nl => ("IQ4_NL", 18, 4, 0, 32, Levels),
            Self::Q2K => ("Q2_K", 84, 2, 0, 256, Offset),
            Self::Q3K => ("Q3_K", 110, 2, 1, 256, Centred),
            Self::Iq4Xs => ("IQ4_XS", 136, 4, 0, 256, Levels),
        };
        (
            name,
            bytes,
            Blocks { bits, high_bits, length: Some(length), has_subscales: length == 256, coding },
        )
    }

    pub(crate) fn blocks(self) -> Blocks {
        self.facts().2
    }

    /// How many weights a block has.
    pub fn block_len(self) -> usize {
        self.blocks().length.map_or(1, usize::from)
    }

    /// How many bytes a block takes in a file.
    pub fn block_bytes(self) -> usize {
        self.facts().1
    }

    /// The bytes of a matrix in a file, if it can have this shape.
    pub(super) fn bytes_of(self, shape @ [rows, cols]: [usize; 2]) -> Result<usize> {
        let count = rows.checked_mul(cols).filter(|count| (1..=i32::MAX as usize).contains(count));
        let blocks =
            count.filter(|_| cols.is_multiple_of(self.block_len())).map(|it| it / self.block_len());
        blocks.map(|it| it * self.block_bytes()).ok_or_else(|| Error::Quantized {
            reason: format!(
                "{self} has blocks of {}, and cannot have the shape {shape:?}",
                self.block_len()
            ),
        })
    }

    /// The dtype and the width of each plane, for rows of `cols` weights.
    pub(super) fn widths(self, cols: usize) -> Planes<(DType, usize)> {
        let (blocks, words) =
            (self.blocks(), |bits: u8| (DType::U32, cols * usize::from(bits) / 32));
        let scales = cols / self.block_len() * if blocks.coding == Coding::Offset { 2 } else { 1 };
        Planes {
            high: (blocks.high_bits > 0).then(|| words(blocks.high_bits)),
            subscales: blocks
                .has_subscales
                .then_some((DType::U32, cols / blocks.codes_per_subscale_word())),
            ..Planes::plain(blocks, words(blocks.bits), (DType::F16, scales))
        }
    }

    /// `bytes` is known to have this shape.
    #[track_caller]
    pub(super) fn upload(self, [rows, cols]: [usize; 2], bytes: &[u8]) -> Result<Planes<Tensor>> {
        let mut parts = Parts::default();
        bytes.chunks_exact(self.block_bytes()).for_each(|block| self.take_apart(block, &mut parts));
        let words =
            |bytes: &[u8]| Tensor::from_le_bytes::<u32>(bytes, [rows, bytes.len() / 4 / rows]);
        let if_any = |bytes: &[u8]| (!bytes.is_empty()).then(|| words(bytes)).transpose();
        let scales =
            Tensor::from_le_bytes::<f16>(&parts.scales, [rows, self.widths(cols).scales.1])?;
        Ok(Planes {
            high: if_any(&parts.high)?,
            subscales: if_any(&parts.subscales)?,
            ..Planes::plain(self.blocks(), words(&parts.codes)?, scales)
        })
    }

    fn take_apart(self, block: &[u8], parts: &mut Parts) {
        let Parts { codes, scales, high, subscales } = parts;
        match self {
            Self::Q8_0 => {
                scales.extend(&block[..2]);
                codes.extend(block[2..].iter().map(|signed| signed ^ 0x80));
            }
            // The scale and any offset, any fifth bits, and 16 bytes of codes.
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Iq4Nl => {
                let (head, low) = block.split_at(block.len() - 16);
                let (own, fifth) =
                    head.split_at(if matches!(self, Self::Q4_1 | Self::Q5_1) { 4 } else { 2 });
                scales.extend(own);
                high.extend(fifth);
                in_order(low, codes);
            }
            // The scale, an offset to take away, 12 bytes of subscales, any fifth bits, and 128 bytes of codes.
            Self::Q4K | Self::Q5K => {
                let (six_bits, (fifth, low)) =
                    (&block[4..16], block[16..].split_at(block.len() - 144));
                scales.extend([block[0], block[1], block[2], block[3] ^ 0x80]);
                subscales.extend((0..4).flat_map(|at| [six_bits[at] & 63, six_bits[at + 4] & 63]));
                subscales.extend((0..4).flat_map(|at| {
                    let (low, [scale, offset]) =
                        (six_bits[at + 8], [at, at + 4].map(|at| six_bits[at] >> 6 << 4));
                    [low & 15 | scale, low >> 4 | offset]
                }));
                if !fifth.is_empty() {
                    pack(1, |at| fifth[at % 32] >> (at / 32), high);
                }
                low.chunks_exact(32).for_each(|part| in_order(part, codes));
            }
            // 128 bytes of codes, 64 of their high bits, 16 subscales, and the scale.
            Self::Q6K => {
                block[..128].chunks_exact(64).for_each(|half| in_order(half, codes));
                pairs_in_order(&block[128..192], high);
                subscales.extend(&block[192..208]);
                scales.extend(&block[208..]);
            }
            // 16 bytes of subscales, 64 of codes, the scale, and an offset to take away.
            Self::Q2K => {
                subscales.extend(&block[..16]);
                pairs_in_order(&block[16..80], codes);
                scales.extend([block[80], block[81], block[82], block[83] ^ 0x80]);
            }
            // 32 bytes of third bits, 64 of codes, 8 with the subscales' low nibbles and 4 with the rest, and the scale.
            Self::Q3K => {
                pack(1, |at| block[at % 32] >> (at / 32), high);
                pairs_in_order(&block[32..96], codes);
                subscales.extend((0..16).map(|at| {
                    centred(block[96 + at % 8] >> (at / 8 * 4), block[104 + at % 4] >> (at / 4 * 2))
                }));
                scales.extend(&block[108..]);
            }
            // The scale, 2 bytes with the subscales' high bits and 4 with their low nibbles, and 128 of codes.
            Self::Iq4Xs => {
                scales.extend(&block[..2]);
                subscales.extend((0..8).map(|at| {
                    centred(block[4 + at / 2] >> (at % 2 * 4), block[2 + at / 4] >> (at % 4 * 2))
                }));
                block[8..].chunks_exact(16).for_each(|part| in_order(part, codes));
            }
        }
    }
}

/// A file has a run of codes in the low halves of some bytes, and the next run in their high halves.
fn in_order(bytes: &[u8], codes: &mut Vec<u8>) {
    let pairs = bytes.as_chunks().0;
    codes.extend(pairs.iter().map(|[first, second]| first & 15 | second << 4));
    codes.extend(pairs.iter().map(|[first, second]| first >> 4 | second & 0xf0));
}

/// A file has four runs of 32 two-bit fields in each 32 bytes.
fn pairs_in_order(bytes: &[u8], fields: &mut Vec<u8>) {
    pack(2, |at| bytes[at / 128 * 32 + at % 32] >> (at % 128 / 32 * 2), fields);
}

/// A subscale of four `low` bits and two `high` ones, less 32, as a signed byte.
fn centred(low: u8, high: u8) -> u8 {
    (low & 15 | (high & 3) << 4).wrapping_sub(32)
}

/// Appends the lowest `bits` of each of a block's 256 fields.
fn pack(bits: usize, field: impl Fn(usize) -> u8, bytes: &mut Vec<u8>) {
    let (each, mask) = (8 / bits, (1 << bits) - 1);
    let byte = |at: usize| {
        (0..each).fold(0, |byte, own| byte | (field(at * each + own) & mask) << (own * bits))
    };
    bytes.extend((0..256 / each).map(byte));
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.facts().0)
    }
}
