//! Eigenvalues and singular values, for batches of matrices of up to 3×3.
//!
//! Each result has a backward rule of its own. The vectors' rules divide by the gaps between the values, and so must not run
//! for a loss that uses only the values. A rule asks for the decomposition again, which gives it results that have gradients in
//! turn, and costs nothing, since equal nodes are merged.

use torch_macros::tensor_ops;
use torch_plan::prims::{OnFailure, Problem};

use crate::tensor::Temp;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The eigenvalues of each symmetric matrix of up to 3×3, in rising order, and its eigenvectors as columns. Only the lower
    /// triangle is read. A matrix that is not finite gives NaN.
    ///
    /// An eigenvector may have either sign. The eigenvectors' gradient is not finite where two eigenvalues are equal.
    pub fn eigh(self) -> (Self, Self) {
        let (_, side) = self.squares(Problem::Eigh);
        let matrices = self.widened();
        let rows = self.worked_out(Problem::Eigh, OnFailure::Nothing, None);
        let rows = rows.unflatten(-1, [side + 1, side]);
        let values = rows.select(-2, side).with_backward([matrices], |grad, [matrices], _| {
            let (_, vectors) = matrices.eigh();
            [(vectors * grad.unsqueeze(-2)).matmul(vectors.mt())]
        });
        let vectors = rows.narrow(-2, 0, side).with_backward([matrices], |grad, [matrices], _| {
            let (values, vectors) = matrices.eigh();
            let turns = vectors.turns(grad) * 0.5 / values.gaps();
            [vectors.matmul(turns).matmul(vectors.mt())]
        });
        (values.to_dtype(self.dtype()), vectors.to_dtype(self.dtype()))
    }

    /// `(U, S, Vᵀ)` for each matrix of up to 3×3, which is `U·diag(S)·Vᵀ`. `S` is in falling order and never negative, and
    /// has as many values as the shorter side: this is PyTorch's `full_matrices=False`. A matrix that is not finite gives NaN.
    ///
    /// A pair of singular vectors may have either sign. Their gradient is not finite where two singular values are equal.
    ///
    /// ```
    /// // The rotation that is nearest to a deformation.
    /// let (u, stretches, vt) = torch::tensor(&[0.0f32, -3.0, 2.0, 0.0], [2, 2]).svd();
    /// let near = |x: torch::Tensor| (x * 1000).round().to_vec::<f32>();
    /// assert_eq!(near(stretches), [3000.0, 2000.0]);
    /// assert_eq!(near(u.matmul(&vt)), [0.0, -1000.0, 1000.0, 0.0]);
    /// ```
    pub fn svd(self) -> (Self, Self, Self) {
        let [rows, cols] = self.small_matrices(Problem::Svd);
        if rows < cols {
            let (v, values, ut) = self.mt().svd();
            return (ut.mt(), values, v.mt());
        }
        let matrices = self.widened();
        let all = self.worked_out(Problem::Svd, OnFailure::Nothing, None);
        let all = all.unflatten(-1, [rows + 1 + cols, cols]);
        let u = all.narrow(-2, 0, rows).with_backward([matrices], |grad, [matrices], _| {
            let (u, values, vt) = matrices.svd();
            [u.through_left_vectors(grad, values).matmul(vt)]
        });
        let values = all.select(-2, rows).with_backward([matrices], |grad, [matrices], _| {
            let (u, _, vt) = matrices.svd();
            [(u * grad.unsqueeze(-2)).matmul(vt)]
        });
        // V holds the left vectors of the transpose.
        let vt = all.narrow(-2, rows + 1, cols).mt();
        let vt = vt.with_backward([matrices], |grad, [matrices], _| {
            let (u, values, vt) = matrices.svd();
            [u.matmul(vt.mt().through_left_vectors(grad.mt(), values).mt())]
        });
        (u.to_dtype(self.dtype()), values.to_dtype(self.dtype()), vt.to_dtype(self.dtype()))
    }

    /// For left singular vectors with the gradient `grad`: the matrices' gradient, times V.
    fn through_left_vectors(self, grad: Self, values: Self) -> Self {
        let turns = self.turns(grad) / values.square().gaps();
        let within = self.matmul(turns * values.unsqueeze(-2));
        if self.size(-2) == self.size(-1) {
            return within;
        }
        // Tall matrices' vectors can also turn out of the space that they span.
        within + (grad - self.matmul(self.mt().matmul(grad))) / values.unsqueeze(-2)
    }

    /// For orthonormal columns with the gradient `grad`: how much it asks each to turn toward each other.
    fn turns(self, grad: Self) -> Self {
        let overlaps = self.mt().matmul(grad);
        overlaps - overlaps.mt()
    }

    /// The matrix of `self[col] - self[row]`, with ones on the diagonal, so that it can be divided by.
    fn gaps(self) -> Self {
        self.unsqueeze(-2) - self.unsqueeze(-1) + self.scope().eye(self.size(-1))
    }
}
