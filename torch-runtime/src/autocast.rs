//! Mixed precision: which ops run in halves, and which in `F32`, while [`autocast`] is on.
//! `#[tensor_ops]` has the two lists, and starts each op in them with a call of [`Autocast::of`].

use std::cell::Cell;

use torch_shaders::DType;

use crate::scope::Call;
use crate::tensor::Temp;

thread_local! {
    static ENABLED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `f` with products, convolutions and attention in `F16`, and with losses, norms, softmax, sums,
/// powers and logarithms in `F32`. Other ops follow their operands. `enabled` can turn it off for a part.
///
/// Weights stay `F32`, and so do their gradients. Small gradients vanish in `F16`, so train with an
/// `optim::GradScaler`.
///
/// ```
/// use torch::prelude::*;
///
/// let (x, w) = (torch::ones([2, 4]), torch::ones([4, 4]));
/// let product = torch::autocast(true, || x.matmul(&w));
/// assert_eq!(product.dtype(), DType::F16);
/// assert_eq!(torch::autocast(true, || product.softmax(1)).dtype(), DType::F32);
/// ```
pub fn autocast<R>(enabled: bool, f: impl FnOnce() -> R) -> R {
    let _mode = Autocast::set(enabled);
    f()
}

/// Whether this thread is inside [`autocast`].
pub fn is_autocast_enabled() -> bool {
    ENABLED.get()
}

/// Restores the earlier setting when it is dropped.
pub(crate) struct Autocast(bool);

impl Autocast {
    pub(crate) fn set(enabled: bool) -> Self {
        Self(ENABLED.replace(enabled))
    }

    /// If `op` has to convert its operands, turns autocast off for the rest of it. An op that is only a
    /// step of another does not: that one has chosen its dtypes.
    #[inline]
    pub(crate) fn of(op: &str) -> Option<Self> {
        (ENABLED.get() && Call::op() == op).then(|| Self::set(false))
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        ENABLED.set(self.0);
    }
}

/// An argument that autocast converts.
pub(crate) trait Floats {
    /// Converts floats, and leaves the rest.
    #[track_caller]
    fn floats_as(self, dtype: DType) -> Self;
}

impl Floats for Temp<'_> {
    fn floats_as(self, dtype: DType) -> Self {
        if self.dtype().is_floating_point() { self.to_dtype(dtype) } else { self }
    }
}

impl<T: Floats> Floats for (T, T) {
    fn floats_as(self, dtype: DType) -> Self {
        (self.0.floats_as(dtype), self.1.floats_as(dtype))
    }
}
