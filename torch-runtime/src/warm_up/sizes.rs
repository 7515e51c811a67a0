//! The sizes that a warm-up goes through, and the order that it takes them in.

use std::fmt::Debug;
use std::iter::StepBy;
use std::ops::{Range, RangeInclusive};

/// The values that a size can take, or that each of several can.
///
/// | Sizes | The function gets |
/// |---|---|
/// | `1..=500`, `1..501` | a `usize` |
/// | `(64..=2048).step_by(8)` | a `usize` |
/// | `[720, 1080, 2160]`, or a `Vec` | a `usize` |
/// | `(1..=8, [64, 128])`, and up to four of those | a tuple, in every combination |
pub trait Sizes: sealed::Sealed + Send + Sync {
    /// One value for each size.
    type Size: Copy + Debug;

    /// How many there are, or `u64::MAX` if there are more.
    #[doc(hidden)]
    fn total(&self) -> u64;

    #[doc(hidden)]
    fn size_at(&self, position: u64) -> Self::Size;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! ranges {
    ($($range:ty),*) => {$(
        impl sealed::Sealed for $range {}
        impl Sizes for $range {
            type Size = usize;

            fn total(&self) -> u64 {
                self.size_hint().1.map_or(u64::MAX, |count| count as u64)
            }

            fn size_at(&self, position: u64) -> usize {
                self.clone().nth(position as usize).expect("it is under the total")
            }
        }
    )*};
}
ranges!(Range<usize>, RangeInclusive<usize>, StepBy<Range<usize>>, StepBy<RangeInclusive<usize>>);

macro_rules! lists {
    ($(impl<$(const $length:ident)?> $list:ty;)*) => {$(
        impl<$(const $length: usize)?> sealed::Sealed for $list {}
        impl<$(const $length: usize)?> Sizes for $list {
            type Size = usize;

            fn total(&self) -> u64 {
                self.len() as u64
            }

            fn size_at(&self, position: u64) -> usize {
                self[position as usize]
            }
        }
    )*};
}
lists! {
    impl<const N> [usize; N];
    impl<> Vec<usize>;
}

macro_rules! tuples {
    ($(($($part:ident $at:tt),*))*) => {$(
        impl<$($part: Sizes),*> sealed::Sealed for ($($part,)*) {}
        impl<$($part: Sizes),*> Sizes for ($($part,)*) {
            type Size = ($($part::Size,)*);

            fn total(&self) -> u64 {
                1u64$(.saturating_mul(self.$at.total()))*
            }

            fn size_at(&self, mut position: u64) -> Self::Size {
                let mut digit = |base: u64| {
                    let rest = position / base;
                    std::mem::replace(&mut position, rest) % base
                };
                ($(self.$at.size_at(digit(self.$at.total())),)*)
            }
        }
    )*};
}
tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

/// Every position under `total` once, from the last, in strides of the golden section. Any stretch of this order is
/// spread over the whole range, so most kernels are found early, and compile while the other sizes are planned.
///
/// With a total of 10 the stride is 7, and the order 9, 2, 5, 8, 1, 4, 7, 0, 3, 6.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub(super) total: u64,
    stride: u64,
}

impl Order {
    pub(super) fn new(total: u64) -> Self {
        fn gcd(a: u64, b: u64) -> u64 {
            if b == 0 { a } else { gcd(b, a % b) }
        }
        let near = (total as f64 * 0.618_033_988_749_895) as u64;
        let stride = (near..).find(|&stride| gcd(stride, total) == 1);
        Self { total, stride: stride.expect("a number shares no factor with the next") }
    }

    pub(super) fn position(self, turn: u64) -> u64 {
        let along = u128::from(turn) * u128::from(self.stride) % u128::from(self.total);
        self.total - 1 - along as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn visited<S: Sizes<Size: Ord>>(sizes: S) -> Vec<S::Size> {
        let order = Order::new(sizes.total());
        let all = (0..order.total).map(|turn| sizes.size_at(order.position(turn)));
        let all: BTreeSet<_> = all.collect();
        assert_eq!(all.len() as u64, sizes.total());
        all.into_iter().collect()
    }

    #[test]
    fn every_size_and_every_combination_comes_once() {
        for end in 0..300 {
            assert_eq!(visited(3..end), Vec::from_iter(3..end));
            assert_eq!(visited((3..=end).step_by(7)), Vec::from_iter((3..=end).step_by(7)));
        }
        let pairs = [(1, 5), (1, 9), (2, 5), (2, 9), (3, 5), (3, 9)];
        assert_eq!(visited((1..=3, [9, 5])), pairs);
        assert_eq!(visited((0..4, 0..6, vec![1, 2], (0..9).step_by(3))).len(), 4 * 6 * 2 * 3);
        assert_eq!(visited((0..4, 0..0)), []);
        assert_eq!((0..=usize::MAX, 0..9).total(), u64::MAX);
    }
}
