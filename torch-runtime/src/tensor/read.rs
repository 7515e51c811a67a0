//! Reading values back to the host.

use std::any::type_name;
use std::fmt;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use torch_shaders::DType;

use super::element::decode;
use super::{Element, Escape, Temp, Tensor, misuse};
use crate::error::{Result, or_panic};
use crate::execute::Readback;
use crate::gpu::wake_soon;
use crate::scope::Call;

impl Tensor {
    /// The elements in row-major order, or the reason that there are none. Blocks.
    ///
    /// # Panics
    /// If `T` is not read from this dtype; [`Element`] has the table.
    #[track_caller]
    pub fn try_to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let _call = Call::enter("to_vec");
        self.expect_readable::<T>();
        self.read_now(decode)
    }

    /// The only element, or the reason that there is none. Blocks.
    #[track_caller]
    pub fn try_item<T: Element>(&self) -> Result<T> {
        let _call = Call::enter("item");
        if self.numel() != 1 {
            misuse!("a tensor of the shape {} is not one number", self.shape());
        }
        Ok(self.try_to_vec()?[0])
    }

    /// Starts to read the elements, and never blocks. Await the result, or ask it once a frame with
    /// [`Read::try_take`]. It gives the contents as they are now, whatever happens to the tensor.
    ///
    /// Inside [`Device::record`](crate::Device::record), the copy rides in the engine's encoder.
    #[track_caller]
    pub fn read<T: Element>(&self) -> Read<T> {
        let _call = Call::enter("read");
        self.expect_readable::<T>();
        self.read_later(decode)
    }

    /// The elements in row-major order. Blocks, and panics where [`try_to_vec`](Self::try_to_vec) fails.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        or_panic(self.try_to_vec())
    }

    /// The only element. Blocks, and panics where [`try_item`](Self::try_item) fails.
    #[track_caller]
    pub fn item<T: Element>(&self) -> T {
        or_panic(self.try_item())
    }

    #[track_caller]
    fn expect_readable<T: Element>(&self) {
        if !T::READS.contains(&self.dtype()) {
            let advice = match T::READS.first() {
                Some(dtype) => format!("convert it with `to_dtype(DType::{dtype:?})`"),
                None => "read it as f32, and convert that".to_owned(),
            };
            misuse!(
                "a tensor of {} cannot be read as {}; {advice}",
                self.dtype(),
                type_name::<T>()
            );
        }
    }

    pub(crate) fn read_now<T>(&self, convert: Convert<T>) -> Result<Vec<T>> {
        self.0.device.executor().gpu.tally.blocking_reads.fetch_add(1, Relaxed);
        let value = self.copyable()?.0;
        value.expect_read();
        let block = value.block()?;
        let copy = value.take_copy().map_or_else(
            || {
                let executor = value.device.executor();
                let _on_the_queue = executor.gpu.set_recording(false);
                executor.read(&block, value.bytes)
            },
            Ok,
        );
        copy?.wait(|bytes| convert(bytes, self.dtype()))?
    }

    pub(crate) fn read_later<T>(&self, convert: Convert<T>) -> Read<T> {
        let state = self.copyable().inspect(|tensor| tensor.0.expect_read());
        let state = state.map_or_else(|error| State::Started(Err(error)), State::Pending);
        let mut read = Read { state, dtype: self.dtype(), convert };
        read.start(None);
        read
    }

    /// This tensor, or a copy if it lies in a buffer that only kernels can read.
    fn copyable(&self) -> Result<Self> {
        match self.0.outcome() {
            Some(Ok(block)) if !block.is_copyable() => self.duplicate(),
            _ => Ok(self.clone()),
        }
    }
}

/// Turns stored elements into what the caller asked for.
type Convert<T> = fn(&[u8], DType) -> Result<Vec<T>>;

macro_rules! reads_of_temp {
    ($($name:ident -> $result:ty;)*) => {
        /// Each of these runs what the scope has recorded so far for this value and for its escapes.
        /// Every `Temp` is still usable afterwards.
        impl Temp<'_> {$(
            #[doc = concat!("As [`Tensor::", stringify!($name), "`], running the scope up to here.")]
            #[track_caller]
            pub fn $name<T: Element>(self) -> $result {
                self.escape().$name()
            }
        )*}
    };
}

reads_of_temp! {
    to_vec -> Vec<T>;
    try_to_vec -> Result<Vec<T>>;
    item -> T;
    try_item -> Result<T>;
    read -> Read<T>;
}

/// A read on its way, from [`Tensor::read`]: a future that works under any executor.
///
/// ```
/// let mut read = torch::arange(3).read::<i32>();
/// let values = loop {
///     // Once a frame:
///     if let Some(values) = read.try_take() {
///         break values?;
///     }
/// };
/// assert_eq!(values, [0, 1, 2]);
/// # Ok::<(), torch::Error>(())
/// ```
#[must_use = "a read gives its data when it is awaited or asked"]
pub struct Read<T> {
    state: State,
    dtype: DType,
    convert: Convert<T>,
}

enum State {
    /// The tensor's scope is open on another thread, or its work has not reached the queue.
    Pending(Tensor),
    Started(Result<Readback>),
    Taken,
}

impl<T> Read<T> {
    /// The result, once: `None` before it has arrived, and after it was taken. It never blocks.
    pub fn try_take(&mut self) -> Option<Result<Vec<T>>> {
        self.start(None);
        match std::mem::replace(&mut self.state, State::Taken) {
            State::Started(Ok(copy)) if copy.is_ready().unwrap_or(true) => {
                Some(copy.wait(|bytes| (self.convert)(bytes, self.dtype)).and_then(|read| read))
            }
            State::Started(Err(error)) => Some(Err(error)),
            state => {
                self.state = state;
                None
            }
        }
    }

    fn start(&mut self, task: Option<&Waker>) {
        let State::Pending(Tensor(value, _)) = &self.state else { return };
        let executor = value.device.executor();
        self.state = State::Started(match value.poll(task) {
            None => return,
            Some(Ok(block)) if executor.is_awaited(&block) => {
                return task.into_iter().for_each(|task| wake_soon(task.clone()));
            }
            Some(block) => block.and_then(|block| {
                value.take_copy().map_or_else(|| executor.read(&block, value.bytes), Ok)
            }),
        });
    }
}

impl<T> Future for Read<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        assert!(!matches!(self.state, State::Taken), "this read has already given its result");
        self.start(Some(cx.waker()));
        let result = self.try_take();
        if matches!(self.state, State::Started(_)) {
            wake_soon(cx.waker().clone());
        }
        result.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> fmt::Debug for Read<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Read").field("dtype", &self.dtype).finish_non_exhaustive()
    }
}
