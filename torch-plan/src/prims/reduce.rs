//! Sums, maxima and the like, along one axis.

use torch_shaders::{Addressing, Binding, Expr, Level, ReduceOp, Space, Width};

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer, ReduceShape, Rows};
use crate::lower::{Builder, Context, Place, Step, rows};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduce {
    pub op: ReduceOp,
    pub shape: ReduceShape,
}

impl Primitive for Reduce {
    type Structure = (ReduceOp, Rows);
    type Sizes = ReduceShape;

    fn describe(&self, node: &mut Describer) -> (Self::Structure, ReduceShape) {
        node.pointwise();
        let rows = Rows {
            shape: node.number(self.shape),
            split: self.shape.parts(node.target.profile) > 1,
            one_row: self.shape.rows() == 1,
            is_large: self.shape.is_large(),
            reductions: 1,
            per_row: true,
        };
        ((self.op, rows), self.shape)
    }

    fn class((_, rows): Self::Structure) -> Class {
        Class::Rows(rows)
    }

    fn flops(node: Instance<Self>) -> u64 {
        u64::from(node.sizes.rows()) * u64::from(node.sizes.cols)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        match node.structure {
            (op, Rows { split: true, .. }) => in_two_dispatches(op, node.sizes, cx),
            _ => rows::lower(cx, node.sizes),
        }
    }

    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        let elements = builder.operand(node.id, 0, Level::Element);
        builder.compute(node.id, Expr::Reduce(node.structure.0, elements), level);
    }
}

/// Teams reduce parts of each row into scratch, and a second kernel reduces those.
fn in_two_dispatches(op: ReduceOp, shape: ReduceShape, cx: Context) -> Result<Step> {
    let (anchor, parts) = (cx.group.anchor, shape.parts(cx.target.profile));
    let dtype = cx.trace.node(anchor).dtype;
    let (exact, count) = (dtype.accumulator(), parts * shape.rows());
    let space = Space::Pages(cx.target.pages(count as usize, exact) as u8);
    let binding = Binding { dtype: exact, space };
    let members = |wanted: Level| {
        cx.group.members().filter(move |&(id, level)| level == wanted && id != anchor)
    };

    let mut first = Builder::new(cx);
    first.start_program(cx.group, rows::width(shape));
    members(Level::Element).for_each(|(id, level)| first.add(id, level));
    let elements = first.operand(anchor, 0, Level::Element);
    let partial = first.push(Expr::Reduce(op, elements), exact, Level::Row);
    let scratch = first.bind(Place::Scratch, binding);
    first.store(scratch, partial, Level::Row);

    let mut second = Builder::new(cx);
    second.start_program(cx.group, Width::Scalar);
    let scratch = second.bind(Place::Scratch, binding);
    let partials = second.push(Expr::Load(scratch, Addressing::Flat), exact, Level::Element);
    let total = second.push(Expr::Reduce(op, partials), dtype, Level::Row);
    second.define(anchor, total, Level::Row);
    members(Level::Row).for_each(|(id, level)| second.add(id, level));

    let of_parts = ReduceShape { outer: 1, cols: parts, inner: shape.rows() };
    let launches = vec![
        rows::launch(first, shape, rows::width(shape), parts)?,
        rows::launch(second, of_parts, Width::Scalar, 1)?,
    ];
    Ok(Step { launches, scratch_bytes: u64::from(count) * 4, trial: None })
}
