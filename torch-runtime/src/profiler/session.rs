//! Running profilers, and the collection of their events.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::kernels::Launched;
use super::span::{PROFILERS, SpanNode};
use super::{KernelEvent, Profile, SpanEvent};
use crate::device::{Device, current};
use crate::execute::Timings;
use crate::util::lock;

/// A profile holds at most this many spans, and as many kernels.
const MAX_EVENTS: usize = 1 << 20;

/// The profilers that are running on one device.
#[derive(Default)]
pub(crate) struct Sessions {
    count: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: Vec<Session>,
    started: u64,
    /// Submissions whose times have not arrived, the oldest first.
    in_flight: VecDeque<Submission>,
}

struct Submission {
    kernels: Vec<Launched>,
    timings: Option<Timings>,
    /// Sessions with this number or a higher one started after it.
    first_later_session: u64,
}

struct Session {
    number: u64,
    start: Instant,
    /// The GPU's clock at the start of the first kernel.
    gpu_start: Option<u64>,
    /// The position of each span by its address, which holding the span keeps unique.
    positions: FxHashMap<usize, (usize, Arc<SpanNode>)>,
    profile: Profile,
}

impl Sessions {
    pub(crate) fn any(&self) -> bool {
        self.count.load(Relaxed) != 0
    }

    pub(super) fn add_span(&self, node: &Arc<SpanNode>, cpu_time: Duration) {
        for session in &mut lock(&self.state).running {
            match session.position(node) {
                Some(at) => session.profile.spans[at].cpu_time = Some(cpu_time),
                None => session.profile.dropped += 1,
            }
        }
    }

    pub(crate) fn add_kernels(&self, kernels: Vec<Launched>, timings: Option<Timings>) {
        let mut state = lock(&self.state);
        let first_later_session = state.started;
        if !state.running.is_empty() {
            state.in_flight.push_back(Submission { kernels, timings, first_later_session });
            state.collect(|timings| timings.is_ready());
        }
    }
}

impl State {
    /// Hands submissions to their sessions, for as long as `take` says so.
    fn collect(&mut self, take: impl Fn(&Timings) -> bool) {
        while self.in_flight.front().is_some_and(|oldest| oldest.timings.as_ref().is_none_or(&take))
        {
            let Some(Submission { kernels, timings, first_later_session }) =
                self.in_flight.pop_front()
            else {
                break;
            };
            let mut times = timings.map(|timings| timings.wait()).unwrap_or_default().into_iter();
            for kernel in kernels {
                let parts = times.by_ref().take(kernel.dispatches);
                let time = parts.reduce(|first, last| Some(first?.start..last?.end)).flatten();
                let sessions =
                    self.running.iter_mut().filter(|session| session.number < first_later_session);
                sessions.for_each(|session| session.add_kernel(&kernel, time.clone()));
            }
        }
    }
}

impl Session {
    /// The span's position in the profile, adding it and its ancestors if need be.
    fn position(&mut self, node: &Arc<SpanNode>) -> Option<usize> {
        let address = Arc::as_ptr(node) as usize;
        if let Some(&(at, _)) = self.positions.get(&address) {
            return Some(at);
        }
        let parent = node.parent.as_ref().and_then(|parent| self.position(parent));
        let at = Some(self.profile.spans.len()).filter(|&at| at < MAX_EVENTS)?;
        let start = node.start.saturating_duration_since(self.start);
        self.profile.spans.push(SpanEvent {
            name: node.name.to_string(),
            parent,
            start,
            cpu_time: None,
        });
        self.positions.insert(address, (at, node.clone()));
        Some(at)
    }

    fn add_kernel(&mut self, kernel: &Launched, time: Option<Range<u64>>) {
        if self.profile.kernels.len() >= MAX_EVENTS {
            self.profile.dropped += 1;
            return;
        }
        let gpu = time.filter(|time| time.start <= time.end).map(|time| {
            let start = Duration::from_nanos(
                time.start.saturating_sub(*self.gpu_start.get_or_insert(time.start)),
            );
            start..start + Duration::from_nanos(time.end - time.start)
        });
        let span = kernel.span.as_ref().and_then(|span| self.position(span));
        self.profile.kernels.push(KernelEvent { span, gpu, ..kernel.event.clone() });
    }
}

/// A running profiler. Dropping it discards what it has seen.
#[derive(Debug)]
#[must_use = "a profiler stops when it is dropped"]
pub struct Profiler {
    device: Device,
    number: u64,
}

impl Profiler {
    /// Starts to profile the default device.
    #[track_caller]
    pub fn start() -> Self {
        let device = current();
        // Work from before belongs to no profile. If it fails, its own scope says so.
        let _ = device.run_pending();
        let mut state = lock(&device.sessions().state);
        let number = state.started;
        state.started += 1;
        state.running.push(Session {
            number,
            start: Instant::now(),
            gpu_start: None,
            positions: FxHashMap::default(),
            profile: Profile::default(),
        });
        drop(state);
        device.sessions().count.fetch_add(1, Relaxed);
        PROFILERS.fetch_add(1, Relaxed);
        Self { device, number }
    }

    /// Stops, and blocks until the profiled work is done and its times have arrived.
    pub fn stop(self) -> Profile {
        let _ = self.device.run_pending();
        let mut state = lock(&self.device.sessions().state);
        state.collect(|_| true);
        let session = state.running.iter_mut().find(|session| session.number == self.number);
        session.map(|session| std::mem::take(&mut session.profile)).unwrap_or_default()
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        let sessions = self.device.sessions();
        PROFILERS.fetch_sub(1, Relaxed);
        sessions.count.fetch_sub(1, Relaxed);
        let mut state = lock(&sessions.state);
        state.running.retain(|session| session.number != self.number);
        if state.running.is_empty() {
            state.in_flight.clear();
        }
    }
}

/// Runs `f` under a profiler on the default device, and blocks until its GPU work is done.
#[track_caller]
pub fn profile<R>(f: impl FnOnce() -> R) -> (R, Profile) {
    let profiler = Profiler::start();
    let result = f();
    (result, profiler.stop())
}
