//! A view of a view, as one layout.
//!
//! ```text
//! inner   shape [4, 3], strides [1, 4]            a transposed matrix, which some node has copied
//! outer   shape [4], stride 3, offset 2           the last column of that copy
//! both    shape [4], stride 1, offset 8           the same elements, in the matrix itself
//! ```

use smallvec::SmallVec;

use super::Layout;
use crate::MAX_RANK;

impl Layout {
    /// Where this view's elements lie, if it looks at a contiguous copy of `inner`. `None` if strides cannot express
    /// that.
    pub(crate) fn through(&self, inner: &Self) -> Option<Self> {
        let runs: SmallVec<[_; MAX_RANK]> = inner.merged().axes().rev().collect();
        // An address in the copy is a mixed-radix number, with a digit for each run of `inner`, innermost first.
        let digits = |mut address: u32| -> SmallVec<[u32; MAX_RANK]> {
            let digit = |&(size, _): &(u32, u32)| {
                let digit = address % size;
                address /= size;
                digit
            };
            runs.iter().map(digit).collect()
        };
        let distance = |digits: &[u32]| {
            let steps = digits.iter().zip(&runs).map(|(digit, run)| digit.wrapping_mul(run.1));
            steps.fold(0, u32::wrapping_add)
        };

        let first = digits(self.offset);
        let mut reached: SmallVec<[_; MAX_RANK]> =
            first.iter().map(|&digit| [i64::from(digit); 2]).collect();
        let mut both = Self {
            offset: inner.offset.wrapping_add(distance(&first)),
            ..Self::repeated(self.shape)
        };
        for (axis, &size) in self.shape.iter().enumerate().filter(|&(_, &size)| size > 1) {
            let stride = self.strides[axis].cast_signed();
            let step = digits(stride.unsigned_abs());
            for (range, &digit) in reached.iter_mut().zip(&step) {
                range[usize::from(stride > 0)] +=
                    i64::from(stride.signum()) * i64::from(digit) * (size as i64 - 1);
            }
            both.strides[axis] = distance(&step).wrapping_mul(stride.signum().cast_unsigned());
        }
        let never_carries = |(&[least, most], &(size, _)): (&[i64; 2], &(u32, u32))| {
            least >= 0 && most < size.into()
        };
        reached.iter().zip(&runs).all(never_carries).then_some(both)
    }

    /// How many distinct elements the view shows.
    pub(crate) fn distinct(&self) -> usize {
        let axes = self.shape.iter().zip(self.strides);
        axes.filter(|&(_, stride)| stride != 0).map(|(size, _)| size).product()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Shape;

    fn addresses(layout: &Layout) -> Vec<u32> {
        layout.shape.iter().zip(layout.strides).fold(
            vec![layout.offset],
            |outer, (&size, stride)| {
                let line = |base: u32| {
                    (0..size as u32).map(move |at| base.wrapping_add(at.wrapping_mul(stride)))
                };
                outer.into_iter().flat_map(line).collect()
            },
        )
    }

    fn edited(shape: Shape, edits: &[(u8, usize)]) -> Layout {
        edits.iter().fold(Layout::contiguous(shape), |it, &(edit, axis)| match edit {
            0 => it.transpose(axis, (axis + 1) % 3),
            1 => it.flip(axis),
            2 => it.narrow(axis, it.shape[axis] / 2, it.shape[axis].div_ceil(2)),
            3 => it.step(axis, 2),
            _ => it.remove(axis).insert(axis, 2),
        })
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn a_view_of_a_copy_shows_the_same_elements_in_the_original(
            sizes in prop::array::uniform3(1usize..7),
            edits in prop::array::uniform2(prop::collection::vec((0..5u8, 0..3usize), 0..3)),
            is_reshaped: bool,
        ) {
            let inner = edited(sizes.into(), &edits[0]);
            let copy = if is_reshaped { inner.transpose(0, 2).shape } else { inner.shape };
            let outer = edited(copy, &edits[1]);
            let originals = addresses(&inner);
            let expected: Vec<_> = addresses(&outer).iter().map(|&at| originals[at as usize]).collect();
            match outer.through(&inner) {
                Some(both) => prop_assert_eq!(addresses(&both), expected),
                None => prop_assert!(is_reshaped),
            }
        }
    }
}
