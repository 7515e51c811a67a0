//! Indexing with positions and ranges, as Python's brackets do.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use torch_macros::tensor_ops;

use self::sealed::Pick;
use crate::shape::Int;
use crate::tensor::{Temp, misuse};

/// What one dimension is indexed with: an [`Int`], which drops it, or any range of them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be used in `i`",
    label = "expected integers and ranges",
    note = "to index with a tensor, use `index_select(dim, indices)` or `gather(dim, indices)`; for a mask, use `masked_fill` or `where_cond`"
)]
pub trait Index: sealed::One {}

/// One [`Index`], or a tuple of up to six.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be used in `i`",
    label = "expected integers and ranges",
    note = "to index with a tensor, use `index_select(dim, indices)` or `gather(dim, indices)`; for a mask, use `masked_fill` or `where_cond`"
)]
pub trait Indices: sealed::Many {}

mod sealed {
    pub enum Pick {
        Position(i64),
        /// From a start up to an end, either of which counts from the back if it is negative.
        Range(i64, i64),
    }

    pub trait One {
        fn pick(self) -> Pick;
    }

    pub trait Many {
        fn picks(self) -> impl IntoIterator<Item = Pick>;
    }
}

/// The end of a range whose last position is `last`.
fn after(last: i64) -> i64 {
    if last == -1 { i64::MAX } else { last.saturating_add(1) }
}

macro_rules! indices {
    ($([$($generics:tt)*] $type:ty, |$index:pat_param| $pick:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Index for $type {}
        impl<$($generics)*> sealed::One for $type {
            fn pick(self) -> Pick {
                let $index = self;
                $pick
            }
        }
    )*};
}

indices! {
    [T: Int] T, |at| Pick::Position(at.get());
    [T: Int] Range<T>, |range| Pick::Range(range.start.get(), range.end.get());
    [T: Int] RangeFrom<T>, |range| Pick::Range(range.start.get(), i64::MAX);
    [T: Int] RangeTo<T>, |range| Pick::Range(0, range.end.get());
    [T: Int] RangeInclusive<T>, |range| Pick::Range(range.start().get(), after(range.end().get()));
    [T: Int] RangeToInclusive<T>, |range| Pick::Range(0, after(range.end.get()));
    [] RangeFull, |_| Pick::Range(0, i64::MAX);
}

#[diagnostic::do_not_recommend]
impl<T: Index> Indices for T {}
impl<T: Index> sealed::Many for T {
    fn picks(self) -> impl IntoIterator<Item = Pick> {
        [self.pick()]
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $(, $rest:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$first: Index, $($rest: Index),*> Indices for ($first, $($rest),*) {}
        impl<$first: Index, $($rest: Index),*> sealed::Many for ($first, $($rest),*) {
            #[allow(non_snake_case)]
            fn picks(self) -> impl IntoIterator<Item = Pick> {
                let ($first, $($rest),*) = self;
                [$first.pick(), $($rest.pick()),*]
            }
        }
        tuples!($($rest),*);
    };
}

tuples!(A, B, C, D, E, F);

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Python's `x[0, :, 1:-1]` is `x.i((0, .., 1..-1))`. As there, a range is cut to fit.
    pub fn i(self, indices: impl Indices) -> Self {
        let (mut view, mut axis) = (self, 0);
        for pick in indices.picks() {
            let Some(&size) = view.shape().get(axis) else {
                misuse!("there are too many indices for the shape {}", self.shape())
            };
            let within = |at: i64| {
                if at < 0 {
                    size.saturating_sub(at.unsigned_abs() as usize)
                } else {
                    size.min(at as usize)
                }
            };
            (view, axis) = match pick {
                Pick::Position(at) => (view.select(axis, at), axis),
                Pick::Range(start, end) => (
                    view.narrow(axis, within(start), within(end).saturating_sub(within(start))),
                    axis + 1,
                ),
            };
        }
        view
    }
}
