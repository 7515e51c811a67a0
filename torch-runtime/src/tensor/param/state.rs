//! What a parameter holds: its value, the parts of its gradient, and the gradients that it may yet get back.

use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use crate::memory::Fate;
use crate::scope::{Learner, Parts, SetAside};
use crate::tensor::Tensor;
use crate::util::lock;

pub(crate) struct State {
    pub(crate) value: Tensor,
    pub(crate) grad: Option<Tensor>,
    /// More of the gradient, from scopes that could not add to `grad` while another had yet to run.
    pub(crate) more_grads: Vec<Tensor>,
    /// The gradients that unsubmitted work has cleared or replaced, the latest last.
    pub(super) set_aside: Vec<Arc<SetAside>>,
    /// Whether the first use of the gradient was to read it. A capture needs to know.
    pub(crate) grad_was_read: Option<bool>,
    /// The thread whose replay is writing to it. Others wait, or their clones would change.
    pub(crate) replayer: Option<ThreadId>,
    /// Whether one does. Waking costs a system call even if none does.
    pub(super) is_awaited: bool,
}

impl State {
    pub(crate) fn new(value: Tensor, grad: Option<Tensor>) -> Self {
        Self {
            value,
            grad,
            more_grads: Vec::new(),
            set_aside: Vec::new(),
            grad_was_read: None,
            replayer: None,
            is_awaited: false,
        }
    }

    /// Keeps an old gradient in case some work is dropped. `None` says that none will be wanted again.
    pub(crate) fn set_aside(&mut self, old: Option<Arc<SetAside>>) {
        // Nothing can go back past a change that has been submitted.
        let is_past = |it: &Arc<SetAside>| old.is_none() || it.hold.fate() == Some(Fate::Submitted);
        let past = self.set_aside.iter().rposition(is_past).map_or(0, |at| at + 1);
        self.set_aside.drain(..past);
        self.set_aside.extend(old);
    }

    /// Takes back the gradients that dropped work was to clear. Any that has come since is added to them.
    fn review(&mut self) {
        while let Some(fate) = self.set_aside.last().and_then(|old| old.hold.fate()) {
            let Some(old) = self.set_aside.pop().filter(|_| fate == Fate::Discarded) else {
                return self.set_aside.clear();
            };
            if old.is_replaced {
                (self.grad, self.more_grads) = Default::default();
            }
            self.more_grads.extend(lock(&old.parts).drain(..).map(Tensor::of));
        }
    }

    /// A gradient whose scope failed, or whose work was dropped, was never made.
    pub(crate) fn grad(&mut self) -> Option<&mut Tensor> {
        self.grad_was_read.get_or_insert(true);
        self.review();
        let has_failed = |grad: &Tensor| grad.0.has_failed();
        self.more_grads.retain(|grad| !has_failed(grad));
        self.grad =
            self.grad.take().filter(|grad| !has_failed(grad)).or_else(|| self.more_grads.pop());
        self.grad.as_mut()
    }

    /// The tensors that add up to the gradient.
    pub(super) fn grad_parts(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.grad();
        self.grad.iter_mut().chain(&mut self.more_grads)
    }

    /// Gives the parts that it had.
    pub(crate) fn replace_grad(&mut self, parts: impl IntoIterator<Item = Tensor>) -> Parts {
        self.review();
        self.grad_was_read.get_or_insert(false);
        let old =
            self.grad.take().into_iter().chain(self.more_grads.drain(..)).map(|it| it.0).collect();
        let mut parts = parts.into_iter();
        self.grad = parts.next();
        self.more_grads.extend(parts);
        old
    }
}

/// The state that stands in for a parameter's in a dry run.
impl Learner for Mutex<State> {
    fn restore_grad(&self, parts: Parts) {
        lock(self).replace_grad(parts.into_iter().map(Tensor::of));
    }

    fn set_aside(&self, _: Option<Arc<SetAside>>) {}
}
