//! Reading values back to the host.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use torch_shaders::DType;

use super::element::decode;
use super::{Element, Escape, Temp, Tensor, misuse};
use crate::error::{Result, or_panic};
use crate::execute::Readback;
use crate::gpu::wake_soon;
use crate::memory::Block;
use crate::scope::Call;

impl Tensor {
    /// The elements in row-major order, or the reason that there are none. Blocks.
    ///
    /// # Panics
    /// If `T` cannot hold this dtype without loss; [`Element`] has the table.
    #[track_caller]
    pub fn try_to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let _call = Call::enter("to_vec");
        self.expect_readable::<T>();
        self.copy_out(&*self.0.block()?)?.wait(|bytes| decode(bytes, self.dtype()))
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
    #[track_caller]
    pub fn read<T: Element>(&self) -> Read<T> {
        let _call = Call::enter("read");
        self.expect_readable::<T>();
        let mut read =
            Read { state: State::Pending(self.clone()), dtype: self.dtype(), element: PhantomData };
        read.start(None);
        read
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
            misuse!(
                "a tensor of {} cannot be read as {}; convert it with `to_dtype`",
                self.dtype(),
                type_name::<T>()
            );
        }
    }

    fn copy_out(&self, block: &Block) -> Result<Readback> {
        self.0.device.executor().read(block, self.0.bytes)
    }
}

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
#[must_use = "a read gives its data when it is awaited or asked"]
pub struct Read<T> {
    state: State,
    dtype: DType,
    element: PhantomData<fn() -> T>,
}

enum State {
    /// The tensor's scope is open on another thread.
    Pending(Tensor),
    Started(Result<Readback>),
    Taken,
}

impl<T: Element> Read<T> {
    /// The result, once: `None` before it has arrived, and after it was taken. It never blocks.
    pub fn try_take(&mut self) -> Option<Result<Vec<T>>> {
        self.start(None);
        match std::mem::replace(&mut self.state, State::Taken) {
            State::Started(Ok(copy)) if copy.is_ready().unwrap_or(true) => {
                Some(copy.wait(|bytes| decode(bytes, self.dtype)))
            }
            State::Started(Err(error)) => Some(Err(error)),
            state => {
                self.state = state;
                None
            }
        }
    }

    fn start(&mut self, task: Option<&Waker>) {
        if let State::Pending(tensor) = &self.state
            && let Some(block) = tensor.0.poll(task)
        {
            self.state = State::Started(block.and_then(|block| tensor.copy_out(&block)));
        }
    }
}

impl<T: Element> Future for Read<T> {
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
