//! The small traits that let callers write dimensions as PyTorch does.

pub use torch_plan::{MAX_RANK, Shape};
pub(crate) use torch_plan::{ShapeEdits, product, shapes};

mod sealed {
    use smallvec::SmallVec;

    pub trait Int: Copy {
        fn get(self) -> i64;
    }

    pub trait Ints {
        fn list(&self) -> SmallVec<[i64; super::MAX_RANK]>;
    }
}

/// A dimension, position or size: an `i32`, `i64`, `isize`, `u32` or `usize`.
/// As in PyTorch, a negative dimension or position counts from the end.
pub trait Int: sealed::Int {}

/// One [`Int`], or an array, slice or `Vec` of them, or a [`Shape`].
pub trait Ints: sealed::Ints {}

macro_rules! ints {
    ($($int:ty),*) => {$(
        impl Int for $int {}
        impl sealed::Int for $int {
            #[inline]
            fn get(self) -> i64 {
                i64::try_from(self).unwrap_or(i64::MAX)
            }
        }
        impl Ints for $int {}
        impl sealed::Ints for $int {
            #[inline]
            fn list(&self) -> smallvec::SmallVec<[i64; MAX_RANK]> {
                smallvec::smallvec![sealed::Int::get(*self)]
            }
        }
    )*};
}

ints!(i32, i64, isize, u32, usize);

macro_rules! int_lists {
    ($([$($generics:tt)*] $list:ty,)*) => {$(
        impl<$($generics)*> Ints for $list {}
        impl<$($generics)*> sealed::Ints for $list {
            fn list(&self) -> smallvec::SmallVec<[i64; MAX_RANK]> {
                let mut list = smallvec::SmallVec::new();
                // This is inlined, and `collect` is not.
                self.iter().for_each(|int| list.push(sealed::Int::get(*int)));
                list
            }
        }
    )*};
}

int_lists! {
    [T: Int, const N: usize] [T; N],
    [T: Int, const N: usize] &[T; N],
    [T: Int] &[T],
    [T: Int] Vec<T>,
    [T: Int] &Vec<T>,
    [] Shape,
    [] &Shape,
}

/// `index` as a position among `count`, where -1 is the last.
pub(crate) fn position(index: impl Int, count: usize) -> Option<usize> {
    shapes::position(index.get(), count)
}

pub(crate) fn list(ints: impl Ints) -> smallvec::SmallVec<[i64; MAX_RANK]> {
    ints.list()
}
