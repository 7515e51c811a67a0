//! Making values: each way is a method of [`Scope`], and has owned twins that wrap it.

use std::ops::Range;
use std::sync::Arc;

use torch_shaders::{DType, MapOp};

use super::guard::Guard;
use super::operand::Scalar;
use super::{Element, Number, Scope, Temp, Tensor, misuse};
use crate::device::{Device, Stream, current};
use crate::error::{Result, or_panic};
use crate::gpu::UPLOAD_CHUNK;
use crate::memory::{Block, Purpose};
use crate::replay::Sink;
use crate::scope::{Call, Value, with_stack};
use crate::shape::{Int, Shape};
use torch_plan::prims::{self, Constant};

/// What [`arange`] takes: `end`, `start..end` or `(start, end, step)`.
pub trait Steps: sealed::Steps {}

mod sealed {
    pub trait Steps {
        /// Whether its type says that it counts from 0 in ones. Its numbers must not change the plan.
        fn counts(&self) -> bool {
            false
        }

        fn bounds(self) -> [super::Scalar; 3];
    }
}

impl<T: Number> Steps for T {}
impl<T: Number> sealed::Steps for T {
    fn counts(&self) -> bool {
        true
    }

    fn bounds(self) -> [Scalar; 3] {
        [Scalar::Int(0), self.scalar(), Scalar::Int(1)]
    }
}

impl<T: Number> Steps for Range<T> {}
impl<T: Number> sealed::Steps for Range<T> {
    fn bounds(self) -> [Scalar; 3] {
        [self.start.scalar(), self.end.scalar(), Scalar::Int(1)]
    }
}

impl<T: Number> Steps for (T, T, T) {}
impl<T: Number> sealed::Steps for (T, T, T) {
    fn bounds(self) -> [Scalar; 3] {
        [self.0.scalar(), self.1.scalar(), self.2.scalar()]
    }
}

macro_rules! creators {
    ($($(#[$doc:meta])* fn $name:ident($scope:ident $(, $arg:ident: $type:ty)*) $body:block)*) => {
        impl<'s> Scope<'s> {$(
            $(#[$doc])*
            #[track_caller]
            #[must_use]
            pub fn $name(self $(, $arg: $type)*) -> Temp<'s> {
                let (_call, $scope) = (Call::enter(stringify!($name)), self);
                $body
            }
        )*}

        impl Tensor {$(
            $(#[$doc])*
            ///
            /// The result is owned even inside a scope.
            #[track_caller]
            #[must_use]
            pub fn $name($($arg: $type),*) -> Self {
                let guard = Guard::for_op(current());
                guard.finish_op(guard.any_scope().$name($($arg),*))
            }
        )*}

        $(
            $(#[$doc])*
            ///
            /// Inside a scope, a call spelled with `torch::` makes a [`Temp`] instead. A helper, which has
            /// no scope of its own, makes one with `x.scope()` in place of `torch::`.
            #[track_caller]
            #[must_use]
            pub fn $name($($arg: $type),*) -> Tensor {
                Tensor::$name($($arg),*)
            }
        )*
    };
}

creators! {
    /// Zeros, as `F32`.
    fn zeros(scope, shape: impl Into<Shape>) {
        scope.full(shape, 0.0)
    }

    /// Ones, as `F32`.
    fn ones(scope, shape: impl Into<Shape>) {
        scope.full(shape, 1.0)
    }

    /// One number everywhere: `F32` for a float, `I32` for an integer, `Bool` for a `bool`.
    fn full(scope, shape: impl Into<Shape>, value: impl Number) {
        scope.constant(value.scalar(), value.scalar().dtype(), shape.into())
    }

    /// One number, with no dimensions.
    fn scalar(scope, value: impl Number) {
        scope.full([], value)
    }

    /// Standard normal numbers, made on the GPU.
    fn randn(scope, shape: impl Into<Shape>) {
        scope.random(MapOp::Normal, DType::F32, shape.into())
    }

    /// Uniform numbers from 0 up to but not including 1, made on the GPU.
    fn rand(scope, shape: impl Into<Shape>) {
        scope.random(MapOp::Uniform, DType::F32, shape.into())
    }

    /// Integers drawn evenly from `range`, as `I32`, made on the GPU.
    fn randint(scope, range: Range<impl Int>, shape: impl Into<Shape>) {
        let (start, end, shape) = (range.start.get(), range.end.get(), shape.into());
        if start >= end || start < i32::MIN.into() || end - 1 > i32::MAX.into() {
            misuse!("{start}..{end} is empty, or not within i32");
        }
        // With 64 bits, no integer is likelier than another by more than a part in 2³².
        let count = scope.constant(Scalar::Int((end - start) % (1 << 32)), DType::U32, shape);
        let operands = [scope.random_bits(shape), scope.random_bits(shape), count];
        scope.record(prims::Map(MapOp::FractionOf), DType::U32, shape, &operands).to_dtype(DType::I32) + start
    }

    /// The integers from 0 up to but not including `n` in a random order, as `I32`, made on the GPU.
    fn randperm(scope, n: usize) {
        scope.random_bits([n].into()).argsort(0, false)
    }

    /// `steps` evenly spaced numbers from `start` to `end`, both included, as `F32`.
    fn linspace(scope, start: impl Number, end: impl Number, steps: usize) {
        let (start, end, last) = (start.scalar().as_f64(), end.scalar().as_f64(), steps.saturating_sub(1));
        let (at, step) = (scope.iota([steps].into()), (end - start) / last.max(1) as f64);
        // Each half counts from its own end, so that both ends are exact.
        at.lt(steps.div_ceil(2)).where_cond(at * step + start, (at.to_dtype(DType::F32) - last) * step + end)
    }

    /// Evenly spaced numbers before an end: `arange(5)`, `arange(2..7)` or `arange((0.0, 1.0, 0.25))`.
    /// Integers give `I32` and floats `F32`.
    fn arange(scope, steps: impl Steps) {
        let (counts, [start, end, step]) = (sealed::Steps::counts(&steps), steps.bounds());
        let count = ((end.as_f64() - start.as_f64()) / step.as_f64()).ceil();
        if !(count >= 0.0 && count.is_finite()) {
            misuse!("steps of {} do not lead from {} to {}", step.as_f64(), start.as_f64(), end.as_f64());
        }
        let dtype = if end.dtype() == DType::F32 { DType::F32 } else { DType::I32 };
        if counts && dtype == DType::I32 {
            // Any view of this is worked out where it is used.
            return scope.record(prims::Iota, dtype, [count as usize].into(), &[]);
        }
        let number = |value| scope.constant(value, dtype, Shape::default());
        scope.iota([count as usize].into()).to_dtype(dtype) * number(step) + number(start)
    }

    /// The `n` by `n` identity matrix, as `F32`.
    fn eye(scope, n: usize) {
        let positions = scope.iota([n].into());
        positions.unsqueeze(1).eq(positions).to_dtype(DType::F32)
    }
}

impl<'s> Scope<'s> {
    /// Uploads `data`, in row-major order. [`Element`] says which dtype it becomes.
    #[track_caller]
    #[must_use]
    pub fn tensor<T: Element>(self, data: &[T], shape: impl Into<Shape>) -> Temp<'s> {
        let (_call, shape, bytes) =
            (Call::enter("tensor"), shape.into(), bytemuck::cast_slice(data));
        check_length::<T>(bytes, shape);
        // A single number rides in a kernel's arguments, which is cheaper than an upload.
        if data.len() == 1
            && T::DTYPE != DType::F16
            && let Ok(word) = T::word(bytes)
        {
            return self.record(prims::Constant::of(word), T::DTYPE, shape, &[]);
        }
        let device = self.device();
        Temp::new(with_stack(|stack| {
            stack.upload(self.id, T::DTYPE, shape, || upload::<T>(&device, bytes))
        }))
    }

    /// Each element's position in row-major order, as `U32`.
    pub(crate) fn iota(self, shape: Shape) -> Temp<'s> {
        self.record(prims::Iota, DType::U32, shape, &[])
    }

    /// Integers drawn evenly from all of `U32`.
    pub(crate) fn random_bits(self, shape: Shape) -> Temp<'s> {
        self.random(MapOp::RandomBits, DType::U32, shape)
    }

    fn random(self, op: MapOp, dtype: DType, shape: Shape) -> Temp<'s> {
        let key = match with_stack(|stack| stack.sink.clone()) {
            Sink::Capture(runs) => runs
                .borrow_mut()
                .draws
                .draw()
                .map(|bits| Constant { bits, supply: prims::Supply::Seed }),
            Sink::DryRun(_) => [Constant::ZERO; 2],
            _ => {
                let key = match Stream::chosen() {
                    Some(stream) => stream.next_key(),
                    None => self.device().random_stream().next_key(),
                };
                [key as u32, (key >> 32) as u32].map(Constant::of)
            }
        };
        let [low, high] = key.map(|word| self.record(word, DType::U32, shape, &[]));
        self.record(prims::Map(op), dtype, shape, &[self.iota(shape), low, high])
    }
}

impl Tensor {
    /// Uploads `data`, in row-major order. [`Element`] says which dtype it becomes.
    /// The result is owned even inside a scope.
    #[track_caller]
    #[must_use]
    pub fn from_slice<T: Element>(data: &[T], shape: impl Into<Shape>) -> Self {
        let _call = Call::enter("tensor");
        or_panic(Self::from_le_bytes::<T>(bytemuck::cast_slice(data), shape))
    }

    /// Uploads elements of type `T` from little-endian bytes at any alignment, as files hold them.
    /// They are converted and sent a chunk at a time, so `bytes` may be a mapping of a huge file.
    ///
    /// # Panics
    /// If `bytes` does not have the length that `shape` needs.
    #[track_caller]
    pub fn from_le_bytes<T: Element>(bytes: &[u8], shape: impl Into<Shape>) -> Result<Self> {
        let (_call, shape) = (Call::enter("from_le_bytes"), shape.into());
        check_length::<T>(bytes, shape);
        let device = Device::current()?;
        let block = upload::<T>(&device, bytes)?;
        Ok(Self::of(Value::ready(device, shape, T::DTYPE, Ok(block))))
    }

    /// Like [`from_le_bytes`](Self::from_le_bytes), for the loaders of files: `read` gives each range of the bytes.
    #[doc(hidden)]
    #[track_caller]
    pub fn from_le_chunks<T: Element, B: AsRef<[u8]>>(
        shape: &[usize],
        mut read: impl FnMut(Range<usize>) -> Result<B>,
    ) -> Result<Self> {
        let (_call, shape) = (Call::enter("from_le_bytes"), Shape::from(shape));
        let (device, numel) = (Device::current()?, shape.numel());
        let block = allocate::<T>(&device, numel)?;
        let chunk = UPLOAD_CHUNK / size_of::<T>().max(4);
        for first in (0..numel).step_by(chunk) {
            let bytes = read(first * size_of::<T>()..numel.min(first + chunk) * size_of::<T>())?;
            write::<T>(&block, (first * T::DTYPE.size()) as u64, bytes.as_ref())?;
        }
        Ok(Self::of(Value::ready(device, shape, T::DTYPE, Ok(Arc::new(block)))))
    }
}

/// Uploads `data`, in row-major order. [`Element`] says which dtype it becomes.
///
/// Inside a scope, a call spelled with `torch::` makes a [`Temp`] instead.
#[track_caller]
#[must_use]
pub fn tensor<T: Element>(data: &[T], shape: impl Into<Shape>) -> Tensor {
    Tensor::from_slice(data, shape)
}

#[track_caller]
fn check_length<T>(bytes: &[u8], shape: Shape) {
    if shape.numel().checked_mul(size_of::<T>()) != Some(bytes.len()) {
        let given = bytes.len() as f64 / size_of::<T>() as f64;
        misuse!("the shape {shape} has {} elements, but {given} were given", shape.numel());
    }
}

fn upload<T: Element>(device: &Device, bytes: &[u8]) -> Result<Arc<Block>> {
    let block = allocate::<T>(device, bytes.len() / size_of::<T>())?;
    write::<T>(&block, 0, bytes)?;
    Ok(Arc::new(block))
}

fn allocate<T: Element>(device: &Device, numel: usize) -> Result<Block> {
    let executor = device.executor();
    executor.check_size(numel, T::DTYPE.size())?;
    executor.allocate((numel * T::DTYPE.size()) as u64, Purpose::Tensor)
}

/// Converts elements, and puts them `start` bytes into a block.
fn write<T: Element>(block: &Block, start: u64, bytes: &[u8]) -> Result<()> {
    if T::VERBATIM {
        let (words, tail) = bytes.split_at(bytes.len() - bytes.len() % 4);
        block.write(start, words)?;
        if let [low, high] = *tail {
            block.write(start + words.len() as u64, &[low, high, 0, 0])?;
        }
    } else {
        for (at, chunk) in
            (start..).step_by(UPLOAD_CHUNK).zip(bytes.chunks(UPLOAD_CHUNK / 4 * size_of::<T>()))
        {
            let words: Vec<u32> =
                chunk.chunks_exact(size_of::<T>()).map(T::word).collect::<Result<_>>()?;
            block.write(at, bytemuck::cast_slice(&words))?;
        }
    }
    Ok(())
}
