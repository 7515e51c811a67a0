//! Gradients. The scope is the tape: [`Temp::backward`] adds the gradient ops to the same recording,
//! so the forward pass, the backward pass and the optimiser's step are fused and laid out together.

mod backward;
mod rules;
mod views;

use std::sync::Arc;

use self::backward::Goal;
use crate::autocast::is_autocast_enabled;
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

/// Runs `f`, and keeps nothing of what it computes on the way for the backward pass, which computes that again. Values
/// and random numbers are the same. This is PyTorch's `checkpoint`. A scope's option `fit` chooses such stretches by itself.
///
/// ```
/// use torch::prelude::*;
///
/// let (layer, x) = (nn::Linear::new(64, 64), torch::randn([1000, 64]));
/// scope!(<x> {
///     let block = |x| layer.forward(layer.forward(x).gelu()).gelu();
///     (0..8).fold(x, |x, _| torch::recompute(|| block(x))).sum().backward();
/// });
/// ```
pub fn recompute<R>(f: impl FnOnce() -> R) -> R {
    let start = with_stack(|stack| stack.place());
    let result = f();
    with_stack(|stack| stack.end_stretch(start));
    result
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
struct Input {
    /// The value that it was made of, where its gradient goes next.
    source: ViewId,
}

/// From the gradient of a result, its inputs and the result, to the gradients of the inputs.
type Backward = dyn for<'t> Fn(Temp<'t>, &[Temp<'t>], Temp<'t>) -> Vec<Temp<'t>>;

/// The junction of [`Temp::with_backward`].
struct Rule {
    inputs: Vec<ViewId>,
    backward: Box<Backward>,
    /// For a user's rule, the result with the gradient that the rule replaces, if it had one.
    replaced: Option<ViewId>,
    /// Whether a user's rule was given inside `autocast`, and so runs inside it too.
    is_autocast: bool,
}

/// The gradients of the number `output` with respect to `inputs`, which come from
/// [`Temp::with_grad`] or are lifted parameters. No parameter's gradient is touched.
///
/// An input that `output` does not depend on gets zeros. The results have gradients of their own, as with
/// PyTorch's `create_graph`, so a loss can be made of them. Those cost the GPU nothing unless they are asked for.
///
/// ```
/// use torch::prelude::*;
///
/// let [slope, curvature] = scope!({
///     let x = torch::scalar(2.0).with_grad();
///     let [slope] = torch::autograd::grad(x * x * x * x, [x]);
///     let [curvature] = torch::autograd::grad(slope, [x]);
///     escape!([slope, curvature])
/// });
/// assert_eq!((slope.item::<f32>(), curvature.item::<f32>()), (32.0, 48.0));
/// ```
///
/// # Panics
/// As [`Temp::backward`] does, and if `output` was computed inside a [`no_grad`] that is still open.
#[track_caller]
pub fn grad<'s, const N: usize>(output: Temp<'s>, inputs: [Temp<'s>; N]) -> [Temp<'s>; N] {
    let _call = Call::enter("grad");
    let scope = output.scope().innermost(&inputs.map(Arg::Temp));
    let (output, mut inputs) = (scope.bring(output.into()), inputs);
    if !output.requires_grad() && !is_grad_enabled() {
        misuse!("the output was computed inside `no_grad`, so it has no gradient");
    }
    for (position, input) in inputs.iter_mut().enumerate() {
        *input = scope.bring(Arg::Temp(*input));
        if !matches!(input.flow(), Flow::Junction(_)) {
            misuse!("input {position} is not from `with_grad()`, nor a lifted `Param`");
        }
    }
    output.pull_back(output.unit_gradient(), inputs)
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
        let _off = GradMode::set(false);
        let gradient = gradient.detach().to_dtype(self.dtype()).expand(self.shape());
        for (purpose, grad) in backward::backpropagate(output, gradient, Goal::Parameters) {
            if let Some(param) = purpose.downcast_ref::<Shared>() {
                param.accumulate(grad);
            }
        }
    }

    /// Whether a gradient would flow back from this value.
    pub fn requires_grad(self) -> bool {
        self.flow() != Flow::None
    }

    /// The same values, as an input that [`grad`] can differentiate with respect to. A gradient also goes on to
    /// whatever they were computed from.
    #[track_caller]
    #[must_use]
    pub fn with_grad(self) -> Self {
        let _call = Call::enter("with_grad");
        if !self.dtype().is_floating_point() {
            misuse!("only floats have gradients, not {}", self.dtype());
        }
        let source = if is_grad_enabled() { self } else { self.detach() }.handle.view;
        Self::new(with_stack(|stack| stack.join(self.handle, Arc::new(Input { source }))))
    }

    /// The same values, with a backward rule of your own in place of that of the ops which made them.
    ///
    /// `backward` gets the gradient of this result, `inputs`, and the result itself. It gives the
    /// gradient of each input, in that input's shape. It runs inside [`autocast`](crate::autocast) if this
    /// call does, and a gradient of a gradient follows its ops.
    ///
    /// `inputs` must include all that the result depends on and that needs a gradient. Otherwise the backward
    /// pass panics, unless the result was detached first.
    #[track_caller]
    #[must_use]
    pub fn with_backward<const N: usize>(
        self,
        inputs: [Self; N],
        backward: impl for<'t> Fn(Temp<'t>, [Temp<'t>; N], Temp<'t>) -> [Temp<'t>; N] + 'static,
    ) -> Self {
        let _call = Call::enter("with_backward");
        let scope = self.scope().innermost(&inputs.map(Arg::Temp));
        let (given, is_users) = (scope.bring(self.into()), Call::op() == "with_backward");
        let replaced = (is_users && given.requires_grad()).then_some(given.handle.view);
        let result = given.detach();
        if !is_grad_enabled()
            || !self.dtype().is_floating_point()
            || (replaced.is_none() && !inputs.iter().any(|input| input.requires_grad()))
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
        let is_autocast = is_users && is_autocast_enabled();
        // It never leaves this thread; the `Arc` is for the parameters that stand in the same list.
        #[allow(clippy::arc_with_non_send_sync)]
        let rule = Arc::new(Rule { inputs: views, backward, replaced, is_autocast });
        Self::new(with_stack(|stack| stack.join(result.handle, rule)))
    }

    /// The same values, with the gradient that `spelt_out` has. That computes them from `inputs` in ops that have
    /// gradients, and is recorded only if one is asked for.
    #[track_caller]
    pub(crate) fn differentiated_as<const N: usize>(
        self,
        inputs: [Self; N],
        spelt_out: impl for<'t> Fn([Temp<'t>; N]) -> Temp<'t> + 'static,
    ) -> Self {
        self.detach().with_backward(inputs, move |grad, inputs, _| {
            let on = GradMode::set(true);
            let inputs = inputs.map(|it| if it.requires_grad() { it.with_grad() } else { it });
            let again = spelt_out(inputs);
            drop(on);
            again.pull_back(grad.to_dtype(again.dtype()), inputs)
        })
    }

    /// From the `gradient` of this value, those of `inputs` of the same scope. An input that is no junction gets zeros.
    #[track_caller]
    pub(crate) fn pull_back<const N: usize>(self, gradient: Self, inputs: [Self; N]) -> [Self; N] {
        let junction = |input: Self| match input.flow() {
            Flow::Junction(at) => Some(at),
            _ => None,
        };
        let wanted: Vec<_> = inputs.into_iter().filter_map(junction).collect();
        let reached = backward::backpropagate(self, gradient, Goal::Junctions(&wanted));
        let mut grads = inputs;
        for grad in &mut grads {
            let purpose = junction(*grad)
                .map(|at| with_stack(|stack| stack.junction(self.scope().id, at).purpose.clone()));
            let own = purpose.and_then(|own| reached.iter().find(|it| Arc::ptr_eq(&it.0, &own)));
            *grad = match own {
                Some((_, whole)) => whole.contiguous().relayout(grad.layout()),
                None => grad.zeros_like(),
            };
        }
        grads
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
