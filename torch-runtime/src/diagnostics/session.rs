//! The profilers that are running on a device, and the delivery of events to them.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::kernels::{Detail, TimedRange};
use super::span::{PROFILERS, SpanNode};
use crate::execute::Timings;
use crate::memory::MemoryStats;
use crate::util::{Instant, lock};

/// A kind of profiler.
pub(crate) trait Listener: Any + Send {
    fn span_closed(&mut self, span: &Arc<SpanNode>, cpu_time: Duration);
    fn run_timed(&mut self, run: &Run, times: &[Option<Range<u64>>]);
}

/// One submission of a scope.
pub(crate) struct Run {
    /// Runs are numbered from 0 on each device.
    pub(crate) number: u64,
    pub(crate) timed_ranges: Vec<TimedRange>,
    pub(crate) planned: Instant,
    pub(crate) submitted: Instant,
    /// The accounts while it held its arena, and just after.
    pub(crate) memory: (MemoryStats, MemoryStats),
    /// How much of the first was its own.
    pub(crate) own_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Sessions {
    /// How many want events at each [`Detail`].
    counts: [AtomicUsize; 2],
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    listeners: Vec<Subscriber>,
    next_id: u64,
    next_run: u64,
    /// The runs whose times have not arrived, the oldest first. The bounds on the queue and on a
    /// batch of timestamps limit them.
    in_flight: VecDeque<(Run, Option<Timings>)>,
}

struct Subscriber {
    id: u64,
    /// The first run that it sees.
    first_run: u64,
    detail: Detail,
    /// Whether it is counted among those that spans and runs are timed for.
    wants_events: bool,
    listener: Box<dyn Listener>,
}

impl Sessions {
    /// The finest detail that any profiler wants.
    pub(crate) fn detail(&self) -> Option<Detail> {
        [Detail::Kernels, Detail::Spans]
            .into_iter()
            .find(|&detail| self.counts[detail as usize].load(Relaxed) != 0)
    }

    pub(crate) fn add_span(&self, span: &Arc<SpanNode>, cpu_time: Duration) {
        lock(&self.state)
            .listeners
            .iter_mut()
            .for_each(|it| it.listener.span_closed(span, cpu_time));
    }

    pub(crate) fn add_run(
        &self,
        timed_ranges: Vec<TimedRange>,
        timings: Option<Timings>,
        planned: Instant,
        memory: (MemoryStats, MemoryStats),
        own_bytes: u64,
    ) {
        let mut state = lock(&self.state);
        if !state.listeners.is_empty() {
            let run = Run {
                number: state.next_run,
                timed_ranges,
                planned,
                submitted: Instant::now(),
                memory,
                own_bytes,
            };
            state.next_run += 1;
            state.in_flight.push_back((run, timings));
            state.deliver();
        }
    }

    /// Adds a listener to the runs from now on, and gives its id.
    pub(crate) fn subscribe(&self, detail: Detail, listener: impl Listener) -> u64 {
        let State { listeners, next_id, next_run, .. } = &mut *lock(&self.state);
        *next_id += 1;
        let (id, first_run, listener) = (*next_id, *next_run, Box::new(listener));
        let mut subscriber = Subscriber { id, first_run, detail, wants_events: false, listener };
        self.count(&mut subscriber, true);
        listeners.push(subscriber);
        id
    }

    pub(crate) fn ask_for_events(&self, id: u64, wants: bool) {
        let mut state = lock(&self.state);
        state.listeners.iter_mut().filter(|it| it.id == id).for_each(|it| self.count(it, wants));
    }

    fn count(&self, subscriber: &mut Subscriber, wants_events: bool) {
        for count in [&self.counts[subscriber.detail as usize], &PROFILERS] {
            count.fetch_add(wants_events.into(), Relaxed);
            count.fetch_sub(subscriber.wants_events.into(), Relaxed);
        }
        subscriber.wants_events = wants_events;
    }

    pub(crate) fn unsubscribe(&self, id: u64) {
        self.ask_for_events(id, false);
        let mut state = lock(&self.state);
        state.listeners.retain(|it| it.id != id);
        if state.listeners.is_empty() {
            state.in_flight.clear();
        }
    }

    /// Gives up on the times that have not arrived.
    pub(crate) fn stop_waiting(&self) {
        for (_, timings) in &mut lock(&self.state).in_flight {
            timings.take_if(|timings| timings.times().is_none());
        }
    }

    /// Delivers the times that have arrived, and then lends a listener. It never waits for the GPU.
    pub(crate) fn with<L: Listener, R>(&self, id: u64, f: impl FnOnce(&mut L, Progress) -> R) -> R {
        let mut state = lock(&self.state);
        state.deliver();
        let progress = Progress {
            submitted: state.next_run,
            delivered: state.next_run - state.in_flight.len() as u64,
        };
        let own = state.listeners.iter_mut().find(|it| it.id == id);
        let own = own.and_then(|it| (&mut *it.listener as &mut dyn Any).downcast_mut());
        f(own.expect("a listener is there until it unsubscribes"), progress)
    }
}

impl State {
    fn deliver(&mut self) {
        let times = |(_, timings): &(Run, Option<Timings>)| {
            timings.as_ref().map_or(Some(Vec::new()), Timings::times)
        };
        while let Some(mut times) = self.in_flight.front().and_then(times) {
            let Some((run, _)) = self.in_flight.pop_front() else { break };
            times.resize(run.timed_ranges.len(), None);
            let listening = self.listeners.iter_mut().filter(|it| it.first_run <= run.number);
            listening.for_each(|it| it.listener.run_timed(&run, &times));
        }
    }
}

/// How far a device's runs have got, as counts from its first.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    pub(crate) submitted: u64,
    pub(crate) delivered: u64,
}
