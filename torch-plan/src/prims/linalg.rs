//! Linear algebra on batches of small matrices, each of which fits in one thread's registers.

use torch_shaders::{DType, Template, Vars, Width, wgsl};

use super::{Alarm, Instance, Primitive, Reason};
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Step, params};

/// The threads in a workgroup. They are few, since each may take a hundred registers.
const TEAM: u32 = 64;

/// Operands: `[…, rows, cols]` matrices, and for [`Problem::Solve`] their right sides, `[…, rows, columns]`. The result is `F32`,
/// and has [`Linalg::width`] elements for each matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Linalg {
    pub problem: Problem,
    pub on_failure: OnFailure,
}

/// What is worked out for each matrix. Several results lie one after another, in the order that is given here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Problem {
    Determinant,
    /// The inverse times the determinant, which a singular matrix has too.
    Adjugate,
    Inverse,
    Solve,
    Cholesky,
    /// The eigenvectors as columns, and the eigenvalues.
    Eigh,
    /// U, S and V of a matrix that has no more columns than rows.
    Svd,
}

/// What a matrix with no inverse or no Cholesky factor does, besides giving NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OnFailure {
    Nothing,
    Fault,
    /// Each matrix's result ends with one more element: 0, or the step that failed, counted from 1.
    Info,
}

impl Problem {
    /// The most rows and columns that a matrix may have.
    pub fn max_side(self) -> usize {
        if matches!(self, Self::Eigh | Self::Svd) { 3 } else { 8 }
    }
}

impl Linalg {
    /// The elements of one matrix's result. `columns` are those of the last operand.
    pub fn width(self, rows: usize, columns: usize) -> usize {
        let values = match self.problem {
            Problem::Determinant => 1,
            Problem::Adjugate | Problem::Inverse | Problem::Solve | Problem::Cholesky => {
                rows * columns
            }
            Problem::Eigh => (rows + 1) * columns,
            Problem::Svd => (rows + 1 + columns) * columns,
        };
        values + usize::from(self.on_failure == OnFailure::Info)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrices {
    count: u32,
    rows: u32,
    cols: u32,
    /// The columns of the last operand.
    last_cols: u32,
}

impl Primitive for Linalg {
    type Structure = Self;
    type Sizes = Matrices;

    fn describe(&self, node: &mut Describer) -> (Self, Matrices) {
        for position in 0..node.operands() {
            node.in_memory(&[node.layout(position).merged()]);
        }
        let [shape, last] = [0, node.operands() - 1].map(|position| node.layout(position).shape);
        let [rows, cols, last_cols] =
            [shape[shape.len() - 2], shape[shape.len() - 1], last[last.len() - 1]]
                .map(|size| size as u32);
        (*self, Matrices { count: shape.numel() as u32 / (rows * cols), rows, cols, last_cols })
    }

    fn class(_: Self) -> Class {
        Class::EPILOGUE
    }

    fn raises(structure: Self) -> bool {
        structure.on_failure == OnFailure::Fault
    }

    fn alarm(node: Instance<Self>) -> Option<Alarm> {
        let reason = match node.structure.problem {
            Problem::Cholesky => {
                "a matrix is not positive definite, from the leading minor of order"
            }
            _ => "a matrix is singular; counted from 1, its first zero pivot is number",
        };
        Self::raises(node.structure)
            .then_some(Alarm { reason: Reason::Other(reason), dtype: DType::U32 })
    }

    /// About a cube of the side for each thread, and for Jacobi's methods four sweeps of three rotations.
    fn flops(node: Instance<Self>) -> u64 {
        let each = match node.structure.problem {
            Problem::Eigh | Problem::Svd => 12 * 60,
            _ => node.sizes.rows.pow(3),
        };
        u64::from(node.sizes.count * threads_for_each(node)) * u64::from(each)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let (Self { problem, on_failure }, Matrices { count, rows, cols, .. }) =
            (node.structure, node.sizes);
        let (has_right, raises) = (problem == Problem::Solve, Self::raises(node.structure));
        let positions = [0, usize::from(has_right)];
        let mut builder = Builder::new(cx);
        builder.takes_tiles(crate::FastPaths::NONE);
        let vars = Vars::default()
            .set_each(
                ["MATRICES", "RIGHT"],
                positions.map(|at| builder.bind_node(node.operand(at))),
            )
            .set_each(
                ["MATRIX_ADDRESS", "RIGHT_ADDRESS"],
                positions.map(|at| builder.addresses(node.id, at, 0).wgsl("at")),
            )
            .set_each(["ROWS", "COLS", "TEAM"], [rows, cols, TEAM])
            .set("HAS_RIGHT", has_right)
            .set("IS_DETERMINANT", problem == Problem::Determinant)
            .set("IS_ADJUGATE", problem == Problem::Adjugate)
            .set("IS_SYMMETRIC", problem == Problem::Eigh)
            .set("GIVES_INFO", on_failure == OnFailure::Info)
            .set("RAISES", raises)
            .set(
                "RAISE",
                if raises { builder.raising(node.id, "reported") } else { String::new() },
            );
        let body = match problem {
            Problem::Cholesky => wgsl::linalg::CHOLESKY,
            Problem::Eigh => wgsl::linalg::EIGH,
            Problem::Svd => wgsl::linalg::SVD,
            _ => wgsl::linalg::ELIMINATION,
        };
        builder.add_program(cx.group, Width::Scalar);
        let columns = threads_for_each(node);
        let (items, width) = (count * columns, node.numel() / count);
        let params = params![items, columns, width];
        Ok(builder
            .finish_template(Template::new(body, vars), &params, items.div_ceil(TEAM))?
            .into())
    }
}

/// The threads that work on each matrix.
fn threads_for_each(node: Instance<Linalg>) -> u32 {
    match node.structure.problem {
        Problem::Adjugate | Problem::Inverse | Problem::Solve => node.sizes.last_cols,
        _ => 1,
    }
}
