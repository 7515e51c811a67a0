//! The rules for broadcasting, for views and for indices.

use super::{Result, refuse};
use crate::{MAX_RANK, Shape, ShapeEdits};

/// `index` as a position among `count`, where -1 is the last.
#[inline]
pub fn position(index: i64, count: usize) -> Option<usize> {
    let at = if index < 0 { index.checked_add_unsigned(count as u64)? } else { index };
    usize::try_from(at).ok().filter(|&at| at < count)
}

/// `dim` as an axis of `shape`, where -1 is the last.
#[inline]
pub fn axis(shape: &Shape, dim: i64) -> Result<usize> {
    match position(dim, shape.len()) {
        Some(axis) => Ok(axis),
        None => refuse!("the shape {shape} has no dimension {dim}"),
    }
}

/// The shape that `a` and `b` both broadcast to.
#[inline]
pub fn broadcast(a: &Shape, b: &Shape) -> Result<Shape> {
    match joint(a, b) {
        Some(shape) => Ok(shape),
        None => refuse!("the shapes {a} and {b} do not broadcast"),
    }
}

/// [`broadcast`], for a rule that has an error of its own.
#[inline]
pub(super) fn joint(a: &Shape, b: &Shape) -> Option<Shape> {
    let (mut long, short) = if a.len() < b.len() { (*b, a) } else { (*a, b) };
    for (size, &other) in long.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(long)
}

/// The shape that `from` is broadcast to by `sizes`, in which -1 keeps a size.
#[inline]
pub fn expand(from: &Shape, sizes: &[i64]) -> Result<Shape> {
    within_max_rank(sizes)?;
    let mut shape = Shape::default();
    for (at, &size) in sizes.iter().enumerate() {
        let own = (at + from.len()).checked_sub(sizes.len()).map(|axis| from[axis]);
        let size = if size == -1 { own } else { usize::try_from(size).ok() };
        match size.filter(|&size| own.is_none_or(|own| own == size || own == 1)) {
            Some(size) => shape.push(size),
            None => break,
        }
    }
    if shape.len() < sizes.len().max(from.len()) {
        refuse!("the shape {from} cannot be expanded to {sizes:?}");
    }
    Ok(shape)
}

/// The shape that `sizes` give to the elements of `from`. A single size may be -1, for the rest.
#[inline]
pub fn reshape(from: &Shape, sizes: &[i64]) -> Result<Shape> {
    within_max_rank(sizes)?;
    let mut shape = Shape::default();
    for &size in sizes {
        shape.push(usize::try_from(size).unwrap_or(1));
    }
    let negatives = sizes.iter().filter(|&&size| size < 0).count();
    let rest =
        sizes.iter().position(|&size| size == -1).filter(|_| negatives == 1 && shape.numel() > 0);
    if let Some(rest) = rest {
        shape[rest] = from.numel() / shape.numel();
    }
    if shape.numel() != from.numel() || (negatives > 0 && rest.is_none()) {
        refuse!("the shape {from} cannot become {sizes:?}");
    }
    Ok(shape)
}

/// `from` with its axes in this `order`, which must name each axis once.
#[inline]
pub fn permute(from: &Shape, order: &[usize]) -> Result<Shape> {
    let named = order.iter().fold(0u32, |named, &axis| named | 1 << axis.min(MAX_RANK));
    if order.len() != from.len() || named + 1 != 1 << from.len() {
        refuse!("{order:?} does not name every dimension of the shape {from}");
    }
    let mut shape = *from;
    shape.iter_mut().zip(order).for_each(|(size, &axis)| *size = from[axis]);
    Ok(shape)
}

/// Checks that `indices` can pick along `axis` of `table`, as those of a gather or a scatter do.
#[inline]
pub fn gather(table: &Shape, indices: &Shape, axis: usize) -> Result<()> {
    let is_past = |other: usize| other != axis && indices[other] > table[other];
    if indices.len() != table.len() || axis >= table.len() || (0..table.len()).any(is_past) {
        refuse!(
            "indices of the shape {indices} do not fit the shape {table} outside dimension {axis}"
        );
    }
    if table[axis] == 0 && indices.numel() > 0 {
        refuse!("dimension {axis} of the shape {table} has nothing to pick");
    }
    Ok(())
}

#[inline]
fn within_max_rank(sizes: &[i64]) -> Result<()> {
    if sizes.len() > MAX_RANK {
        refuse!("a tensor can have at most {MAX_RANK} dimensions, not {sizes:?}");
    }
    Ok(())
}
