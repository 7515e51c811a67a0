//! What a recording knows about gradients. There is no second tape: `backward` walks the nodes.
//!
//! Each view says where its gradient flows, so a scope that never calls `backward` pays one flag.

use std::any::Any;
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use torch_plan::Prim;

use super::recording::View;
use super::stack::{Handle, ScopeId, Stack};
use super::value::Value;
use crate::diagnostics::{Site, non_finite};

/// Where the gradient of a view goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// Nowhere.
    None,
    /// To the op of its node.
    Node,
    /// To the junction at this position.
    Junction(u32),
    /// It would have gone on, but the value left its recording here.
    Cut(&'static Location<'static>),
}

/// A place where gradients stop following nodes: a parameter, an input, or a rule of its own.
#[derive(Clone)]
pub(crate) struct Junction {
    /// The value, as all of a node.
    pub(crate) view: u32,
    /// How many nodes came before it.
    pub(crate) position: u32,
    /// What autograd put here.
    pub(crate) purpose: Arc<dyn Any>,
    pub(crate) site: Site,
    pub(super) holder: ScopeId,
}

/// A node, as its gradient rule sees it.
pub(crate) struct Forward {
    pub(crate) prim: Prim,
    pub(crate) result: Handle,
    pub(crate) operands: SmallVec<[Handle; 3]>,
    pub(crate) site: Site,
}

impl Stack {
    /// The innermost recording, and how many nodes it has.
    pub(crate) fn place(&self) -> Option<(u64, u32)> {
        self.recordings.last().map(|it| (it.id, it.lists.nodes.len() as u32))
    }

    /// Marks what has been recorded since `start` for gradients to compute again. A stretch absorbs those inside it.
    pub(crate) fn end_stretch(&mut self, start: Option<(u64, u32)>) {
        if let (Some((id, first)), Some(recording)) = (start, self.recordings.last_mut())
            && recording.id == id
        {
            let (stretches, nodes) = (&mut recording.lists.stretches, &recording.lists.nodes);
            stretches.truncate(stretches.partition_point(|it| it.end <= first));
            stretches.push(first..nodes.len() as u32);
        }
    }

    /// The same view with another flow.
    pub(crate) fn with_flow(&mut self, of: Handle, flow: Flow) -> Handle {
        if flow == self.view(of).flow {
            return of;
        }
        let view = View { flow, holder: of.scope, ..*self.view(of) };
        Handle { scope: of.scope, view: self.recording(of.scope).push_view(view) }
    }

    /// The same values, with their gradient going to a new junction.
    pub(crate) fn join(&mut self, of: Handle, purpose: Arc<dyn Any>) -> Handle {
        let (whole, site) = (self.whole(of), Site::here(None));
        let lists = &mut self.recording(of.scope).lists;
        let flow = Flow::Junction(lists.junctions.len() as u32);
        lists.junctions.push(Junction {
            view: whole.view,
            position: lists.nodes.len() as u32,
            purpose,
            site,
            holder: of.scope,
        });
        self.with_flow(whole, flow)
    }

    pub(crate) fn junction(&mut self, scope: ScopeId, at: u32) -> &Junction {
        &self.recording(scope).lists.junctions[at as usize]
    }

    /// The view that a node was made with.
    pub(crate) fn own_view(&mut self, scope: ScopeId, node: u32) -> u32 {
        self.recording(scope).node(node).view
    }

    /// A node, with its views as values of `scope`, which must be able to reach it.
    pub(crate) fn forward(&mut self, scope: ScopeId, node: u32) -> Forward {
        let node = self.recording(scope).node(node);
        let operands = node.operands.iter().map(|&view| Handle { scope, view }).collect();
        Forward {
            prim: node.prim,
            result: Handle { scope, view: node.view },
            operands,
            site: node.site.clone(),
        }
    }

    /// If a value with this `flow` loses a gradient by leaving `scope`, the recording that must not take it for a
    /// constant. That is the outermost scope's, since an inner one may run apart.
    pub(super) fn cut_in(&self, scope: ScopeId, flow: Flow) -> Option<u64> {
        let own = self.position(scope);
        let outermost = self.recordings[..own].iter().position(|it| it.root.is_some());
        (flow != Flow::None && !self.no_grad).then(|| self.recordings[outermost.unwrap_or(own)].id)
    }

    /// The flow of an owned value as it is lifted.
    pub(super) fn flow_of(&self, value: &Value) -> Flow {
        let is_cut = value.cut_in.is_some_and(|id| self.recordings.iter().any(|it| it.id == id));
        if is_cut { Flow::Cut(value.origin) } else { Flow::None }
    }

    /// Whether a backward pass in a scope that is open now could meet `value`, which is ready.
    pub(crate) fn could_differentiate(&self, value: &Value) -> bool {
        !self.no_grad
            && self.scopes.last().is_some_and(|open| open.info.is_some())
            && self.recordings.last().is_some_and(|open| open.device == value.device)
            && matches!(value.outcome(), Some(Ok(_)))
    }

    pub(crate) fn is_grad_enabled(&self) -> bool {
        !self.no_grad
    }

    /// Gives the setting that was in force.
    pub(crate) fn set_grad_enabled(&mut self, enabled: bool) -> bool {
        !std::mem::replace(&mut self.no_grad, !enabled)
    }

    /// The op whose gradient is being recorded, if any is.
    pub(crate) fn charged_site(&self) -> Option<Site> {
        self.differentiating.clone()
    }

    /// Charges what is recorded from now on to the gradient of the op at `site`.
    pub(crate) fn charge_to(&mut self, site: Option<Site>) {
        self.differentiating = site.map(|site| Site {
            backward: true,
            allows_non_finite: site.allows_non_finite || non_finite::is_allowed(),
            ..site
        });
    }
}
