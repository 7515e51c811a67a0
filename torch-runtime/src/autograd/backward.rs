//! Walks a recording backwards, from a result to the junctions where its gradient ends.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::views::Shares;
use super::{GradMode, Rule, rules};
use crate::autocast::Autocast;
use crate::scope::{Call, Flow, Forward, Handle, Junction, with_stack};
use crate::tensor::{Scope, Temp, misuse};
use torch_plan::Prim;

/// Something that gradients flow to. The order is that of the program: a junction stands after the
/// nodes that came before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Receiver {
    nodes_before: u32,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Junction(u32),
    Node,
}

struct BackwardPass<'s> {
    scope: Scope<'s>,
    shares: BTreeMap<Receiver, Shares<'s>>,
}

impl Drop for BackwardPass<'_> {
    fn drop(&mut self) {
        with_stack(|stack| stack.charge_to(None));
    }
}

/// The gradient of each parameter, and of each input from `with_grad`, that `output` depends on.
#[track_caller]
pub(super) fn backpropagate<'s>(
    output: Temp<'s>,
    gradient: Temp<'s>,
) -> Vec<(Arc<dyn Any>, Temp<'s>)> {
    // A gradient has the dtypes of its forward op.
    let _off = (GradMode::set(false), Autocast::set(false));
    let scope = output.scope();
    let mut pass = BackwardPass { scope, shares: BTreeMap::new() };
    let (mut reached, mut positions) = (Vec::new(), FxHashMap::default());
    pass.send(output, gradient);

    while let Some((target, shares)) = pass.shares.pop_last() {
        match target.kind {
            Kind::Node => {
                let Forward { prim, result, operands, site } =
                    with_stack(|stack| stack.forward(scope.id, target.nodes_before));
                if matches!(prim, Prim::ResultOf(_)) {
                    misuse!(
                        "the kernel {:?} at {} has no backward rule; give its result one with `with_backward`, or `detach()` it",
                        site.op,
                        site.location
                    );
                }
                with_stack(|stack| stack.charge_to(Some(site)));
                let operands: smallvec::SmallVec<[Temp; 3]> =
                    operands.into_iter().map(Temp::new).collect();
                let (result, grad) = (Temp::new(result), shares.total(Temp::new(result)));
                for (position, _) in
                    operands.iter().enumerate().filter(|(_, operand)| operand.requires_grad())
                {
                    let (to, share) = rules::share(prim, position, &operands, result, grad);
                    pass.send(to, share);
                }
            }
            Kind::Junction(at) => {
                let Junction { view, purpose, site, .. } =
                    with_stack(|stack| stack.junction(scope.id, at).clone());
                with_stack(|stack| stack.charge_to(Some(site)));
                let result = pass.temp(view);
                let grad = shares.total(result);
                if let Some(rule) = purpose.downcast_ref::<Rule>() {
                    pass.apply(rule, result, grad);
                    continue;
                }
                // A parameter that was lifted several times has a junction for each.
                match *positions.entry(Arc::as_ptr(&purpose).addr()).or_insert(reached.len()) {
                    new if new == reached.len() => reached.push((purpose, grad)),
                    known => reached[known].1 += grad,
                }
            }
        }
    }
    reached
}

impl<'s> BackwardPass<'s> {
    fn temp(&self, view: u32) -> Temp<'s> {
        Temp::new(Handle { scope: self.scope.id, view })
    }

    /// Adds `grad` to the gradient of what the view `to` shows.
    #[track_caller]
    fn send(&mut self, to: Temp<'s>, grad: Temp<'s>) {
        let view = with_stack(|stack| *stack.view(to.handle));
        let target = match view.flow {
            Flow::None => return,
            Flow::Node => Receiver { nodes_before: view.node, kind: Kind::Node },
            Flow::Junction(at) => Receiver {
                nodes_before: with_stack(|stack| stack.junction(self.scope.id, at).position),
                kind: Kind::Junction(at),
            },
            Flow::Cut(location) => misuse!(
                "the gradient cannot pass {location}, where a value that needed one was escaped, assigned or used in a \
                 scope that runs apart; pass it as a `Temp`, or `detach()` it there if the cut is meant"
            ),
        };
        let whole = self.temp(with_stack(|stack| match target.kind {
            Kind::Node => stack.own_view(self.scope.id, view.node),
            Kind::Junction(at) => stack.junction(self.scope.id, at).view,
        }));
        self.shares.entry(target).or_default().add(view.layout, grad, whole);
    }

    #[track_caller]
    fn apply(&mut self, rule: &Rule, result: Temp<'s>, grad: Temp<'s>) {
        let inputs: Vec<_> = rule.inputs.iter().map(|&view| self.temp(view)).collect();
        let grads = Call::suspended(|| (rule.backward)(grad, &inputs, result));
        for (position, (input, grad)) in inputs.into_iter().zip(grads).enumerate() {
            if grad.shape() != input.shape() {
                misuse!(
                    "a backward rule gave the shape {} for input {position}, which is {}",
                    grad.shape(),
                    input.shape()
                );
            }
            self.send(input, self.scope.bring(grad.into()).to_dtype(input.dtype()));
        }
    }
}
