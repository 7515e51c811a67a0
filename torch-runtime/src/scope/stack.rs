//! This thread's open scopes, and the moves of values between them and owned tensors.

use std::cell::RefCell;
use std::sync::Arc;

use torch_shaders::{DType, MapOp};

use super::ScopeInfo;
use super::call::Site;
use super::recording::{Before, Escaped, Lists, Prim, Recording, Source, View, ViewId};
use super::value::Value;
use crate::device::Device;
use crate::error::Result;
use crate::graph::Layout;
use crate::memory::{Block, Purpose};
use crate::shape::Shape;

/// Once finished inner scopes have recorded this many nodes, they are run as one segment.
const SEGMENT_NODES: usize = 4096;

/// One opening of a scope. The generation makes a stale handle a panic, never another's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ScopeId {
    pub(crate) depth: u32,
    generation: u32,
}

/// A view, and the scope that it belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Handle {
    pub(crate) scope: ScopeId,
    pub(crate) view: ViewId,
}

/// How a scope is opened.
pub(crate) struct Entry {
    pub(crate) device: Device,
    /// `None` for the scope of one op on owned tensors.
    pub(crate) info: Option<&'static ScopeInfo>,
    pub(crate) budget: Option<u64>,
    /// Whether it runs at its own exit even inside another scope.
    pub(crate) alone: bool,
}

/// How a scope is left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Normal,
    Unwinding,
}

struct Open {
    generation: u32,
    recording: usize,
    /// Whether the recording is its own.
    is_root: bool,
    /// Whether the user wrote it.
    is_written: bool,
    /// The innermost scope that the user wrote: this one, or one around it.
    info: Option<&'static ScopeInfo>,
    first_node: usize,
    /// The first node that it holds, which may be one that it borrowed.
    first_held: usize,
    first_ticket: u64,
    backlog_before: usize,
}

#[derive(Default)]
pub(crate) struct Stack {
    scopes: Vec<Open>,
    recordings: Vec<Recording>,
    spare: Vec<Lists>,
    generation: u32,
}

thread_local! {
    static STACK: RefCell<Stack> = RefCell::default();
}

/// `f` must not run the user's code, or panic over the user's mistakes: it has lost their line.
pub(crate) fn with_stack<R>(f: impl FnOnce(&mut Stack) -> R) -> R {
    STACK.with_borrow_mut(f)
}

fn is_open(scopes: &[Open], id: ScopeId) -> bool {
    scopes.get(id.depth as usize).is_some_and(|open| open.generation == id.generation)
}

impl Stack {
    pub(crate) fn enter(&mut self, Entry { device, info, budget, alone }: Entry) -> ScopeId {
        let joins = !alone
            && budget.is_none()
            && self.recordings.last().is_some_and(|outer| outer.device == device);
        if !joins {
            self.recordings.push(Recording::new(
                device,
                info,
                budget,
                self.spare.pop().unwrap_or_default(),
            ));
        }
        let recording = &self.recordings[self.recordings.len() - 1];
        self.generation = self.generation.wrapping_add(1);
        self.scopes.push(Open {
            generation: self.generation,
            recording: self.recordings.len() - 1,
            is_root: !joins,
            is_written: info.is_some(),
            info: info.or(self.scopes.last().and_then(|outer| outer.info)),
            first_node: recording.lists.nodes.len(),
            first_held: recording.lists.nodes.len(),
            first_ticket: recording.next_ticket().number,
            backlog_before: recording.backlog,
        });
        ScopeId { depth: self.scopes.len() as u32 - 1, generation: self.generation }
    }

    /// Closes the innermost scope. `None` if that is not `id`.
    pub(crate) fn exit(&mut self, id: ScopeId, how: Exit) -> Option<Result<()>> {
        let innermost = id.depth as usize + 1 == self.scopes.len();
        let open = self.scopes.pop_if(|open| innermost && open.generation == id.generation)?;
        let recording = &mut self.recordings[open.recording];
        recording.swept = recording.swept.min(open.first_held);
        if how == Exit::Unwinding {
            let cause = recording.failure.clone();
            recording.abort_from(open.first_ticket, cause.as_ref());
        }
        if open.is_root {
            let mut recording = self.recordings.pop()?;
            let result =
                if how == Exit::Normal { recording.flush(&|_| false, None) } else { Ok(()) };
            self.spare.push(recording.into_lists());
            return Some(result);
        }
        if open.is_written && how == Exit::Normal {
            recording.backlog = open.backlog_before + recording.lists.nodes.len() - open.first_node;
            if recording.backlog >= SEGMENT_NODES {
                // A failure stays with the recording, and its own scope reports it.
                let _ = self.flush(open.recording, None);
            }
        }
        Some(Ok(()))
    }

    fn flush(&mut self, at: usize, wanted: Option<u32>) -> Result<()> {
        let result = self.recordings[at].flush(&|id| is_open(&self.scopes, id), wanted);
        let len = self.recordings[at].lists.nodes.len();
        for open in self.scopes.iter_mut().filter(|open| open.recording == at) {
            (open.first_node, open.first_held, open.backlog_before) =
                (len, open.first_held.min(len), 0);
        }
        result
    }

    pub(crate) fn flush_scope(&mut self, scope: ScopeId) -> Result<()> {
        self.flush(self.position(scope), None)
    }

    pub(super) fn flush_device(&mut self, device: &Device) -> Result<()> {
        (0..self.recordings.len()).try_for_each(|at| match self.recordings[at].device == *device {
            true => self.flush(at, None),
            false => Ok(()),
        })
    }

    /// Gives `value` its outcome, if it is pending on this thread.
    pub(super) fn flush_value(&mut self, value: &Value) {
        let id = value.pending.map(|ticket| ticket.recording);
        if let Some(at) = self.recordings.iter().position(|recording| Some(recording.id) == id) {
            // The outcome carries any error.
            let _ = self.flush(at, None);
        }
    }

    fn position(&self, scope: ScopeId) -> usize {
        assert!(is_open(&self.scopes, scope), "a `Temp` was used after its scope had ended");
        self.scopes[scope.depth as usize].recording
    }

    fn recording(&mut self, scope: ScopeId) -> &mut Recording {
        let at = self.position(scope);
        &mut self.recordings[at]
    }

    pub(crate) fn device(&self, scope: ScopeId) -> &Device {
        &self.recordings[self.position(scope)].device
    }

    pub(crate) fn view(&self, handle: Handle) -> &View {
        self.recordings[self.position(handle.scope)].view(handle.view)
    }

    /// Records a primitive whose operands are already in `scope`'s recording.
    pub(crate) fn push(
        &mut self,
        scope: ScopeId,
        prim: Prim,
        dtype: DType,
        shape: Shape,
        operands: &[ViewId],
    ) -> Handle {
        let site = Site::here(self.scopes.last().and_then(|open| open.info));
        Handle {
            scope,
            view: self.recording(scope).push(scope, site, prim, dtype, shape, operands),
        }
    }

    /// Another view of the same node.
    pub(crate) fn relayout(&mut self, of: Handle, layout: Layout) -> Handle {
        let recording = self.recording(of.scope);
        let view = View { layout, holder: of.scope, ..*recording.view(of.view) };
        if let Err(error) =
            recording.device.executor().check_size(layout.shape.numel(), view.dtype.size())
        {
            recording.fail(error);
        }
        Handle { scope: of.scope, view: recording.push_view(view) }
    }

    fn copy(&mut self, of: Handle) -> Handle {
        let View { dtype, layout, .. } = *self.view(of);
        self.push(of.scope, Prim::Map(MapOp::Cast), dtype, layout.shape, &[of.view])
    }

    /// The same values, as a view of a node that has memory.
    pub(crate) fn in_memory(&mut self, of: Handle) -> Handle {
        let recording = self.recording(of.scope);
        let is_virtual = recording.node(recording.view(of.view).node).prim.is_virtual();
        if is_virtual { self.copy(of) } else { of }
    }

    pub(crate) fn is_whole(&self, handle: Handle) -> bool {
        self.recordings[self.position(handle.scope)].is_whole(handle.view)
    }

    /// The same values, as all of a node's memory in order.
    fn whole(&mut self, of: Handle) -> Handle {
        if self.is_whole(of) { of } else { self.copy(of) }
    }

    /// Brings existing memory into `scope`. After an error, a stand-in lets the recording go on.
    pub(crate) fn input(
        &mut self,
        scope: ScopeId,
        block: Result<Arc<Block>>,
        dtype: DType,
        shape: Shape,
    ) -> Handle {
        let prim = if block.is_ok() { Prim::Input } else { Prim::Const(0) };
        let handle = self.push(scope, prim, dtype, shape, &[]);
        let recording = self.recording(scope);
        match (block, recording.lists.nodes.last_mut()) {
            (Ok(block), Some(node)) => node.stored = Some(block),
            (block, _) => block.err().into_iter().for_each(|error| recording.fail(error)),
        }
        handle
    }

    /// Brings an owned value, which is on the scope's device, into `scope`.
    pub(crate) fn lift(&mut self, scope: ScopeId, value: &Value) -> Handle {
        let at = self.position(scope);
        let ticket = value.pending.filter(|ticket| {
            value.outcome().is_none() && ticket.recording == self.recordings[at].id
        });
        let Some(ticket) = ticket else {
            if value.outcome().is_none() {
                self.flush_value(value);
            }
            let block = value.outcome().cloned().unwrap_or_else(|| value.wait());
            return self.input(scope, block, value.dtype, value.shape);
        };

        let recording = &mut self.recordings[at];
        let view = View { holder: scope, ..*recording.view(recording.source(ticket.number).view) };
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
        let View { node, dtype, layout, .. } = *self.view(handle);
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
        self.relayout(base, layout)
    }

    /// An owned value for a handle, pending until its recording runs.
    pub(crate) fn escape(&mut self, handle: Handle) -> Arc<Value> {
        self.escape_over(handle, None)
    }

    fn escape_over(&mut self, handle: Handle, before: Option<Before>) -> Arc<Value> {
        let View { dtype, layout: Layout { shape, .. }, .. } = *self.view(handle);
        let device = self.device(handle.scope).clone();
        if shape.numel() == 0 {
            let block = device.executor().allocate(0, Purpose::Tensor).map(Arc::new);
            return Value::ready(device, shape, dtype, block);
        }
        let whole = self.whole(handle);
        let recording = self.recording(handle.scope);
        let node = recording.view(whole.view).node;
        if let Some(block) = &recording.node(node).stored {
            return Value::ready(device, shape, dtype, Ok(block.clone()));
        }
        let value = Value::new(device, shape, dtype, Some(recording.next_ticket()));
        let source = Source { node, view: handle.view, before };
        recording.lists.escapes.push(Escaped { value: Arc::downgrade(&value), source });
        value
    }

    /// `whole` with `values` put into `region`, a layout over a contiguous tensor of its shape.
    /// The result is a new value; the planner decides whether it may take the old one's memory.
    pub(crate) fn write(&mut self, whole: Handle, region: Layout, values: Handle) -> Handle {
        let View { node, dtype, layout: Layout { shape, .. }, .. } = *self.view(whole);
        let recording = self.recording(whole.scope);
        let (old, keep) = (recording.node(node), region.shape != shape);
        let reusable =
            (old.stored.is_some() || old.prim == Prim::Write) && recording.is_whole(whole.view);
        let memory = if keep || reusable {
            let old = self.whole(whole);
            self.push(whole.scope, Prim::Claim { keep }, dtype, shape, &[old.view])
        } else {
            self.push(whole.scope, Prim::Empty, dtype, shape, &[])
        };
        self.write_into(memory, region, values)
    }

    /// Like [`Self::write`], into an `Empty` or a `Claim` that nothing else uses.
    pub(crate) fn write_into(&mut self, memory: Handle, region: Layout, values: Handle) -> Handle {
        let View { dtype, layout: Layout { shape, .. }, .. } = *self.view(memory);
        let region = self.relayout(memory, region);
        self.push(memory.scope, Prim::Write, dtype, shape, &[region.view, values.view])
    }

    /// The value that replaces `old` after a write in place.
    pub(crate) fn assign(
        &mut self,
        old: &Arc<Value>,
        region: Layout,
        values: Handle,
    ) -> Arc<Value> {
        let whole = self.lift(values.scope, old);
        let before = match (old.outcome(), old.pending) {
            (Some(Ok(_)), _) => Before::Stored(self.view(whole).node),
            (None, Some(ticket)) if ticket.recording == self.recording(values.scope).id => {
                Before::Pending(ticket.number)
            }
            // Lifting it has failed the recording, which will say why.
            _ => return old.clone(),
        };
        let written = self.write(whole, region, values);
        self.escape_over(written, Some(before))
    }
}
