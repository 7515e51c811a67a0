//! The heart of layer norm and RMS norm. As a composition, it would be most of a transformer's nodes.

use torch_shaders::{DType, Expr, Level, MapOp, ReduceOp};

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer, ReduceShape, Rows};
use crate::lower::{Builder, Context, Step, rows};

/// Divides each row by its root mean square.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standardise {
    pub(crate) shape: ReduceShape,
    pub(crate) centred: bool,
    /// The bits of what is added to the variance: its one run-time value.
    pub(crate) eps: u32,
}

impl Standardise {
    /// With `centred`, each row's mean is taken off first.
    #[inline]
    pub fn new(shape: ReduceShape, centred: bool, eps: f32) -> Self {
        Self { shape, centred, eps: eps.to_bits() }
    }
}

impl Primitive for Standardise {
    type Structure = Rows;
    type Sizes = ReduceShape;

    fn describe(&self, node: &mut Describer) -> (Rows, ReduceShape) {
        node.pointwise();
        node.values(&[self.eps]);
        let rows = Rows {
            shape: node.number(self.shape),
            split: false,
            one_row: self.shape.rows() == 1,
            is_large: false,
            reductions: 1 + u8::from(self.centred),
            per_row: false,
        };
        (rows, self.shape)
    }

    fn class(rows: Rows) -> Class {
        Class::Rows(rows)
    }

    fn flops(node: Instance<Self>) -> u64 {
        node.numel().into()
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        rows::lower(cx, node.sizes)
    }

    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        use Level::{Element, Row};
        let mut x = builder.operand(node.id, 0, Element);
        let cols = builder.push_args(&[(node.sizes.cols as f32).to_bits()]);
        let args = [cols, builder.value_args(node.id, 1)];
        let mut push = |expr, level| builder.push(expr, DType::F32, level);
        let [cols, eps] = args.map(|arg| push(Expr::Arg(arg), Row));
        let is_centred = node.structure.reductions == 2;
        if is_centred {
            let sum = push(Expr::Reduce(ReduceOp::Sum, x), Row);
            let mean = push(Expr::Apply(MapOp::Div, vec![sum, cols]), Row);
            x = push(Expr::Apply(MapOp::Sub, vec![x, mean]), Element);
        }
        let squares = push(Expr::Apply(MapOp::Mul, vec![x, x]), Element);
        let sum = push(Expr::Reduce(ReduceOp::Sum, squares), Row);
        let variance = push(Expr::Apply(MapOp::Div, vec![sum, cols]), Row);
        let raised = push(Expr::Apply(MapOp::Add, vec![variance, eps]), Row);
        let factor = push(Expr::Apply(MapOp::Rsqrt, vec![raised]), Row);
        builder.compute(node.id, Expr::Apply(MapOp::Mul, vec![x, factor]), level);
    }
}
