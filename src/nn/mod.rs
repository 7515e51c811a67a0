//! Layers, with PyTorch's parameter names, shapes and initial values.
//!
//! A layer is made on the default device. Its `forward` takes and gives `Temp`s, so it runs in its
//! caller's scope.

mod attention;
mod conv;
mod encoding;
mod linear;
pub(crate) mod module;
mod norm;
mod quantized;
mod recurrent;
mod rnn;
mod sequential;
mod stateless;
mod zero_grad;

pub use attention::MultiheadAttention;
pub use conv::{Conv1d, Conv2d, Conv3d, ConvTranspose2d};
pub use encoding::{Frequencies, HashGrid, HashGridOptions, LatentGrid, SphericalHarmonics};
pub use linear::{Embedding, Linear};
pub use module::{Forward, LayerName, Mode, Module, Setting};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use quantized::{QuantizedEmbedding, QuantizedLinear};
pub use recurrent::{GruCell, LstmCell};
pub use rnn::{Gru, Lstm, Rnn};
pub use sequential::Sequential;
pub use stateless::{Dropout, Func};
/// Makes a struct or enum a [`Module`](trait@Module) whose parameters are its fields', under the
/// fields' names.
///
/// Numbers, text and the like are passed over. Mark any other field that is no module
/// `#[module(skip)]`, and rename one with `#[module(name = "…")]`. If the library is not reached as
/// `torch`, put `#[module(crate = PATH)]` on the type.
///
/// ```
/// use torch::prelude::*;
///
/// #[derive(Module)]
/// struct Policy {
///     layers: Vec<nn::Linear>,
///     #[module(name = "log_std")]
///     spread: Param,
///     actions: usize,
/// }
///
/// let policy = Policy { layers: vec![nn::Linear::new(8, 2)], spread: Param::new(torch::zeros([2])), actions: 2 };
/// let names: Vec<_> = policy.named_parameters().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["layers.0.weight", "layers.0.bias", "log_std"]);
/// ```
pub use torch_macros::Module;
pub use zero_grad::ZeroGrad;

use crate::{Param, Shape, Temp, escape, scope};

/// A parameter drawn evenly from `-bound` to `bound`.
#[track_caller]
fn uniform(shape: impl Into<Shape>, bound: f64) -> Param {
    Param::new(scope!(crate = crate, { escape!(crate::rand(shape) * (2.0 * bound) - bound) }))
}

/// PyTorch's default for a layer each of whose outputs has `fan_in` inputs.
#[track_caller]
fn scaled_for(shape: impl Into<Shape>, fan_in: usize) -> Param {
    uniform(shape, (fan_in.max(1) as f64).powf(-0.5))
}

/// Cuts `dim` into `N` equal pieces: [`Temp::chunk`], without its `Vec`.
#[track_caller]
fn pieces<const N: usize>(x: Temp<'_>, dim: i32) -> [Temp<'_>; N] {
    let (size, mut pieces) = (x.size(dim) / N, [x; N]);
    for (at, piece) in pieces.iter_mut().enumerate() {
        *piece = x.narrow(dim, at * size, size);
    }
    pieces
}

/// `x · weightᵀ + bias`.
#[track_caller]
fn affine<'s>(
    x: Temp<'s>,
    weight: impl crate::Operand<'s>,
    bias: Option<impl crate::Operand<'s>>,
) -> Temp<'s> {
    match bias {
        Some(bias) => biased(x.linear(weight), x.scope().lift(bias)),
        None => x.linear(weight),
    }
}

/// Under autocast, an `F32` bias does not widen a result in halves.
#[track_caller]
fn biased<'s>(y: Temp<'s>, bias: Temp<'s>) -> Temp<'s> {
    if crate::is_autocast_enabled() { (y + bias).to_dtype(y.dtype()) } else { y + bias }
}
