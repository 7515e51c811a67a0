//! Ops along whole dimensions.

use super::{Array, Kind, Value};
use crate::ElementType::{Bool, I64};
use crate::element::Number;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

impl Reduction {
    /// The number that changes no result.
    pub(crate) fn identity(self, x: Value) -> Number {
        match self {
            Self::Sum => Number::Int(0),
            Self::Prod => Number::Int(1),
            Self::Max => x.ty().range()[0],
            Self::Min => x.ty().range()[1],
        }
    }

    pub(crate) fn combine<'b>(self, a: Value<'b>, b: Value<'b>) -> Value<'b> {
        match self {
            Self::Sum => a + b,
            Self::Prod => a * b,
            Self::Max => a.maximum(b),
            Self::Min => a.minimum(b),
        }
    }

    fn of_ints(self, array: &Array) -> i64 {
        let combine = match self {
            Self::Sum => i64::wrapping_add,
            Self::Prod => i64::wrapping_mul,
            Self::Max => i64::max,
            Self::Min => i64::min,
        };
        array.ints().into_iter().reduce(combine).unwrap_or(0)
    }
}

impl Value<'_> {
    /// Its shape with `axes` reduced to 1, and how many elements each result combines.
    fn reduced(self, axes: &[usize]) -> (Vec<usize>, usize) {
        let (mut sizes, mut count) = (self.shape().to_vec(), 1);
        for (at, &axis) in axes.iter().enumerate() {
            match sizes.get_mut(axis).filter(|_| !axes[..at].contains(&axis)) {
                Some(size) => count *= std::mem::replace(size, 1),
                None => {
                    _ = self.fail(format!(
                        "{axes:?} are not distinct axes of the shape {}",
                        self.shape()
                    ))
                }
            }
        }
        (sizes, count)
    }

    /// Whether its sums wrap around. Those of `int64` raise a fault where the GPU's would.
    fn wraps(self) -> bool {
        self.ty().is_integer() && !self.ty().is_narrowed()
    }

    /// Drops `axes`, whose sizes are 1.
    pub(crate) fn squeeze(self, axes: &[usize]) -> Self {
        let kept = (0..self.rank()).filter(|axis| !axes.contains(axis));
        self.reshape(&kept.map(|axis| self.size(axis)).collect::<Vec<_>>())
    }

    /// The reduced dimensions stay, with size 1.
    pub(crate) fn reduce(self, how: Reduction, axes: &[usize]) -> Self {
        let ((sizes, count), axes) = (self.reduced(axes), axes.to_vec());
        let wraps = self.wraps();
        match (count, self.host()) {
            (0, _) => self.builder.full(self.ty(), &sizes, how.identity(self)),
            (1, _) => self,
            _ if self.ty() == Bool => self.cast(I64).reduce(how, &axes).cast(Bool),
            (_, Some(array)) if count == self.numel() && !array.ty.is_float() => {
                self.builder.array(array.ty, &sizes, [how.of_ints(&array)])
            }
            _ => self
                .then(Kind::Other, &sizes, move |x| match how {
                    Reduction::Sum if wraps => x.wrapping_sum_dim(&axes, true),
                    Reduction::Prod if wraps => x.wrapping_prod_dim(&axes, true),
                    Reduction::Sum => x.sum_dim(&axes, true),
                    Reduction::Prod => x.prod_dim(&axes, true),
                    Reduction::Max => x.max_dim(&axes, true),
                    Reduction::Min => x.min_dim(&axes, true),
                })
                .wrapped(),
        }
    }

    pub(crate) fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    pub(crate) fn mean(self, axes: &[usize]) -> Self {
        let ((sizes, count), axes) = (self.reduced(axes), axes.to_vec());
        if count <= 1 || !self.ty().is_float() {
            // The sum of a narrow type must not wrap on the way.
            let terms = if self.wraps() { self.cast(I64) } else { self };
            return (terms.sum(&axes) / count).cast(self.ty());
        }
        let kind = if axes == [self.rank() - 1] { Kind::RowMean } else { Kind::Other };
        self.then(kind, &sizes, move |x| x.mean_dim(&axes, true))
    }

    /// The position of the first largest along `axis`, or smallest. That dimension stays.
    pub(crate) fn best_position(self, axis: usize, largest: bool) -> Self {
        let (sizes, count) = self.reduced(&[axis]);
        if count == 0 {
            return self.fail(format!("axis {axis} of the shape {} is empty", self.shape()));
        }
        self.builder.step(Kind::Other, (I64, &sizes), &[self], move |_, x| match largest {
            true => x[0].argmax(axis, true),
            false => x[0].argmin(axis, true),
        })
    }

    pub(crate) fn softmax(self, axis: usize) -> Self {
        let kind =
            if self.reduced(&[axis]).0.len() == axis + 1 { Kind::RowSoftmax } else { Kind::Other };
        self.floats().then(kind, &self.shape(), move |x| x.softmax(axis))
    }

    pub(crate) fn log_softmax(self, axis: usize) -> Self {
        self.size(axis);
        self.map(move |x| x.log_softmax(axis))
    }

    pub(crate) fn cumsum(self, axis: usize) -> Self {
        match (self.size(axis), self.ty()) {
            (_, Bool) => self.fail("it takes numbers, not bool".to_owned()),
            _ if self.wraps() => {
                self.then(Kind::Other, &self.shape(), move |x| x.wrapping_cumsum(axis)).wrapped()
            }
            _ => self.then(Kind::Other, &self.shape(), move |x| x.cumsum(axis)),
        }
    }

    /// Divides the dimensions from `axis` on by their root mean square. If `centred`, their mean is taken
    /// off first.
    pub(crate) fn standardise(self, axis: usize, centred: bool, epsilon: f64) -> Self {
        self.size(axis);
        let kind = Kind::Standardise { count: self.shape().iter().skip(axis).product() };
        self.floats().then(kind, &self.shape(), move |x| standardised(x, axis, centred, epsilon))
    }
}

pub(super) fn standardised(
    x: torch::Temp<'_>,
    axis: usize,
    centred: bool,
    epsilon: f64,
) -> torch::Temp<'_> {
    let ones = x.scope().ones(&x.shape()[axis..]);
    if centred { x.layer_norm(ones, 0.0, epsilon) } else { x.rms_norm(ones, epsilon) }
}
