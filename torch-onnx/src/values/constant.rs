//! Values that no input changes, and how they get to the GPU.

use std::sync::OnceLock;

use torch::{DType, Param, Quantized, Scope, Shape, Temp, Tensor, f16};

use super::{Array, Magnitude};
use crate::ElementType;
use crate::element::Number;

pub(crate) enum Constant {
    /// Known on the host. It is uploaded when a kernel first needs it, in its usual dtype or as halves.
    Host(Array, [OnceLock<Operand>; 2]),
    /// A weight that is on the GPU alone.
    Weight { ty: ElementType, shape: Shape, operand: Operand, magnitude: Magnitude },
    /// Integers of a byte or less, which share 32-bit words on the GPU.
    Packed { ty: ElementType, shape: Shape, words: Tensor },
}

/// What stands for a constant in a scope.
#[derive(Clone)]
pub(crate) enum Operand {
    /// One number everywhere, which takes no memory.
    Filled(Shape, Number),
    Tensor(Tensor),
    Param(Param),
    /// A matrix, or if `transposed`, its transpose.
    Quantized {
        weight: Quantized,
        transposed: bool,
    },
}

/// Why a constant did not reach the GPU.
pub(crate) enum UploadError {
    Range(String),
    Torch(torch::Error),
}

impl Constant {
    pub(crate) fn host(array: Array) -> Self {
        Self::Host(array, Default::default())
    }

    pub(crate) fn describe(&self) -> (ElementType, Shape) {
        match *self {
            Self::Host(Array { ty, shape, .. }, _)
            | Self::Weight { ty, shape, .. }
            | Self::Packed { ty, shape, .. } => (ty, shape),
        }
    }

    /// `dtype` is what a stage wants it in.
    pub(crate) fn operand(&self, dtype: DType) -> Result<Operand, UploadError> {
        let (Array { ty, shape, numbers }, only, cache) = match self {
            Self::Weight { operand, .. } => return Ok(operand.clone()),
            Self::Packed { words, .. } => return Ok(Operand::Tensor(words.clone())),
            Self::Host(array, caches) => {
                let cache = &caches[usize::from(dtype == DType::F16)];
                if let Some(operand) = cache.get() {
                    return Ok(operand.clone());
                }
                (array, array.only_number(), cache)
            }
        };
        let operand = match only {
            Some(only) => Operand::Filled(*shape, only.narrowed(*ty).map_err(UploadError::Range)?),
            None => Operand::Tensor(upload(*ty, dtype, *shape, numbers.iter().copied())?),
        };
        Ok(cache.get_or_init(|| operand).clone())
    }
}

/// Uploads numbers of the type `ty` as a tensor of `dtype`.
pub(crate) fn upload(
    ty: ElementType,
    dtype: DType,
    shape: Shape,
    numbers: impl Iterator<Item = Number>,
) -> Result<Tensor, UploadError> {
    fn each<T: torch::Element + bytemuck::NoUninit>(
        shape: Shape,
        numbers: impl Iterator<Item = Result<Number, String>>,
        convert: fn(Number) -> T,
    ) -> Result<Tensor, UploadError> {
        let elements: Result<Vec<T>, _> = numbers.map(|number| number.map(convert)).collect();
        let elements = elements.map_err(UploadError::Range)?;
        Tensor::from_le_bytes::<T>(bytemuck::cast_slice(&elements), shape)
            .map_err(UploadError::Torch)
    }
    let numbers = numbers.map(|number| number.narrowed(ty));
    match dtype {
        DType::F32 => each(shape, numbers, |it| it.float() as f32),
        DType::F16 => each(shape, numbers, |it| f16::from_f64(it.float())),
        DType::U32 => each(shape, numbers, |it| it.int() as u32),
        DType::Bool => each(shape, numbers, |it| it.int() != 0),
        _ => each(shape, numbers, |it| it.int() as i32),
    }
}

impl Operand {
    pub(crate) fn lift<'s>(&self, scope: Scope<'s>, dtype: DType) -> Temp<'s> {
        match self {
            Self::Filled(shape, number) => filled(scope, *shape, dtype, *number),
            Self::Tensor(tensor) => torch::__private::as_weight(scope.lift(tensor)).to_dtype(dtype),
            Self::Param(param) => scope.lift(param).to_dtype(dtype),
            Self::Quantized { weight, transposed } => {
                let matrix = scope.lift(weight.dequantize()).to_dtype(dtype);
                if *transposed { matrix.t() } else { matrix }
            }
        }
    }
}

/// `number` everywhere. It must fit in `dtype`.
pub(crate) fn filled(scope: Scope<'_>, shape: Shape, dtype: DType, number: Number) -> Temp<'_> {
    match dtype {
        DType::F32 => scope.full(shape, number.float()),
        DType::I32 => scope.full(shape, number.int()),
        // A converted number would be a kernel's result, where this one is an argument.
        _ => scope.zeros(shape).to_dtype(dtype).full_like(number.float()),
    }
}
