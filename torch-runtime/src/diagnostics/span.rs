//! The spans that are open on this thread.

use std::borrow::Cow;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::util::Instant;

/// How many profilers want spans, on all devices.
pub(super) static PROFILERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CURRENT: RefCell<Option<Arc<SpanNode>>> = const { RefCell::new(None) };
}

/// One opening of a span. Recorded ops hold on to it, since their kernels may run after it ends.
pub(crate) struct SpanNode {
    pub(crate) name: Cow<'static, str>,
    pub(crate) parent: Option<Arc<SpanNode>>,
    pub(crate) start: Instant,
    pub(crate) thread: std::thread::ThreadId,
}

#[inline]
pub(crate) fn profiling() -> bool {
    PROFILERS.load(Relaxed) != 0
}

/// The innermost span that is open on this thread, while a profiler runs.
#[inline]
pub(crate) fn current() -> Option<Arc<SpanNode>> {
    if profiling() { CURRENT.with_borrow(Option::clone) } else { None }
}

/// A span, and those around it.
pub(crate) fn ancestry(span: Option<&SpanNode>) -> impl Iterator<Item = &SpanNode> {
    std::iter::successors(span, |span| span.parent.as_deref())
}

impl SpanNode {
    pub(crate) fn new(name: Cow<'static, str>) -> Arc<Self> {
        Arc::new(Self {
            name,
            parent: current(),
            start: Instant::now(),
            thread: std::thread::current().id(),
        })
    }
}

/// Makes a span this thread's current one until it is dropped.
pub(crate) struct Inside {
    outer: Option<Arc<SpanNode>>,
    not_send: PhantomData<*const ()>,
}

impl Inside {
    pub(crate) fn new(node: &Arc<SpanNode>) -> Self {
        Self { outer: CURRENT.replace(Some(node.clone())), not_send: PhantomData }
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
    }
}
