//! Norms, with the sums and lookups before them.

use super::{channels_back, channels_first, plus};
use crate::ElementType::{F32, I32};
use crate::ops::norm::{group_norm, normalised, statistics};
use crate::ops::quantize::centred;
use crate::ops::{Call, Lowered, Op, Stop, one, op};
use crate::values::Value;

const GROUP_NORM: &str = "activation channels_last epsilon groups";

pub(crate) const OPS: &[Op] = &[
    op("SimplifiedLayerNormalization", 2..=2, "axis epsilon stash_type", |call| {
        let (x, epsilon) = (call.input(0), call.float("epsilon", 1e-5));
        let (axis, weight) = (x.axis(call.int("axis", -1))?, call.input(1));
        let y = normalised(x, axis, false, epsilon, [Some(weight), None]);
        Ok(vec![y.cast(weight.ty()), statistics(x, axis, false, epsilon)[1].cast(F32)])
    }),
    op("com.microsoft.EmbedLayerNormalization", 1..=9, "epsilon mask_index_type", |call| {
        let row = |at, ids| call.input(at).take(0, ids);
        embed_and_normalise(call, call.optional(8), row, [5, 6].map(|at| call.optional(at)))
    }),
    op("com.microsoft.GroupNorm", 3..=3, GROUP_NORM, |call| one(in_groups(call, call.input(0))?)),
    op("com.microsoft.QEmbedLayerNormalization", 1..=18, "epsilon", |call| {
        // Each table and vector has its scale 6 inputs later, and its zero point 11. The mask lies between.
        let real =
            |at: usize, codes| centred(codes, call.optional(at + 11)) * call.input(at + 6).wide();
        let row = |at, ids| real(at, call.input(at).take(0, ids)).cast(F32);
        embed_and_normalise(call, None, row, [5, 6].map(|at| Some(real(at, call.input(at)))))
    }),
    op("com.microsoft.SkipGroupNorm", 4..=5, GROUP_NORM, |call| {
        let (x, skip, are_last) = (call.input(0), call.input(3), call.int("channels_last", 1) != 0);
        let skip = if skip.rank() == 2 {
            channels_back(skip.unsqueeze(2).unsqueeze(3), are_last)
        } else {
            skip
        };
        let bias = call.optional(4).map(|bias| channels_back(bias.along(1, 4), are_last));
        let sum = plus(x + skip, bias);
        Ok(vec![in_groups(call, sum)?, sum])
    }),
    op("com.microsoft.SkipLayerNormalization", 3..=5, "epsilon", |call| skip_norm(call, true)),
    op("com.microsoft.SkipSimplifiedLayerNormalization", 3..=4, "epsilon", |call| {
        skip_norm(call, false)
    }),
];

fn skip_norm<'b>(call: &Call<'b>, is_centred: bool) -> Lowered<'b> {
    let (shift, bias) =
        if is_centred { (call.optional(3), call.optional(4)) } else { (None, call.optional(3)) };
    // The bias comes first, so that it joins the product that gave the input.
    let sum = plus(call.input(0), bias) + call.input(1);
    let (axis, epsilon) = (sum.axis(-1)?, call.float("epsilon", 1e-12));
    let y = normalised(sum, axis, is_centred, epsilon, [call.optional(2), shift]).cast(sum.ty());
    let [mean, inverse] = statistics(sum, axis, is_centred, epsilon).map(|it| it.cast(F32));
    Ok(vec![y, mean, inverse, sum])
}

fn in_groups<'b>(call: &Call<'b>, x: Value<'b>) -> Result<Value<'b>, Stop> {
    let are_last = call.int("channels_last", 1) != 0;
    let y = channels_back(
        group_norm(call, channels_first(x, are_last), call.count("groups")?)?,
        are_last,
    );
    Ok(if call.flag("activation") { y.gate(|y| y.silu()) } else { y })
}

/// BERT's first layer. `row` looks up the table at a position among the inputs.
fn embed_and_normalise<'b>(
    call: &Call<'b>,
    positions: Option<Value<'b>>,
    row: impl Fn(usize, Value<'b>) -> Value<'b>,
    weights: [Option<Value<'b>>; 2],
) -> Lowered<'b> {
    let (words, [batch, _]) = (call.input(0), call.input(0).sizes()?);
    let ids = [Some(words), Some(positions.unwrap_or(words.positions(1))), call.optional(1)];
    let rows = (2..).zip(ids).filter_map(|(at, ids)| Some(row(at, ids?)));
    let sum = rows.reduce(|sum, rows| sum + rows).unwrap_or(words);
    let y = normalised(sum, 2, true, call.float("epsilon", 1e-12), weights).cast(sum.ty());
    let lengths = call.optional(7).map(|mask| mask.eq(1).cast(I32).sum(&[1]).reshape(&[batch]));
    Ok(vec![y, lengths.unwrap_or(call.builder.full(I32, &[batch], 0)), sum])
}
