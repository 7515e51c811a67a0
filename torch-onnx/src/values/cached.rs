//! Values that lie in a [`Cache`](crate::Cache)'s buffers.

use torch::Shape;

use super::{Builder, Kind, Value};
use crate::ElementType;
use crate::cache::Growth;

impl Builder {
    /// The start of a buffer, with this shape. If there are `new` positions, they are written as its last.
    pub(crate) fn cached(
        &self,
        Growth { buffer, axis, .. }: Growth,
        (ty, shape): (ElementType, Shape),
        new: Option<Value>,
    ) -> Value<'_> {
        let length = shape[axis];
        let kind = Kind::Cached { buffer, axis, start: length - new.map_or(0, |it| it.size(axis)) };
        self.step(kind, (ty, &shape), new.as_slice(), move |_, x| x[0].narrow(axis, 0, length))
    }
}

impl Value<'_> {
    /// Writes `new` into the buffer whose start this is, after its first `kept` positions, and gives all of those.
    pub(crate) fn grown(self, growth: Growth, kept: usize, new: Self) -> Self {
        let (Growth { axis, capacity, .. }, mut shape) = (growth, new.of_type(self.ty()).shape());
        if new.rank() != self.rank() || new.shape_with(axis, &[]) != self.shape_with(axis, &[]) {
            return self.fail(format!(
                "the shape {shape} does not fit a cache of the shape {}",
                self.shape()
            ));
        }
        shape[axis] += kept;
        if shape[axis] > capacity {
            return self.fail(format!(
                "{} positions are past the cache's capacity of {capacity}",
                shape[axis]
            ));
        }
        self.builder.cached(growth, (self.ty(), shape), Some(new))
    }
}
