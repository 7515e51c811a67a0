//! What users hold: the owned [`Tensor`], the scoped [`Temp`], and the ops on both.

mod assign;
pub mod autograd;
mod buffer;
mod create;
mod display;
mod element;
mod escape;
pub(crate) mod expansion;
pub(crate) mod guard;
mod job;
mod kernel;
mod operand;
mod ops;
mod owned;
mod param;
mod pod;
mod read;
mod temp;
mod texture;

pub use buffer::BufferRange;
pub use create::{
    Steps, arange, eye, full, linspace, ones, rand, randint, randn, scalar, tensor, zeros,
};
pub use element::Element;
pub use escape::Escape;
pub use job::{Job, job};
pub use kernel::{Dispatch, Kernel, Uniform};
pub use operand::{Number, Operand};
pub use ops::{
    Attention, Conv, GridPadding, Index, Indices, Joinable, Pair, Quantization, Quantized,
    Reduction, Window, cat, stack,
};
pub use owned::Tensor;
pub use param::Param;
pub use read::Read;
pub use temp::{Scope, Temp};
pub use texture::{ColorSpace, ImageLayout, TextureOptions};

/// Panics at the user's line over a bug in their program, naming the op that they called.
macro_rules! misuse {
    ($($message:tt)*) => {
        panic!("{}: {}", $crate::scope::Call::op(), format_args!($($message)*))
    };
}
use misuse;
