//! Ops that give shapes, make values of a shape, or rearrange elements.

use torch::__private::{PadMode, shapes};

use super::call::{axes, size, sizes};
use super::{Call, Lowered, MANY, Op, Stop, one, op};
use crate::ElementType::{F32, I64};
use crate::element::Number;
use crate::error::ensure;
use crate::file::checked_shape;
use crate::values::{Kind, Value};

pub(super) const OPS: &[Op] = &[
    op("CenterCropPad", 2..=2, "axes", center_crop_pad).reading(&[1]),
    op("Concat", 1..=MANY, "axis", |call| {
        one(Value::cat(&call.inputs(), call.input(0).axis(call.int("axis", 0))?))
    }),
    op("Constant", 0..=0, "", |_| Err("it must have one attribute and one output".into())),
    op("ConstantOfShape", 1..=1, "value", |call| {
        let given = call.node.tensor("value").and_then(|raw| Some((raw.ty, raw.numbers().next()?)));
        let (ty, number) = given.unwrap_or((F32, Number::Int(0)));
        one(call.builder.full(ty, &call.shape_input(0)?, number))
    })
    .reading(&[0]),
    op("DepthToSpace", 1..=1, "blocksize mode", depth_to_space),
    op("Expand", 2..=2, "", |call| {
        let (x, wanted) = (call.input(0), checked_shape(&call.shape_input(1)?)?);
        one(x.expand(&shapes::broadcast(&x.shape(), &wanted)?))
    })
    .reading(&[1]),
    op("EyeLike", 1..=1, "dtype k", |call| {
        let (x, ty) = (call.input(0), call.element_type("dtype", call.input(0).ty())?);
        one((x.positions(1) - x.positions(0)).eq(call.int("k", 0)).cast(ty))
    }),
    op("Flatten", 1..=1, "axis", |call| {
        let (x, axis) = (call.input(0), call.int("axis", 1));
        one(as_matrix(x, if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? }))
    }),
    op("Identity", 1..=1, "", |call| one(call.input(0))).on_containers(),
    op("Pad", 1..=4, "mode pads value", pad).reading(&[1, 3]),
    op("Range", 3..=3, "stash_type", range).reading(&[0, 1, 2]),
    op("Reshape", 2..=2, "allowzero", reshape).reading(&[1]),
    op("Shape", 1..=1, "start end", |call| {
        let shape = call.input(0).shape();
        let [start, end] = [call.int("start", 0), call.int("end", i64::MAX)]
            .map(|at| clamped(at, shape.len(), 0) as usize);
        let sizes = &shape[start..end.max(start)];
        one(call.builder.array(I64, &[sizes.len()], sizes.iter().copied()))
    }),
    op("Size", 1..=1, "", |call| one(call.builder.array(I64, &[], [call.input(0).numel()]))),
    op("Slice", 1..=5, "starts ends axes", slice).reading(&[1, 2, 3, 4]),
    op("SpaceToDepth", 1..=1, "blocksize mode", space_to_depth),
    op("Split", 1..=2, "axis num_outputs split", split).reading(&[1]),
    op("Squeeze", 1..=2, "axes", |call| {
        let x = call.input(0);
        let all = || Ok((0..x.rank()).filter(|&axis| x.size(axis) == 1).collect());
        one(x.squeeze(&call.list(1, "axes")?.map_or_else(all, |given| axes(&given, x.rank()))?))
    })
    .reading(&[1]),
    op("Tile", 2..=2, "", |call| {
        let (x, counts) = (call.input(0), call.shape_input(1)?);
        ensure!(
            counts.len() == x.rank(),
            "{counts:?} is not a count for each axis of the shape {}",
            x.shape()
        );
        one(counts.into_iter().enumerate().fold(x, |x, (axis, count)| x.repeat(axis, count, false)))
    })
    .reading(&[1]),
    op("Transpose", 1..=1, "perm", |call| {
        let x = call.input(0);
        let order = call
            .node
            .ints("perm")
            .map_or(Ok((0..x.rank()).rev().collect()), |it| axes(it, x.rank()))?;
        one(x.permute(&order))
    }),
    op("Trilu", 1..=2, "upper", |call| {
        let (x, diagonal) =
            (call.input(0), call.optional(1).unwrap_or(call.builder.full(I64, &[], 0)));
        let offset = x.positions(x.axis(-1)?) - x.positions(x.axis(-2)?);
        let diagonal = diagonal.reshape(&[]);
        one(if call.int("upper", 1) != 0 { offset.ge(diagonal) } else { offset.le(diagonal) }
            .choose(x, 0))
    }),
    op("Unsqueeze", 1..=2, "axes", |call| {
        let (x, given) = (call.input(0), call.list(1, "axes")?.ok_or("it has no axes")?);
        ensure!(given.len() <= torch::MAX_RANK, "{} axes are past the limit of 8", given.len());
        let (mut new, mut sizes) = (axes(&given, x.rank() + given.len())?, x.shape().to_vec());
        new.sort_unstable();
        new.into_iter().for_each(|axis| sizes.insert(axis, 1));
        one(x.reshape(&sizes))
    })
    .reading(&[1]),
];

/// The dimensions before `axis` become rows, and the others columns.
pub(super) fn as_matrix(x: Value<'_>, axis: usize) -> Value<'_> {
    x.reshape(&[x.shape().iter().take(axis).product(), x.shape().iter().skip(axis).product()])
}

/// A bound of a slice, counted from the end if it is negative, and kept within `size` positions from `least`.
fn clamped(bound: i64, size: usize, least: i64) -> i64 {
    if bound < 0 { bound + size as i64 } else { bound }.clamp(least, size as i64 + least)
}

fn reshape<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, wanted) = (call.input(0), call.list(1, "")?.unwrap_or_default());
    let own = |(axis, &given): (usize, &i64)| match given {
        0 if !call.flag("allowzero") => x.size(axis) as i64,
        _ => given,
    };
    let sizes: Vec<_> = wanted.iter().enumerate().map(own).collect();
    one(x.reshape(&shapes::reshape(&x.shape(), &sizes)?))
}

fn slice<'b>(call: &Call<'b>) -> Lowered<'b> {
    let mut x = call.input(0);
    let (starts, ends) =
        (call.list(1, "starts")?.unwrap_or_default(), call.list(2, "ends")?.unwrap_or_default());
    let axes =
        axes(&call.list(3, "axes")?.unwrap_or((0..starts.len() as i64).collect()), x.rank())?;
    let steps = call.list(4, "")?.unwrap_or(vec![1; starts.len()]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "its starts, ends, axes and steps differ in length"
    );
    ensure!(!steps.contains(&0), "a step is 0");
    for (at, &axis) in axes.iter().enumerate() {
        let (size, step) = (x.size(axis), steps[at]);
        let least = if step < 0 { -1 } else { 0 };
        let (start, end) =
            (clamped(starts[at], size, least).max(0), clamped(ends[at], size, least));
        let count = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs());
        x = x.slice(axis, start as usize, (count as usize).min(size), step);
    }
    one(x)
}

fn split<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, parts) = (call.input(0), call.node.outputs.len().max(1));
    let axis = x.axis(call.int("axis", 0))?;
    let (total, each) = (x.size(axis), x.size(axis).div_ceil(parts));
    let even = || Ok((0..parts).map(|part| each.min(total.saturating_sub(part * each))).collect());
    let lengths = call.list(1, "split")?.map_or_else(even, |given| sizes(&given))?;
    ensure!(
        lengths.len() == parts && call.int("num_outputs", parts as i64) == parts as i64,
        "it has {parts} outputs, and another number of pieces"
    );
    pieces(x, axis, lengths)
}

/// Cuts `axis` into pieces of these lengths.
pub(super) fn pieces(
    x: Value<'_>,
    axis: usize,
    lengths: Vec<usize>,
) -> Result<Vec<Value<'_>>, Stop> {
    let sum = lengths.iter().fold(0, |sum: usize, &length| sum.saturating_add(length));
    ensure!(sum == x.size(axis), "{lengths:?} do not split a size of {}", x.size(axis));
    let mut start = 0;
    let piece = |length| {
        start += length;
        x.narrow(axis, start - length, length)
    };
    Ok(lengths.into_iter().map(piece).collect())
}

fn range<'b>(call: &Call<'b>) -> Lowered<'b> {
    let number = |at| call.input(at).reshape(&[]).host().and_then(|array| array.only_number());
    let [Some(start), Some(end), Some(step)] = [0, 1, 2].map(number) else {
        return Err("its inputs must each be one number".into());
    };
    let steps = ((end.float() - start.float()) / step.float()).ceil();
    ensure!(steps.is_finite(), "steps of {} do not lead to its end", step.float());
    let (ty, positions) = (call.input(0).ty(), call.builder.iota(size(steps.max(0.0) as i64)?));
    one((if ty.is_float() { positions.wide() } else { positions } * step + start).cast(ty))
}

fn pad<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, pads) = (call.input(0), call.list(1, "pads")?.ok_or("it has no pads")?);
    let axes = axes(&call.list(3, "")?.unwrap_or((0..x.rank() as i64).collect()), x.rank())?;
    ensure!(
        pads.len() == 2 * axes.len(),
        "{pads:?} are not two counts for each of {} axes",
        axes.len()
    );
    let mut counts = vec![[0; 2]; x.rank()];
    (0..axes.len()).for_each(|at| counts[axes[at]] = [pads[at], pads[axes.len() + at]]);

    let mode = call.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    if mode == "constant" {
        let fill = call
            .optional(2)
            .filter(|fill| fill.numel() > 0)
            .unwrap_or(x.like(call.float("value", 0.0)));
        return one(match fill.host().and_then(|array| array.only_number()) {
            Some(fill) => x.pad(&counts, fill),
            None => x
                .builder
                .full(crate::ElementType::Bool, &x.shape(), 1)
                .pad(&counts, 0)
                .choose(x.pad(&counts, 0), fill.reshape(&[])),
        });
    }
    let mut padded =
        x.pad(&counts.iter().map(|sides| sides.map(|count| count.min(0))).collect::<Vec<_>>(), 0);
    let padding: Vec<_> =
        counts.iter().rev().flatten().map(|&it| it.clamp(0, 1 << 31) as usize).collect();
    let own = match mode {
        "edge" => PadMode::Replicate,
        "wrap" => PadMode::Circular,
        _ => PadMode::Reflect,
    };
    // The library's padding can join the convolution that reads it, but reaches no further than once over an axis.
    if let (Ok(sizes), false) = (shapes::pad(&padded.shape(), &padding, own), padded.is_on_host()) {
        let padding = padding
            [..padding.iter().rposition(|&it| it > 0).map_or(0, |at| at / 2 * 2 + 2)]
            .to_vec();
        return one(padded.then(Kind::Move, &sizes, move |x| match own {
            PadMode::Replicate => x.pad_replicate(&padding),
            PadMode::Circular => x.pad_circular(&padding),
            _ => x.pad_reflect(&padding),
        }));
    }
    for (axis, sides) in
        counts.into_iter().enumerate().filter(|(_, sides)| sides.iter().any(|&count| count > 0))
    {
        let (before, after, length) =
            (size(sides[0].max(0))?, size(sides[1].max(0))?, padded.size(axis));
        ensure!(length > 0, "axis {axis} has nothing to pad with");
        let (at, last) = (
            call.builder.iota(length.saturating_add(before).saturating_add(after)) - before,
            length - 1,
        );
        let source = match mode {
            "edge" => at.clamp(0, last),
            "wrap" => at.remainder(length),
            _ => -((at.remainder((2 * last).max(1)) - last).abs() - last),
        };
        padded = padded.take(axis, source);
    }
    one(padded)
}

fn center_crop_pad<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, wanted) = (call.input(0), call.shape_input(1)?);
    let axes = call
        .node
        .ints("axes")
        .map_or(Ok((0..x.rank()).collect()), |given| axes(given, x.rank()))?;
    ensure!(axes.len() == wanted.len(), "{wanted:?} is not a size for each of {} axes", axes.len());
    let mut counts = vec![[0; 2]; x.rank()];
    for (axis, size) in axes.into_iter().zip(wanted) {
        let growth = size as i64 - x.size(axis) as i64;
        counts[axis] = [growth / 2, growth - growth / 2];
    }
    one(x.pad(&counts, 0))
}

fn depth_to_space<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, block) = (call.input(0), call.count("blocksize")?);
    let [batch, channels, height, width] = x.sizes()?;
    let depth = channels / block / block;
    let pixels = match call.choice("mode", &["DCR", "CRD"])? {
        "DCR" => {
            x.reshape(&[batch, block, block, depth, height, width]).permute(&[0, 3, 4, 1, 5, 2])
        }
        _ => x.reshape(&[batch, depth, block, block, height, width]).permute(&[0, 1, 4, 2, 5, 3]),
    };
    one(pixels.reshape(&[batch, depth, height.saturating_mul(block), width.saturating_mul(block)]))
}

fn space_to_depth<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, block) = (call.input(0), call.count("blocksize")?);
    let [batch, channels, height, width] = x.sizes()?;
    let order = if call.choice("mode", &["DCR", "CRD"])? == "DCR" {
        [0, 3, 5, 1, 2, 4]
    } else {
        [0, 1, 3, 5, 2, 4]
    };
    let pixels =
        x.reshape(&[batch, channels, height / block, block, width / block, block]).permute(&order);
    one(pixels.reshape(&[
        batch,
        channels.saturating_mul(block).saturating_mul(block),
        height / block,
        width / block,
    ]))
}
