//! ONNX Runtime's own ops, as its optimiser, its quantiser and its model builder write them. Most are a few of
//! ONNX's ops in one node, and are lowered through those.

mod attention;
mod fused;
mod norm;
mod quantized;

pub(super) use attention::OPS as ATTENTION;
pub(super) use fused::OPS as FUSED;
pub(super) use norm::OPS as NORMS;
pub(super) use quantized::{OPS as QUANTIZED, quantized_lstm};

use crate::values::Value;

/// `x`, plus `bias` if there is one.
fn plus<'b>(x: Value<'b>, bias: Option<Value<'b>>) -> Value<'b> {
    bias.map_or(x, |bias| x + bias.cast(x.ty()))
}

/// An image with its channels second, from one that has them last if `are_last`.
fn channels_first(x: Value<'_>, are_last: bool) -> Value<'_> {
    if are_last { x.move_axis(x.rank().saturating_sub(1), 1) } else { x }
}

/// The inverse of [`channels_first`].
fn channels_back(y: Value<'_>, are_last: bool) -> Value<'_> {
    if are_last { y.move_axis(1, y.rank()) } else { y }
}
