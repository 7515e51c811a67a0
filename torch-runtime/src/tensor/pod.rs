//! Slices of the program's own structs, in and out, bit for bit.

use std::any::type_name;

use bytemuck::Pod;
use torch_shaders::DType;

use super::{Read, Tensor, misuse};
use crate::error::{Result, or_panic};
use crate::scope::Call;

impl Tensor {
    /// Uploads structs as they lie in memory, one to a row, and takes their bytes as `dtype`:
    /// 100 structs of six `f32`s give the shape `[100, 6]`. The result is owned even inside a scope.
    ///
    /// # Panics
    /// If `dtype` is `Bool`, or a struct is not a whole number of its elements.
    #[track_caller]
    #[must_use]
    pub fn from_pod<T: Pod>(data: &[T], dtype: DType) -> Self {
        let (_call, size) = (Call::enter("from_pod"), size_of::<T>());
        if size == 0 || !size.is_multiple_of(dtype.size()) {
            misuse!("{}, of {size} bytes, is not a row of {dtype}", type_name::<T>());
        }
        let (bytes, shape) = (bytemuck::cast_slice(data), [data.len(), size / dtype.size()]);
        or_panic(match dtype {
            DType::F32 => Self::from_le_bytes::<f32>(bytes, shape),
            DType::F16 => Self::from_le_bytes::<half::f16>(bytes, shape),
            DType::I32 => Self::from_le_bytes::<i32>(bytes, shape),
            DType::U32 => Self::from_le_bytes::<u32>(bytes, shape),
            _ => misuse!("not all bytes are {dtype}; upload them as U32 and compare"),
        })
    }

    /// The tensor's bytes as structs. Blocks, and panics where
    /// [`try_to_pod_vec`](Self::try_to_pod_vec) fails.
    #[track_caller]
    pub fn to_pod_vec<T: Pod>(&self) -> Vec<T> {
        or_panic(self.try_to_pod_vec())
    }

    /// The tensor's bytes as structs, or the reason that there are none. Blocks.
    ///
    /// # Panics
    /// Unless a struct is the size of the last few dimensions, or a whole number of structs make a
    /// row. So `[n, 3]` is never misread as structs of four.
    #[track_caller]
    pub fn try_to_pod_vec<T: Pod>(&self) -> Result<Vec<T>> {
        let _call = Call::enter("to_pod_vec");
        self.expect_rows_of::<T>();
        self.read_now(|bytes, _| Ok(bytemuck::pod_collect_to_vec(bytes)))
    }

    /// As [`read`](Self::read), for structs as in [`try_to_pod_vec`](Self::try_to_pod_vec). It never blocks.
    #[track_caller]
    pub fn read_pod<T: Pod>(&self) -> Read<T> {
        let _call = Call::enter("read_pod");
        self.expect_rows_of::<T>();
        self.read_later(|bytes, _| Ok(bytemuck::pod_collect_to_vec(bytes)))
    }

    #[track_caller]
    fn expect_rows_of<T>(&self) {
        let (shape, dtype, size) = (self.shape(), self.dtype(), size_of::<T>());
        let from =
            |dim: usize| shape[dim..].iter().fold(dtype.size(), |n, &len| n.saturating_mul(len));
        let row = from(shape.len().saturating_sub(1));
        if size == 0 || !(row.is_multiple_of(size) || (0..shape.len()).any(|dim| from(dim) == size))
        {
            misuse!(
                "{dtype} of the shape {shape} has rows of {row} bytes, and {} has {size}",
                type_name::<T>()
            );
        }
    }
}
