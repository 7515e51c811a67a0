//! A gate that every submit of ours goes through, and that the engine can close for a while.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use crate::util::lock;

#[derive(Default)]
pub(crate) struct Gate {
    threads: Mutex<Threads>,
    changed: Condvar,
}

/// A thread is listed once for each of its nested calls.
#[derive(Default)]
struct Threads {
    submitting: Vec<ThreadId>,
    pausing: Vec<ThreadId>,
    waiting: usize,
}

/// A thread's place in one of the gate's lists, which it leaves when this is dropped.
pub(super) struct Membership<'a> {
    gate: &'a Gate,
    list: fn(&mut Threads) -> &mut Vec<ThreadId>,
    thread: ThreadId,
    not_send: PhantomData<*const ()>,
}

/// Holds back other threads' submits until it is dropped. See
/// [`Device::pause_submits`](crate::Device::pause_submits).
#[must_use = "submits go on as soon as this is dropped"]
pub struct SubmitPause<'a>(#[expect(dead_code, reason = "it is kept for its drop")] Membership<'a>);

impl Gate {
    /// Waits until no other thread pauses submits. A callback that runs inside a submit goes
    /// straight through, since a pause is waiting for that very submit.
    pub(super) fn enter(&self) -> Membership<'_> {
        self.join(
            |threads| &mut threads.submitting,
            |threads, own| {
                !threads.pausing.is_empty()
                    && !threads.pausing.contains(&own)
                    && !threads.submitting.contains(&own)
            },
        )
    }

    /// Closes the gate, and waits for the submits that other threads have begun.
    pub(crate) fn pause(&self) -> SubmitPause<'_> {
        let pause = self.join(|threads| &mut threads.pausing, |_, _| false);
        drop(self.wait_while(|threads| threads.submitting.iter().any(|&it| it != pause.thread)));
        SubmitPause(pause)
    }

    fn join(
        &self,
        list: fn(&mut Threads) -> &mut Vec<ThreadId>,
        must_wait: impl Fn(&Threads, ThreadId) -> bool,
    ) -> Membership<'_> {
        let thread = thread::current().id();
        list(&mut self.wait_while(|threads| must_wait(threads, thread))).push(thread);
        Membership { gate: self, list, thread, not_send: PhantomData }
    }

    fn wait_while(&self, blocked: impl Fn(&Threads) -> bool) -> std::sync::MutexGuard<'_, Threads> {
        let mut threads = lock(&self.threads);
        while blocked(&threads) {
            threads.waiting += 1;
            threads = self.changed.wait(threads).unwrap_or_else(PoisonError::into_inner);
            threads.waiting -= 1;
        }
        threads
    }
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        let mut threads = lock(&self.gate.threads);
        let list = (self.list)(&mut threads);
        if let Some(at) = list.iter().position(|&listed| listed == self.thread) {
            list.swap_remove(at);
        }
        // Waking costs a system call, even with nobody to wake.
        if threads.waiting > 0 {
            self.gate.changed.notify_all();
        }
    }
}

impl fmt::Debug for SubmitPause<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubmitPause").finish_non_exhaustive()
    }
}
