//! The attention family. Each is one call of the library's attention, on heads of `[batch, heads, positions, size]`.

use super::plus;
use super::quantized::scaled_product;
use crate::ElementType::{Bool, I64};
use crate::error::ensure;
use crate::ops::attention::{in_heads, laid_out_as, rotated};
use crate::ops::call::{size, sizes};
use crate::ops::shape::pieces;
use crate::ops::{Call, Lowered, Op, Stop, one, op};
use crate::values::{Causal, Sight, Value};

const ATTENTION: &str = "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes \
                         rotary_embedding_dim scale unidirectional";
const GROUP_QUERY: &str = "causal do_rotary k_norm_epsilon k_quant_type=NONE kv_cache_bit_width=0 kv_num_heads \
                           local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output=0 rotary_interleaved \
                           scale sliding_window_cache=0 smooth_softmax softcap v_quant_type=NONE";
const ROTARY: &str = "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale=1";

pub(crate) const OPS: &[Op] = &[
    op("com.microsoft.Attention", 2..=7, ATTENTION, |call| {
        let projected = call.input(0).matmul(call.input(1));
        self_attention(call, projected, [3, 4, 5].map(|at| call.optional(at)))
    })
    .without(&[6]),
    op("com.microsoft.GroupQueryAttention", 1..=17, GROUP_QUERY, group_query)
        .reading(&[6])
        .without(&[12, 13, 16]),
    op(
        "com.microsoft.MultiHeadAttention",
        1..=10,
        "mask_filter_value num_heads scale unidirectional",
        multi_head,
    )
    .without(&[8, 9]),
    op("com.microsoft.QAttention", 5..=9, ATTENTION, |call| {
        let projected =
            scaled_product(call, call.input(0), [3, 6], [1, 4, 7]).cast(call.input(2).ty());
        self_attention(call, projected, [call.optional(5), call.optional(8), None])
    }),
    op("com.microsoft.RotaryEmbedding", 4..=4, ROTARY, rotary_embedding),
];

fn scale(call: &Call, queries: Value) -> f64 {
    Some(call.float("scale", 0.0))
        .filter(|&scale| scale != 0.0)
        .unwrap_or((queries.size(3) as f64).sqrt().recip())
}

/// `[batch, positions, heads * size]`, from heads.
fn joined(heads: Value<'_>) -> Value<'_> {
    heads.move_axis(1, 2).reshape(&[heads.size(0), heads.size(2), heads.size(1) * heads.size(3)])
}

/// Attention with one of ONNX Runtime's masks, and a bias. `cached` keys come before the first query.
fn masked<'b>(
    call: &Call<'b>,
    [queries, keys, values]: [Value<'b>; 3],
    [mask, bias]: [Option<Value<'b>>; 2],
    cached: usize,
) -> Result<Value<'b>, Stop> {
    let (batch, count, at) = (queries.size(0), keys.size(2), keys.positions(2).along(3, 4));
    let shown = |mask: Value<'b>| -> Result<_, Stop> {
        let mask = mask.integers().cast(I64);
        Ok(match mask.shape()[..] {
            // Where each sequence ends, and then perhaps where each starts.
            [size] if size == batch => at.lt(mask.along(0, 4)),
            [size] if size == 2 * batch => {
                let [end, start] = [0, batch].map(|first| mask.narrow(0, first, batch).along(0, 4));
                at.lt(end) & at.ge(start)
            }
            [_, _] => mask.unsqueeze(1).unsqueeze(1).gt(0),
            [_, _, _] => mask.unsqueeze(1).gt(0),
            _ => {
                return Err(format!("a mask of the shape {} is not supported", mask.shape()).into());
            }
        })
    };
    let hidden = queries.wide().like(call.float("mask_filter_value", -10_000.0));
    let added = mask.map(shown).transpose()?.map(|shown| shown.choose(hidden.like(0), hidden));
    let mask = added.map(|added| plus(added, bias)).or(bias);
    let causal = (call.flag("unidirectional") && queries.size(2) > 1)
        .then_some(Causal::From(cached.min(count)));
    Ok(joined(queries.attend(keys, values, Sight { mask, causal }, scale(call, queries))?))
}

/// `projected` has the queries, keys and values side by side, without their bias.
fn self_attention<'b>(
    call: &Call<'b>,
    projected: Value<'b>,
    [mask, past, bias]: [Option<Value<'b>>; 3],
) -> Lowered<'b> {
    let [_, _, width] = projected.sizes()?;
    let widths = call.node.ints("qkv_hidden_sizes").map_or(Ok(vec![width / 3; 3]), sizes)?;
    let [queries, keys, values] = pieces(plus(projected, call.optional(2)), 2, widths)?[..] else {
        return Err("its qkv_hidden_sizes are not three".into());
    };
    let heads = |x| in_heads(call, x, "num_heads");
    let with_past = |new, at| past.map_or(new, |past| Value::cat(&[past.select(0, at), new], 2));
    let (keys, values) = (with_past(heads(keys)?, 0), with_past(heads(values)?, 1));
    let mut outputs = vec![masked(
        call,
        [heads(queries)?, keys, values],
        [mask, bias],
        past.map_or(0, |it| it.size(3)),
    )?];
    outputs.extend(call.wants_output(1).then(|| Value::stack(&[keys, values], 0)));
    Ok(outputs)
}

fn multi_head<'b>(call: &Call<'b>) -> Lowered<'b> {
    // A packed input is `[batch, positions, heads, parts, size]`.
    let part = |packed: Value<'b>, at| joined(packed.select(3, at).move_axis(2, 1));
    let (query, key) = (call.input(0), call.optional(1));
    let given = match key {
        None => [0, 1, 2].map(|at| part(query, at)),
        Some(packed) if packed.rank() == 5 => [query, part(packed, 0), part(packed, 1)],
        Some(key) => [query, key, call.input(2)],
    };
    let (mut heads, mut start) = (given, 0);
    for (at, x) in heads.iter_mut().enumerate() {
        // Keys and values that are already in heads have their bias.
        if let (Some(bias), 3) = (call.optional(3), x.rank()) {
            *x = *x + bias.narrow(0, start, x.size(2));
            start += x.size(2);
        }
        *x = in_heads(call, *x, "num_heads")?;
        if let Some(past) = call.optional(5 + at).filter(|_| at > 0) {
            *x = Value::cat(&[past, *x], 2);
        }
    }
    let cached = call.optional(6).map_or(0, |past| past.size(2));
    Ok(vec![masked(call, heads, [call.optional(4), call.optional(5)], cached)?, heads[1], heads[2]])
}

/// Turns heads by the rows of the tables `cos` and `sin` that `positions` names.
fn turned<'b>(
    x: Value<'b>,
    positions: Value<'b>,
    tables: [Value<'b>; 2],
    interleaved: bool,
) -> Value<'b> {
    rotated(x, tables.map(|table| table.take(0, positions).unsqueeze(1)), interleaved)
}

fn rotary_embedding<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (input, given, [_, pairs]) =
        (call.input(0), call.input(1).cast(I64), call.input(2).sizes()?);
    let x = match input.rank() == 3 && !call.flag("num_heads") {
        true => {
            input.unflatten(2, &[input.size(2) / (2 * pairs).max(1), 2 * pairs]).move_axis(2, 1)
        }
        false => in_heads(call, input, "num_heads")?,
    };
    let pairs =
        Some(size(call.int("rotary_embedding_dim", 0))? / 2).filter(|&it| it > 0).unwrap_or(pairs);
    // One number is the position of the first.
    let positions =
        if given.rank() < 2 { given.reshape(&[]) + x.positions(2).along(1, 2) } else { given };
    let tables = [2, 3].map(|at| call.input(at).narrow(1, 0, pairs));
    one(laid_out_as(input, turned(x, positions, tables, call.flag("interleaved"))))
}

/// Its cache may have room to spare. Each sequence's new keys go after its own old ones.
fn group_query<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (count, shared, [batch, new, _]) =
        (call.count("num_heads")?, call.count("kv_num_heads")?, call.input(0).sizes()?);
    let [mut queries, mut keys, values] = match call.optional(1) {
        Some(keys) => [
            in_heads(call, call.input(0), "num_heads")?,
            in_heads(call, keys, "kv_num_heads")?,
            in_heads(call, call.input(2), "kv_num_heads")?,
        ],
        None => {
            let all = count.saturating_add(shared).saturating_add(shared);
            let heads =
                call.input(0).unflatten(2, &[all, call.input(0).size(2) / all]).move_axis(2, 1);
            [(0, count), (count, shared), (count + shared, shared)]
                .map(|(first, count)| heads.narrow(1, first, count))
        }
    };
    for (x, at, name) in [(&mut queries, 14, "q_norm_epsilon"), (&mut keys, 15, "k_norm_epsilon")] {
        let epsilon = call.float(name, call.float("qk_norm_epsilon", 1e-6));
        *x = call.optional(at).map_or(*x, |weight| x.standardise(3, false, epsilon) * weight);
    }

    let total = size(call.scalar(6)?.ok_or("it has no total_sequence_length")?)?;
    let (is_prompt, lengths) = (total == new, call.input(5).within(total).reshape(&[batch, 1]) + 1);
    let cached = if is_prompt { lengths.like(0).expand(&[batch, 1]) } else { lengths - new };
    let places = cached + call.builder.iota(new);
    if call.flag("do_rotary") {
        let positions = call.optional(9).filter(|_| !is_prompt).unwrap_or(places);
        let tables = [call.input(7), call.input(8)];
        [queries, keys] =
            [queries, keys].map(|x| turned(x, positions, tables, call.flag("rotary_interleaved")));
    }
    let [keys, values] = [(keys, 3), (values, 4)].map(|(fresh, at)| {
        let room = call.optional(at).map_or(0, |past| past.size(2)).max(total);
        let padded = |x: Value<'b>| x.pad(&[[0, room as i64 - x.size(2) as i64], [0, 0]], 0);
        match call.optional(at).filter(|_| !is_prompt) {
            None => padded(fresh),
            Some(past) => {
                let kept = padded(past.positions(2).lt(cached.along(0, 4)).choose(past, 0));
                let index = places.reshape(&[batch, 1, new, 1]).expand(&fresh.shape());
                kept.scatter(2, index, fresh)
            }
        }
    });

    let [seen_keys, seen_values] = [keys, values].map(|x| x.narrow(2, 0, total));
    let (at, own) = (seen_keys.positions(2).along(3, 4), places.reshape(&[batch, 1, new, 1]));
    let (is_causal, window) = (call.int("causal", 1) != 0, call.int("local_window_size", -1));
    let is_plain = call.float("softcap", 0.0) == 0.0
        && call.int("smooth_softmax", 0) != 1
        && call.optional(11).is_none();
    let rules = [
        (window >= 0).then(|| at.gt(own - window.min(total as i64))),
        // Only a prompt has queries in its padding.
        (is_prompt || !is_causal).then(|| at.lt(lengths.along(0, 4))),
        (is_causal && !is_plain).then(|| at.le(own)),
    ];
    let shown = rules.into_iter().flatten().reduce(|all, rule| all & rule);
    let bias = call.optional(10).map(|bias| bias.narrow(3, 0, total));
    let mask = shown
        .map(|shown| bias.map_or(shown, |bias| shown.choose(bias, f64::NEG_INFINITY)))
        .or(bias);
    let causal = is_causal.then_some(if is_prompt { Causal::From(0) } else { Causal::At(cached) });
    let mixed = match is_plain {
        true => {
            queries.attend(seen_keys, seen_values, Sight { mask, causal }, scale(call, queries))?
        }
        false => with_stored_scores(call, [queries, seen_keys, seen_values], mask)?,
    };
    Ok(vec![joined(mixed), keys, values])
}

/// The forms that the library's attention lacks: capped scores, and a sink that takes a share of the weight.
fn with_stored_scores<'b>(
    call: &Call<'b>,
    heads: [Value<'b>; 3],
    mask: Option<Value<'b>>,
) -> Result<Value<'b>, Stop> {
    let ([queries, keys, values], count) = (heads.map(Value::wide), heads[1].size(2));
    let (heads_of_keys, cap) = (keys.size(1), call.float("softcap", 0.0));
    ensure!(heads_of_keys > 0, "it has no heads of keys");
    let for_each_head = |x: Value<'b>| x.repeat(1, queries.size(1) / heads_of_keys, true);
    let scores = queries.matmul(for_each_head(keys).transposed()) * scale(call, queries);
    let scores = if cap > 0.0 { (scores / cap).tanh() * cap } else { scores };
    let scores = match mask {
        Some(shown) if shown.ty() == Bool => shown.choose(scores, f64::NEG_INFINITY),
        bias => plus(scores, bias),
    };
    let sink = call.optional(11).map(|sinks| sinks.wide().along(1, 4));
    let sink = sink.or((call.int("smooth_softmax", 0) == 1).then(|| scores.like(0)));
    let all = sink
        .map_or(scores, |sink| Value::cat(&[scores, sink.expand(&scores.shape_with(3, &[1]))], 3));
    Ok(all.softmax(3).narrow(3, 0, count).matmul(for_each_head(values)).cast(heads[0].ty()))
}
