//! Gradients. The scope is the tape: [`Temp::backward`] adds the gradient ops to the same recording,
//! so the forward pass, the backward pass and the optimiser's step are fused and laid out together.

mod backward;
mod rules;
mod views;

use std::sync::Arc;

use crate::scope::{Call, Flow, ViewId, with_stack};
use crate::tensor::operand::Arg;
use crate::tensor::param::Shared;
use crate::tensor::{Operand, Temp, misuse};

/// Whether ops on this thread record how to differentiate them.
pub fn is_grad_enabled() -> bool {
    with_stack(|stack| stack.is_grad_enabled())
}

/// Runs `f` so that nothing that it computes on this thread has a gradient.
pub fn no_grad<R>(f: impl FnOnce() -> R) -> R {
    let _off = GradMode::set(false);
    f()
}

/// Restores the earlier setting when it is dropped.
pub(crate) struct GradMode(bool);

impl GradMode {
    pub(crate) fn set(enabled: bool) -> Self {
        Self(with_stack(|stack| stack.set_grad_enabled(enabled)))
    }
}

impl Drop for GradMode {
    fn drop(&mut self) {
        with_stack(|stack| stack.set_grad_enabled(self.0));
    }
}

/// The junction of [`Temp::with_grad`].
struct Input;

/// From the gradient of a result, its inputs and the result, to the gradients of the inputs.
type Backward = dyn for<'t> Fn(Temp<'t>, &[Temp<'t>], Temp<'t>) -> Vec<Temp<'t>>;

/// The junction of [`Temp::with_backward`].
struct Rule {
    inputs: Vec<ViewId>,
    backward: Box<Backward>,
}

/// The gradients of the number `output` with respect to `inputs`, which come from
/// [`Temp::with_grad`] or are lifted parameters. No parameter's gradient is touched.
///
/// An input that `output` does not depend on gets zeros. The results have no gradients themselves.
///
/// ```
/// use torch::prelude::*;
///
/// let slope = scope!({
///     let x = torch::scalar(3.0).with_grad();
///     let [slope] = torch::autograd::grad(x * x, [x]);
///     escape!(slope)
/// });
/// assert_eq!(slope.item::<f32>(), 6.0);
/// ```
#[track_caller]
pub fn grad<'s, const N: usize>(output: Temp<'s>, inputs: [Temp<'s>; N]) -> [Temp<'s>; N] {
    let _call = Call::enter("grad");
    let scope = output.scope().innermost(&inputs.map(Arg::Temp));
    let output = scope.bring(output.into());
    let reached = backward::backpropagate(output, output.unit_gradient());
    let mut grads = inputs;
    for (position, grad) in grads.iter_mut().enumerate() {
        let input = scope.bring(Arg::Temp(*grad));
        let Flow::Junction(junction) = input.flow() else {
            misuse!("input {position} is not from `with_grad()`, nor a lifted `Param`");
        };
        let leaf = with_stack(|stack| stack.junction(scope.id, junction).purpose.clone());
        *grad = match reached.iter().find(|(known, _)| Arc::ptr_eq(known, &leaf)) {
            Some((_, whole)) => whole.contiguous().relayout(input.layout()),
            None => input.zeros_like(),
        };
    }
    grads
}

impl<'s> Temp<'s> {
    /// Adds the gradient of this number to that of every [`Param`](crate::Param) that it depends on.
    ///
    /// # Panics
    /// If it is not one number, if it depends on no parameter, or if it depends on a value that was
    /// escaped from one that needed a gradient. `escape!(x.detach())` says that such a cut is meant.
    #[track_caller]
    pub fn backward(self) {
        let _call = Call::enter("backward");
        self.backward_with(self.unit_gradient());
    }

    /// Like [`backward`](Self::backward), for a value of any shape whose own gradient is `gradient`.
    #[track_caller]
    pub fn backward_with(self, gradient: impl Operand<'s>) {
        let _call = Call::enter("backward");
        let scope = self.scope().innermost(&[gradient.arg()]);
        let (output, gradient) = (scope.bring(self.into()), scope.bring(gradient.arg()));
        if !output.requires_grad() {
            misuse!("this value depends on no `Param` that learns");
        }
        let reached = backward::backpropagate(
            output,
            gradient.detach().to_dtype(self.dtype()).expand(self.shape()),
        );

        let _off = GradMode::set(false);
        for (purpose, grad) in reached {
            if let Some(param) = purpose.downcast_ref::<Shared>() {
                param.accumulate(grad);
            }
        }
    }

    /// Whether a gradient would flow back from this value.
    pub fn requires_grad(self) -> bool {
        self.flow() != Flow::None
    }

    /// The same values, as an input that [`grad`] can differentiate with respect to. Gradients stop here.
    #[track_caller]
    #[must_use]
    pub fn with_grad(self) -> Self {
        let _call = Call::enter("with_grad");
        if !self.dtype().is_floating_point() {
            misuse!("only floats have gradients, not {}", self.dtype());
        }
        Self::new(with_stack(|stack| stack.join(self.handle, Arc::new(Input))))
    }

    /// The same values, with a backward rule of your own in place of that of the ops which made them.
    ///
    /// `backward` gets the gradient of this result, `inputs`, and the result itself. It gives the
    /// gradient of each input, in that input's shape.
    #[track_caller]
    #[must_use]
    pub fn with_backward<const N: usize>(
        self,
        inputs: [Self; N],
        backward: impl for<'t> Fn(Temp<'t>, [Temp<'t>; N], Temp<'t>) -> [Temp<'t>; N] + 'static,
    ) -> Self {
        let _call = Call::enter("with_backward");
        let scope = self.scope().innermost(&inputs.map(Arg::Temp));
        let result = scope.bring(self.into()).detach();
        if !is_grad_enabled()
            || !self.dtype().is_floating_point()
            || !inputs.iter().any(|input| input.requires_grad())
        {
            return result;
        }
        let mut views = Vec::with_capacity(N);
        for input in inputs {
            views.push(scope.bring(input.into()).handle.view);
        }
        let backward: Box<Backward> = Box::new(move |grad, inputs, result| {
            backward(grad, std::array::from_fn(|at| inputs[at]), result).into()
        });
        // It never leaves this thread; the `Arc` is for the parameters that stand in the same list.
        #[allow(clippy::arc_with_non_send_sync)]
        let rule = Arc::new(Rule { inputs: views, backward });
        Self::new(with_stack(|stack| stack.join(result.handle, rule)))
    }

    /// The same values, through which an `empty` operand that had no part in them gets its gradient.
    #[track_caller]
    pub(crate) fn beside_empty(self, empty: Self) -> Self {
        match empty.requires_grad() {
            true => self.with_backward([self, empty], |grad, [_, it], _| [grad, it.zeros_like()]),
            false => self,
        }
    }

    fn flow(self) -> Flow {
        with_stack(|stack| stack.view(self.handle).flow)
    }

    #[track_caller]
    fn unit_gradient(self) -> Self {
        if self.numel() != 1 {
            misuse!(
                "a value of the shape {} is not one number; reduce it, or use `backward_with`",
                self.shape()
            );
        }
        self.ones_like()
    }
}

#[torch_macros::tensor_ops]
impl<'s> Temp<'s> {
    /// The same values, with no gradient flowing back through them.
    pub fn detach(self) -> Self {
        Self::new(with_stack(|stack| stack.with_flow(self.handle, Flow::None)))
    }
}
