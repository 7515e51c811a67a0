//! Matrix products.

use super::{Kind, Value, broadcast};

impl Value<'_> {
    /// As NumPy's: leading dimensions broadcast, and a vector stands for a row or a column.
    pub(crate) fn matmul(self, other: Self) -> Self {
        let (left, right) = (self.shape(), other.of_type(self.ty()).shape());
        let sizes = match (&left[..], &right[..]) {
            ([_], [_, ..]) => {
                let product = self.unsqueeze(0).matmul(other);
                return product.squeeze(&[product.rank().saturating_sub(right.len().min(2))]);
            }
            ([_, ..], [_]) => return self.matmul(other.unsqueeze(1)).squeeze(&[left.len() - 1]),
            ([a @ .., rows, depth], [b @ .., same, columns]) if depth == same => {
                broadcast(a, b).map(|batch| [batch, vec![*rows, *columns]].concat())
            }
            _ => None,
        };
        let Some(sizes) = sizes else {
            return self.fail(format!("the shapes {left} and {right} cannot be multiplied"));
        };
        if !self.ty().is_float() {
            let (terms, depth) =
                (self.unsqueeze(left.len()) * other.unsqueeze(right.len() - 2), sizes.len() - 1);
            return terms.sum(&[depth]).reshape(&sizes);
        }
        match other.quantized() {
            Some((weight, true)) => {
                self.then(Kind::Other, &sizes, move |x| x.linear_blocks(&weight))
            }
            _ => self
                .builder
                .step(Kind::Matmul, (self.ty(), &sizes), &[self, other], |_, x| x[0].matmul(x[1])),
        }
    }
}
