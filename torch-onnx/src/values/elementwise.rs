//! Ops on each element, with ONNX's rule that operands have one type.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use torch::__private::shapes;
use torch::{Shape, Temp};

use super::overflow::{estimate, unless_wrapped};
use super::{Kind, Value};
use crate::ElementType::{self, Bool, F64};
use crate::element::Number;

/// A value, or a number that takes the type of the value beside it.
pub(crate) trait Operand<'b> {
    fn beside(self, other: Value<'b>) -> Value<'b>;
}

impl<'b> Operand<'b> for Value<'b> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'b, N: Into<Number>> Operand<'b> for N {
    fn beside(self, other: Value<'b>) -> Value<'b> {
        other.like(self)
    }
}

/// The types that an op takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Takes {
    Any,
    Numbers,
    Floats,
    Integers,
    /// Integers and truth values.
    Bits,
}

/// An op of two operands, on the host and on the GPU.
struct Binary {
    kind: Kind,
    takes: Takes,
    /// Its result's type, if that is not its operands'.
    gives: Option<ElementType>,
    ints: fn(i64, i64) -> i64,
    floats: fn(f64, f64) -> f64,
    record: OnGpu,
    /// What takes its place for `int64`, if its result can leave 32 bits.
    checked: Option<OnGpu>,
}

type OnGpu = for<'s> fn(Temp<'s>, Temp<'s>) -> Temp<'s>;

macro_rules! binaries {
    ($($(#[$doc:meta])* $name:ident: $kind:ident, $takes:ident, $gives:expr, $ints:expr, $floats:expr, $record:expr $(, $checked:expr)?;)*) => {
        impl<'b> Value<'b> {$(
            $(#[$doc])*
            pub(crate) fn $name(self, other: impl Operand<'b>) -> Self {
                let (kind, takes) = (Kind::$kind, Takes::$takes);
                let op = Binary { kind, takes, gives: $gives, ints: $ints, floats: $floats, record: $record, checked: [$(Some($checked as OnGpu),)? None][0] };
                self.binary(op, other.beside(self))
            }
        )*}
    };
}

binaries! {
    plus: Add, Numbers, None, i64::wrapping_add, |a, b| a + b, |a, b| a + b, |a, b| a.checked_add(b);
    minus: Sub, Numbers, None, i64::wrapping_sub, |a, b| a - b, |a, b| a - b, |a, b| a.checked_sub(b);
    times: Mul, Numbers, None, i64::wrapping_mul, |a, b| a * b, |a, b| a * b, |a, b| a.checked_mul(b);
    /// Integers are rounded toward zero.
    over: Div, Numbers, None, |a, b| a.checked_div(b).unwrap_or(0), |a, b| a / b, quotient,
        |a, b| unless_wrapped(quotient(a, b), estimate(a) / estimate(b.eq(0).where_cond(1, b)));
    /// The remainder with the sign of `self`.
    fmod: Remainder, Numbers, None, |a, b| a.checked_rem(b).unwrap_or(0), |a, b| a % b, |a, b| a.fmod(b);
    /// The remainder with the sign of `other`.
    remainder: Remainder, Numbers, None,
        |a, b| a.checked_rem(b).map_or(0, |rest| if rest != 0 && (rest ^ b) < 0 { rest + b } else { rest }),
        |a, b| if a % b != 0.0 && (a % b < 0.0) != (b < 0.0) { a % b + b } else { a % b },
        |a, b| a.remainder(b);
    power: Other, Numbers, None,
        |a, b| if b < 0 && a.unsigned_abs() != 1 { 0 } else { a.wrapping_pow(b.unsigned_abs() as u32) },
        f64::powf, |a, b| a.pow(b), |a, b| unless_wrapped(a.pow(b), estimate(a).pow(estimate(b)));
    maximum: Other, Any, None, i64::max, |a, b| if a.is_nan() || a > b { a } else { b }, |a, b| a.maximum(b);
    minimum: Other, Any, None, i64::min, |a, b| if a.is_nan() || a < b { a } else { b }, |a, b| a.minimum(b);
    eq: Other, Any, Some(Bool), |a, b| (a == b).into(), |a, b| (a == b).into(), |a, b| a.eq(b);
    lt: Less, Any, Some(Bool), |a, b| (a < b).into(), |a, b| (a < b).into(), |a, b| a.lt(b);
    le: Other, Any, Some(Bool), |a, b| (a <= b).into(), |a, b| (a <= b).into(), |a, b| a.le(b);
    and: Other, Bits, None, |a, b| a & b, f64::min, |a, b| a & b;
    or: Other, Bits, None, |a, b| a | b, f64::max, |a, b| a | b;
    xor: Other, Bits, None, |a, b| a ^ b, f64::max, |a, b| a ^ b;
    shifted_left: Other, Integers, None, |a, b| if (0..64).contains(&b) { a << b } else { 0 }, f64::max, |a, b| a << b,
        |a, b| unless_wrapped(a << b, estimate(a) * estimate(b).clamp_max(64).exp2());
    shifted_right: Other, Integers, None, |a, b| a >> (b as u64).min(63), f64::max, |a, b| a >> b;
}

fn quotient<'s>(a: Temp<'s>, b: Temp<'s>) -> Temp<'s> {
    if a.dtype().is_floating_point() { a / b } else { (a - a.fmod(b)).floor_divide(b) }
}

macro_rules! operators {
    ($($Trait:ident $method:ident $name:ident $(, $then:ident)?;)*) => {$(
        impl<'b, O: Operand<'b>> $Trait<O> for Value<'b> {
            type Output = Self;

            fn $method(self, other: O) -> Self {
                self.$name(other)$(.$then())?
            }
        }
    )*};
}

operators! {
    Add add plus, wrapped;
    Sub sub minus, wrapped;
    Mul mul times, wrapped;
    Div div over, wrapped;
    Shl shl shifted_left, wrapped;
    Shr shr shifted_right;
    BitAnd bitand and;
    BitOr bitor or;
    BitXor bitxor xor;
}

impl Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        if self.ty().is_float() { self * -1 } else { self.like(0) - self }
    }
}

impl Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self ^ if self.ty().is_signed() { Number::Int(-1) } else { self.ty().range()[1] }
    }
}

macro_rules! functions {
    ($($name:ident: $kind:ident, $takes:ident $(, $host:expr)?;)*) => {
        impl Value<'_> {$(
            pub(crate) fn $name(self) -> Self {
                let host: Option<fn(f64) -> f64> = [$(Some($host as fn(f64) -> f64),)? None][0];
                self.unary(Kind::$kind, Takes::$takes, host, |x| x.$name())
            }
        )*}
    };
}

functions! {
    abs: Gate, Numbers, f64::abs;
    floor: Other, Numbers, f64::floor;
    ceil: Other, Numbers, f64::ceil;
    round: Other, Numbers, f64::round_ties_even;
    sign: Other, Numbers;
    relu: Gate, Numbers;
    sqrt: Sqrt, Floats, f64::sqrt;
    exp: Other, Floats, f64::exp;
    log: Other, Floats, f64::ln;
    sin: Other, Floats, f64::sin;
    cos: Other, Floats, f64::cos;
    expm1: Other, Floats;
    log1p: Other, Floats;
    atan: Atan, Floats;
    erf: Erf, Floats;
    tanh: Tanh, Floats;
    sigmoid: Sigmoid, Floats;
    softplus: Other, Floats;
}

impl<'b> Value<'b> {
    fn takes(self, takes: Takes) -> Self {
        let ty = self.ty();
        let (fits, what) = match takes {
            Takes::Any => (true, ""),
            Takes::Numbers => (ty != Bool, "numbers"),
            Takes::Floats => (ty.is_float(), "floats"),
            Takes::Integers => (ty.is_integer(), "integers"),
            Takes::Bits => (!ty.is_float(), "integers or truth values"),
        };
        if fits { self } else { self.fail(format!("it takes {what}, not {ty}")) }
    }

    /// Itself, if it is floats.
    pub(crate) fn floats(self) -> Self {
        self.takes(Takes::Floats)
    }

    pub(crate) fn integers(self) -> Self {
        self.takes(Takes::Integers)
    }

    /// Itself, if it has the type `ty`.
    pub(crate) fn of_type(self, ty: ElementType) -> Self {
        if self.ty() == ty {
            self
        } else {
            self.fail(format!("it takes {ty} here, not {}", self.ty()))
        }
    }

    fn unary(
        self,
        kind: Kind,
        takes: Takes,
        host: Option<fn(f64) -> f64>,
        record: for<'s> fn(Temp<'s>) -> Temp<'s>,
    ) -> Self {
        let (x, shape) = (self.takes(takes), self.shape());
        let folded = host.and_then(|host| {
            self.builder.fold((x.ty(), &shape), &[x], |x, at| host(x[0].get(&at).float()).into())
        });
        folded.unwrap_or_else(|| x.then(kind, &shape, record))
    }

    /// Any of the library's functions of floats.
    pub(crate) fn map(
        self,
        record: impl for<'s> Fn(Temp<'s>) -> Temp<'s> + Send + Sync + 'static,
    ) -> Self {
        self.floats().then(Kind::Other, &self.shape(), record)
    }

    /// Like [`Self::map`], for a function whose result is no larger than its argument.
    pub(crate) fn gate(
        self,
        record: impl for<'s> Fn(Temp<'s>) -> Temp<'s> + Send + Sync + 'static,
    ) -> Self {
        self.floats().then(Kind::Gate, &self.shape(), record)
    }

    /// The shape that all broadcast to.
    fn joint_shape(values: &[Self]) -> Shape {
        values.iter().fold(Shape::default(), |so_far, value| {
            shapes::broadcast(&so_far, &value.shape()).unwrap_or_else(|cause| {
                value.fail(cause);
                so_far
            })
        })
    }

    fn binary(self, op: Binary, other: Self) -> Self {
        let operands = [self.takes(op.takes), other.of_type(self.ty())];
        let result = (op.gives.unwrap_or(self.ty()), &Self::joint_shape(&operands)[..]);
        let divides = matches!(op.kind, Kind::Div | Kind::Remainder) && !result.1.contains(&0);
        if divides && other.host().is_some_and(|array| array.numbers.contains(&Number::Int(0))) {
            return self.fail("an integer was divided by zero".to_owned());
        }
        let folded =
            self.builder.fold(result, &operands, |x, at| match (x[0].get(&at), x[1].get(&at)) {
                (Number::Int(a), Number::Int(b)) => (op.ints)(a, b).into(),
                (a, b) => (op.floats)(a.float(), b.float()).into(),
            });
        folded.unwrap_or_else(|| {
            let record = op.checked.filter(|_| self.ty().is_narrowed()).unwrap_or(op.record);
            let operands =
                if op.takes == Takes::Any { operands } else { operands.map(Self::held_exactly) };
            self.builder.step(op.kind, result, &operands, move |_, x| record(x[0], x[1]))
        })
    }

    /// The GPU holds a narrow integer in 32 bits, so an overflow has to be brought back into range.
    pub(crate) fn wrapped(self) -> Self {
        let ty = self.ty();
        if !ty.is_integer() || ty.bits() >= 32 || self.is_on_host() {
            return self;
        }
        let (spare, mask) = (32 - ty.bits(), (1 << ty.bits()) - 1);
        self.then(Kind::Other, &self.shape(), move |x| {
            if ty.is_signed() { x << spare >> spare } else { x & mask }
        })
    }

    pub(crate) fn cast(self, ty: ElementType) -> Self {
        if self.ty() == ty {
            return self;
        }
        if self.ty().is_float() && ty.bits() < 8 {
            // ONNX leaves a float that does not fit undefined, and its tests have 0.
            let ([least, most], whole) = (ty.range(), self.cast(ElementType::I32));
            return (whole.ge(least) & whole.le(most)).choose(whole, 0).converted(ty);
        }
        self.converted(ty)
    }

    /// `cast` must not call itself for this: after a fault every result is a float, so it would never end.
    fn converted(self, ty: ElementType) -> Self {
        if let (Some(Kind::Sums { rounded }), true) = (self.kind(), ty.is_float()) {
            return self.builder.value(rounded).cast(ty);
        }
        let (result, dtype) = ((ty, &self.shape()[..]), ty.computed_as());
        let folded = self.builder.fold(result, &[self], |x, at| x[0].get(&at));
        folded.unwrap_or_else(|| {
            self.builder
                .step(Kind::Cast, result, &[self.fitting(ty)], move |_, x| x[0].to_dtype(dtype))
                .wrapped()
        })
    }

    /// A file's own cast. Unlike [`Self::cast`], it rounds to halves even where later steps work in `F32`.
    pub(crate) fn cast_as_written(self, ty: ElementType) -> Self {
        match self.cast(ty) {
            halves if ty == ElementType::F16 && self.ty() != ty && !halves.is_on_host() => {
                halves.then(Kind::Round, &self.shape(), |x| x)
            }
            other => other,
        }
    }

    /// These integer sums, with `rounded` to take their place wherever they are only converted to floats.
    pub(crate) fn or_rounded(self, rounded: Self) -> Self {
        self.then(Kind::Sums { rounded: rounded.id }, &self.shape(), |x| x)
    }

    /// The sum with `other`, which keeps what [`Self::or_rounded`] gave.
    pub(crate) fn biased_by(self, other: Self) -> Self {
        match self.kind() {
            Some(Kind::Sums { .. }) => (self + other).or_rounded(self.wide() + other.wide()),
            _ => self + other,
        }
    }

    /// The same numbers as `F32` on the GPU, for steps that halves would spoil.
    pub(crate) fn wide(self) -> Self {
        self.cast(F64)
    }

    /// Computes a function of floats in `F32`, so that halves are rounded once.
    pub(crate) fn widely(self, function: impl FnOnce(Self) -> Self) -> Self {
        function(self.floats().wide()).cast(self.ty())
    }

    pub(crate) fn gt(self, other: impl Operand<'b>) -> Self {
        other.beside(self).lt(self)
    }

    pub(crate) fn ge(self, other: impl Operand<'b>) -> Self {
        other.beside(self).le(self)
    }

    pub(crate) fn clamp(self, least: impl Operand<'b>, most: impl Operand<'b>) -> Self {
        self.maximum(least).minimum(most)
    }

    pub(crate) fn is_nan(self) -> Self {
        self.builder.step(Kind::IsNan, (Bool, &self.shape()), &[self], |_, x| x[0].isnan())
    }

    /// `chosen` where this is true, and `other` elsewhere.
    pub(crate) fn choose(self, chosen: Self, other: impl Operand<'b>) -> Self {
        let operands = [self.of_type(Bool), chosen, other.beside(chosen).of_type(chosen.ty())];
        let result = (chosen.ty(), &Self::joint_shape(&operands)[..]);
        let folded = self.builder.fold(result, &operands, |x, at| {
            x[if x[0].get(&at).int() != 0 { 1 } else { 2 }].get(&at)
        });
        folded.unwrap_or_else(|| {
            self.builder.step(Kind::Where, result, &operands, |_, x| x[0].where_cond(x[1], x[2]))
        })
    }
}
