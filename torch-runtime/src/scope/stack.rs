//! This thread's open scopes: how they begin, join each other and end.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;
use std::task::Waker;

use super::recording::{Lists, Recording, View, ViewId};
use super::undo::{Learner, SetAside, Undo};
use super::value::Value;
use crate::device::Device;
use crate::diagnostics::{ScopeInfo, Site};
use crate::error::Result;
use crate::gpu::callback_depth;
use crate::replay::{Budget, Sink};

/// Once finished inner scopes have recorded this many nodes, they are run as one segment.
const SEGMENT_NODES: usize = 4096;
/// It also takes this many of them, so that a few large ones, as in a training step, stay one plan.
const SEGMENT_SCOPES: usize = 16;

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
    pub(crate) budget: Option<crate::replay::Limit>,
    /// Whether it runs at its own exit even inside another scope.
    pub(crate) alone: bool,
}

/// How a scope is left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Normal,
    Unwinding,
}

pub(super) struct Open {
    generation: u32,
    recording: usize,
    /// Whether the recording is its own.
    is_root: bool,
    /// Whether the user wrote it.
    is_written: bool,
    /// The innermost scope that the user wrote: this one, or one around it.
    pub(super) info: Option<&'static ScopeInfo>,
    first_node: usize,
    /// The first node that it holds, which may be one that it borrowed.
    pub(super) first_held: usize,
    first_ticket: u64,
    first_undo: usize,
    backlog_before: usize,
}

pub(crate) struct Stack {
    pub(super) scopes: Vec<Open>,
    pub(super) recordings: Vec<Recording>,
    /// Whether ops now record no gradients.
    pub(super) no_grad: bool,
    /// While a gradient is being recorded, the site of the op that it belongs to.
    pub(super) differentiating: Option<Site>,
    /// Where the scopes that are opened from now on go.
    pub(crate) sink: Sink,
    /// In boxes, since each scope moves one several times.
    #[allow(clippy::vec_box)]
    spare: Vec<Box<Lists>>,
    generation: u32,
}

/// An engine's callback or a logger may run in the middle of our run, so it has a stack of its own.
struct Stacks {
    own: RefCell<Stack>,
    later: RefCell<Vec<Later>>,
    has_later: Cell<bool>,
    for_callbacks: OnceCell<Box<Stacks>>,
}

/// Something that runs the user's code or takes a parameter's lock, and so waits until the stack is no longer borrowed.
pub(super) enum Later {
    Wake(Waker),
    Drop(Arc<dyn Any>),
    Restore(Undo),
    SetAside(Arc<dyn Learner>, Option<Arc<SetAside>>),
}

thread_local! {
    static STACKS: Stacks = const { Stacks::new() };
}

/// `f` must not run the user's code, or panic over the user's mistakes: it has lost their line.
#[inline(always)]
pub(crate) fn with_stack<R>(f: impl FnOnce(&mut Stack) -> R) -> R {
    // Unlike `with`, this is inlined.
    let outcome = STACKS.try_with(|stacks| {
        let stacks = stacks.current();
        let result = f(&mut stacks.own.borrow_mut());
        if stacks.has_later.get() {
            stacks.catch_up();
        }
        result
    });
    outcome.expect("tensors cannot be used while their thread is ending")
}

/// Leaves `task` for the end of the call of [`with_stack`] that this is in.
pub(super) fn later(task: Later) {
    let _ = STACKS.try_with(|stacks| {
        stacks.current().later.borrow_mut().push(task);
        stacks.current().has_later.set(true);
    });
}

/// Sends the runs of the scopes that `f` begins on this thread to `sink`.
pub(crate) fn with_sink<R>(sink: Sink, f: impl FnOnce() -> R) -> R {
    struct Restore(Sink);
    impl Drop for Restore {
        fn drop(&mut self) {
            with_stack(|stack| std::mem::swap(&mut stack.sink, &mut self.0));
        }
    }
    let _restore = Restore(with_stack(|stack| std::mem::replace(&mut stack.sink, sink)));
    f()
}

impl Stacks {
    const fn new() -> Self {
        let own = RefCell::new(Stack {
            scopes: Vec::new(),
            recordings: Vec::new(),
            no_grad: false,
            differentiating: None,
            sink: Sink::Queue,
            spare: Vec::new(),
            generation: 0,
        });
        Self {
            own,
            later: RefCell::new(Vec::new()),
            has_later: Cell::new(false),
            for_callbacks: OnceCell::new(),
        }
    }

    #[inline(always)]
    fn current(&self) -> &Self {
        let depth = callback_depth();
        if depth == 0 { self } else { self.for_callback(depth) }
    }

    #[cold]
    fn catch_up(&self) {
        self.has_later.set(false);
        for task in self.later.take() {
            match task {
                Later::Wake(waker) => waker.wake(),
                Later::Drop(owned) => drop(owned),
                Later::Restore(Undo { learner, parts, .. }) => learner.restore_grad(parts),
                Later::SetAside(learner, old) => learner.set_aside(old),
            }
        }
    }

    #[cold]
    fn for_callback(&self, depth: usize) -> &Self {
        (0..depth)
            .fold(self, |stacks, _| stacks.for_callbacks.get_or_init(|| Box::new(Self::new())))
    }
}

pub(super) fn is_open(scopes: &[Open], id: ScopeId) -> bool {
    scopes.get(id.depth as usize).is_some_and(|open| open.generation == id.generation)
}

impl Stack {
    pub(crate) fn enter(&mut self, Entry { device, info, budget, alone }: Entry) -> ScopeId {
        let joins = !alone
            && budget.is_none()
            && self
                .recordings
                .last()
                .is_some_and(|outer| outer.device == device && self.sink.can_join(&outer.sink));
        if !joins {
            let (sink, lists) = (self.sink.on(&device), self.spare.pop().unwrap_or_default());
            self.recordings.push(Recording::new(device, info, budget, sink, lists));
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
            first_undo: recording.lists.undos.len(),
            backlog_before: recording.backlog,
        });
        ScopeId { depth: self.scopes.len() as u32 - 1, generation: self.generation }
    }

    /// The innermost scope and its recording, if the user wrote it and a plain scope on `device` would join it.
    pub(super) fn scope_to_join(&self, device: &Device) -> Option<(ScopeId, u64)> {
        let (open, recording) = (self.scopes.last()?, self.recordings.last()?);
        let id = ScopeId { depth: self.scopes.len() as u32 - 1, generation: open.generation };
        let joins = recording.device == *device && self.sink.can_join(&recording.sink);
        (joins && open.is_written).then_some((id, recording.id))
    }

    /// Closes the innermost scope. `None` if that is not `id`.
    pub(crate) fn exit(&mut self, id: ScopeId, how: Exit) -> Option<Result<()>> {
        let innermost = id.depth as usize + 1 == self.scopes.len();
        let open = self.scopes.pop_if(|open| innermost && open.generation == id.generation)?;
        let recording = &mut self.recordings[open.recording];
        recording.swept = recording.swept.min(open.first_held);
        if how == Exit::Unwinding {
            let cause = recording.failure.clone();
            recording.lists.effects.retain(|&node| (node as usize) < open.first_node);
            recording.undo_from(open.first_undo);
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
            recording.finished += 1;
            if recording.backlog >= SEGMENT_NODES && recording.finished >= SEGMENT_SCOPES {
                // A failure stays with the recording, and its own scope reports it.
                let _ = self.flush(open.recording, None);
            }
        }
        Some(Ok(()))
    }

    pub(super) fn flush(&mut self, at: usize, wanted: Option<u32>) -> Result<()> {
        let result = self.recordings[at].flush(&|id| is_open(&self.scopes, id), wanted);
        let len = self.recordings[at].lists.nodes.len();
        for open in self.scopes.iter_mut().filter(|open| open.recording == at) {
            (open.first_node, open.first_held, open.backlog_before, open.first_undo) =
                (len, open.first_held.min(len), 0, 0);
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

    #[inline]
    pub(super) fn position(&self, scope: ScopeId) -> usize {
        assert!(is_open(&self.scopes, scope), "a `Temp` was used after its scope had ended");
        self.scopes[scope.depth as usize].recording
    }

    #[inline]
    pub(super) fn recording(&mut self, scope: ScopeId) -> &mut Recording {
        let at = self.position(scope);
        &mut self.recordings[at]
    }

    /// The budget of the innermost scope, if that is on `device`.
    pub(crate) fn budget(&mut self, device: &Device) -> Option<&mut Budget> {
        self.recordings.last_mut().filter(|it| it.device == *device).map(|it| &mut it.budget)
    }

    pub(crate) fn device(&self, scope: ScopeId) -> &Device {
        &self.recordings[self.position(scope)].device
    }

    #[inline]
    pub(crate) fn view(&self, handle: Handle) -> &View {
        self.recordings[self.position(handle.scope)].view(handle.view)
    }
}
