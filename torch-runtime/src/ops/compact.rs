//! The live rows of a batch: work on those alone, and their positions and count, all of which stay on the GPU.

use torch_macros::tensor_ops;
use torch_plan::prims::WhereRows;
use torch_shaders::DType;

use crate::tensor::{Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The rows of `values` for which this mask is true, and those of `others` elsewhere. The mask has the leading
    /// dimensions of `values`, and `others` broadcasts to its shape and takes its dtype.
    ///
    /// The result is that of [`where_cond`](Self::where_cond). But work that keeps rows apart, and that only `values`
    /// needs, is done for the chosen rows alone, so its time follows their number. It need not raise a
    /// [fault](crate::Fault) for any other row.
    ///
    /// ```
    /// use torch::prelude::*;
    ///
    /// let (alive, senses) = (torch::tensor(&[true, false], [2]), torch::tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]));
    /// let actions = scope!(<alive, senses> { escape!(alive.where_rows(senses.square(), -1)) });
    /// assert_eq!(actions.to_vec::<f32>(), [1.0, 4.0, -1.0, -1.0]);
    /// ```
    pub fn where_rows(self, values: impl Operand<'s>, others: impl Operand<'s>) -> Self {
        let scope = self.scope().innermost(&[values.arg(), others.arg()]);
        let (mask, values) = (scope.bring(self.into()), scope.bring(values.arg()));
        let (shape, dtype) = values.describe();
        let others = scope.bring_as(others.arg(), dtype);
        if mask.dtype() != DType::Bool {
            misuse!("the mask must be bool, not {}", mask.dtype());
        }
        if !shape.starts_with(&mask.shape()) {
            misuse!("the mask's shape {} is not the start of the shape {shape}", mask.shape());
        }
        if others.layout().expand(shape).is_none() {
            misuse!("the shape {} does not broadcast to {shape}", others.shape());
        }
        let mask = (mask.dim()..shape.len()).fold(mask, |it, axis| it.unsqueeze(axis));
        if scope.is_in_shader_fn() {
            return mask.where_cond(values, others);
        }
        let operands = [mask, values, others].map(|it| it.broadcast_to(shape));
        let chosen = scope.record(WhereRows, dtype, shape, &operands.map(Self::detach));
        chosen.with_backward(operands, |grad, [mask, ..], _| {
            [mask, mask.where_cond(grad, 0), mask.where_cond(0, grad)]
        })
    }

    /// The positions of this vector's nonzero elements in rising order, and their count, as `I32`. Nothing is read back, so there
    /// are always `capacity` positions, and those past the count are -1. A count past `capacity` raises a [fault](crate::Fault).
    ///
    /// ```
    /// let health = torch::tensor(&[0, 7, 0, 0, 3], [5]);
    /// let (alive, count) = health.compact(3);
    /// assert_eq!((alive.to_vec::<i32>(), count.item::<i32>()), (vec![1, 4, -1], 2));
    /// assert_eq!(health.index_select_or_zero(0, &alive).to_vec::<i32>(), [7, 3, 0]);
    /// ```
    pub fn compact(self, capacity: usize) -> (Self, Self) {
        let (positions, count) = self.compacted(capacity);
        let reason = "there are more nonzero elements than the capacity";
        let checked = |it: Self| it.fault_where(count.gt(capacity), count, reason);
        (checked(positions), checked(count))
    }

    /// Like [`compact`](Self::compact), where elements past the first `capacity` are left out, and not counted.
    pub fn compact_or_skip(self, capacity: usize) -> (Self, Self) {
        let (positions, count) = self.compacted(capacity);
        (positions, count.clamp_max(capacity))
    }

    /// The first `capacity` positions, and the count of all.
    fn compacted(self, capacity: usize) -> (Self, Self) {
        if self.dim() != 1 {
            misuse!("it takes a vector, not the shape {}; `flatten` it", self.shape());
        }
        let (is_live, padding) = (self.ne(false), self.scope().full([capacity], -1));
        if self.numel() == 0 || capacity == 0 {
            return (padding, is_live.sum());
        }
        let so_far = is_live.cumsum(0);
        let places = is_live.where_cond(so_far - 1, -1);
        (padding.scatter_or_skip(0, places, self.positions(0)), so_far.select(0, -1))
    }
}
