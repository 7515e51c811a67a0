//! Matrix products, and attention.

use torch::__private::shapes;
use torch::Attention;

use super::{Kind, Value};
use crate::ElementType::Bool;
use crate::error::ensure;

impl Value<'_> {
    /// As NumPy's: leading dimensions broadcast, and a vector stands for a row or a column.
    pub(crate) fn matmul(self, other: Self) -> Self {
        let (left, right) = (self.shape(), other.of_type(self.ty()).shape());
        let sizes = match shapes::matmul(&left, &right) {
            Err(cause) => return self.fail(cause),
            Ok(sizes) if left.len() == 1 => {
                return self.unsqueeze(0).matmul(other).reshape(&sizes.result);
            }
            Ok(sizes) if right.len() == 1 => {
                return self.matmul(other.unsqueeze(1)).reshape(&sizes.result);
            }
            Ok(sizes) => sizes.result,
        };
        if !self.ty().is_float() {
            let (terms, depth) =
                (self.unsqueeze(left.len()) * other.unsqueeze(right.len() - 2), sizes.len() - 1);
            return terms.sum(&[depth]).reshape(&sizes);
        }
        match other.quantized() {
            Some((weight, true, largest)) => {
                self.then(Kind::Linear { largest }, &sizes, move |x| x.linear(&weight))
            }
            _ => self
                .builder
                .step(Kind::Matmul, (self.ty(), &sizes), &[self, other], |_, x| x[0].matmul(x[1])),
        }
    }
}

/// Which keys each query sees, and what is added to its scores.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sight<'b> {
    /// Truth values that tell where a query may look, or floats to add. It broadcasts to the scores.
    pub(crate) mask: Option<Value<'b>>,
    pub(crate) causal: Option<Causal<'b>>,
}

/// The last key that the first query sees. Each later query sees one more.
#[derive(Clone, Copy)]
pub(crate) enum Causal<'b> {
    From(usize),
    /// A position for each sequence.
    At(Value<'b>),
}

impl<'b> Value<'b> {
    /// The library's attention of these queries, `[batch, heads, positions, size]`. Keys and values may have fewer heads.
    pub(crate) fn attend(
        self,
        keys: Self,
        values: Self,
        sight: Sight<'b>,
        scale: f64,
    ) -> Result<Self, String> {
        let ([batch, heads, queries, size], [_, shared, count, width]) =
            (self.sizes()?, values.sizes()?);
        shapes::attention(&self.shape(), &keys.shape(), &values.shape())?;
        // Unlike the library's attention, ONNX's broadcasts neither sequences nor heads.
        ensure!(
            keys.shape().starts_with(&[batch, shared])
                && keys.rank() == 4
                && values.size(0) == batch
                && shared > 0
                && heads % shared == 0
                && count * size > 0,
            "queries {}, keys {} and values {} are empty, or do not have the same sequences and groups of heads",
            self.shape(),
            keys.shape(),
            values.shape()
        );
        // Checks that the mask fits, and that the scores are within a tensor's limits.
        sight.mask.unwrap_or(self.like(0)).expand(&[batch, heads, queries, count]);
        let mask = sight.mask.map(|mask| if mask.ty() == Bool { mask } else { mask.floats() });
        let (first, positions) = match sight.causal {
            Some(Causal::From(first)) => (Some(first), None),
            Some(Causal::At(positions)) => (None, Some(positions.integers().reshape(&[batch]))),
            None => (None, None),
        };
        let (has_positions, ty) = (positions.is_some(), self.floats().ty());
        let operands: Vec<_> = [self, keys.of_type(ty), values.of_type(ty)]
            .into_iter()
            .chain(positions)
            .chain(mask)
            .collect();
        Ok(self.builder.step(
            Kind::Attention,
            (ty, &[batch, heads, queries, width]),
            &operands,
            move |_, x| {
                let options = match first {
                    Some(first) => Attention::causal_from(first),
                    None if has_positions => Attention::causal_from(x[3]),
                    None => Attention::default(),
                };
                let options = x[3 + usize::from(has_positions)..]
                    .iter()
                    .fold(options, |it, &mask| it.mask(mask));
                x[0].scaled_dot_product_attention(x[1], x[2], options.scale(scale))
            },
        ))
    }
}
