//! The spans that are open on this thread.

use std::borrow::Cow;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::ScopeInfo;
use crate::util::Instant;

/// How many profilers and labelled devices want spans, on all devices.
pub(super) static PROFILERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CURRENT: RefCell<Option<Arc<SpanNode>>> = const { RefCell::new(None) };
}

/// One opening of a span. Recorded ops hold on to it, since their kernels may run after it ends.
pub(crate) struct SpanNode {
    pub(crate) name: Cow<'static, str>,
    /// The span or scope around it.
    pub(crate) outer: Option<Arc<SpanNode>>,
    /// Whether it stands for a scope. Those are debug groups, and profilers pass over them.
    is_scope: bool,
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

/// The innermost span at or around `node` that is no scope.
pub(crate) fn profiled(node: Option<&Arc<SpanNode>>) -> Option<&Arc<SpanNode>> {
    std::iter::successors(node, |node| node.outer.as_ref()).find(|node| !node.is_scope)
}

/// A span, and those around it.
pub(crate) fn ancestry(span: Option<&Arc<SpanNode>>) -> impl Iterator<Item = &Arc<SpanNode>> {
    std::iter::successors(span, |span| span.parent())
}

impl SpanNode {
    pub(crate) fn new(name: Cow<'static, str>) -> Arc<Self> {
        Self::open(name, false)
    }

    fn open(name: Cow<'static, str>, is_scope: bool) -> Arc<Self> {
        let (start, thread) = (Instant::now(), std::thread::current().id());
        Arc::new(Self { name, outer: current(), is_scope, start, thread })
    }

    pub(crate) fn parent(&self) -> Option<&Arc<Self>> {
        profiled(self.outer.as_ref())
    }
}

/// While this lives, spans are opened though no profiler runs.
pub(super) struct KeepSpans(());

impl KeepSpans {
    pub(super) fn new() -> Self {
        PROFILERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for KeepSpans {
    fn drop(&mut self) {
        PROFILERS.fetch_sub(1, Relaxed);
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

    /// Puts a scope among this thread's spans.
    #[cold]
    pub(crate) fn scope(info: &ScopeInfo) -> Self {
        Self::new(&SpanNode::open(info.title().into(), true))
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
    }
}
