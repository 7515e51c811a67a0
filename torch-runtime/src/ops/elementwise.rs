//! The one path of all elementwise ops: promotion, broadcasting, and the node itself.

use torch_shaders::{DType, MapOp};

use super::fitted;
use crate::scope::{Stack, with_stack};
use crate::shape::{Shape, shapes};
use crate::tensor::operand::{Arg, Promotion};
use crate::tensor::{Scope, Temp, misuse};
use torch_plan::prims;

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
    /// The usual case, which has nothing to promote, broadcast or refuse: floats of this scope with
    /// one shape and dtype, and perhaps numbers after the first.
    #[inline]
    fn map_alike(self, stack: &mut Stack, op: MapOp, args: &[Arg]) -> Option<Temp<'s>> {
        let own = |arg: &Arg| match arg {
            Arg::Temp(temp) if temp.handle.scope == self.id => Some(stack.view(temp.handle)),
            _ => None,
        };
        let first = own(&args[0]).filter(|first| first.dtype.is_floating_point())?;
        let (dtype, shape) = (first.dtype, first.layout.shape);
        let fits = |arg| {
            matches!(arg, &Arg::Number(_))
                || own(arg).is_some_and(|view| view.dtype == dtype && view.layout.shape == shape)
        };
        if !args[1..].iter().all(fits) {
            return None;
        }
        let mut views = [0; 3];
        for (view, arg) in views.iter_mut().zip(args) {
            *view = match arg {
                Arg::Temp(temp) => temp.handle.view,
                Arg::Number(number) => {
                    stack
                        .push(
                            self.id,
                            prims::Constant::of(number.bits(dtype)).into(),
                            dtype,
                            shape,
                            &[],
                        )
                        .view
                }
                Arg::Tensor(_) | Arg::Param(_) => return None,
            };
        }
        Some(Temp::new(stack.push(
            self.id,
            prims::Map(op).into(),
            dtype,
            shape,
            &views[..args.len()],
        )))
    }

    /// Applies `op`. The condition of a `Where` takes no part in promotion.
    #[track_caller]
    pub(super) fn map(self, op: MapOp, typing: Typing, args: &[Arg]) -> Temp<'s> {
        if matches!(typing, Typing::Any | Typing::Numbers | Typing::Floats)
            && op != MapOp::Where
            && let Some(result) = with_stack(|stack| self.map_alike(stack, op, args))
        {
            return result;
        }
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
                let both = fitted(shapes::broadcast(&shape, &other));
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
                Arg::Number(number) if typing == Typing::Predicate => {
                    scope.constant(number, dtype, shape)
                }
                Arg::Number(number) => scope.operand(number, dtype, shape),
                _ if from != dtype => scope.bring(arg).converted(from, dtype, shape),
                _ if fits => scope.bring(arg),
                _ => scope.bring(arg).broadcast_to(shape),
            });
        }
        scope.record(
            prims::Map(op),
            if typing == Typing::Predicate { DType::Bool } else { dtype },
            shape,
            &operands,
        )
    }
}
