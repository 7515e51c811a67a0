//! Compaction: the positions of the live rows and their count, both of which stay on the GPU.

use torch_macros::tensor_ops;

use crate::tensor::{Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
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
