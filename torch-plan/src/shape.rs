//! The sizes of a tensor.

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
}

/// What ops do to shapes. As a trait that users cannot name, it stays out of their API.
pub trait ShapeEdits {
    fn insert(&mut self, at: usize, size: usize);
    fn push(&mut self, size: usize);
    fn remove(&mut self, at: usize);
}

#[doc(hidden)]
impl ShapeEdits for Shape {
    #[track_caller]
    fn insert(&mut self, at: usize, size: usize) {
        self.push(size);
        for axis in (at + 1..self.len()).rev() {
            self.sizes.swap(axis, axis - 1);
        }
    }

    #[inline]
    #[track_caller]
    fn push(&mut self, size: usize) {
        let rank = usize::from(self.rank);
        assert!(rank < MAX_RANK, "a tensor can have at most {MAX_RANK} dimensions");
        self.sizes[rank] = size;
        self.rank += 1;
    }

    fn remove(&mut self, at: usize) {
        self.sizes.copy_within(at + 1.., at);
        self.rank -= 1;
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
    #[inline]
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

/// Saturates, so that an absurd shape reaches the size check and not an overflow.
#[inline]
pub fn product(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}
