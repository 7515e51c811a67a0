//! Scatters that combine the values which meet at a position.
//!
//! A product or an extreme sorts the indices, and combines each run of equal ones by doubling. Its cost is
//! n log n in the indices, and its order is fixed:
//!
//! ```text
//! index    2 0 2 2      sorted  0 2 2 2      reach 2  5 3 9 9      The last of each run is written.
//! source   3 5 9 4      values  5 3 9 4      reach 4  5 3 9 9
//! ```

use torch_macros::tensor_ops;
use torch_shaders::DType;

use super::axis;
use crate::shape::Int;
use crate::tensor::{Operand, Temp, misuse};

/// How [`Temp::scatter_reduce`] combines the values that meet at a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScatterReduce {
    /// Their sum.
    Sum,
    /// Their product.
    Prod,
    /// Their mean, which for integers is rounded down.
    Mean,
    /// The largest. Equals share its gradient.
    Amax,
    /// The smallest. Equals share its gradient.
    Amin,
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Like [`scatter`](Self::scatter), combining all the elements of `source` that go to one position. With
    /// `include_self`, what was there is combined with them. A position that no index names keeps its value.
    ///
    /// ```
    /// use torch::ScatterReduce::Amax;
    ///
    /// let (cells, heights) = (torch::tensor(&[2, 0, 2], [3]), torch::tensor(&[3.0f32, -5.0, 9.0], [3]));
    /// let highest = torch::zeros([3]).scatter_reduce(0, &cells, &heights, Amax, false);
    /// assert_eq!(highest.to_vec::<f32>(), [-5.0, 0.0, 9.0]);
    /// ```
    pub fn scatter_reduce(
        self,
        dim: impl Int,
        index: impl Operand<'s>,
        source: impl Operand<'s>,
        reduce: ScatterReduce,
        include_self: bool,
    ) -> Self {
        let scope = self.scope().innermost(&[index.arg(), source.arg()]);
        let (axis, index) = (axis(dim, self.shape()), scope.bring(index.arg()));
        let (target, given) =
            (scope.bring(self.into()), scope.bring_as(source.arg(), self.dtype()));
        let (shape, sizes) = (index.shape(), given.shape());
        let covers =
            sizes.len() == shape.len() && shape.iter().zip(sizes.iter()).all(|(a, b)| a <= b);
        if !covers && !sizes.is_empty() {
            misuse!("a source of the shape {sizes} does not cover indices of the shape {shape}");
        }
        let mut source = given;
        for axis in 0..sizes.len() {
            source = source.narrow(axis, 0, shape[axis]);
        }
        let wide =
            if self.dtype().is_floating_point() { DType::F32 } else { target.counted().dtype() };
        let (target, source) = (target.to_dtype(wide), source.to_dtype(wide).expand(shape));

        let result = match reduce {
            _ if index.numel() == 0 => target.scatter(axis, index, source),
            ScatterReduce::Sum | ScatterReduce::Mean => {
                let start = if include_self { target } else { target.scatter(axis, index, 0) };
                let sums = start.scatter_add(axis, index, source);
                let counts = target
                    .detach()
                    .full_like(u8::from(include_self) as i32)
                    .scatter_add(axis, index, 1);
                match (reduce, wide) {
                    (ScatterReduce::Sum, _) => sums,
                    (_, DType::F32) => sums / counts.clamp_min(1),
                    _ => sums.floor_divide(counts.clamp_min(1)),
                }
            }
            ScatterReduce::Prod => target.combined_at(axis, index, source, reduce, include_self),
            ScatterReduce::Amax | ScatterReduce::Amin => {
                let best =
                    target.detach().combined_at(axis, index, source.detach(), reduce, include_self);
                best.with_backward(
                    [target, source, index],
                    move |grad, [target, source, index], best| {
                        let (is_own, wins) = (target.eq(best), source.eq(best.gather(axis, index)));
                        let share =
                            grad / is_own.to_dtype(grad.dtype()).scatter_add(axis, index, wins);
                        let own = share * is_own;
                        let own = if include_self { own } else { own.scatter(axis, index, 0) };
                        [own, share.gather(axis, index) * wins, index]
                    },
                )
            }
        };
        result.to_dtype(self.dtype())
    }

    /// A product or an extreme. `source` has our dtype, and the shape of `index`.
    fn combined_at(
        self,
        axis: usize,
        index: Self,
        source: Self,
        reduce: ScatterReduce,
        include_self: bool,
    ) -> Self {
        let combine = |a: Self, b: Self| match reduce {
            ScatterReduce::Prod => a * b,
            ScatterReduce::Amax => a.maximum(b),
            _ => a.minimum(b),
        };
        // This also checks the shape of the indices.
        let own = self.gather_or_zero(axis, index);
        // Indices that many lines share are sorted once.
        let (shape, strides) = (index.shape(), index.layout().strides);
        let shared = (0..shape.len()).filter(|&other| other != axis && strides[other] == 0);
        let lines = shared.fold(index, |lines, other| lines.narrow(other, 0, 1));
        let (sorted, order) =
            lines.checked_below(self.size(axis)).to_dtype(DType::I32).sort(axis, false);
        let (at, last) = (sorted.positions(axis), shape[axis] - 1);

        let mut values = source.gather_or_zero(axis, order.expand(shape));
        for reach in (0..31).map(|bits| 1_usize << bits).take_while(|&reach| reach <= last) {
            let before = at - reach;
            let is_in_run = at.ge(reach) & sorted.gather_or_zero(axis, before).eq(sorted);
            let earlier = values.gather_or_zero(axis, before.expand(shape));
            // Outside a run, a factor of 1 keeps another run's infinity out of this one's gradient.
            let neutral =
                if reduce == ScatterReduce::Prod { values.detach().ones_like() } else { values };
            values = combine(values, is_in_run.where_cond(earlier, neutral));
        }
        let is_last = at.eq(last) | sorted.gather_or_zero(axis, at + 1).ne(sorted);
        if include_self {
            // What is not written has a gradient of 0, which must not meet an infinity.
            let totals = is_last.where_cond(values, 1);
            values = combine(own.gather_or_zero(axis, order.expand(shape)), totals);
        }
        self.scatter_or_skip(axis, is_last.where_cond(sorted, -1).expand(shape), values)
    }
}
