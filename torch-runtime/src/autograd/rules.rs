//! The gradient of each primitive. Composed ops get theirs from these.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LN_10};

use smallvec::SmallVec;
use torch_shaders::{DType, MapOp, ReduceOp};

use super::is_grad_enabled;
use crate::ops::OutOfRange;
use crate::tensor::Temp;
use torch_plan::prims::{Cat, Gather, Map, Reduce, Write, Writing};
use torch_plan::{Layout, Prim, ReduceShape};

/// What each operand that needs a gradient gets of `grad`, the gradient of `result`: the view that it goes to, and
/// the share.
pub(super) fn shares<'s>(
    prim: Prim,
    operands: &[Temp<'s>],
    result: Temp<'s>,
    grad: Temp<'s>,
) -> impl Iterator<Item = (Temp<'s>, Temp<'s>)> {
    let mut end = 0;
    operands.iter().enumerate().filter_map(move |(position, &own)| match prim {
        Prim::Cat(Cat { axis }) => {
            let len = own.size(usize::from(axis));
            end += len;
            own.requires_grad().then(|| (own, grad.narrow(usize::from(axis), end - len, len)))
        }
        _ => own.requires_grad().then(|| share(prim, position, operands, result, grad)),
    })
}

fn share<'s>(
    prim: Prim,
    position: usize,
    x: &[Temp<'s>],
    result: Temp<'s>,
    grad: Temp<'s>,
) -> (Temp<'s>, Temp<'s>) {
    let own = x[position];
    match prim {
        // What stands for an op that had no elements to work on.
        Prim::Constant(_) => (own, own.zeros_like()),
        Prim::Map(Map(op)) if result.dtype() == DType::F16 && !rounds_once(op) => {
            let wide: SmallVec<[Temp; 3]> = x.iter().map(|x| x.to_dtype(DType::F32)).collect();
            let [result, grad] = [result, grad].map(|it| it.to_dtype(DType::F32));
            (own, elementwise(op, position, &wide, result, grad).to_dtype(own.dtype()))
        }
        Prim::Map(Map(op)) => (own, elementwise(op, position, x, result, grad)),
        Prim::Reduce(Reduce { op, shape }) => (own, reduction(op, shape, own, result, grad)),
        Prim::Matmul(_) => (own, product(position, x[0], x[1], grad)),
        Prim::Conv(conv) => (own, grad.convolution_gradient(conv, [x[0], x[1]], position)),
        Prim::Pool(pool) => (own, grad.pooling_gradient(pool, own)),
        Prim::Resize(resize) => (own, grad.resizing_gradient(resize, own)),
        Prim::Pad(pad) => (own, grad.padding_gradient(pad)),
        Prim::Claim(_) => (own, grad),
        Prim::Gather(picks @ Gather { dim: axis, axis: picked, .. }) => {
            let table = own.relayout(own.layout().restore(axis.into(), picked));
            let (axis, outside) = (usize::from(axis), OutOfRange::of(picks));
            let zeros = table.zeros_like();
            (table, zeros.scattered(Writing::ScatterAdd, axis, x[1].into(), grad.into(), outside))
        }
        Prim::Write(Write { writing, picks: picks @ Gather { dim: axis, axis: picked, .. } }) => {
            let (axis, region, grad) = (usize::from(axis), x[0].layout(), grad.contiguous());
            let under = || grad.relayout(region.restore(axis, picked));
            let whole = || own.relayout(Layout::contiguous(result.shape()));
            match (writing, position) {
                // Ops write regions only over what has no gradient, so nothing need be masked.
                (Writing::Region | Writing::ScatterAdd, 0) => (whole(), grad),
                (Writing::Scatter, 0) => (whole(), grad.scatter_or_skip(axis, x[2], 0)),
                (Writing::Region, _) => (own, grad.relayout(region)),
                (Writing::Scatter | Writing::ScatterAdd, _) => {
                    (own, under().gathered(axis, x[2].into(), OutOfRange::of(picks)))
                }
            }
        }
        _ => unreachable!(
            "the op that records {prim:?} detaches its operands, and brings its own rule"
        ),
    }
}

/// Whether the op's rule has at most one step that rounds, so that halves need not be widened for it.
fn rounds_once(op: MapOp) -> bool {
    use MapOp::{Add, Cast, Mul, Neg, Relu, Sub, Where};
    matches!(op, Cast | Add | Sub | Neg | Mul | Relu | Where)
}

fn elementwise<'s>(
    op: MapOp,
    position: usize,
    operands: &[Temp<'s>],
    y: Temp<'s>,
    grad: Temp<'s>,
) -> Temp<'s> {
    let (x, first) = (operands[position], position == 0);
    let (a, b) = (operands[0], operands[operands.len() - 1]);
    let other = if first { b } else { a };
    match op {
        MapOp::Cast => grad.to_dtype(x.dtype()),
        MapOp::Add => grad,
        MapOp::Sub | MapOp::Fmod | MapOp::Remainder if first => grad,
        MapOp::Neg | MapOp::Sub => -grad,
        MapOp::Mul => grad * other,
        MapOp::Div if first => grad / b,
        MapOp::Div => -grad * (a / b / b),
        MapOp::Fmod => -grad * (a / b).trunc(),
        MapOp::Remainder => -grad * a.floor_divide(b),
        MapOp::Abs => grad * x.sign(),
        MapOp::Sign | MapOp::Floor | MapOp::Round | MapOp::Trunc | MapOp::FloorDivide => {
            grad.zeros_like()
        }
        MapOp::Exp => grad * y,
        MapOp::Exp2 => grad * (y * LN_2),
        MapOp::Log2 => grad / x / LN_2,
        MapOp::Log10 => grad / LN_10 / x,
        MapOp::Expm1 => grad * x.exp(),
        MapOp::Log => grad / x,
        MapOp::Log1p => grad / (x + 1),
        MapOp::Sqrt => grad / (y * 2),
        MapOp::Rsqrt => grad * (y * y * y * -0.5),
        MapOp::Sin => grad * x.cos(),
        MapOp::Cos => -grad * x.sin(),
        MapOp::Tanh => grad * (1 - y * y),
        MapOp::Sigmoid => grad * (y * (1 - y)),
        MapOp::Erf => grad * ((-x * x).exp() * FRAC_2_SQRT_PI),
        MapOp::Relu => y.le(0).where_cond(0, grad),
        MapOp::Gelu => {
            let density = (x * x * -0.5).exp() * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            grad * (((x * FRAC_1_SQRT_2).erf() + 1) * 0.5 + x * density)
        }
        MapOp::GeluTanh => {
            // Past 10 the slope is 0 or 1, and the square could overflow.
            let (x, scale) = (x.clamp(-10, 10), FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            let share = ((x * x * 0.044_715 + 1) * x * (2.0 * scale)).sigmoid();
            let steepness = (x * x * (3.0 * 0.044_715) + 1) * (2.0 * scale);
            grad * (share + x * share * (1 - share) * steepness)
        }
        MapOp::Pow if first => b.eq(0).where_cond(0, grad * (b * a.pow(b - 1))),
        MapOp::Pow => (a.eq(0) & b.ge(0)).where_cond(0, grad * y * a.log()),
        MapOp::Atan2 => {
            let size = a * a + b * b;
            size.eq(0).where_cond(0, grad * if first { b } else { -a } / size)
        }
        // Equals share the gradient.
        MapOp::Maximum => x.lt(other).where_cond(0, x.eq(other).where_cond(grad * 0.5, grad)),
        MapOp::Minimum => x.gt(other).where_cond(0, x.eq(other).where_cond(grad * 0.5, grad)),
        MapOp::ClampMin => if first { a.ge(b) } else { a.lt(b) }.where_cond(grad, 0),
        MapOp::ClampMax => if first { a.le(b) } else { a.gt(b) }.where_cond(grad, 0),
        MapOp::Lerp if first => grad * (1 - b),
        MapOp::Lerp if position == 1 => grad * b,
        MapOp::Lerp => grad * (operands[1] - a),
        MapOp::Where if position == 1 => a.where_cond(grad, 0),
        MapOp::Where => a.where_cond(0, grad),
        MapOp::IsNan | MapOp::IsFinite | MapOp::Eq | MapOp::Ne | MapOp::Lt | MapOp::Le => {
            unreachable!("{op:?} gives no floats")
        }
        MapOp::Bitcast | MapOp::HalfBits | MapOp::HalfOfBits => {
            unreachable!("the operand of {op:?} is detached")
        }
        MapOp::Not
        | MapOp::And
        | MapOp::Or
        | MapOp::Xor
        | MapOp::ShiftLeft
        | MapOp::ShiftRight
        | MapOp::RandomBits
        | MapOp::FractionOf
        | MapOp::Uniform
        | MapOp::Normal => {
            unreachable!("{op:?} takes no floats")
        }
    }
}

fn reduction<'s>(
    op: ReduceOp,
    ReduceShape { outer, cols, inner }: ReduceShape,
    x: Temp<'s>,
    result: Temp<'s>,
    grad: Temp<'s>,
) -> Temp<'s> {
    let spread = |rows: Temp<'s>| {
        rows.reshape([outer, 1, inner]).expand([outer, cols, inner]).reshape(x.shape())
    };
    let along_rows = |values: Temp<'s>| values.reshape([outer, cols, inner]);
    match op {
        ReduceOp::Sum => spread(grad),
        // Equals share the gradient.
        ReduceOp::Max | ReduceOp::Min | ReduceOp::Peak => {
            let best = x.eq(spread(result)).to_dtype(DType::F32);
            (spread(grad) / spread(along_rows(best).sum_dim(1, true)) * best).to_dtype(x.dtype())
        }
        // The products before and after each element, whose own gradients are right at zeros too.
        ReduceOp::Prod if is_grad_enabled() => {
            let (rows, rest) = (along_rows(x).widened(), cols as usize - 1);
            let start = rows.narrow(1, 0, 1).ones_like().pad(&[0, 0, 0, rest], 0);
            let before = |rows: Temp<'s>| {
                start.linear_scan(rows.narrow(1, 0, rest).pad(&[0, 0, 1, 0], 1), 1, false)
            };
            let others = before(rows) * before(rows.flip(1)).flip(1);
            (spread(grad) * others.reshape(x.shape())).to_dtype(x.dtype())
        }
        // The product of the others, without dividing by zero.
        ReduceOp::Prod => {
            let (is_zero, nonzero) = (x.eq(0), x.eq(0).where_cond(1, x.to_dtype(DType::F32)));
            let other_zeros = spread(along_rows(is_zero).sum_dim(1, true)) - is_zero;
            let others = spread(along_rows(nonzero).prod_dim(1, true)) / nonzero;
            other_zeros.gt(0).where_cond(0, spread(grad) * others).to_dtype(x.dtype())
        }
    }
}

fn product<'s>(position: usize, a: Temp<'s>, b: Temp<'s>, grad: Temp<'s>) -> Temp<'s> {
    let turned = |matrices: Temp<'s>| matrices.transpose(-1, -2);
    let (left, right) = if position == 0 { (grad, turned(b)) } else { (turned(a), grad) };
    // The gradient is made in the order that the operand is stored in, so that what follows fuses.
    let layout = if position == 0 { a.layout() } else { b.layout() };
    let rank = layout.shape.len();
    match layout.strides[rank - 1] > layout.strides[rank - 2] {
        true => turned(turned(right).matmul(turned(left))),
        false => left.matmul(right),
    }
}
