//! The one path of all elementwise ops: promotion, broadcasting, and the node itself.

use torch_shaders::{DType, MapOp};

use crate::scope::Prim;
use crate::shape::Shape;
use crate::tensor::operand::{Arg, Promotion};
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

    /// Makes it an operand of an op in `dtype`. A conversion after the broadcast joins that op's
    /// kernel. One before it is a kernel of its own, but lets a gradient be summed before it is rounded.
    #[track_caller]
    fn converted(self, from: DType, dtype: DType, shape: Shape) -> Self {
        match self.requires_grad() {
            true => self.to_dtype(dtype).broadcast_to(shape),
            // Kernels hold halves as `f32` anyway.
            false if (from, dtype) == (DType::F16, DType::F32) => self.broadcast_to(shape),
            false => self.broadcast_to(shape).to_dtype(dtype),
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
        let (mut shape, mut promotion) = (Shape::default(), Promotion::default());
        // Each operand's dtype, and whether it has the shape so far.
        let mut own = [(DType::Bool, true); 3];
        for (position, &arg) in args.iter().enumerate() {
            let (other, dtype) = arg.describe();
            if position >= conditions {
                promotion.add(arg, &other, dtype);
            }
            own[position].0 = dtype;
            if position == 0 {
                shape = other;
            } else if other != shape {
                let Some(both) = shape.broadcast(&other) else {
                    misuse!("the shapes {shape} and {other} do not broadcast")
                };
                own[position].1 = both == other;
                if both != shape {
                    own[..position].iter_mut().for_each(|(_, fits)| *fits = false);
                    shape = both;
                }
            }
        }
        let dtype = match (typing, promotion.dtype()) {
            (Typing::Numbers | Typing::Integers, DType::Bool) => {
                misuse!("it takes numbers, not bool; convert with `to_dtype`")
            }
            (Typing::Bits | Typing::Integers, dtype) if dtype.is_floating_point() => {
                misuse!("it takes integers, not {dtype}")
            }
            (Typing::Floats, dtype) if !dtype.is_floating_point() => DType::F32,
            (_, dtype) => dtype,
        };

        let scope = self.innermost(args);
        let mut operands = smallvec::SmallVec::<[Temp; 3]>::new();
        for (position, (&arg, (from, fits))) in args.iter().zip(own).enumerate() {
            let dtype = if position < conditions { DType::Bool } else { dtype };
            operands.push(match arg {
                Arg::Number(number) => scope.constant(number, dtype, shape),
                _ if from != dtype => scope.bring(arg).converted(from, dtype, shape),
                _ if fits => scope.bring(arg),
                _ => scope.bring(arg).broadcast_to(shape),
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
