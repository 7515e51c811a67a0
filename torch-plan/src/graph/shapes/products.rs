//! The rules for matrix products and for attention.

use super::views::joint;
use super::{Result, refuse};
use crate::{Shape, ShapeEdits};

/// The sizes of a `batch` of `[m, k] × [k, n]` products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatmulSizes {
    pub batch: Shape,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    /// The shape of the result, which has no axis for a vector's single row or column.
    pub result: Shape,
}

/// The product of the last two axes. The other axes broadcast, and a vector stands for a row on the left or a
/// column on the right.
#[inline]
pub fn matmul(left: &Shape, right: &Shape) -> Result<MatmulSizes> {
    let rows = match &left[..] {
        [batch @ .., m, k] => Some((batch, Some(*m), *k)),
        [k] => Some((&[][..], None, *k)),
        [] => None,
    };
    let columns = match &right[..] {
        [batch @ .., k, n] => Some((batch, *k, Some(*n))),
        [k] => Some((&[][..], *k, None)),
        [] => None,
    };
    if let (Some((a, m, k)), Some((b, other_k, n))) = (rows, columns)
        && k == other_k
        && let Some(batch) = joint(&a.into(), &b.into())
    {
        let mut result = batch;
        [m, n].into_iter().flatten().for_each(|size| result.push(size));
        return Ok(MatmulSizes { batch, m: m.unwrap_or(1), k, n: n.unwrap_or(1), result });
    }
    refuse!("the shapes {left} and {right} cannot be multiplied")
}

/// The sizes of one head of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionSizes {
    pub queries: usize,
    pub keys: usize,
    /// The length of a query, and of a key.
    pub size: usize,
}

/// Attention of `[…, queries, size]` over `[…, keys, size]` and `[…, keys, width]`. The axes before those are left
/// to the rule for its products.
#[inline]
pub fn attention(query: &Shape, key: &Shape, value: &Shape) -> Result<AttentionSizes> {
    match (&query[..], &key[..], &value[..]) {
        (&[.., queries, size], &[.., keys, key_size], &[.., values, _])
            if size == key_size && keys == values =>
        {
            Ok(AttentionSizes { queries, keys, size })
        }
        _ => refuse!("queries {query}, keys {key} and values {value} do not fit each other"),
    }
}
