//! Numbers the spans that a profile or a frame has met.

use std::sync::Arc;
use std::thread::ThreadId;

use rustc_hash::FxHashMap;

use super::SpanEvent;
use crate::diagnostics::span::SpanNode;
use crate::util::Instant;

pub(super) struct SpanTable {
    /// A span stands after its parent.
    pub(super) spans: Vec<SpanEvent>,
    capacity: usize,
    /// What the spans' starts count from.
    origin: Instant,
    /// The position of each span by its address, which holding the span keeps unique.
    positions: FxHashMap<usize, (usize, Arc<SpanNode>)>,
    threads: Vec<ThreadId>,
}

impl SpanTable {
    pub(super) fn new(origin: Instant, capacity: usize) -> Self {
        let (spans, positions, threads) = Default::default();
        Self { spans, capacity, origin, positions, threads }
    }

    /// The span's position, adding it and its ancestors if need be. `None` if the table is full.
    pub(super) fn position(&mut self, node: &Arc<SpanNode>) -> Option<usize> {
        let address = Arc::as_ptr(node) as usize;
        if let Some(&(at, _)) = self.positions.get(&address) {
            return Some(at);
        }
        let parent = node.parent().and_then(|parent| self.position(parent));
        let at = Some(self.spans.len()).filter(|&at| at < self.capacity)?;
        let thread =
            self.threads.iter().position(|&known| known == node.thread).unwrap_or_else(|| {
                self.threads.push(node.thread);
                self.threads.len() - 1
            });
        self.spans.push(SpanEvent {
            name: node.name.to_string(),
            parent,
            thread,
            start: node.start.saturating_duration_since(self.origin),
            cpu_time: None,
        });
        self.positions.insert(address, (at, node.clone()));
        Some(at)
    }
}
