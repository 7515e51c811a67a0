//! Lays out a file's quantised matrix as [`Quantized::affine`] takes it.

use prost::bytes::Bytes;
use torch::{Quantization, Quantized};

use super::Raw;
use crate::ElementType::{I4, I8, U4, U8};

pub(crate) struct Blocks {
    /// `[out, in]`.
    pub(crate) shape: [usize; 2],
    pub(crate) quantization: Quantization,
    pub(crate) codes: Bytes,
    pub(crate) scales: Raw,
    pub(crate) zero_points: Vec<u8>,
}

/// How a file stores a quantised matrix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Layout {
    /// As `DequantizeLinear` takes it. If `turned`, the codes and their scales are `[in, out]`.
    Affine { sharing: Sharing, turned: bool },
    /// As `MatMulNBits` takes it: rows of bytes, each with one or two codes.
    InBits { shape: [usize; 2], block: usize, bits: i64 },
}

/// Which scale and zero point each code of `[out, in]` has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Sharing {
    All,
    Row,
    Block(usize),
}

impl Blocks {
    /// `None` if the parts do not fit each other, or the library does not take their sizes.
    pub(super) fn new(
        layout: Layout,
        codes: &Raw,
        scales: Option<&Raw>,
        zeros: Option<&Raw>,
    ) -> Option<Self> {
        let count = zeros.map_or(1, |it| it.shape.numel());
        let ones = || Raw::of_floats([count].into(), std::iter::repeat_n(1.0, count));
        let are_for_columns =
            zeros.is_none_or(|it| it.shape.last().is_none_or(|&last| last == count));
        let scales =
            scales.cloned().or(are_for_columns.then(ones)).filter(|it| it.ty.is_float())?;
        match layout {
            Layout::Affine { sharing, turned } => affine(codes, &scales, zeros, sharing, turned),
            Layout::InBits { shape, block, bits } => {
                in_bits([codes, &scales], zeros, shape, block, bits)
            }
        }
    }

    /// No value of the matrix is further from 0 than this.
    pub(crate) fn largest(&self) -> f64 {
        let last = if self.quantization == Quantization::Int8 { 255 } else { 15 };
        let blocks = self.scales.numbers().zip(&self.zero_points);
        let reaches = blocks
            .map(|(scale, &zero)| scale.float().abs() * f64::from(zero.max(zero.abs_diff(last))));
        reaches.fold(0.0, f64::max)
    }
}

fn affine(
    codes: &Raw,
    scales: &Raw,
    zeros: Option<&Raw>,
    sharing: Sharing,
    transposed: bool,
) -> Option<Blocks> {
    let quantization = match codes.ty {
        I8 | U8 => Quantization::Int8,
        I4 | U4 => Quantization::Int4,
        _ => return None,
    };
    let turned = |[rows, cols]: [usize; 2]| if transposed { [cols, rows] } else { [rows, cols] };
    let shape @ [rows, cols] = turned(codes.shape[..].try_into().ok()?);
    let (block, fits) = match sharing {
        Sharing::All => (cols, true),
        Sharing::Row => (cols, scales.shape == [rows]),
        Sharing::Block(block) => (block, scales.shape == turned([rows, cols / block])),
    };
    let are_alike =
        zeros.is_none_or(|it| (it.ty, it.shape.numel()) == (codes.ty, scales.shape.numel()));
    (fits && are_alike && rows > 0 && Quantized::takes(quantization, cols, block)).then_some(())?;

    // Where a matrix of the file has each element of `[rows, width]`.
    let places = |width: usize| {
        (0..rows * width)
            .map(move |at| if transposed { at % width * rows + at / width } else { at })
    };
    let shared = || places(cols / block).map(|at| at % scales.shape.numel());
    // Codes with a sign are moved up, and their zero points with them.
    let shift = -codes.ty.range()[0].int();
    let unsigned = |raw: &Raw, at| (raw.number(at).int() + shift) as u8;
    let mut bytes = places(cols).map(|at| unsigned(codes, at));
    Some(Blocks {
        shape,
        quantization,
        codes: match quantization {
            Quantization::Int8 => bytes.collect(),
            _ => std::iter::from_fn(|| Some(bytes.next()? | bytes.next()? << 4)).collect(),
        },
        scales: Raw::of_floats(
            [rows, cols / block].into(),
            shared().map(|at| scales.number(at).float()),
        ),
        zero_points: shared().map(|at| zeros.map_or(shift as u8, |it| unsigned(it, at))).collect(),
    })
}

/// These codes already lie as the library takes them.
fn in_bits(
    [codes, scales]: [&Raw; 2],
    zeros: Option<&Raw>,
    [rows, cols]: [usize; 2],
    block: usize,
    bits: i64,
) -> Option<Blocks> {
    let (quantization, ty) = match bits {
        4 => (Quantization::Int4, U4),
        8 => (Quantization::Int8, U8),
        _ => return None,
    };
    let (blocks, per_byte) = (cols / block, 8 / ty.bits() as usize);
    let has = |raw: &Raw, each: usize| rows.checked_mul(each) == Some(raw.shape.numel());
    let fits = rows > 0
        && Quantized::takes(quantization, cols, block)
        && (codes.ty == U8 && has(codes, cols / per_byte))
        && has(scales, blocks)
        && zeros.is_none_or(|it| it.ty == U8 && has(it, blocks.div_ceil(per_byte)));
    fits.then_some(())?;

    // Each row's zero points start a byte.
    let zeros =
        zeros.map(|it| Raw { ty, shape: [it.shape.numel() * per_byte].into(), ..it.clone() });
    let zero = |at: usize| match &zeros {
        Some(zeros) => {
            zeros.number(at / blocks * blocks.next_multiple_of(per_byte) + at % blocks).int() as u8
        }
        None => 1 << (ty.bits() - 1),
    };
    Some(Blocks {
        shape: [rows, cols],
        quantization,
        codes: codes.bytes.clone(),
        scales: Raw { shape: [rows, blocks].into(), ..scales.clone() },
        zero_points: (0..rows * blocks).map(zero).collect(),
    })
}
