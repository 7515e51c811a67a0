//! What users hold: the owned [`Tensor`], the scoped [`Temp`] and the shared [`Param`].

mod assign;
pub(crate) mod contract;
pub(crate) mod create;
mod display;
pub(crate) mod element;
mod escape;
pub(crate) mod expansion;
mod generator;
pub(crate) mod guard;
mod job;
pub(crate) mod operand;
mod owned;
pub(crate) mod param;
mod pod;
mod read;
pub(crate) mod redo;
mod setting;
mod temp;
mod tripwire;
mod watch;

pub use create::{
    Steps, arange, eye, full, linspace, ones, rand, randint, randn, randperm, scalar, tensor, zeros,
};
pub use element::Element;
pub use escape::Escape;
pub use generator::Generator;
pub use job::{Job, job};
pub use operand::{Number, Operand};
pub use owned::Tensor;
pub use param::Param;
pub use read::Read;
pub use setting::Setting;
pub use temp::{Scope, Temp};

/// Panics at the user's line over a bug in their program, naming the op that they called.
macro_rules! misuse {
    ($($message:tt)*) => {
        panic!("{}: {}", $crate::scope::Call::op(), format_args!($($message)*))
    };
}
pub(crate) use misuse;
