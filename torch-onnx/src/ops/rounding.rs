//! Ops that no file has. They round activations as ONNX Runtime's kernels do, and `file/dynamic.rs` puts them in.

use super::quantize::{centred, dynamic_range};
use super::{Call, Lowered, Op, microsoft, one, op, recurrent};
use crate::values::{Reduction, Value};

/// Rounds each block of a row to signed bytes that have a scale of their own, and gives the floats that those stand for.
pub(crate) const ROUND_BLOCKS: &str = "torch_onnx.RoundBlocks";
/// A `DynamicQuantizeLSTM` that rounds its input, and its state at each step.
pub(crate) const ROUNDING_LSTM: &str = "torch_onnx.RoundingLSTM";

pub(super) const OPS: &[Op] = &[
    op(ROUND_BLOCKS, 1..=1, "block_size", round_blocks),
    op(ROUNDING_LSTM, 3..=12, recurrent::LSTM, microsoft::quantized_lstm),
];

/// The floats that the bytes of a `DynamicQuantizeLinear` stand for.
pub(super) fn through_bytes(x: Value<'_>) -> Value<'_> {
    let [codes, scale, zero] = dynamic_range(x);
    (centred(codes, Some(zero)) * scale).cast(x.ty())
}

fn round_blocks<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, block) = (call.input(0).floats(), call.count("block_size")?);
    let axis = x.axis(-1)?;
    let count = x.size(axis).div_ceil(block);
    let padded = x.wide().pad(&[[0, (count * block - x.size(axis)) as i64]], 0);
    let blocks = padded.unflatten(axis, &[count, block]);
    let largest = blocks.abs().reduce(Reduction::Max, &[axis + 1]);
    let codes = (blocks * largest.eq(0).choose(largest, largest.like(127) / largest)).round();
    let rounded = (codes * (largest / 127)).reshape(&padded.shape());
    one(rounded.narrow(axis, 0, x.size(axis)).cast(x.ty()))
}
