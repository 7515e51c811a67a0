//! Walks a recording backwards, from a result to the junctions where its gradient ends.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::Location;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::views::Shares;
use super::{Input, Rule, is_grad_enabled, rules};
use crate::autocast::Autocast;
use crate::diagnostics::Site;
use crate::scope::{Call, Flow, Forward, Handle, Junction, View, ViewId, with_stack};
use crate::tensor::param::Shared;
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

/// Whose gradients a pass is for.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    Parameters,
    /// The junctions at these positions, and any others of the same parameters.
    Junctions(&'a [u32]),
}

struct BackwardPass<'s> {
    scope: Scope<'s>,
    shares: BTreeMap<Receiver, Shares<'s>>,
    /// The identities of the junctions that are wanted, or `None` for every parameter.
    wanted: Option<Vec<usize>>,
    /// Nothing before this depends on what is wanted.
    floor: Receiver,
    /// A rule may start a pass of its own. This is the op that was being differentiated then.
    outer_site: Option<Site>,
}

impl Drop for BackwardPass<'_> {
    fn drop(&mut self) {
        with_stack(|stack| stack.charge_to(self.outer_site.take()));
    }
}

/// What all the junctions of one parameter have in common.
fn identity(purpose: &Arc<dyn Any>) -> usize {
    Arc::as_ptr(purpose).addr()
}

/// The gradient of each of the `goal`'s junctions that `output` depends on. Unless gradients are off, the
/// results have gradients too, so every rule must be made of ops that have them.
#[track_caller]
pub(super) fn backpropagate<'s>(
    output: Temp<'s>,
    gradient: Temp<'s>,
    goal: Goal,
) -> Vec<(Arc<dyn Any>, Temp<'s>)> {
    // A gradient has the dtypes of its forward op.
    let _off = Autocast::set(false);
    let scope = output.scope();
    let mut pass = BackwardPass::new(scope, goal);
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
                for (to, share) in rules::shares(prim, &operands, result, grad) {
                    pass.send(to, share);
                }
            }
            Kind::Junction(at) => {
                let Junction { view, purpose, site, .. } = pass.junction(at);
                let location = site.location;
                with_stack(|stack| stack.charge_to(Some(site)));
                let mut result = pass.temp(view);
                let grad = shares.total(result);
                if let Some(rule) = purpose.downcast_ref::<Rule>() {
                    if is_grad_enabled() {
                        let flow = Flow::Junction(at);
                        result =
                            Temp::new(with_stack(|stack| stack.with_flow(result.handle, flow)));
                    }
                    if pass.would_lose_a_gradient(rule) {
                        misuse!(
                            "the result of `with_backward` at {location} depends on a value that needs a gradient and is \
                             not among its inputs; add it to them, or `detach()` it if the cut is meant"
                        );
                    }
                    pass.apply(rule, result, grad);
                } else if let Some(input) = purpose.downcast_ref::<Input>() {
                    pass.send(pass.temp(input.source), grad);
                }
                if !pass.wants(&purpose) {
                    continue;
                }
                // A parameter that was lifted several times has a junction for each.
                match *positions.entry(identity(&purpose)).or_insert(reached.len()) {
                    new if new == reached.len() => reached.push((purpose, grad)),
                    known => reached[known].1 += grad,
                }
            }
        }
    }
    reached
}

impl<'s> BackwardPass<'s> {
    fn new(scope: Scope<'s>, goal: Goal) -> Self {
        let start = Receiver { nodes_before: 0, kind: Kind::Junction(0) };
        let outer_site = with_stack(|stack| stack.charged_site());
        let mut pass =
            Self { scope, shares: BTreeMap::new(), wanted: None, floor: start, outer_site };
        if let Goal::Junctions(all) = goal {
            let first_use = |&at: &u32| match pass.junction(at) {
                // A parameter may have been lifted at any time.
                Junction { purpose, .. } if purpose.is::<Shared>() => start,
                Junction { position, .. } => {
                    Receiver { nodes_before: position, kind: Kind::Junction(at) }
                }
            };
            pass.floor = all.iter().map(first_use).min().unwrap_or(start);
            pass.wanted =
                Some(all.iter().map(|&at| identity(&pass.junction(at).purpose)).collect());
        }
        pass
    }

    fn temp(&self, view: ViewId) -> Temp<'s> {
        Temp::new(Handle { scope: self.scope.id, view })
    }

    fn junction(&self, at: u32) -> Junction {
        with_stack(|stack| stack.junction(self.scope.id, at).clone())
    }

    fn wants(&self, purpose: &Arc<dyn Any>) -> bool {
        self.wanted.as_ref().map_or(purpose.is::<Shared>(), |all| all.contains(&identity(purpose)))
    }

    /// Where the gradient of `view` goes, if this pass needs it, or the line that cut it off.
    fn receiver(&self, view: &View) -> Option<Result<Receiver, &'static Location<'static>>> {
        let of_node = Receiver { nodes_before: view.node, kind: Kind::Node };
        let receiver = match view.flow {
            Flow::None => return None,
            Flow::Cut(location) => return (of_node >= self.floor).then_some(Err(location)),
            Flow::Node => of_node,
            Flow::Junction(at) => Receiver {
                nodes_before: with_stack(|stack| stack.junction(self.scope.id, at).position),
                kind: Kind::Junction(at),
            },
        };
        (receiver >= self.floor).then_some(Ok(receiver))
    }

    /// Adds `grad` to the gradient of what the view `to` shows.
    #[track_caller]
    fn send(&mut self, to: Temp<'s>, grad: Temp<'s>) {
        let view = with_stack(|stack| *stack.view(to.handle));
        let target = match self.receiver(&view) {
            None => return,
            Some(Ok(target)) => target,
            Some(Err(location)) => misuse!(
                "the gradient cannot pass {location}, where a value that needed one was escaped, assigned, taken with \
                 `Param::tensor` or used in a scope that runs apart; pass it as a `Temp`, or `detach()` it there if the \
                 cut is meant"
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
        let grads = Call::suspended(|| {
            let _mode = Autocast::set(rule.is_autocast);
            (rule.backward)(grad, &inputs, result)
        });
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

    /// Whether the ops that `rule` replaces lead to something wanted that none of its inputs leads to.
    fn would_lose_a_gradient(&self, rule: &Rule) -> bool {
        let Some(replaced) = rule.replaced else { return false };
        // Usually every path ends at an input, and nothing further back is visited.
        let inputs = rule.inputs.iter().filter_map(|&view| self.receiver_of(view)?.ok());
        let beside_inputs = self.ends(vec![replaced], inputs.collect());
        !beside_inputs.is_empty()
            && !beside_inputs.is_subset(&self.ends(rule.inputs.clone(), BTreeSet::new()))
    }

    fn receiver_of(&self, view: ViewId) -> Option<Result<Receiver, &'static Location<'static>>> {
        self.receiver(&with_stack(|stack| *stack.view(self.temp(view).handle)))
    }

    /// The identities of the wanted junctions and the cuts that gradients would reach from `views`, without
    /// passing what is `visited`.
    fn ends(&self, mut views: Vec<ViewId>, mut visited: BTreeSet<Receiver>) -> BTreeSet<usize> {
        let mut ends = BTreeSet::new();
        while let Some(view) = views.pop() {
            match self.receiver_of(view) {
                None => {}
                Some(Err(cut)) => ends.extend([std::ptr::from_ref(cut).addr()]),
                Some(Ok(receiver)) if !visited.insert(receiver) => {}
                Some(Ok(Receiver { nodes_before, kind: Kind::Node })) => {
                    let node = with_stack(|stack| stack.forward(self.scope.id, nodes_before));
                    views.extend(node.operands.iter().map(|operand| operand.view));
                }
                Some(Ok(Receiver { kind: Kind::Junction(at), .. })) => {
                    let purpose = self.junction(at).purpose;
                    ends.extend(self.wants(&purpose).then(|| identity(&purpose)));
                    views.extend(purpose.downcast_ref::<Input>().map(|input| input.source));
                    views.extend(purpose.downcast_ref::<Rule>().iter().flat_map(|it| &it.inputs));
                }
            }
        }
        ends
    }
}
