//! Rust's operators. With a `Temp` on either side the result is a `Temp`, and otherwise a `Tensor`.

use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign};

use torch_shaders::MapOp;

use super::elementwise::Typing::{Any, Floats, Numbers};
use crate::scope::Call;
use crate::tensor::guard::Guard;
use crate::tensor::operand::Arg;
use crate::tensor::{Number, Operand, Temp, Tensor};

/// An operand that is no `Temp`.
pub trait Owned: for<'s> Operand<'s> {}

impl Owned for Tensor {}
impl Owned for &Tensor {}
impl<T: Number + for<'s> Operand<'s>> Owned for T {}

fn arg<'a, 's>(operand: &'a impl Operand<'s>) -> Arg<'a> {
    operand.arg()
}

/// Only `f32` and `i32` may stand on the left: with `f64` too, `(2.0 * x).relu()` cannot be inferred.
macro_rules! operators {
    ($($Trait:ident $method:ident, $Assign:ident $assign:ident: $op:ident, $typing:ident;)*) => {$(
        operators!(@on_temp $Trait $method: Temp<'s>, &Temp<'s>);
        operators!(@on_tensor $Trait $method: Tensor, &Tensor);
        operators!(@before_temp $Trait $method $op $typing: Tensor, &Tensor, f32, i32);
        operators!(@before_tensor $Trait $method: f32, i32);

        impl<'s, R: Operand<'s>> $Assign<R> for Temp<'s> {
            #[track_caller]
            fn $assign(&mut self, other: R) {
                *self = Temp::$method(*self, other);
            }
        }
    )*};
    (@on_temp $Trait:ident $method:ident: $($left:ty),*) => {$(
        impl<'s, R: Operand<'s>> $Trait<R> for $left {
            type Output = Temp<'s>;

            #[track_caller]
            fn $method(self, other: R) -> Temp<'s> {
                Temp::$method(Temp::new(self.handle), other)
            }
        }
    )*};
    (@on_tensor $Trait:ident $method:ident: $($left:ty),*) => {$(
        impl<R: Owned> $Trait<R> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: R) -> Tensor {
                Tensor::$method(&self, other)
            }
        }
    )*};
    (@before_temp $Trait:ident $method:ident $op:ident $typing:ident: $($left:ty),*) => {$(
        impl<'s> $Trait<Temp<'s>> for $left {
            type Output = Temp<'s>;

            #[track_caller]
            fn $method(self, other: Temp<'s>) -> Temp<'s> {
                let _call = Call::enter(stringify!($method));
                other.scope().map(MapOp::$op, $typing, &[arg(&self), Arg::Temp(other)])
            }
        }

        impl<'s> $Trait<&Temp<'s>> for $left {
            type Output = Temp<'s>;

            #[track_caller]
            fn $method(self, other: &Temp<'s>) -> Temp<'s> {
                $Trait::$method(self, *other)
            }
        }
    )*};
    (@before_tensor $Trait:ident $method:ident: $($left:ty),*) => {$(
        impl $Trait<&Tensor> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: &Tensor) -> Tensor {
                let guard = Guard::for_op(other.device());
                guard.finish_op($Trait::$method(self, guard.scope().lift(other)))
            }
        }

        impl $Trait<Tensor> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: Tensor) -> Tensor {
                $Trait::$method(self, &other)
            }
        }
    )*};
}

operators! {
    Add add, AddAssign add_assign: Add, Any;
    Sub sub, SubAssign sub_assign: Sub, Numbers;
    Mul mul, MulAssign mul_assign: Mul, Any;
    Div div, DivAssign div_assign: Div, Floats;
}

macro_rules! prefix_operators {
    ($($Trait:ident $method:ident: $op:ident;)*) => {$(
        prefix_operators!(@for $Trait $method $op: Temp<'s>, &Temp<'s> => Temp<'s>, |x| Temp::new(x.handle));
        prefix_operators!(@for $Trait $method $op: Tensor, &Tensor => Tensor, |x| &x);
    )*};
    (@for $Trait:ident $method:ident $op:ident: $($operand:ty),* => $result:ty, |$x:ident| $receiver:expr) => {$(
        #[allow(clippy::extra_unused_lifetimes, clippy::needless_borrow)]
        impl<'s> $Trait for $operand {
            type Output = $result;

            #[track_caller]
            fn $method(self) -> $result {
                let $x = self;
                <$result>::$op($receiver)
            }
        }
    )*};
}

prefix_operators! {
    Neg neg: neg;
}
