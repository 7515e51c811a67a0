//! A tensor's bytes, as a file stores them.

use prost::bytes::Bytes;
use torch::{MAX_RANK, Shape, bf16, f16};

use super::external::ExternalFiles;
use super::proto;
use crate::ElementType;
use crate::element::Number;
use crate::error::ensure;

const MAX_ELEMENTS: usize = i32::MAX as usize;

/// `sizes` as a shape, if a tensor can have it. Sizes beside a 0 count too, so no product of them overflows.
pub(crate) fn checked_shape(sizes: &[usize]) -> Result<Shape, String> {
    ensure!(sizes.len() <= MAX_RANK, "{} dimensions are past the limit of {MAX_RANK}", sizes.len());
    let count = sizes.iter().fold(1, |count: usize, &size| count.saturating_mul(size.max(1)));
    ensure!(count <= MAX_ELEMENTS, "the shape {sizes:?} is past the limit of 2³¹ elements");
    Ok(sizes.into())
}

#[derive(Clone)]
pub(crate) struct Raw {
    pub(crate) ty: ElementType,
    pub(crate) shape: Shape,
    /// Little-endian. Elements of under a byte fill each from its lowest bits.
    pub(crate) bytes: Bytes,
}

impl Raw {
    pub(super) fn new(tensor: &proto::Tensor, files: &mut ExternalFiles) -> Result<Self, String> {
        let ty = ElementType::from_code(tensor.data_type.into())?;
        let sizes = tensor.dims.iter().map(|&size| usize::try_from(size));
        let sizes: Vec<_> = sizes
            .collect::<Result<_, _>>()
            .map_err(|_| format!("{:?} is no shape", tensor.dims))?;
        let shape = checked_shape(&sizes)?;
        let needed = (shape.numel() as u64 * u64::from(ty.bits())).div_ceil(8);

        let width = ty.bits().div_ceil(8) as usize;
        let low_bytes = |word: u64| word.to_le_bytes().into_iter().take(width);
        let bytes = match ty {
            _ if tensor.is_external => files.slice(&tensor.external_data, needed)?,
            _ if !tensor.raw_data.is_empty() => tensor.raw_data.clone(),
            ElementType::F32 => tensor.float_data.iter().flat_map(|it| it.to_le_bytes()).collect(),
            ElementType::F64 => tensor.double_data.iter().flat_map(|it| it.to_le_bytes()).collect(),
            ElementType::I64 => tensor.int64_data.iter().flat_map(|it| it.to_le_bytes()).collect(),
            ElementType::U32 | ElementType::U64 => {
                tensor.uint64_data.iter().copied().flat_map(low_bytes).collect()
            }
            _ => tensor.int32_data.iter().flat_map(|&it| low_bytes(it as u64)).collect(),
        };
        ensure!(
            bytes.len() as u64 == needed,
            "{ty}{shape} needs {needed} bytes, and it has {}",
            bytes.len()
        );
        Ok(Self { ty, shape, bytes })
    }

    pub(super) fn of_floats(shape: Shape, floats: impl Iterator<Item = f64>) -> Self {
        let bytes = floats.flat_map(|float| (float as f32).to_le_bytes()).collect();
        Self { ty: ElementType::F32, shape, bytes }
    }

    pub(super) fn of_ints(shape: Shape, ints: &[i64]) -> Self {
        let bytes = ints.iter().flat_map(|int| int.to_le_bytes()).collect();
        Self { ty: ElementType::I64, shape, bytes }
    }

    pub(crate) fn numbers(&self) -> impl Iterator<Item = Number> {
        (0..self.shape.numel()).map(|at| self.number(at))
    }

    /// The elements of a tensor of `F32`, or of `F16`. This is several times as quick as [`Self::numbers`].
    pub(crate) fn singles(&self) -> Vec<f32> {
        match self.ty {
            ElementType::F16 => {
                self.bytes.as_chunks().0.iter().map(|&it| f16::from_le_bytes(it).into()).collect()
            }
            _ => self.bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect(),
        }
    }

    /// The element at a position in row-major order.
    pub(super) fn number(&self, at: usize) -> Number {
        let (first_bit, width) =
            (at as u64 * u64::from(self.ty.bits()), self.ty.bits().div_ceil(8) as usize);
        let mut word = [0; 8];
        word[..width].copy_from_slice(&self.bytes[(first_bit / 8) as usize..][..width]);
        let word = u64::from_le_bytes(word) >> (first_bit % 8);
        match self.ty {
            ElementType::F64 => Number::Float(f64::from_bits(word)),
            ElementType::F32 => Number::Float(f32::from_bits(word as u32).into()),
            ElementType::F16 => Number::Float(f16::from_bits(word as u16).into()),
            ElementType::Bf16 => Number::Float(bf16::from_bits(word as u16).into()),
            ty => Number::Int(word as i64).to(ty),
        }
    }
}
