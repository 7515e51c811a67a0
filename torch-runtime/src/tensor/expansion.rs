//! What the macros call besides the guard. Most of it exists to give a mistake a good error.

use super::operand::Arg;
use super::{Escape, Param, Scope, Temp, Tensor};
use crate::scope::Call;

/// The integer types that a budget can have.
#[diagnostic::on_unimplemented(
    message = "a budget is a whole number of bytes, not `{Self}`; write for example `budget = 64 << 20`"
)]
pub trait ByteCount {
    fn bytes(self) -> u64;
}

macro_rules! byte_counts {
    ($($int:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl ByteCount for $int {
            fn bytes(self) -> u64 {
                i128::try_from(self).map_or(0, |bytes| bytes.max(0) as u64)
            }
        }
    )*};
}

byte_counts!(i32, i64, u32, u64, usize);

/// The error type of a `#[scoped(try)]` function.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hold a scope's failure; implement `From<torch::Error>` for it, or return `torch::Result`",
    label = "the error type of a `#[scoped(try)]` function"
)]
pub trait FromError {
    /// Converts as `From` does.
    fn from_error(error: crate::Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<crate::Error>> FromError for E {
    fn from_error(error: crate::Error) -> Self {
        error.into()
    }
}

/// What `lift!`, `scope!(<…>)` and a scoped function's parameters can bring into the scope `'s`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be lifted into a scope",
    label = "expected a `Tensor` or a `Param`",
    note = "only tensors need lifting; use any other value as it is"
)]
pub trait Lift<'s> {
    /// The tensor, as an operand.
    #[doc(hidden)]
    fn lifted(&self) -> Arg<'_>;

    /// Brings it into `scope`.
    #[track_caller]
    fn lift(&self, scope: Scope<'s>) -> Temp<'s> {
        let _call = Call::enter("lift");
        scope.innermost(&[self.lifted()]).bring(self.lifted())
    }
}

impl Lift<'_> for Tensor {
    fn lifted(&self) -> Arg<'_> {
        Arg::Tensor(self)
    }
}

#[diagnostic::do_not_recommend]
impl Lift<'_> for Param {
    fn lifted(&self) -> Arg<'_> {
        Arg::Param(self)
    }
}

#[diagnostic::do_not_recommend]
impl<'s, 'outer: 's> Lift<'s> for Temp<'outer> {
    fn lifted(&self) -> Arg<'_> {
        Arg::Temp(*self)
    }
}

macro_rules! lift_through {
    ($($pointer:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<'s, T: Lift<'s>> Lift<'s> for $pointer {
            fn lifted(&self) -> Arg<'_> {
                T::lifted(self)
            }
        }
    )*};
}

lift_through!(&T, &mut T, Box<T>, std::rc::Rc<T>, std::sync::Arc<T>);

/// Wraps a value that a scoped function returns as a `Tensor`, so that a `Temp` there gets an error
/// that names `escape!`, not a bare "mismatched types".
pub struct Leave<T>(pub T);

impl<T> Leave<T> {
    /// The value itself.
    #[inline]
    pub fn to<Declared: Owned<T>>(self) -> Declared {
        Declared::unchanged(self.0)
    }
}

/// Holds only where both types are the same. The declared type is `Self` because the compiler then
/// infers the other from it, as a bare `collect()` needs.
#[diagnostic::on_unimplemented(
    message = "a scoped function cannot return `{Given}` as `{Self}`; a `Temp` leaves its scope only through `escape!(…)`",
    label = "if this holds a `Temp`, write `escape!(…)` around it"
)]
pub trait Owned<Given> {
    fn unchanged(value: Given) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T> Owned<T> for T {
    #[inline]
    fn unchanged(value: T) -> T {
        value
    }
}

/// Holds where both types are the same.
#[diagnostic::on_unimplemented(
    message = "a `Temp` cannot be assigned to a `{Place}`; write `place.assign(value)`, or `place = escape!(value)`",
    label = "this is a `Temp`, which ends with its scope",
    note = "`assign` keeps the tensor's shape and reuses its memory, and `escape!` makes a new tensor"
)]
pub trait Assignable<Place> {
    fn unchanged(self) -> Place;
}

#[diagnostic::do_not_recommend]
impl<T> Assignable<T> for T {
    #[inline]
    fn unchanged(self) -> T {
        self
    }
}

/// With two choices for a `Temp`, the compiler waits to learn the place's type, and then gives the message above.
#[diagnostic::do_not_recommend]
impl Assignable<Nowhere> for Temp<'_> {
    fn unchanged(self) -> Nowhere {
        unreachable!("no place has this type")
    }
}

pub enum Nowhere {}

/// Wraps the value of an assignment in a scope, so that a `Temp` for a `Tensor` gets an error with the fix.
#[inline]
pub fn stored<Place>(value: impl Assignable<Place>) -> Place {
    value.unchanged()
}

/// A value of any type, for a branch that only guides inference and is never taken.
pub fn never<T>() -> T {
    unreachable!()
}

/// Gives `value`, having evaluated the second argument after it.
#[inline]
pub fn first<T>(value: T, (): ()) -> T {
    value
}

/// Spells a type with several tokens, which can then be stretched over an expression.
pub trait Itself {
    /// `Self`.
    type Type;
}

impl<T> Itself for T {
    type Type = T;
}

/// What `escape!` calls. Called directly, the trait's method reports a missing impl twice.
#[track_caller]
pub fn escape<T: Escape<Owned = Owned>, Owned>(value: T) -> Owned {
    value.escape()
}
