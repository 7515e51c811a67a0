//! Inverses, determinants, linear systems and Cholesky factors, for batches of small matrices.

use torch_macros::tensor_ops;
use torch_plan::prims::{Linalg, OnFailure, Problem};
use torch_shaders::DType;

use super::fitted;
use crate::shape::{Shape, ShapeEdits, shapes};
use crate::tensor::operand::promote;
use crate::tensor::{Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The determinant of each matrix in the last two dimensions, of up to 8×8. Its gradient is right at
    /// singular matrices too.
    pub fn det(self) -> Self {
        let (batch, side) = self.squares(Problem::Determinant);
        let matrices = self.widened();
        let determinants = match side {
            0 => self.scope().ones(batch),
            _ => self.worked_out(Problem::Determinant, OnFailure::Nothing, None).reshape(batch),
        };
        determinants
            .with_backward([matrices], |grad, [matrices], _| {
                [grad.unsqueeze(-1).unsqueeze(-1) * matrices.adjugate().mt()]
            })
            .to_dtype(self.dtype())
    }

    /// The inverse of each matrix in the last two dimensions, of up to 8×8. A singular one raises a
    /// [fault](crate::Fault).
    ///
    /// ```
    /// let matrix = torch::tensor(&[2.0f32, 1.0, 0.0, 4.0], [2, 2]);
    /// assert_eq!(matrix.inv().to_vec::<f32>(), [0.5, -0.125, 0.0, 0.25]);
    /// ```
    pub fn inv(self) -> Self {
        self.inverted(OnFailure::Fault).0
    }

    /// Like [`inv`](Self::inv), where a singular matrix gives NaN. The second result has an `I32` for each matrix: 0, or
    /// the number of its first zero pivot, counted from 1.
    pub fn inv_ex(self) -> (Self, Self) {
        with_info(self.inverted(OnFailure::Info))
    }

    /// The `x` for which `self.matmul(x)` is `right`, for matrices of up to 8×8. A singular one raises a
    /// [fault](crate::Fault).
    ///
    /// `right` is `[…, rows, columns]`, and the batches broadcast. It holds vectors if it has one dimension, or our
    /// shape without the last.
    pub fn solve(self, right: impl Operand<'s>) -> Self {
        self.solved(self.scope().lift(right), OnFailure::Fault).0
    }

    /// Like [`solve`](Self::solve), where a singular matrix gives NaN. The second result is that of
    /// [`inv_ex`](Self::inv_ex), for each matrix of the broadcast batch.
    pub fn solve_ex(self, right: impl Operand<'s>) -> (Self, Self) {
        with_info(self.solved(self.scope().lift(right), OnFailure::Info))
    }

    /// The lower triangular `L` for which `L·Lᵀ` is each symmetric matrix, of up to 8×8. Only the lower triangle is read.
    /// A matrix that is not positive definite raises a [fault](crate::Fault).
    pub fn cholesky(self) -> Self {
        self.factored(OnFailure::Fault).0
    }

    /// Like [`cholesky`](Self::cholesky), where a matrix that is not positive definite gives NaN. The second result has an
    /// `I32` for each matrix: 0, or the order of its first leading minor that is not positive.
    pub fn cholesky_ex(self) -> (Self, Self) {
        with_info(self.factored(OnFailure::Info))
    }

    fn inverted(self, on_failure: OnFailure) -> (Self, Option<Self>) {
        let (_, side) = self.squares(Problem::Inverse);
        let matrices = self.widened();
        let (inverses, info) =
            self.worked_out(Problem::Inverse, on_failure, None).unpacked([side; 2], on_failure);
        let inverses = inverses.with_backward([matrices], |grad, _, inverses| {
            [-inverses.mt().matmul(grad).matmul(inverses.mt())]
        });
        (inverses.to_dtype(self.dtype()), info)
    }

    /// The inverses times the determinants, for `F32`. Only its gradient needs the matrices to have inverses.
    fn adjugate(self) -> Self {
        let adjugates = self.worked_out(Problem::Adjugate, OnFailure::Nothing, None);
        adjugates.reshape(self.shape()).differentiated_as([self], |[matrices]| {
            matrices.det().unsqueeze(-1).unsqueeze(-1) * matrices.inverted(OnFailure::Nothing).0
        })
    }

    /// `right` is of our scope, or of one further in.
    fn solved(self, right: Self, on_failure: OnFailure) -> (Self, Option<Self>) {
        let (own_batch, side) = self.squares(Problem::Solve);
        let has_vectors = right.dim() == 1 || right.shape()[..] == self.shape()[..self.dim() - 1];
        let columns = if has_vectors { right.unsqueeze(-1) } else { right };
        if columns.dim() < 2 || columns.size(-2) != side {
            misuse!(
                "a right side of the shape {} does not fit matrices of the shape {}",
                right.shape(),
                self.shape()
            );
        }
        let batch = fitted(shapes::broadcast(&own_batch, &columns.batch()));
        let matrices = right.scope().bring(self.into());
        let [left_shape, right_shape] =
            [side, columns.size(-1)].map(|cols| of(batch, [side, cols]));
        let inputs = [matrices.widened().expand(left_shape), columns.widened().expand(right_shape)];

        let columns = columns.in_memory().expand(right_shape);
        let (solutions, info) = (matrices.in_memory().expand(left_shape))
            .worked_out(Problem::Solve, on_failure, Some(columns))
            .unpacked([side, columns.size(-1)], on_failure);
        // The gradient is computed through the check, and so has its fault, only if it solves with one too.
        let again = if on_failure == OnFailure::Fault { on_failure } else { OnFailure::Nothing };
        let solutions = solutions.with_backward(inputs, move |grad, [matrices, _], solutions| {
            let (of_right, _) = matrices.mt().solved(grad, again);
            [-of_right.matmul(solutions.mt()), of_right]
        });
        let solutions = solutions.to_dtype(promote(&[self.into(), right.into()]));
        (if has_vectors { solutions.squeeze(-1) } else { solutions }, info)
    }

    fn factored(self, on_failure: OnFailure) -> (Self, Option<Self>) {
        let (_, side) = self.squares(Problem::Cholesky);
        let matrices = self.widened();
        let (factors, info) =
            self.worked_out(Problem::Cholesky, on_failure, None).unpacked([side; 2], on_failure);
        // L⁻ᵀ·Φ·L⁻¹, where Φ is half of Lᵀ·grad with its lower triangle mirrored.
        let factors = factors.with_backward([matrices], |grad, _, factors| {
            let lower = factors.mt().matmul(grad).tril(0);
            let mirrored = (lower + lower.tril(-1).mt()) * 0.5;
            let (half_way, _) = factors.mt().solved(mirrored, OnFailure::Nothing);
            [factors.mt().solved(half_way.mt(), OnFailure::Nothing).0]
        });
        (factors.to_dtype(self.dtype()), info)
    }

    /// Each matrix, transposed.
    pub(super) fn mt(self) -> Self {
        self.transpose(-1, -2)
    }

    /// The dimensions before the last two.
    fn batch(self) -> Shape {
        self.shape()[..self.dim() - 2].into()
    }

    /// The rows and the columns, once they are known to suit the `problem`.
    pub(super) fn small_matrices(self, problem: Problem) -> [usize; 2] {
        let (shape, most) = (self.shape(), problem.max_side());
        let [.., rows, cols] = shape[..] else {
            misuse!("it takes matrices, not the shape {shape}")
        };
        if rows.max(cols) > most {
            misuse!("it takes matrices of up to {most}×{most}, not the shape {shape}");
        }
        [rows, cols]
    }

    /// The batch and the side, once these are known to be square matrices that suit the `problem`.
    pub(super) fn squares(self, problem: Problem) -> (Shape, usize) {
        let [rows, cols] = self.small_matrices(problem);
        if rows != cols {
            misuse!("it takes square matrices, not the shape {}", self.shape());
        }
        (self.batch(), rows)
    }

    /// The results of each matrix along a last dimension, as `F32` and with no gradient. `right` has our batch and scope.
    pub(super) fn worked_out(
        self,
        problem: Problem,
        on_failure: OnFailure,
        right: Option<Self>,
    ) -> Self {
        let (prim, last) = (Linalg { problem, on_failure }, right.unwrap_or(self));
        let mut shape = self.batch();
        shape.push(prim.width(self.size(-2), last.size(-1)));
        if last.numel() == 0 {
            return self.scope().zeros(shape);
        }
        let operands = [self, last].map(|it| it.detach().in_memory());
        self.scope().record(prim, DType::F32, shape, &operands[..1 + usize::from(right.is_some())])
    }

    /// Splits such results into matrices of this `size`, and their `info` if they have that.
    fn unpacked(self, size: [usize; 2], on_failure: OnFailure) -> (Self, Option<Self>) {
        let info =
            (on_failure == OnFailure::Info).then(|| self.select(-1, -1).to_dtype(DType::I32));
        (self.narrow(-1, 0, size[0] * size[1]).unflatten(-1, size), info)
    }
}

fn with_info<'s>((values, info): (Temp<'s>, Option<Temp<'s>>)) -> (Temp<'s>, Temp<'s>) {
    (values, info.expect("it was asked for"))
}

/// The shape of a batch of matrices.
#[track_caller]
fn of(mut batch: Shape, [rows, cols]: [usize; 2]) -> Shape {
    batch.push(rows);
    batch.push(cols);
    batch
}
