//! Says what each dispatch of a run did, and for whom.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::Site;
use super::span::{SpanNode, profiled};
use torch_plan::Plan;
use torch_plan::{NodeId, Trace};

/// One kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelEvent {
    /// The op that costs most and up to two more, joined with `+`, and how many others there are.
    pub name: String,
    /// Every op that is fused into it, in the program's order.
    pub ops: Vec<&'static str>,
    /// The position in [`Profile::spans`](crate::profiler::Profile::spans) of the innermost span that it is charged to.
    pub span: Option<usize>,
    /// Whether it computes gradients. It is then charged to the op that they are the gradients of.
    pub backward: bool,
    /// The line that it is charged to.
    pub location: &'static Location<'static>,
    /// The [label](crate::labelled) of the op that it is charged to.
    pub label: Option<Arc<str>>,
    /// When it ran, from the start of the profile. The GPU has its own clock, which is set so that
    /// no kernel starts before it was submitted. `None` if the device has no timestamps or gave
    /// a bad pair.
    pub gpu: Option<Range<Duration>>,
    /// The size of the tensors that it reads and writes.
    pub bytes: u64,
    /// Its arithmetic: two for each multiply-add, and one for each element of any other op.
    pub flops: u64,
    /// The memory in use while it ran: what was active before its scope ran, and the scope's values
    /// that were then alive.
    pub live_bytes: u64,
}

impl KernelEvent {
    /// How long it ran.
    pub fn gpu_time(&self) -> Option<Duration> {
        self.gpu.as_ref().map(|range| range.end - range.start)
    }
}

/// How finely runs are timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    Spans,
    Kernels,
}

/// Dispatches that are timed together, with the span that pays for them.
#[derive(Clone)]
pub(crate) struct TimedRange {
    /// At the detail of kernels, the one that it is. A long reduction is one of two dispatches.
    pub(crate) kernel: Option<KernelEvent>,
    pub(crate) span: Option<Arc<SpanNode>>,
    /// How many of the plan's steps it has.
    pub(crate) steps: usize,
}

impl TimedRange {
    /// One that is this share of its kernel.
    pub(crate) fn part(&self, share: f64) -> Self {
        let mut part = self.clone();
        if let Some(KernelEvent { bytes, flops, .. }) = &mut part.kernel {
            [*bytes, *flops] = [*bytes, *flops].map(|all| (all as f64 * share).round() as u64);
        }
        part
    }
}

/// As in `linear+add+gelu`, or `linear+mul+add+4 more`.
fn name(lead: &str, ops: &[&str]) -> String {
    const SHOWN: usize = 3;
    let others = ops.iter().copied().filter(|&op| op != lead);
    let shown = std::iter::once(lead).chain(others).take(SHOWN).collect::<Vec<_>>().join("+");
    match ops.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown}+{more} more"),
    }
}

/// The timed ranges of `plan`. A fused kernel is charged to the site of its matrix product or first
/// reduction, or else to that of its last op.
pub(crate) fn describe<'a>(
    plan: &Plan,
    trace: &Trace,
    detail: Detail,
    site: impl Fn(NodeId) -> &'a Site,
) -> Vec<TimedRange> {
    let groups = &plan.schedule.groups;
    if detail == Detail::Spans {
        let mut timed_ranges: Vec<TimedRange> = Vec::new();
        for group in groups {
            let span = profiled(site(group.anchor).span.as_ref());
            match timed_ranges.last_mut() {
                Some(last) if last.span.as_ref().map(Arc::as_ptr) == span.map(Arc::as_ptr) => {
                    last.steps += 1
                }
                _ => timed_ranges.push(TimedRange { kernel: None, span: span.cloned(), steps: 1 }),
            }
        }
        return timed_ranges;
    }
    let launched =
        groups.iter().enumerate().zip(plan.live_bytes(trace)).map(|((at, group), live_bytes)| {
            let mut ops: Vec<&str> = Vec::new();
            for op in group.nodes.iter().map(|&id| site(id).op) {
                if !ops.contains(&op) {
                    ops.push(op);
                }
            }
            let (flops, bytes) = plan.flops_and_bytes(at, trace);
            let anchor = site(group.anchor);
            let event = KernelEvent {
                name: name(site(plan.costliest(at, trace, |id| site(id).call)).op, &ops)
                    + if anchor.backward { " (backward)" } else { "" },
                ops,
                backward: anchor.backward,
                span: None,
                location: anchor.location,
                label: anchor.label.clone(),
                gpu: None,
                bytes,
                flops,
                live_bytes,
            };
            TimedRange {
                kernel: Some(event),
                span: profiled(anchor.span.as_ref()).cloned(),
                steps: 1,
            }
        });
    launched.collect()
}
