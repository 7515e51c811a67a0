//! Ops that raise a [fault](crate::Fault), and arithmetic on integers that raises one where it overflows.

use torch_macros::tensor_ops;
use torch_plan::prims::{Check, Reason};
use torch_shaders::DType;

use crate::tensor::{Operand, Temp, misuse};

const OVERFLOW: &str = "the result does not fit in 32 bits; it is about";

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The same values, unless `is_wrong` is true anywhere. That raises a [fault](crate::Fault) with
    /// `reason` and the element of `reported` there. Both broadcast to this shape.
    ///
    /// The check joins the kernels around it, and nothing waits for it.
    ///
    /// ```
    /// let masses = torch::tensor(&[2.0f32, -1.0], [2]);
    /// let masses = masses.fault_where(masses.le(0), &masses, "a mass must be positive");
    /// let error = masses.reciprocal().try_to_vec::<f32>().unwrap_err();
    /// assert!(error.to_string().ends_with("a mass must be positive: -1"));
    /// ```
    pub fn fault_where(
        self,
        is_wrong: impl Operand<'s>,
        reported: impl Operand<'s>,
        reason: &'static str,
    ) -> Self {
        let scope = self.scope().innermost(&[is_wrong.arg(), reported.arg()]);
        let [values, is_wrong, reported] =
            [self.into(), is_wrong.arg(), reported.arg()].map(|arg| scope.bring(arg));
        if is_wrong.dtype() != DType::Bool {
            misuse!("the condition must be bool, not {}", is_wrong.dtype());
        }
        if let Some(other) =
            [is_wrong, reported].iter().find(|it| it.layout().expand(self.shape()).is_none())
        {
            misuse!("the shape {} does not broadcast to {}", other.shape(), self.shape());
        }
        values.checked(is_wrong, reported, Reason::Other(reason))
    }

    /// `self + other`. Where integers overflow, this raises a [fault](crate::Fault), and `+` wraps.
    pub fn checked_add(self, other: impl Operand<'s>) -> Self {
        let sum = self.add(&other);
        sum.unless_wrapped_from(|| sum.estimate(self) + sum.estimate(other))
    }

    /// `self - other`. Where integers overflow, this raises a [fault](crate::Fault), and `-` wraps.
    pub fn checked_sub(self, other: impl Operand<'s>) -> Self {
        let difference = self.sub(&other);
        difference.unless_wrapped_from(|| difference.estimate(self) - difference.estimate(other))
    }

    /// `self * other`. Where integers overflow, this raises a [fault](crate::Fault), and `*` wraps.
    pub fn checked_mul(self, other: impl Operand<'s>) -> Self {
        let product = self.mul(&other);
        product.unless_wrapped_from(|| product.estimate(self) * product.estimate(other))
    }

    /// An operand of this result, as `F32`.
    fn estimate(self, operand: impl Operand<'s>) -> Self {
        self.scope().bring_as(operand.arg(), DType::F32).broadcast_to(self.shape())
    }

    /// These integers, with a fault where one has wrapped. That puts it a multiple of 2³² from the
    /// `estimate`, which is the same result in `F32`. Other dtypes pass.
    pub(super) fn unless_wrapped_from(self, estimate: impl FnOnce() -> Self) -> Self {
        if !matches!(self.dtype(), DType::I32 | DType::U32) {
            return self;
        }
        let estimate = estimate();
        let has_wrapped = (estimate - self).abs().gt(2f64.powi(31));
        self.checked(has_wrapped, estimate, Reason::Other(OVERFLOW))
    }

    /// These indices, with a fault where one is no position in a dimension of this size.
    pub(super) fn checked_below(self, size: usize) -> Self {
        self.checked(self.to_dtype(DType::U32).ge(size), self, Reason::Index(size as u32))
    }

    /// The operands are of our scope, and broadcast to our shape.
    pub(super) fn checked(self, is_wrong: Self, reported: Self, reason: Reason) -> Self {
        let (shape, dtype) = self.describe();
        let operands = [self, is_wrong, reported].map(|it| it.detach().broadcast_to(shape));
        let checked = self.scope().record(Check(reason), dtype, shape, &operands);
        // The gradient is as wrong as the values are, and the rule may never look at those.
        checked.with_backward(
            [self, is_wrong, reported.detach()],
            move |grad, [_, is_wrong, reported], _| {
                [grad.checked(is_wrong, reported, reason), is_wrong, reported]
            },
        )
    }
}
