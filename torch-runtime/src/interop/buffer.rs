//! Tensors to and from the engine's buffers, with no copy through the CPU.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;

use torch_shaders::{DType, MapOp};
use wgpu::{BufferUsages, COPY_BUFFER_ALIGNMENT};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::execute::refuse_in_a_capture;
use crate::gpu::Gpu;
use crate::memory::{Block, Purpose};
use crate::scope::{Call, Value, rehearsal, with_stack};
use crate::shape::Shape;
use crate::tensor::guard::Guard;
use crate::tensor::{Escape, Temp, Tensor};
use torch_plan::prims;

impl Tensor {
    /// A view of the engine's buffer, `offset` bytes in, on the default device. Each scope that uses it
    /// sees what the buffer holds when that scope runs, so wrap a buffer once and keep the tensor.
    ///
    /// The buffer is only read: [`assign`](Self::assign) moves the tensor to memory of its own, and
    /// [`copy_to_buffer`](Self::copy_to_buffer) writes back. A `Bool` is a `u32` that is 0 or 1.
    ///
    /// Kernels read it where it lies if it has the usage `STORAGE`, `offset` is a multiple of the
    /// device's `min_storage_buffer_offset_alignment`, and the buffer goes on to the next multiple of
    /// 16 bytes. Otherwise it needs `COPY_SRC`, and each scope first copies it on the GPU.
    #[track_caller]
    pub fn from_buffer(
        buffer: &wgpu::Buffer,
        offset: u64,
        shape: impl Into<Shape>,
        dtype: DType,
    ) -> Result<Self> {
        let (_call, shape, device) = (Call::enter("from_buffer"), shape.into(), Device::current()?);
        let executor = device.executor();
        executor.check_size(shape.numel(), dtype.size())?;
        let bytes = ((shape.numel() * dtype.size()) as u64).next_multiple_of(COPY_BUFFER_ALIGNMENT);
        check_range(&executor.gpu, buffer, offset, bytes)?;
        let block = match bytes {
            0 => executor.allocate(0, Purpose::Tensor)?,
            _ => Block::imported(&executor.memory, buffer, offset..offset + bytes),
        };
        if !block.is_bindable() && !block.is_copyable() {
            let alignment = executor.gpu.limits.min_storage_buffer_offset_alignment;
            return refuse(format_args!(
                "it needs the usage COPY_SRC; or else STORAGE, an offset that is a multiple of \
                 {alignment}, and {} bytes from there on",
                block.bytes()
            ));
        }
        Ok(Self::of(Value::ready(device, shape, dtype, Ok(Arc::new(block)))))
    }

    /// Hands out the memory that holds the elements, in row-major order, for the engine to read as a
    /// storage, vertex, index or indirect buffer.
    ///
    /// The contents stay as they are now for as long as the range is kept: a write to the tensor
    /// copies first. So export in each frame, and drop the range once the commands that use it are
    /// submitted. One that is taken inside [`Device::record`] may be dropped as soon as they are
    /// encoded.
    ///
    /// It runs this thread's scope up to here, and does not wait for the GPU.
    #[track_caller]
    pub fn export(&self) -> Result<BufferRange> {
        let _call = Call::enter("export");
        let (mut block, executor) = (self.own_block()?, self.0.device.executor());
        // The engine's own commands are real in a dry run too, so they get zeros.
        if block.is_stand_in() && rehearsal().is_some() {
            block = Arc::new(executor.allocate(self.0.bytes, Purpose::Tensor)?);
            executor.record(&[], &[&block], |encoder| {
                encoder.clear_buffer(block.buffer(), block.offset(), Some(block.bytes()));
            })?;
        }
        executor.admit_export(&block)?;
        Ok(BufferRange { block, size: self.0.bytes })
    }

    /// Copies the elements into the engine's buffer, `offset` bytes in, on the GPU and in order with
    /// this thread's other work. The buffer needs the usage `COPY_DST`, or else what [`Temp::copy_to_buffer`] needs.
    #[track_caller]
    pub fn copy_to_buffer(&self, buffer: &wgpu::Buffer, offset: u64) -> Result<()> {
        let (_call, bytes) = (Call::enter("copy_to_buffer"), self.0.bytes);
        let executor = self.0.device.executor();
        check_range(&executor.gpu, buffer, offset, bytes)?;
        if !buffer.usage().contains(BufferUsages::COPY_DST) {
            let guard = Guard::for_op(self.device());
            let outcome = guard.scope().lift(self).copy_to_buffer(buffer, offset);
            return outcome.and(guard.finish(()));
        }
        let block = self.own_block()?;
        if block.buffer() == buffer {
            return refuse(format_args!("it is the one that holds the tensor"));
        }
        if rehearsal().is_some() {
            return Ok(());
        }
        executor.record(&[&block], &[], |encoder| {
            encoder.copy_buffer_to_buffer(block.buffer(), block.offset(), buffer, offset, bytes);
        })
    }

    /// Its data in the pool's memory, which has every usage: a copy, if it lies in the engine's.
    pub(crate) fn own_block(&self) -> Result<Arc<Block>> {
        let block = self.0.block()?;
        if block.imported_bytes().is_some() { self.duplicate()?.0.block() } else { Ok(block) }
    }

    /// The same elements, copied by a kernel.
    pub(crate) fn duplicate(&self) -> Result<Self> {
        let guard = Guard::for_op(self.device());
        let (scope, copy) = (guard.scope(), prims::Map(MapOp::Cast));
        let copy = scope.record(copy, self.dtype(), self.shape(), &[scope.lift(self)]);
        guard.finish(copy.escape())
    }
}

impl Temp<'_> {
    /// As [`Tensor::copy_to_buffer`], running the scope up to here.
    ///
    /// The kernel that computes the elements writes them straight into the buffer, even where it reads the old ones through
    /// [`Tensor::from_buffer`]. For that the buffer needs the usage `STORAGE`, `offset` must be a multiple of the device's
    /// `min_storage_buffer_offset_alignment`, and the size one of 16 bytes. Otherwise they are copied, which needs `COPY_DST`.
    #[track_caller]
    pub fn copy_to_buffer(self, buffer: &wgpu::Buffer, offset: u64) -> Result<()> {
        let (_call, device) = (Call::enter("copy_to_buffer"), self.device());
        let (executor, bytes) = (device.executor(), (self.numel() * self.dtype().size()) as u64);
        check_range(&executor.gpu, buffer, offset, bytes)?;
        refuse_in_a_capture()?;
        let target = || Block::imported(&executor.memory, buffer, offset..offset + bytes);
        if bytes == 0 || !target().is_bindable() || target().bytes() != bytes {
            if buffer.usage().contains(BufferUsages::COPY_DST) {
                return self.detach().escape().copy_to_buffer(buffer, offset);
            }
            let alignment = executor.gpu.limits.min_storage_buffer_offset_alignment;
            return refuse(format_args!(
                "it needs the usage COPY_DST; or else STORAGE, an offset that is a multiple of {alignment}, and a size that is one of 16"
            ));
        }
        let values = self.detach().handle;
        let block = with_stack(|stack| stack.write_to_engine(values, target()))?;
        if rehearsal().is_some() || (block.buffer(), block.offset()) == (buffer, offset) {
            return Ok(());
        }
        executor.copy_to_engine(block, target())
    }
}

fn refuse<T>(reason: fmt::Arguments) -> Result<T> {
    Err(Error::Buffer { reason: reason.to_string() })
}

fn check_range(gpu: &Gpu, buffer: &wgpu::Buffer, offset: u64, bytes: u64) -> Result<()> {
    gpu.check()?;
    if !(offset | bytes).is_multiple_of(COPY_BUFFER_ALIGNMENT) {
        return refuse(format_args!(
            "the offset, {offset}, and the size, {bytes}, must be multiples of 4 bytes"
        ));
    }
    if offset.checked_add(bytes).is_none_or(|end| end > buffer.size()) {
        let size = buffer.size();
        return refuse(format_args!(
            "it has {size} bytes, and {bytes} are needed from {offset} on"
        ));
    }
    Ok(())
}

/// A tensor's memory, from [`Tensor::export`]. Nothing changes or reuses it while this is kept.
///
/// Small tensors share buffers, so always use the offset, and bind the range as read-only.
#[derive(Clone)]
pub struct BufferRange {
    block: Arc<Block>,
    size: u64,
}

impl BufferRange {
    /// The buffer that it lies in.
    pub fn buffer(&self) -> &wgpu::Buffer {
        self.block.buffer()
    }

    /// Where it starts: a multiple of 256 bytes.
    pub fn offset(&self) -> u64 {
        self.block.offset()
    }

    /// The exact size of the elements, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The range, for `set_vertex_buffer` and `set_index_buffer`. wgpu takes only whole words and no
    /// empty range, so an odd number of `F16`s, or no elements, come with padding.
    pub fn slice(&self) -> wgpu::BufferSlice<'_> {
        self.buffer().slice(self.offset()..self.offset() + self.padded_size())
    }

    /// The range, for a bind group. It is padded as [`slice`](Self::slice) is.
    pub fn binding(&self) -> wgpu::BindingResource<'_> {
        wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: self.buffer(),
            offset: self.offset(),
            size: NonZeroU64::new(self.padded_size()),
        })
    }

    fn padded_size(&self) -> u64 {
        self.size.max(1).next_multiple_of(COPY_BUFFER_ALIGNMENT)
    }
}

impl fmt::Debug for BufferRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("BufferRange");
        fields.field("offset", &self.offset()).field("size", &self.size).finish_non_exhaustive()
    }
}
