//! What an op takes beside its receiver, and the dtype that mixed operands give.

use torch_shaders::DType;

use super::{Param, Scope, Temp, Tensor, misuse};
use crate::shape::Shape;
use torch_plan::prims;

/// What an op in the scope `'s` can take: a `Temp`, `Tensor` or `Param`, a reference to one, or a [`Number`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tensor or a number",
    label = "expected a `Temp`, `Tensor` or `Param`, a reference to one, or a number"
)]
pub trait Operand<'s>: sealed::AsArg {}

/// A Rust number or `bool` that can stand for a tensor. It reaches kernels as an argument, so a
/// number that changes each frame compiles nothing.
pub trait Number: Copy + sealed::AsScalar {}

pub(crate) use sealed::{Arg, Scalar};

mod sealed {
    use super::{Param, Temp, Tensor};

    #[derive(Clone, Copy, Debug)]
    pub enum Arg<'a> {
        Temp(Temp<'a>),
        Tensor(&'a Tensor),
        Param(&'a Param),
        Number(Scalar),
    }

    #[derive(Clone, Copy, Debug)]
    pub enum Scalar {
        Bool(bool),
        Int(i64),
        Float(f64),
    }

    pub trait AsArg {
        fn arg(&self) -> Arg<'_>;
    }

    pub trait AsScalar {
        fn scalar(self) -> Scalar;
    }
}

impl<'s, 'outer: 's> Operand<'s> for Temp<'outer> {}
impl sealed::AsArg for Temp<'_> {
    fn arg(&self) -> Arg<'_> {
        Arg::Temp(*self)
    }
}

impl Operand<'_> for Tensor {}
impl sealed::AsArg for Tensor {
    fn arg(&self) -> Arg<'_> {
        Arg::Tensor(self)
    }
}

impl Operand<'_> for Param {}
impl sealed::AsArg for Param {
    fn arg(&self) -> Arg<'_> {
        Arg::Param(self)
    }
}

#[diagnostic::do_not_recommend]
impl<'s, T: Operand<'s>> Operand<'s> for &T {}
impl<T: sealed::AsArg> sealed::AsArg for &T {
    fn arg(&self) -> Arg<'_> {
        T::arg(self)
    }
}

#[diagnostic::do_not_recommend]
impl<'s, T: Operand<'s>> Operand<'s> for &mut T {}
impl<T: sealed::AsArg> sealed::AsArg for &mut T {
    fn arg(&self) -> Arg<'_> {
        T::arg(self)
    }
}

macro_rules! numbers {
    ($($($number:ty),+ => $convert:expr;)*) => {$($(
        impl Number for $number {}
        impl sealed::AsScalar for $number {
            fn scalar(self) -> Scalar {
                let convert: fn(Self) -> Scalar = $convert;
                convert(self)
            }
        }
        #[diagnostic::do_not_recommend]
        impl Operand<'_> for $number {}
        impl sealed::AsArg for $number {
            fn arg(&self) -> Arg<'_> {
                Arg::Number(sealed::AsScalar::scalar(*self))
            }
        }
    )+)*};
}

numbers! {
    bool => Scalar::Bool;
    i64 => Scalar::Int;
    i32, u32 => |int| Scalar::Int(int.into());
    usize => |int| Scalar::Int(int.try_into().unwrap_or(i64::MAX));
    f64 => Scalar::Float;
    f32 => |float| Scalar::Float(float.into());
}

impl Scalar {
    /// The dtype that it has alone.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(_) => DType::I32,
            Self::Float(_) => DType::F32,
        }
    }

    pub(crate) fn as_f64(self) -> f64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Its bits in a register for `dtype`.
    #[track_caller]
    pub(crate) fn bits(self, dtype: DType) -> u32 {
        if dtype.is_floating_point() {
            return (self.as_f64() as f32).to_bits();
        }
        let whole = self.as_f64().trunc();
        match dtype {
            DType::Bool => (self.as_f64() != 0.0).into(),
            DType::I32 if (f64::from(i32::MIN)..=f64::from(i32::MAX)).contains(&whole) => {
                whole as i32 as u32
            }
            DType::U32 if (0.0..=f64::from(u32::MAX)).contains(&whole) => whole as u32,
            _ => misuse!("{} does not fit in {dtype}", self.as_f64()),
        }
    }
}

impl<'s> Scope<'s> {
    /// A number as a tensor of `dtype` would hold it.
    #[track_caller]
    pub(crate) fn constant(self, number: Scalar, dtype: DType, shape: Shape) -> Temp<'s> {
        let held = match dtype {
            DType::F16 => Scalar::Float(half::f16::from_f32(number.as_f64() as f32).into()),
            _ => number,
        };
        self.operand(held, dtype, shape)
    }

    /// A number for one arithmetic op in `dtype`. Beside halves it keeps the range and the digits of
    /// an `f32`, as in PyTorch, and only the op's result is rounded.
    #[track_caller]
    pub(crate) fn operand(self, number: Scalar, dtype: DType, shape: Shape) -> Temp<'s> {
        self.record(prims::Constant::of(number.bits(dtype)), dtype, shape, &[])
    }

    /// Brings `arg` into this scope as `dtype`. A whole number need fit only that, and not `I32` too.
    #[track_caller]
    pub(crate) fn bring_as(self, arg: Arg, dtype: DType) -> Temp<'s> {
        match arg {
            Arg::Number(number @ Scalar::Int(int)) if i32::try_from(int).is_err() => {
                self.constant(number, dtype, Shape::default())
            }
            _ => self.bring(arg).to_dtype(dtype),
        }
    }
}

impl<'a> From<Temp<'a>> for Arg<'a> {
    fn from(temp: Temp<'a>) -> Self {
        Self::Temp(temp)
    }
}

impl Arg<'_> {
    #[inline]
    pub(crate) fn describe(self) -> (Shape, DType) {
        match self {
            Self::Temp(temp) => temp.describe(),
            Self::Tensor(tensor) => (tensor.shape(), tensor.dtype()),
            Self::Param(param) => (param.shape(), param.dtype()),
            Self::Number(number) => (Shape::default(), number.dtype()),
        }
    }
}

/// PyTorch's promotion: floats beat integers, which beat bools. Within a kind, a tensor with
/// dimensions beats one without, which beats a number; between equals the wider wins.
#[track_caller]
pub(crate) fn promote(args: &[Arg]) -> DType {
    let mut promotion = Promotion::default();
    for &arg in args {
        let (shape, dtype) = arg.describe();
        promotion.add(arg, &shape, dtype);
    }
    promotion.dtype()
}

/// The operand that leads [`promote`] so far: its kind and standing, and its dtype.
#[derive(Default)]
pub(crate) struct Promotion(Option<((u8, u8), DType)>);

impl Promotion {
    #[inline]
    #[track_caller]
    pub(crate) fn add(&mut self, arg: Arg, shape: &Shape, dtype: DType) {
        let kind = u8::from(dtype != DType::Bool) + u8::from(dtype.is_floating_point());
        let own = (kind, u8::from(!matches!(arg, Arg::Number(_))) + u8::from(!shape.is_empty()));
        match self.0 {
            Some((best, result)) if own < best || (own == best && dtype == result) => {}
            Some((best, _)) if own == best && dtype.is_floating_point() => {
                self.0 = Some((own, DType::F32))
            }
            Some((best, result)) if own == best => {
                misuse!("cannot mix {result} and {dtype}; convert one with `to_dtype`")
            }
            _ => self.0 = Some((own, dtype)),
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.0.expect("there is an operand").1
    }
}
