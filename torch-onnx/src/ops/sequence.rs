//! Sequences of tensors, and optional values. `SequenceMap` is with the loops.

use torch::__private::shapes::position;

use super::call::{size, sizes};
use super::{Call, Lowered, MANY, Op, Stop, one, op};
use crate::ElementType::{Bool, I64};
use crate::error::ensure;
use crate::values::{Sequence, Value};

/// The most tensors that one is split into.
const MAX_PIECES: usize = 1 << 17;

pub(super) const OPS: &[Op] = &[
    op("ConcatFromSequence", 1..=1, "axis new_axis", concatenate).on_containers(),
    op("Optional", 0..=1, "type", |call| one(call.optional(0).unwrap_or(call.builder.absent())))
        .on_containers(),
    op("OptionalGetElement", 1..=1, "", |call| {
        ensure!(!call.input(0).is_absent(), "its optional value is empty");
        one(call.input(0))
    })
    .on_containers(),
    op("OptionalHasElement", 0..=1, "", |call| {
        one(call.builder.full(
            Bool,
            &[],
            i64::from(call.optional(0).is_some_and(|it| !it.is_absent())),
        ))
    })
    .on_containers(),
    op("SequenceAt", 2..=2, "", |call| {
        let sequence = call.input(0).sequence()?;
        one(call.builder.value(sequence.item(place(call, &sequence)?)))
    })
    .reading(&[1])
    .on_containers(),
    op("SequenceConstruct", 1..=MANY, "", |call| {
        one(call.builder.sequence(call.inputs().iter().map(|it| it.id).collect()))
    }),
    op("SequenceEmpty", 0..=0, "dtype", |call| one(call.builder.sequence(Vec::new()))),
    op("SequenceErase", 1..=2, "", |call| {
        let sequence = call.input(0).sequence()?;
        let (at, mut items) = (place(call, &sequence)?, sequence.items_from(0));
        items.remove(at);
        one(call.builder.sequence(items))
    })
    .reading(&[1])
    .on_containers(),
    op("SequenceInsert", 2..=3, "", insert).reading(&[2]).on_containers(),
    op("SequenceLength", 1..=1, "", |call| {
        one(call.builder.full(I64, &[], call.input(0).sequence()?.len()))
    })
    .on_containers(),
    op("SplitToSequence", 1..=2, "axis keepdims", split).reading(&[1]),
];

/// The item that the second input names, or else the last.
fn place(call: &Call, sequence: &Sequence) -> Result<usize, Stop> {
    let (at, len) = (call.scalar(1)?.unwrap_or(-1), sequence.len());
    Ok(position(at, len)
        .ok_or_else(|| format!("the position {at} is outside a sequence of {len}"))?)
}

fn insert<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (sequence, item) = (call.input(0).sequence()?, call.input(1));
    ensure!(item.is_tensor(), "only a tensor can go into a sequence");
    let len = sequence.len();
    let Some(given) = call.scalar(2)?.filter(|&at| at != len as i64) else {
        return one(call.builder.appended(&sequence, item));
    };
    let at = position(given, len)
        .ok_or_else(|| format!("the position {given} is outside a sequence of {len}"))?;
    let mut items = sequence.items_from(0);
    items.insert(at, item.id);
    one(call.builder.sequence(items))
}

fn concatenate<'b>(call: &Call<'b>) -> Lowered<'b> {
    let items = call.input(0).sequence()?.items_from(0);
    let parts: Vec<_> = items.into_iter().map(|id| call.builder.value(id)).collect();
    let rank =
        parts.first().ok_or("its sequence is empty")?.rank() + usize::from(call.flag("new_axis"));
    let axis = position(call.int("axis", 0), rank).ok_or("its axis is out of range")?;
    one(if call.flag("new_axis") { Value::stack(&parts, axis) } else { Value::cat(&parts, axis) })
}

fn split<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, given) = (call.input(0), call.array(1)?);
    let axis = x.axis(call.int("axis", 0))?;
    let total = x.size(axis);
    let lengths = match &given {
        Some(lengths) if !lengths.shape.is_empty() => sizes(&lengths.ints())?,
        _ => {
            let each = size(call.scalar(1)?.unwrap_or(1))?;
            ensure!(
                each > 0 && total / each <= MAX_PIECES,
                "pieces of {each} are empty, or past the limit of {MAX_PIECES}"
            );
            (0..total).step_by(each).map(|start| each.min(total - start)).collect()
        }
    };
    let drops_axis = given.is_none() && call.int("keepdims", 1) == 0;
    let pieces = super::shape::pieces(x, axis, lengths)?;
    let items =
        pieces.into_iter().map(|piece| if drops_axis { piece.squeeze(&[axis]) } else { piece }.id);
    one(call.builder.sequence(items.collect()))
}
