//! What `escape!` can lift out of a scope.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};

use super::{Temp, Tensor};
use crate::scope::{Call, with_stack};

/// A value whose [`Temp`]s can become [`Tensor`]s. Use it through `escape!`.
///
/// It holds for tuples, arrays, collections, `Option` and `Result` of such values; numbers, text
/// and owned tensors pass through as they are. `#[derive(Escape)]` adds your own types.
#[diagnostic::on_unimplemented(
    message = "`escape!` cannot lift `{Self}` out of a scope",
    label = "expected a `Temp`, or a tuple, array, `Vec`, `Option` or map of them",
    note = "for a type of your own, make it generic over the tensor and add `#[derive(Escape)]`"
)]
pub trait Escape {
    /// The same value with `Tensor` in place of `Temp`.
    type Owned;

    /// Makes each `Temp` in the value outlive its scope.
    #[track_caller]
    fn escape(self) -> Self::Owned;
}

impl Escape for Temp<'_> {
    type Owned = Tensor;

    fn escape(self) -> Tensor {
        let _call = Call::enter("escape");
        Tensor::of(with_stack(|stack| stack.escape(self.handle)))
    }
}

#[diagnostic::do_not_recommend]
impl Escape for &Temp<'_> {
    type Owned = Tensor;

    fn escape(self) -> Tensor {
        (*self).escape()
    }
}

macro_rules! unchanged {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl Escape for $type {
            type Owned = Self;

            fn escape(self) -> Self {
                self
            }
        }
    )*};
}

unchanged!(Tensor, crate::Shape, crate::DType, (), bool, char, String, &str, f32, f64);
unchanged!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);

// These use loops and `match`, since a closure would lose the line of the `escape!`.

#[diagnostic::do_not_recommend]
impl<T: Escape> Escape for Option<T> {
    type Owned = Option<T::Owned>;

    fn escape(self) -> Self::Owned {
        Some(self?.escape())
    }
}

#[diagnostic::do_not_recommend]
impl<T: Escape, E> Escape for Result<T, E> {
    type Owned = Result<T::Owned, E>;

    fn escape(self) -> Self::Owned {
        Ok(self?.escape())
    }
}

#[diagnostic::do_not_recommend]
impl<T: Escape> Escape for Box<T> {
    type Owned = Box<T::Owned>;

    fn escape(self) -> Self::Owned {
        Box::new((*self).escape())
    }
}

#[diagnostic::do_not_recommend]
impl<T: Escape> Escape for Vec<T> {
    type Owned = Vec<T::Owned>;

    fn escape(self) -> Self::Owned {
        let mut owned = Vec::with_capacity(self.len());
        for item in self {
            owned.push(item.escape());
        }
        owned
    }
}

#[diagnostic::do_not_recommend]
impl<T: Escape> Escape for VecDeque<T> {
    type Owned = VecDeque<T::Owned>;

    fn escape(self) -> Self::Owned {
        Vec::from(self).escape().into()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Escape, const N: usize> Escape for [T; N] {
    type Owned = [T::Owned; N];

    fn escape(self) -> Self::Owned {
        Vec::from(self).escape().try_into().unwrap_or_else(|_| unreachable!("the length is kept"))
    }
}

macro_rules! maps {
    ($([$($generics:tt)*] $map:ty => $owned:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Escape, $($generics)*> Escape for $map {
            type Owned = $owned;

            fn escape(self) -> Self::Owned {
                let (keys, values): (Vec<K>, Vec<T>) = self.into_iter().unzip();
                keys.into_iter().zip(values.escape()).collect()
            }
        }
    )*};
}

maps! {
    [K: Ord] BTreeMap<K, T> => BTreeMap<K, T::Owned>;
    [K: Eq + Hash, S: BuildHasher + Default] HashMap<K, T, S> => HashMap<K, T::Owned, S>;
}

macro_rules! tuples {
    () => {};
    ($first:ident $(, $rest:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$first: Escape, $($rest: Escape),*> Escape for ($first, $($rest),*) {
            type Owned = ($first::Owned, $($rest::Owned),*);

            #[allow(non_snake_case)]
            fn escape(self) -> Self::Owned {
                let ($first, $($rest),*) = self;
                ($first.escape(), $($rest.escape()),*)
            }
        }
        tuples!($($rest),*);
    };
}

tuples!(A, B, C, D, E, F, G, H, I, J, K, L);
