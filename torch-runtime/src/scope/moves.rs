//! Makes values in a scope, and moves them between scopes and owned tensors.

use std::sync::Arc;

use torch_shaders::{DType, MapOp};

use super::call::Call;
use super::recording::{Before, Escaped, Source, View, ViewId};
use super::stack::{Handle, ScopeId, Stack, is_open};
use super::tape::Flow;
use super::value::Value;
use crate::diagnostics::Site;
use crate::error::{Error, Result};
use crate::execute::Delivery;
use crate::memory::{Block, Purpose};
use crate::replay::Sink;
use crate::shape::Shape;
use torch_plan::prims::{Claim, Constant, Empty, Input, Map, Write};
use torch_plan::{Layout, Prim};

impl Stack {
    /// Records a primitive whose operands are already in `scope`'s recording.
    pub(crate) fn push(
        &mut self,
        scope: ScopeId,
        prim: Prim,
        dtype: DType,
        shape: Shape,
        operands: &[ViewId],
    ) -> Handle {
        let site = self
            .differentiating
            .clone()
            .unwrap_or_else(|| Site::here(self.scopes.last().and_then(|open| open.info)));
        let differentiable = !self.no_grad && dtype.is_floating_point();
        let recording = self.recording(scope);
        let flows = differentiable
            && operands.iter().any(|&operand| recording.view(operand).flow != Flow::None);
        let view = recording.push(scope, site, prim, dtype, &shape, operands);
        if flows {
            recording.lists.views[view as usize].flow = Flow::Node;
        }
        Handle { scope, view }
    }

    /// Another view of the same node.
    #[inline]
    pub(crate) fn relayout(&mut self, of: Handle, layout: Layout) -> Handle {
        let recording = self.recording(of.scope);
        let view = View { layout, holder: of.scope, ..*recording.view(of.view) };
        if let Err(error) =
            recording.device.executor().check_size(layout.shape.numel(), view.dtype.size())
        {
            recording.fail(error);
        }
        let view = recording.push_view(view);
        if let Some(notes) = &mut recording.notes {
            notes.add_view(view);
        }
        Handle { scope: of.scope, view }
    }

    pub(super) fn copy(&mut self, of: Handle) -> Handle {
        let View { dtype, layout, .. } = *self.view(of);
        self.push(of.scope, Map(MapOp::Cast).into(), dtype, layout.shape, &[of.view])
    }

    /// The same values, as a view of a node that has memory.
    pub(crate) fn in_memory(&mut self, of: Handle) -> Handle {
        let recording = self.recording(of.scope);
        let is_virtual = recording.node(recording.view(of.view).node).prim.is_virtual();
        if is_virtual { self.copy(of) } else { of }
    }

    /// Says that a value is a weight. If it is a view of a tensor, what is computed from that alone may be kept.
    pub(crate) fn mark_weight(&mut self, handle: Handle) {
        let recording = self.recording(handle.scope);
        let node = recording.view(handle.view).node;
        if let Prim::Input(input) = &mut recording.lists.nodes[node as usize].prim {
            input.is_weight = true;
        }
    }

    pub(crate) fn is_whole(&self, handle: Handle) -> bool {
        self.recordings[self.position(handle.scope)].is_whole(handle.view)
    }

    /// The same values, as all of a node's memory in order.
    pub(super) fn whole(&mut self, of: Handle) -> Handle {
        if self.is_whole(of) { of } else { self.copy(of) }
    }

    /// Brings existing memory into `scope`. After an error, a stand-in lets the recording go on.
    pub(super) fn input(
        &mut self,
        scope: ScopeId,
        block: Result<Arc<Block>>,
        dtype: DType,
        shape: Shape,
    ) -> Handle {
        let prim = if block.is_ok() { Input::PLAIN.into() } else { Constant::ZERO.into() };
        let handle = self.push(scope, prim, dtype, shape, &[]);
        let recording = self.recording(scope);
        if block.as_ref().is_ok_and(|it| it.resource().is_some()) {
            recording.lists.textures.push(recording.view(handle.view).node);
        }
        match (block, recording.lists.nodes.last_mut()) {
            (Ok(block), Some(node)) => node.stored = Some(block),
            (block, _) => block.err().into_iter().for_each(|error| recording.fail(error)),
        }
        handle
    }

    /// Like [`Self::input`], for memory that `upload` is about to take, which counts toward the budget.
    pub(crate) fn upload(
        &mut self,
        scope: ScopeId,
        dtype: DType,
        shape: Shape,
        upload: impl FnOnce() -> Result<Arc<Block>>,
    ) -> Handle {
        let budget = &mut self.recording(scope).budget;
        let block = budget.admit((shape.numel() * dtype.size()) as u64).and_then(|()| upload());
        budget.charge(block.iter(), &[]);
        self.input(scope, block, dtype, shape)
    }

    /// Brings an owned value, which is on the scope's device, into `scope`.
    pub(crate) fn lift(&mut self, scope: ScopeId, value: &Value) -> Handle {
        if let Some(handle) = self.rejoined(scope, value) {
            return handle;
        }
        let at = self.position(scope);
        let flow = self.flow_of(value);
        let ticket = value
            .pending
            .filter(|ticket| value.is_pending() && ticket.recording == self.recordings[at].id);
        let Some(ticket) = ticket else {
            if value.is_pending() {
                self.flush_value(value);
            }
            let block = value.outcome().unwrap_or_else(|| value.wait());
            let block = match (block, &self.recordings[at].sink) {
                (Err(Error::DryRun), Sink::DryRun(rehearsal)) => {
                    Ok(rehearsal.stand_in(&value.device))
                }
                (block, _) => block,
            };
            let input = self.input(scope, block, value.dtype, value.shape);
            return self.with_flow(input, flow);
        };

        let recording = &mut self.recordings[at];
        let view =
            View { flow, holder: scope, ..*recording.view(recording.source(ticket.number).view) };
        let holder = &mut recording.lists.nodes[view.node as usize].holder;
        if !is_open(&self.scopes, *holder) || holder.depth > scope.depth {
            *holder = scope;
            recording.lists.borrowed.push(view.node);
            let first_held = &mut self.scopes[scope.depth as usize].first_held;
            *first_held = (*first_held).min(view.node as usize);
        }
        Handle { scope, view: recording.push_view(view) }
    }

    /// Makes a handle from `scope` or around it, on the same device, usable as an operand in `scope`.
    pub(crate) fn adopt(&mut self, scope: ScopeId, handle: Handle) -> Handle {
        let at = self.position(handle.scope);
        if at == self.position(scope) {
            return Handle { scope, view: handle.view };
        }
        // The two recordings run at different times, so the outer one's part runs now.
        let View { node, dtype, layout, flow, .. } = *self.view(handle);
        if matches!(self.recording(scope).sink, Sink::Job(_))
            && self.recordings[at].texture(node).is_some()
        {
            // The engine draws on while a job runs.
            self.finish_with(at, &[node]);
        }
        let (prim, numel) =
            (self.recordings[at].node(node).prim, self.recordings[at].node(node).numel as usize);
        let base = if prim.is_virtual() {
            self.push(scope, prim, dtype, [numel].into(), &[])
        } else {
            let stored = |stack: &Self| stack.recordings[at].node(node).stored.clone();
            let block = stored(self).map_or_else(
                || self.flush(at, Some(node)).map(|()| stored(self).expect("it was wanted")),
                Ok,
            );
            self.input(scope, block, dtype, [numel].into())
        };
        let adopted = self.relayout(base, layout);
        self.with_flow(adopted, if flow == Flow::None { flow } else { Flow::Cut(Call::location()) })
    }

    /// An owned value for a handle, pending until its recording runs.
    pub(crate) fn escape(&mut self, handle: Handle) -> Arc<Value> {
        self.escape_over(handle, None)
    }

    /// Has a value delivered after the recording's next run. A copy is, since a later write may take the value's own memory.
    pub(crate) fn deliver(&mut self, handle: Handle, delivery: Delivery) {
        let copy = self.copy(handle);
        let value = self.escape(copy);
        self.recording(handle.scope).lists.deliveries.push((value, delivery));
    }

    fn escape_over(&mut self, handle: Handle, before: Option<Before>) -> Arc<Value> {
        let View { dtype, layout: Layout { shape, .. }, flow, .. } = *self.view(handle);
        let device = self.device(handle.scope).clone();
        if shape.numel() == 0 {
            let block = device.executor().allocate(0, Purpose::Tensor).map(Arc::new);
            return Value::ready(device, shape, dtype, block);
        }
        let (whole, cut_in) = (self.whole(handle), self.cut_in(handle.scope, flow));
        let recording = self.recording(handle.scope);
        let node = recording.view(whole.view).node;
        if let Some(block) = &recording.node(node).stored {
            let value = Value::new(device, shape, dtype, None, cut_in);
            value.resolve(Ok(block.clone()));
            return value;
        }
        let value = Value::new(device, shape, dtype, Some(recording.next_ticket()), cut_in);
        let source = Source { node, view: handle.view, before };
        recording.lists.escapes.push(Escaped { value: Arc::downgrade(&value), source });
        value
    }

    /// `whole` with `values` put into `region`, a layout over a contiguous tensor of its shape.
    /// The result is a new value; the planner decides whether it may take the old one's memory.
    pub(crate) fn write(&mut self, whole: Handle, region: Layout, values: Handle) -> Handle {
        let View { dtype, layout: Layout { shape, .. }, .. } = *self.view(whole);
        let keep = region.shape != shape;
        let memory = if keep || self.has_memory_of_its_own(whole) {
            self.claim(whole, keep)
        } else {
            self.push(whole.scope, Empty.into(), dtype, shape, &[])
        };
        self.write_into(memory, region, values)
    }

    fn has_memory_of_its_own(&mut self, of: Handle) -> bool {
        let recording = self.recording(of.scope);
        let node = recording.node(recording.view(of.view).node);
        (node.stored.is_some() || matches!(node.prim, Prim::Write(_) | Prim::ResultOf(_)))
            && recording.is_whole(of.view)
    }

    /// A copy of `of` that one write may change, which the planner makes only if it must.
    pub(crate) fn claim(&mut self, of: Handle, keep: bool) -> Handle {
        let (View { dtype, layout, .. }, old) = (*self.view(of), self.whole(of));
        self.push(of.scope, Claim { keep }.into(), dtype, layout.shape, &[old.view])
    }

    /// Like [`Self::write`], into an `Empty` or a `Claim` that nothing else uses.
    pub(crate) fn write_into(&mut self, memory: Handle, region: Layout, values: Handle) -> Handle {
        let View { dtype, layout: Layout { shape, .. }, .. } = *self.view(memory);
        let region = self.relayout(memory, region);
        self.push(memory.scope, Write::REGION.into(), dtype, shape, &[region.view, values.view])
    }

    /// Gives `value` its outcome, unless it is pending in the recording of `scope`.
    pub(crate) fn await_outside(&mut self, scope: ScopeId, value: &Value) {
        if value.is_pending() && !self.is_pending_in(scope, value) {
            self.flush_value(value);
            drop(value.outcome().unwrap_or_else(|| value.wait()));
        }
    }

    pub(crate) fn is_pending_in(&self, scope: ScopeId, value: &Value) -> bool {
        let own = self.recordings[self.position(scope)].id;
        value.is_pending() && value.pending.is_some_and(|ticket| ticket.recording == own)
    }

    /// If `old` has no contents to keep, what a write over all of it goes back to should its scope fail.
    fn loss(&mut self, scope: ScopeId, old: &Value) -> Option<Option<Before>> {
        self.await_outside(scope, old);
        match old.outcome()? {
            Err(_) => Some(None),
            Ok(block) if block.is_unwritten() => {
                let input = self.lift(scope, old);
                Some(Some(self.stored_before(input, old)))
            }
            Ok(_) => None,
        }
    }

    /// What a write over `old`, which has been lifted as `input`, goes back to.
    fn stored_before(&mut self, input: Handle, old: &Value) -> Before {
        let (node, earlier) = (self.view(input).node, old.earlier());
        if !earlier.is_empty() {
            self.recording(input.scope).lists.earlier.push((node, earlier));
        }
        Before::Stored(node)
    }

    /// The value that replaces `old` after a write in place.
    pub(crate) fn assign(
        &mut self,
        old: &Arc<Value>,
        region: Layout,
        values: Handle,
    ) -> Arc<Value> {
        let recording = self.recording(values.scope);
        if let (Sink::Capture(_), Some(Ok(block))) = (&recording.sink, old.outcome())
            && !block.is_stand_in()
        {
            recording.fail(Error::capture(format!(
                "a replay could not reach the tensor that is written at {}; keep state in a `Param::buffer`",
                Call::location()
            )));
            return old.clone();
        }
        let lost =
            (region.shape.numel() == old.shape.numel()).then(|| self.loss(values.scope, old));
        if let Some(before) = lost.flatten() {
            let memory = self.push(values.scope, Empty.into(), old.dtype, old.shape, &[]);
            let written = self.write_into(memory, region, values);
            return self.escape_over(written, before);
        }
        let whole = self.lift(values.scope, old);
        let before = match (old.outcome(), old.pending) {
            (Some(Ok(_)), _) => self.stored_before(whole, old),
            (None, Some(ticket)) if ticket.recording == self.recording(values.scope).id => {
                Before::Pending(ticket.number)
            }
            // Lifting it has failed the recording, which will say why.
            _ => return old.clone(),
        };
        // Where no memory could be reused, or is already, the new values simply take the old ones' place.
        let recording = self.recording(values.scope);
        let computed = recording.node(recording.view(values.view).node).stored.is_none();
        let reused = recording.is_update_of(values.view, whole.view);
        let replaces =
            computed && region.shape == old.shape && (reused || !self.has_memory_of_its_own(whole));
        let written = if replaces { values } else { self.write(whole, region, values) };
        self.escape_over(written, Some(before))
    }
}
