//! The rules for values that are built of smaller ones.

use super::{Result, refuse};
use crate::Shape;
use crate::prims::PadMode;

/// The shape of `parts`, joined end to end along `axis`.
#[inline]
pub fn cat(parts: impl IntoIterator<Item = Shape>, axis: usize) -> Result<Shape> {
    let mut parts = parts.into_iter();
    let Some(first) = parts.next() else { refuse!("it needs at least one tensor") };
    if axis >= first.len() {
        refuse!("the shape {first} has no dimension {axis}");
    }
    let mut shape = first;
    for own in parts {
        if own.len() != first.len()
            || (0..own.len()).any(|other| other != axis && own[other] != first[other])
        {
            refuse!("the shapes {first} and {own} differ outside dimension {axis}");
        }
        shape[axis] = shape[axis].saturating_add(own[axis]);
    }
    Ok(shape)
}

/// The shape of `from` with `padding`: the counts before and after the last axis, then those of the axis before
/// that, and so on.
#[inline]
pub fn pad(from: &Shape, padding: &[usize], mode: PadMode) -> Result<Shape> {
    if !padding.len().is_multiple_of(2) || padding.len() / 2 > from.len() {
        refuse!("{padding:?} is not a pair of counts for some last dimensions of the shape {from}");
    }
    let mut shape = *from;
    for (axis, pair) in (0..from.len()).rev().zip(padding.chunks(2)) {
        let (size, count) = (from[axis], pair[0].max(pair[1]));
        let fits = match mode {
            PadMode::Zeros | PadMode::Number => true,
            PadMode::Replicate => size > 0,
            PadMode::Reflect => count < size,
            PadMode::Circular => size > 0 && count <= size,
        };
        if !fits {
            refuse!("dimension {axis} of the shape {from} is too short to pad by {count}");
        }
        shape[axis] = size.saturating_add(pair[0]).saturating_add(pair[1]);
    }
    Ok(shape)
}
