//! Ops that read or write by position.

use torch::__private::shapes::position;
use torch::ScatterReduce;

use super::call::size;
use super::shape::as_matrix;
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::I64;
use crate::error::ensure;
use crate::values::Value;

pub(super) const OPS: &[Op] = &[
    op("Gather", 2..=2, "axis", |call| {
        let (x, axis) = with_axis(call)?;
        one(x.take(axis, call.input(1).counted_from_start(x.size(axis))))
    }),
    op("GatherElements", 2..=2, "axis", |call| {
        let (x, axis) = with_axis(call)?;
        one(x.gather(axis, call.input(1).counted_from_start(x.size(axis))))
    }),
    op("GatherND", 2..=2, "batch_dims", gather_nd),
    op("OneHot", 3..=3, "axis", one_hot).reading(&[1]),
    op("ReverseSequence", 2..=2, "batch_axis time_axis", |call| {
        let x = call.input(0);
        let (batch, time) = (x.axis(call.int("batch_axis", 1))?, x.axis(call.int("time_axis", 0))?);
        one(reversed_sequences(x, time, call.input(1).along(batch, x.rank())))
    }),
    op("Scatter", 3..=3, "axis", |call| scatter_elements(call, None)),
    op("ScatterElements", 3..=3, "axis reduction", |call| scatter_elements(call, None)),
    op("ScatterND", 3..=3, "reduction", |call| scatter_nd(call, None)),
    op("TensorScatter", 2..=3, "axis mode", tensor_scatter),
    op("TopK", 1..=2, "axis k largest sorted", |call| {
        let (x, count) =
            (call.input(0), size(call.scalar(1)?.or(call.node.int("k")).ok_or("it has no k")?)?);
        let axis = x.axis(call.int("axis", -1))?;
        let positions = x.top_positions(axis, count, call.int("largest", 1) != 0);
        Ok(vec![x.gather(axis, positions), positions])
    })
    .reading(&[1]),
];

fn with_axis<'b>(call: &Call<'b>) -> Result<(Value<'b>, usize), Stop> {
    Ok((call.input(0), call.input(0).axis(call.int("axis", 0))?))
}

/// Reverses the first `lengths` positions of `axis`.
pub(super) fn reversed_sequences<'b>(x: Value<'b>, axis: usize, lengths: Value<'b>) -> Value<'b> {
    let (at, lengths) = (x.positions(axis), lengths.within(x.size(axis) + 1));
    x.gather(axis, at.lt(lengths).choose(lengths - at - 1, at).expand(&x.shape()))
}

/// Each tuple in the last dimension of `tuples` as one position among the dimensions of `x` from `first`
/// on, and the dimension that follows those.
fn flat_positions<'b>(
    x: Value<'b>,
    first: usize,
    tuples: Value<'b>,
) -> Result<(Value<'b>, usize), Stop> {
    let last = tuples.axis(-1)?;
    let end = first.saturating_add(tuples.size(last));
    ensure!(
        end <= x.rank() && first <= last,
        "indices of the shape {} do not fit the shape {}",
        tuples.shape(),
        x.shape()
    );
    let start = x.builder.full(I64, &tuples.shape()[..last], 0);
    let flat = (first..end).fold(start, |flat, axis| {
        let size = x.size(axis);
        flat * size + tuples.select(last, axis - first).counted_from_start(size).within(size)
    });
    Ok((flat, end))
}

fn gather_nd<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, shape, first) =
        (call.input(0), call.input(0).shape(), size(call.int("batch_dims", 0))?);
    let (flat, end) = flat_positions(x, first, call.input(1))?;
    let table = x.reshape(
        &[&shape[..first], &shape[first..end], &shape[end..]].map(|sizes| sizes.iter().product()),
    );
    let index = as_matrix(flat, first).unsqueeze(2);
    let picked = table.gather(1, index.expand(&[table.size(0), index.size(1), table.size(2)]));
    one(picked.reshape(&[&flat.shape()[..], &shape[end..]].concat()))
}

fn scattered<'b>(
    call: &Call,
    x: Value<'b>,
    axis: usize,
    index: Value<'b>,
    values: Value<'b>,
) -> Result<Value<'b>, Stop> {
    let combined = |x: Value<'b>, values, how| x.scatter_reduce(axis, index, values, how);
    let checked = |x: Value<'b>, values: Value<'b>, how| {
        combined(x, values, how).unless_wrapped(|| combined(x.wide(), values.wide(), how))
    };
    Ok(match call.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "none" => x.scatter(axis, index, values),
        "add" => checked(x, values, ScatterReduce::Sum),
        "mul" => checked(x, values, ScatterReduce::Prod),
        "max" => combined(x, values, ScatterReduce::Amax),
        "min" => combined(x, values, ScatterReduce::Amin),
        _ if x.ty().is_float() => combined(x, values, ScatterReduce::Mean),
        _ => {
            let sums = checked(x.cast(I64), values.cast(I64), ScatterReduce::Sum);
            let counts =
                combined(sums.like(1).expand(&x.shape()), sums.like(1), ScatterReduce::Sum);
            ((sums - sums.remainder(counts)) / counts).cast(x.ty())
        }
    })
}

/// Like [`scattered`]. The values that are not `live` go to a spare position, which is then cut off.
fn scattered_where<'b>(
    call: &Call,
    [x, index, values]: [Value<'b>; 3],
    axis: usize,
    live: Option<Value<'b>>,
) -> Result<Value<'b>, Stop> {
    let Some(live) = live else { return scattered(call, x, axis, index, values) };
    let (size, mut spare) = (x.size(axis), vec![[0; 2]; x.rank() - axis]);
    spare[0] = [0, 1];
    let index = live.choose(index.within(size), size);
    Ok(scattered(call, x.pad(&spare, 0), axis, index, values)?.narrow(axis, 0, size))
}

/// `live` broadcasts to the indices.
pub(super) fn scatter_elements<'b>(call: &Call<'b>, live: Option<Value<'b>>) -> Lowered<'b> {
    let (x, axis) = with_axis(call)?;
    let index = call.input(1).counted_from_start(x.size(axis));
    one(scattered_where(call, [x, index, call.input(2)], axis, live)?)
}

/// `live` broadcasts to the indices without their last axis.
pub(super) fn scatter_nd<'b>(call: &Call<'b>, live: Option<Value<'b>>) -> Lowered<'b> {
    let x = call.input(0);
    let (flat, end) = flat_positions(x, 0, call.input(1))?;
    let table = as_matrix(x, end);
    let rows = [flat.numel(), table.size(1)];
    let operands = [table, flat.flatten().unsqueeze(1).expand(&rows), call.input(2).reshape(&rows)];
    let live = live.map(|live| live.expand(&flat.shape()).flatten().unsqueeze(1));
    one(scattered_where(call, operands, 0, live)?.reshape(&x.shape()))
}

fn tensor_scatter<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (cache, update) = (call.input(0), call.input(1));
    let axis = cache.axis(call.int("axis", -2))?;
    let mut index = update.positions(axis);
    if let Some(starts) = call.optional(2) {
        index = index + starts.along(0, update.rank());
    }
    if call.choice("mode", &["linear", "circular"])? == "circular" {
        index = index.remainder(cache.size(axis));
    }
    one(cache.scatter(axis, index.expand(&update.shape()), update))
}

fn one_hot<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (index, depth, values) =
        (call.input(0).cast(I64), size(call.scalar(1)?.unwrap_or(0))?, call.input(2));
    let axis =
        position(call.int("axis", -1), index.rank() + 1).ok_or("its axis is out of range")?;
    let hits = index
        .lt(0)
        .choose(index + depth, index)
        .unsqueeze(axis)
        .eq(call.builder.iota(depth).along(axis, index.rank() + 1));
    one(hits.choose(values.select(0, 1), values.select(0, 0)))
}
