//! Attention and rotary embedding as ops. Attention is spelt out here, and its pattern then fuses it.

use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::{Bool, I64};
use crate::error::ensure;
use crate::values::Value;

const ATTENTION: &str = "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode \
                         right_window_size scale softcap softmax_precision";

pub(super) const OPS: &[Op] = &[
    op("Attention", 3..=7, ATTENTION, attention),
    op("RotaryEmbedding", 3..=4, "interleaved num_heads rotary_embedding_dim", rotary_embedding),
];

/// `[batch, heads, positions, size]`, from that or from `[batch, positions, heads * size]`.
pub(super) fn in_heads<'b>(call: &Call, x: Value<'b>, attribute: &str) -> Result<Value<'b>, Stop> {
    if x.rank() == 4 {
        return Ok(x);
    }
    let ([_, _, width], heads) = (x.sizes()?, call.count(attribute)?);
    Ok(x.unflatten(2, &[heads, width / heads]).move_axis(2, 1))
}

/// The inverse of [`in_heads`], for a result that has the layout of `input`.
pub(super) fn laid_out_as<'b>(input: Value, y: Value<'b>) -> Value<'b> {
    if input.rank() == 4 {
        y
    } else {
        y.move_axis(1, 2).reshape(&[y.size(0), y.size(2), y.size(1) * y.size(3)])
    }
}

/// What is added to `scores`, if anything. `cached` keys come before the first query.
fn bias<'b>(call: &Call<'b>, scores: Value<'b>, cached: usize) -> Option<Value<'b>> {
    let (hidden, keys) = (scores.like(f64::NEG_INFINITY), scores.positions(3));
    let lengths = call.optional(6).map(|lengths| lengths.along(0, 4));
    let first =
        lengths.map_or(call.builder.full(I64, &[], cached), |lengths| lengths - scores.size(2));
    let ahead = keys - (scores.positions(2) + first);
    let window = |name| Some(call.int(name, -1)).filter(|&size| size >= 0);
    let rules = [
        lengths.map(|lengths| keys.lt(lengths)),
        call.flag("is_causal").then(|| ahead.le(0)),
        window("right_window_size").map(|size| ahead.le(size)),
        window("left_window_size").map(|size| ahead.ge(-size)),
    ];
    let given = call.optional(3).map(|mask| {
        let mask = if mask.ty() == Bool {
            mask.choose(scores.like(0), hidden)
        } else {
            mask.cast(scores.ty())
        };
        let missing = mask.shape().last().map(|&length| [0, scores.size(3) as i64 - length as i64]);
        mask.pad(missing.as_slice(), f64::NEG_INFINITY)
    });
    let visible = rules.into_iter().flatten().reduce(|all, rule| all & rule);
    visible.map(|visible| visible.choose(given.unwrap_or(scores.like(0)), hidden)).or(given)
}

fn attention<'b>(call: &Call<'b>) -> Lowered<'b> {
    let queries = in_heads(call, call.input(0).floats(), "q_num_heads")?;
    let with_past = |at: usize| {
        let new = in_heads(call, call.input(at), "kv_num_heads")?;
        Ok::<_, Stop>(call.optional(at + 3).map_or(new, |past| Value::cat(&[past, new], 2)))
    };
    let (keys, values) = (with_past(1)?, with_past(2)?);
    let (heads, shared) = (queries.size(1), keys.size(1));
    ensure!(shared > 0 && heads % shared == 0, "{heads} heads cannot share {shared} heads of keys");
    let for_each_head = |x: Value<'b>| x.cast(queries.ty()).repeat(1, heads / shared, true);

    // Scores that the kernel keeps to itself are `F32` anyway.
    let cap = call.float("softcap", 0.0);
    let widened = |x: Value<'b>| if cap > 0.0 || call.wants_output(3) { x.wide() } else { x };
    let scale = call.float("scale", (queries.size(3) as f64).sqrt().recip());
    let scores = widened(queries).matmul(widened(for_each_head(keys)).transposed()) * scale;
    let capped = if cap > 0.0 { (scores / cap).tanh() * cap } else { scores };
    let cached = call.optional(4).map_or(0, |past| past.size(2));
    let masked = bias(call, scores, cached).map_or(capped, |bias| capped + bias);
    let weights = masked.softmax(3);
    let weights = weights.is_nan().choose(weights.like(0), weights);
    let mixed = weights.matmul(widened(for_each_head(values))).cast(queries.ty());

    let shown = usize::try_from(call.int("qk_matmul_output_mode", 0))
        .ok()
        .and_then(|at| [scores, capped, masked, weights].get(at).copied());
    let shown = shown.ok_or("its qk_matmul_output_mode is not from 0 to 3")?;
    Ok(vec![laid_out_as(call.input(0), mixed), keys, values, shown.cast(queries.ty())])
}

fn rotary_embedding<'b>(call: &Call<'b>) -> Lowered<'b> {
    let x = in_heads(call, call.input(0), "num_heads")?;
    let turned = Some(super::call::size(call.int("rotary_embedding_dim", 0))?)
        .filter(|&size| size > 0)
        .unwrap_or(x.size(3));
    let tables = [1, 2].map(|at| {
        let table = call.input(at);
        call.optional(3)
            .map_or(table, |ids| table.take(0, ids))
            .narrow(2, 0, turned / 2)
            .unsqueeze(1)
    });
    one(laid_out_as(call.input(0), rotated(x, tables, call.flag("interleaved"))))
}

/// Turns the first pairs of each head, as many as the cosines and sines have columns.
pub(super) fn rotated<'b>(x: Value<'b>, tables: [Value<'b>; 2], interleaved: bool) -> Value<'b> {
    let count = tables[0].size(3);
    let (halves, axis) = if interleaved { ([count, 2], 4) } else { ([2, count], 3) };
    let [cos, sin] = tables.map(|table| table.unsqueeze(axis));
    let pairs = x.narrow(3, 0, 2 * count).unflatten(3, &halves);
    let signs = x.builder.array(x.ty(), &[2], [-1, 1]).along(axis, 5);
    let turned =
        (pairs * cos + pairs.flip(axis) * signs * sin).reshape(&x.shape_with(3, &[2 * count]));
    Value::cat(&[turned, x.narrow(3, 2 * count, x.size(3).saturating_sub(2 * count))], 3)
}
