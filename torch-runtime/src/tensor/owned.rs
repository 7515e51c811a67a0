//! The owned tensor.

use std::fmt;
use std::sync::Arc;

use torch_shaders::DType;

use super::Temp;
use super::tripwire::Tripwire;
use crate::device::Device;
use crate::scope::Value;
use crate::shape::{Int, Shape};

/// An owned value on the GPU, freed when its last clone is dropped.
///
/// Clones share their data until one of them is [assigned to](Tensor::assign). Every op of
/// [`Temp`] works here too, as a scope of one op; inside a scope, that joins the recording.
///
/// ```
/// let mut a = torch::tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]);
/// let before = a.clone();
/// a.assign(a.matmul(&a) + 1.0);
/// assert_eq!(a.to_vec::<f32>(), [8.0, 11.0, 16.0, 23.0]);
/// assert_eq!(before.sum().item::<f32>(), 10.0);
/// ```
pub struct Tensor(pub(crate) Arc<Value>, pub(crate) Tripwire);

impl Tensor {
    pub(crate) fn of(value: Arc<Value>) -> Self {
        Self(value, Tripwire::default())
    }

    /// The sizes of its dimensions.
    pub fn shape(&self) -> Shape {
        self.0.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The device that it is on.
    pub fn device(&self) -> Device {
        self.0.device.clone()
    }

    /// Gives up this handle now. The memory is freed if no clone is left.
    pub fn delete(self) {}
}

macro_rules! size_queries {
    ($($target:ty: $receiver:ty;)*) => {$(
        impl $target {
            /// The number of dimensions.
            pub fn dim(self: $receiver) -> usize {
                self.shape().len()
            }

            /// The number of elements.
            pub fn numel(self: $receiver) -> usize {
                self.shape().numel()
            }

            /// The size of one dimension.
            #[track_caller]
            pub fn size(self: $receiver, dim: impl Int) -> usize {
                let (_call, shape) = (crate::scope::Call::enter("size"), self.shape());
                shape[crate::ops::axis(dim, shape)]
            }
        }
    )*};
}

size_queries! {
    Tensor: &Self;
    Temp<'_>: Self;
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Tensor");
        fields.field("shape", &self.shape()).field("dtype", &self.dtype());
        match self.0.outcome() {
            None => fields.field("pending", &true).finish(),
            Some(Err(error)) => fields.field("failed", &error).finish(),
            Some(Ok(_)) => fields.finish(),
        }
    }
}
