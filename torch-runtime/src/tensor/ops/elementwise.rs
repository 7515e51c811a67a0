//! The one path of all elementwise ops: promotion, broadcasting, and the node itself.

use torch_shaders::{DType, MapOp};

use crate::scope::Prim;
use crate::shape::Shape;
use crate::tensor::operand::{Arg, promote};
use crate::tensor::{Scope, Temp, misuse};

/// How an op's dtypes follow from its operands' promoted one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Typing {
    /// It computes in that dtype and gives it.
    Any,
    /// The same, but truth values are refused.
    Numbers,
    /// The same, but integers and truth values become `F32`.
    Floats,
    /// The same, but floats are refused.
    Bits,
    /// The same, but only integers are taken.
    Integers,
    /// It computes in that dtype and gives `Bool`.
    Predicate,
}

impl<'s> Temp<'s> {
    #[track_caller]
    pub(super) fn unary(self, op: MapOp, typing: Typing) -> Self {
        self.scope().map(op, typing, &[Arg::Temp(self)])
    }

    /// A conversion after the broadcast joins its user's kernel. One before it is a kernel of its own,
    /// but lets a gradient be summed before it is rounded.
    #[track_caller]
    fn converted(self, dtype: DType, shape: Shape) -> Self {
        match self.dtype() == dtype {
            true => self.expand(shape),
            false if self.requires_grad() => self.to_dtype(dtype).expand(shape),
            false => self.expand(shape).to_dtype(dtype),
        }
    }

    #[track_caller]
    pub(super) fn binary(self, op: MapOp, typing: Typing, other: Arg) -> Self {
        self.scope().map(op, typing, &[Arg::Temp(self), other])
    }
}

impl<'s> Scope<'s> {
    /// Applies `op`. The condition of a `Where` takes no part in promotion.
    #[track_caller]
    pub(super) fn map(self, op: MapOp, typing: Typing, args: &[Arg]) -> Temp<'s> {
        let conditions = usize::from(op == MapOp::Where);
        let dtype = match (typing, promote(&args[conditions..])) {
            (Typing::Numbers | Typing::Integers, DType::Bool) => {
                misuse!("it takes numbers, not bool; convert with `to_dtype`")
            }
            (Typing::Bits | Typing::Integers, dtype) if dtype.is_floating_point() => {
                misuse!("it takes integers, not {dtype}")
            }
            (Typing::Floats, dtype) if !dtype.is_floating_point() => DType::F32,
            (_, dtype) => dtype,
        };
        let mut shape = Shape::default();
        for arg in args {
            let (other, _) = arg.describe();
            let Some(both) = shape.broadcast(&other) else {
                misuse!("the shapes {shape} and {other} do not broadcast")
            };
            shape = both;
        }

        let scope = self.innermost(args);
        let mut operands = smallvec::SmallVec::<[Temp; 3]>::new();
        for (position, &arg) in args.iter().enumerate() {
            let dtype = if position < conditions { DType::Bool } else { dtype };
            operands.push(match arg {
                Arg::Number(number) => scope.constant(number, dtype, shape),
                _ => scope.bring(arg).converted(dtype, shape),
            });
        }
        scope.record(
            Prim::Map(op),
            if typing == Typing::Predicate { DType::Bool } else { dtype },
            shape,
            &operands,
        )
    }
}
