//! Rust's operators. With a `Temp` on either side the result is a `Temp`, and otherwise a `Tensor`.

use std::ops::{
    Add, AddAssign, BitAnd, BitAndAssign, BitOr, BitOrAssign, BitXor, BitXorAssign, Div, DivAssign,
    Mul, MulAssign, Neg, Not, Rem, RemAssign, Shl, ShlAssign, Shr, ShrAssign, Sub, SubAssign,
};

use crate::scope::Call;
use crate::tensor::guard::Guard;
use crate::tensor::operand::{Arg, promote};
use crate::tensor::{Number, Operand, Param, Temp, Tensor};

/// An operand that is no `Temp`.
pub trait Owned: for<'s> Operand<'s> {}

impl Owned for Tensor {}
impl Owned for &Tensor {}
impl<T: Number + for<'s> Operand<'s>> Owned for T {}

impl<'s> Temp<'s> {
    /// The operand on the left of this one, as a `Temp`. A number takes the dtype of the result.
    #[track_caller]
    fn after(self, left: impl Operand<'s>) -> Self {
        match left.arg() {
            Arg::Number(number) => {
                self.scope().operand(number, promote(&[left.arg(), self.into()]), [].into())
            }
            other => self.scope().bring(other),
        }
    }
}

/// Nothing implements this. It lets the compiler say what to do about another number on the left.
#[diagnostic::on_unimplemented(
    message = "only an `f32` or an `i32` can stand on the left of a tensor",
    label = "convert the number with `as f32`, or put the tensor on the left"
)]
pub trait TakesAnyNumberOnItsLeft {}

/// Only `f32` and `i32` may stand on the left: with `f64` too, `(2.0 * x).relu()` cannot be inferred.
macro_rules! operators {
    ($($Trait:ident $method:ident, $Assign:ident $assign:ident: $op:ident;)*) => {$(
        operators!(@on_temp $Trait $method $op: Temp<'s>, &Temp<'s>);
        operators!(@on_tensor $Trait $method $op: Tensor, &Tensor);
        operators!(@before_temp $Trait $method $op: Tensor, &Tensor, &Param, f32, i32);
        operators!(@before_tensor $Trait $method: f32, i32);
        operators!(@refused $Trait $method: f64 => Temp<'s>, f64 => &'s Tensor, usize => Temp<'s>);

        impl<'s, R: Operand<'s>> $Assign<R> for Temp<'s> {
            #[track_caller]
            fn $assign(&mut self, other: R) {
                *self = Temp::$op(*self, other);
            }
        }
    )*};
    (@on_temp $Trait:ident $method:ident $op:ident: $($left:ty),*) => {$(
        impl<'s, R: Operand<'s>> $Trait<R> for $left {
            type Output = Temp<'s>;

            #[track_caller]
            fn $method(self, other: R) -> Temp<'s> {
                Temp::$op(Temp::new(self.handle), other)
            }
        }
    )*};
    (@on_tensor $Trait:ident $method:ident $op:ident: $($left:ty),*) => {$(
        impl<R: Owned> $Trait<R> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: R) -> Tensor {
                Tensor::$op(&self, other)
            }
        }
    )*};
    (@before_temp $Trait:ident $method:ident $op:ident: $($left:ty),*) => {$(
        impl<'s> $Trait<Temp<'s>> for $left {
            type Output = Temp<'s>;

            #[track_caller]
            fn $method(self, other: Temp<'s>) -> Temp<'s> {
                let _call = Call::enter(stringify!($op));
                Temp::$op(other.after(self), other)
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
    (@refused $Trait:ident $method:ident: $($left:ty => $right:ty),*) => {$(
        #[doc(hidden)]
        impl<'s> $Trait<$right> for $left where $right: TakesAnyNumberOnItsLeft {
            type Output = $right;

            fn $method(self, other: $right) -> $right {
                other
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
    Add add, AddAssign add_assign: add;
    Sub sub, SubAssign sub_assign: sub;
    Mul mul, MulAssign mul_assign: mul;
    Div div, DivAssign div_assign: div;
    Rem rem, RemAssign rem_assign: remainder;
    BitAnd bitand, BitAndAssign bitand_assign: bitwise_and;
    BitOr bitor, BitOrAssign bitor_assign: bitwise_or;
    BitXor bitxor, BitXorAssign bitxor_assign: bitwise_xor;
    Shl shl, ShlAssign shl_assign: bitwise_left_shift;
    Shr shr, ShrAssign shr_assign: bitwise_right_shift;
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
    Not not: bitwise_not;
}
