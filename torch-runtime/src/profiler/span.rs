//! Spans: the named parts of the program that `#[profiled]` opens.

use std::borrow::Cow;
use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::device::Device;
use crate::diagnostics::span::{Inside, SpanNode, profiling};
use crate::util::Instant;

impl SpanNode {
    fn report(self: &Arc<Self>, cpu_time: Duration) {
        if let Some(device) = Device::current_if_open() {
            device.sessions().add_span(self, cpu_time);
        }
    }
}

/// Keeps a span open until it is dropped. With no profiler running it is one load and a branch.
#[must_use]
pub struct Span {
    /// Dropped by hand, so that a span that never opened runs no drop code at all.
    open: ManuallyDrop<Option<(Arc<SpanNode>, Inside)>>,
    #[cfg(feature = "tracing")]
    _traced: tracing::span::EnteredSpan,
}

#[cfg(feature = "tracing")]
fn traced(name: &dyn fmt::Display) -> tracing::Span {
    tracing::info_span!(target: "torch", "profiled", name = %name)
}

impl Span {
    /// Opens a span with a fixed name.
    #[inline]
    pub fn enter(name: &'static str) -> Self {
        Self {
            open: ManuallyDrop::new(profiling().then(|| Self::open(name.into()))),
            #[cfg(feature = "tracing")]
            _traced: traced(&name).entered(),
        }
    }

    /// Opens a span whose name is formatted only if something is listening.
    #[inline]
    pub fn enter_with(name: fmt::Arguments<'_>) -> Self {
        Self {
            open: ManuallyDrop::new(profiling().then(|| {
                Self::open(name.as_str().map_or_else(|| name.to_string().into(), Cow::from))
            })),
            #[cfg(feature = "tracing")]
            _traced: traced(&name).entered(),
        }
    }

    #[cold]
    fn open(name: Cow<'static, str>) -> (Arc<SpanNode>, Inside) {
        let node = SpanNode::new(name);
        let inside = Inside::new(&node);
        (node, inside)
    }

    #[cold]
    fn close((node, _inside): (Arc<SpanNode>, Inside)) {
        node.report(node.start.elapsed());
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if let Some(open) = self.open.take() {
            Self::close(open);
        }
    }
}

/// A future inside a span. The span is current only while the future is polled, so futures may
/// interleave and move between threads, and its CPU time is that of the polls.
pub struct Instrumented<'a, F> {
    future: Pin<&'a mut F>,
    node: Option<Arc<SpanNode>>,
    busy: Duration,
    #[cfg(feature = "tracing")]
    traced: tracing::Span,
}

impl<'a, F: Future> Instrumented<'a, F> {
    /// Opens the span, if a profiler is running.
    #[inline]
    pub fn new(name: &'static str, future: Pin<&'a mut F>) -> Self {
        Self {
            future,
            node: profiling().then(|| SpanNode::new(name.into())),
            busy: Duration::ZERO,
            #[cfg(feature = "tracing")]
            traced: traced(&name),
        }
    }
}

impl<F: Future> Future for Instrumented<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        #[cfg(feature = "tracing")]
        let _traced = self.traced.clone().entered();
        let Some(node) = &self.node else { return self.future.as_mut().poll(cx) };
        let (_inside, start) = (Inside::new(node), Instant::now());
        let result = self.future.as_mut().poll(cx);
        self.busy += start.elapsed();
        result
    }
}

impl<F> Drop for Instrumented<'_, F> {
    fn drop(&mut self) {
        if let Some(node) = &self.node {
            node.report(self.busy);
        }
    }
}

#[cfg(all(test, feature = "tracing"))]
mod tests {
    use tracing_subscriber::fmt::format::FmtSpan;

    use super::*;

    #[test]
    fn spans_reach_tracing_with_no_profiler_running() {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let subscriber = tracing_subscriber::fmt()
            .with_writer(Arc::new(writer))
            .with_span_events(FmtSpan::CLOSE)
            .finish();
        tracing::subscriber::with_default(subscriber, || {
            let inner = async { drop(Span::enter_with(format_args!("layer {}", 1 + 2))) };
            pollster::block_on(Instrumented::new("model", std::pin::pin!(inner)));
        });
        let log = std::io::read_to_string(&mut reader).unwrap();
        assert!(log.contains("profiled{name=model}:profiled{name=layer 3}"), "{log}");
    }
}
