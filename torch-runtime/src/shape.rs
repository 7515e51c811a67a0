//! Shapes, and the small traits that let callers write dimensions as PyTorch does.

use std::fmt;
use std::ops::{Deref, DerefMut};

/// The most dimensions that a tensor can have.
pub const MAX_RANK: usize = 8;

/// The sizes of a tensor's dimensions. It dereferences to `[usize]` and compares with arrays.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    rank: u8,
    sizes: [usize; MAX_RANK],
}

impl Shape {
    /// The number of elements, or `usize::MAX` if that does not fit.
    #[inline]
    pub fn numel(&self) -> usize {
        product(self.iter().copied())
    }

    #[track_caller]
    pub(crate) fn insert(&mut self, at: usize, size: usize) {
        self.push(size);
        for axis in (at + 1..self.len()).rev() {
            self.sizes.swap(axis, axis - 1);
        }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn push(&mut self, size: usize) {
        let rank = usize::from(self.rank);
        assert!(rank < MAX_RANK, "a tensor can have at most {MAX_RANK} dimensions");
        self.sizes[rank] = size;
        self.rank += 1;
    }

    pub(crate) fn remove(&mut self, at: usize) {
        self.sizes.copy_within(at + 1.., at);
        self.rank -= 1;
    }

    /// The shape that both broadcast to, if there is one.
    #[inline]
    pub(crate) fn broadcast(&self, other: &Self) -> Option<Self> {
        let (mut long, short) =
            if self.len() < other.len() { (*other, self) } else { (*self, other) };
        for (size, &other) in long.iter_mut().rev().zip(short.iter().rev()) {
            if *size == 1 {
                *size = other;
            } else if other != 1 && other != *size {
                return None;
            }
        }
        Some(long)
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.sizes[..usize::from(self.rank)]
    }
}

impl DerefMut for Shape {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.sizes[..usize::from(self.rank)]
    }
}

impl AsRef<[usize]> for Shape {
    #[inline]
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl<T: AsRef<[usize]> + ?Sized> PartialEq<T> for Shape {
    fn eq(&self, other: &T) -> bool {
        // A call of `memcmp` would take longer than these few comparisons.
        self.iter().eq(other.as_ref())
    }
}

impl Eq for Shape {}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl From<&[usize]> for Shape {
    #[track_caller]
    fn from(sizes: &[usize]) -> Self {
        assert!(
            sizes.len() <= MAX_RANK,
            "a tensor can have at most {MAX_RANK} dimensions, not {sizes:?}"
        );
        let mut shape = Self { rank: sizes.len() as u8, ..Self::default() };
        shape.copy_from_slice(sizes);
        shape
    }
}

macro_rules! shape_from {
    ($([$($generics:tt)*] $source:ty,)*) => {$(
        impl<$($generics)*> From<$source> for Shape {
            #[track_caller]
            fn from(sizes: $source) -> Self {
                Self::from(&sizes[..])
            }
        }
    )*};
}

shape_from! {
    [const N: usize] [usize; N],
    [const N: usize] &[usize; N],
    [] Vec<usize>,
    [] &Vec<usize>,
    [] &Shape,
}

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

/// Saturates, so that an absurd shape reaches the size check and not an overflow.
pub(crate) fn product(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

/// `index` as a position among `count`, where -1 is the last.
pub(crate) fn position(index: impl Int, count: usize) -> Option<usize> {
    let index = index.get();
    let at = if index < 0 { index.checked_add_unsigned(count as u64)? } else { index };
    usize::try_from(at).ok().filter(|&at| at < count)
}

pub(crate) fn list(ints: impl Ints) -> smallvec::SmallVec<[i64; MAX_RANK]> {
    ints.list()
}
