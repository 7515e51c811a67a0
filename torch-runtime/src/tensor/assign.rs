//! Writes in place.

use super::guard::Guard;
use super::operand::Arg;
use super::{Operand, Tensor, misuse};
use crate::error::or_panic;
use crate::ops::{axis, start_of};
use crate::scope::{Call, rehearsal, with_stack};
use crate::shape::Int;
use torch_plan::Layout;

impl Tensor {
    /// Replaces the contents with `values`, broadcast to this shape and converted to this dtype.
    ///
    /// The write happens in program order and, unless something shares the data, in place with no
    /// allocation. Clones, pending reads and `Temp`s lifted earlier keep the old contents. If the
    /// scope that recorded the write fails, the write is dropped.
    #[track_caller]
    pub fn assign<'s>(&mut self, values: impl Operand<'s>) {
        let _call = Call::enter("assign");
        self.write(Layout::contiguous(self.shape()), values.arg());
    }

    /// Like [`assign`](Self::assign), for the positions of `dim` from `start` on.
    /// If `values` has this tensor's number of dimensions, its size in `dim` says how many. With
    /// fewer it fills the one position `start`, as `x[start] = values` does in PyTorch for `dim` 0.
    #[track_caller]
    pub fn assign_at<'s>(&mut self, dim: impl Int, start: impl Int, values: impl Operand<'s>) {
        let _call = Call::enter("assign_at");
        let (shape, (given, _)) = (self.shape(), values.arg().describe());
        let (axis, is_range) = (axis(dim, shape), given.len() == shape.len());
        let len = if is_range { given[axis] } else { 1 };
        let region = Layout::contiguous(shape).narrow(axis, start_of(start, len, axis, shape), len);
        self.write(if is_range { region } else { region.remove(axis) }, values.arg());
    }

    #[track_caller]
    fn write(&mut self, region: Layout, values: Arg) {
        let guard = Guard::for_op(self.device());
        let values = guard.scope().bring_as(values, self.dtype());
        let Some(layout) = values.layout().expand(region.shape) else {
            misuse!(
                "values of the shape {} do not fit a region of the shape {}",
                values.shape(),
                region.shape
            );
        };
        if region.shape.numel() > 0 {
            let values = values.relayout(layout).handle;
            self.0 = with_stack(|stack| stack.assign(&self.0, region, values));
            if rehearsal().is_none() {
                self.1.assigned();
            }
        }
        or_panic(guard.finish(()));
    }
}
