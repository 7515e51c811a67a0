//! Ops whose results' shapes depend on their data.
//!
//! `NonZero` and `Compress` read only a count, and [often](super::masked) not even that.
//! `NonMaxSuppression` and `Unique` choose one element after another, so they read their inputs and choose on the host.

use std::cmp::Ordering;

use super::call::size;
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::{Bool, I64};
use crate::element::Number;
use crate::error::ensure;
use crate::values::Value;

pub(super) const OPS: &[Op] = &[
    op("Compress", 2..=2, "axis", |call| {
        let x =
            if call.node.int("axis").is_some() { call.input(0) } else { call.input(0).flatten() };
        one(x.take(x.axis(call.int("axis", 0))?, true_positions(call, call.input(1))?))
    })
    .reading_data(),
    op("NonMaxSuppression", 2..=5, "center_point_box", suppress).reading_data(),
    op("NonZero", 1..=1, "", |call| {
        one(coordinates(call.input(0), true_positions(call, call.input(0))?))
    })
    .reading_data(),
    op("Unique", 1..=1, "axis sorted", unique).reading_data(),
];

/// These row-major positions in `x`, as a row of coordinates for each of its axes.
pub(super) fn coordinates<'b>(x: Value<'b>, flat: Value<'b>) -> Value<'b> {
    let shape = x.shape();
    let along = |axis: usize| {
        (flat / shape[axis + 1..].iter().product::<usize>()).remainder(shape[axis]).unsqueeze(0)
    };
    let none = x.builder.full(I64, &[0, flat.numel()], 0);
    Value::cat(&(0..shape.len()).map(along).chain([none]).collect::<Vec<_>>(), 0)
}

/// The positions of the elements that are not zero, in row-major order.
fn true_positions<'b>(call: &Call<'b>, x: Value<'b>) -> Result<Value<'b>, Stop> {
    let truths = x.flatten().cast(Bool);
    if let Some(array) = truths.host() {
        let positions: Vec<_> =
            (0..x.numel()).filter(|&at| array.numbers[at] == Number::Int(1)).collect();
        return Ok(call.builder.array(I64, &[positions.len()], positions));
    }
    let read = || size(call.read(truths.cast(I64).sum(&[0]))?.ints()[0]);
    let count = x.nonzeros().map_or_else(read, Ok)?;
    ensure!(count <= x.numel(), "the shape {} has no {count} elements", x.shape());
    x.note_nonzeros(count);
    Ok(truths.true_positions(count))
}

/// The lowest and the highest coordinate along each axis.
type Extent = [[f32; 2]; 2];

fn overlap(a: Extent, b: Extent) -> f32 {
    let area =
        |extent: Extent| extent.iter().map(|[low, high]| (high - low).max(0.0)).product::<f32>();
    let shared = area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

fn suppress<'b>(call: &Call<'b>) -> Lowered<'b> {
    let ([batch, count, corners], [images, classes, scored]) =
        (call.input(0).sizes()?, call.input(1).sizes()?);
    ensure!(
        (images, scored, corners) == (batch, count, 4),
        "boxes of the shape {} do not fit scores of the shape {}",
        call.input(0).shape(),
        call.input(1).shape()
    );
    call.fetch(&[0, 1, 2, 3, 4])?;
    let floats =
        |at| call.optional(at).and_then(Value::host).map_or(Vec::new(), |array| array.floats());
    let extent = |numbers: &[f64]| {
        [0, 1].map(|axis| match [numbers[axis] as f32, numbers[axis + 2] as f32] {
            [centre, size] if call.flag("center_point_box") => {
                [centre - size / 2.0, centre + size / 2.0]
            }
            [a, b] => [a.min(b), a.max(b)],
        })
    };
    let boxes: Vec<Extent> = floats(0).chunks(4).map(extent).collect();
    let (most, most_overlap) =
        (call.scalar(2)?.unwrap_or(0), floats(3).first().map_or(0.0, |&it| it as f32));
    let least_score = floats(4).first().copied();

    let mut rows = Vec::new();
    for (row, scores) in floats(1).chunks(count.max(1)).enumerate() {
        let (boxes, mut kept) = (&boxes[row / classes * count..], Vec::<usize>::new());
        let mut order: Vec<_> =
            (0..count).filter(|&at| least_score.is_none_or(|least| scores[at] > least)).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for at in order {
            if (kept.len() as i64) < most
                && kept.iter().all(|&other| overlap(boxes[at], boxes[other]) <= most_overlap)
            {
                kept.push(at);
            }
        }
        rows.extend(kept.into_iter().map(|at| [row / classes, row % classes, at]));
    }
    one(call.builder.array(I64, &[rows.len(), 3], rows.into_iter().flatten()))
}

fn unique<'b>(call: &Call<'b>) -> Lowered<'b> {
    let x = if call.node.int("axis").is_some() { call.input(0) } else { call.input(0).flatten() };
    let axis = x.axis(call.int("axis", 0))?;
    let (numbers, count) =
        (call.array(0)?.map_or(Vec::new(), |array| array.floats()), x.size(axis));
    ensure!(!numbers.is_empty() || count == 0, "the shape {} has nothing to compare", x.shape());
    let inner = x.shape()[axis + 1..].iter().product::<usize>().max(1);
    let slice = |at: usize| numbers.chunks(inner).skip(at).step_by(count).flatten();
    // Adding zero makes both zeros one.
    let compare = |&a: &usize, &b: &usize| {
        slice(a)
            .zip(slice(b))
            .map(|(a, b)| (a + 0.0).total_cmp(&(b + 0.0)))
            .find(|it| it.is_ne())
            .unwrap_or(Ordering::Equal)
    };
    let mut order: Vec<_> = (0..count).collect();
    order.sort_by(compare);
    let mut groups: Vec<_> = order.chunk_by(|a, b| compare(a, b).is_eq()).collect();
    if call.int("sorted", 1) == 0 {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; count];
    groups
        .iter()
        .enumerate()
        .for_each(|(at, group)| group.iter().for_each(|&member| inverse[member] = at));
    let per_group = |of: fn(&[usize]) -> usize| {
        call.builder.array(I64, &[groups.len()], groups.iter().map(|it| of(it)))
    };
    let firsts = per_group(|group| group[0]);
    Ok(vec![
        x.take(axis, firsts),
        firsts,
        call.builder.array(I64, &[count], inverse),
        per_group(<[_]>::len),
    ])
}
