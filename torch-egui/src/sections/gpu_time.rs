//! GPU time in each of the latest frames, and by span.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use egui::{Align2, Ui};
use torch::profiler::Frame;

use crate::chart::{Chart, GREEN};
use crate::table::{self, Row};
use crate::text::milliseconds;

const FRAMES: u64 = 240;
/// Spans that lie deeper count for the one around them.
const MAX_DEPTH: usize = 8;
/// The most names under one span that are followed, and that are shown.
const MAX_INNER: usize = 256;
const SHOWN_INNER: usize = 12;
const MAX_ROWS: usize = 48;

#[derive(Clone, Copy, Default)]
struct Times {
    frame: u64,
    gpu: Duration,
    cpu: Duration,
}

/// The spans of one name inside those of another.
#[derive(Default)]
struct Node {
    /// One for each frame that had it, the oldest first.
    times: VecDeque<Times>,
    inner: BTreeMap<String, Node>,
}

#[derive(Default)]
pub(crate) struct GpuTime {
    /// It stands for the whole frame.
    root: Node,
    has_work: bool,
    has_timestamps: bool,
}

impl Node {
    fn times_in(&mut self, frame: u64) -> &mut Times {
        if self.times.back().is_none_or(|last| last.frame != frame) {
            self.times.push_back(Times { frame, ..Times::default() });
        }
        self.times.back_mut().expect("the frame has just been given one")
    }

    /// The node for a name inside this one, unless there are too many.
    fn inner(&mut self, name: &str) -> Option<&mut Self> {
        if !self.inner.contains_key(name) && self.inner.len() < MAX_INNER {
            self.inner.insert(name.to_owned(), Self::default());
        }
        self.inner.get_mut(name)
    }

    fn forget_before(&mut self, frame: u64) {
        self.times.drain(..self.times.partition_point(|old| old.frame < frame));
        self.inner.retain(|_, node| {
            node.forget_before(frame);
            !node.times.is_empty() || !node.inner.is_empty()
        });
    }

    fn total(&self, of: fn(&Times) -> Duration) -> Duration {
        self.times.iter().map(of).sum()
    }

    fn longest(&self) -> Duration {
        self.times.iter().map(|it| it.gpu).max().unwrap_or_default()
    }
}

/// The names from the outermost span down to `span`.
fn path(frame: &Frame, span: Option<usize>) -> Vec<&str> {
    let around = std::iter::successors(span, |&at| frame.spans[at].parent);
    let mut names: Vec<_> = around.map(|at| &*frame.spans[at].name).collect();
    names.reverse();
    names
}

impl GpuTime {
    pub(crate) fn add(&mut self, frame: &Frame) {
        self.root.times_in(frame.number);
        for work in &frame.work {
            self.has_work = true;
            self.has_timestamps |= work.time.is_some();
            let time = work.time.as_ref().map_or(Duration::ZERO, |time| time.end - time.start);
            let (mut node, mut names) =
                (Some(&mut self.root), path(frame, work.span).into_iter().take(MAX_DEPTH));
            while let Some(around) = node {
                around.times_in(frame.number).gpu += time;
                node = names.next().and_then(|name| around.inner(name));
            }
        }
        for (at, span) in frame.spans.iter().enumerate() {
            let names = Some(path(frame, Some(at))).filter(|names| names.len() <= MAX_DEPTH);
            if let Some(node) =
                names.and_then(|names| names.into_iter().try_fold(&mut self.root, Node::inner))
            {
                node.times_in(frame.number).cpu += span.cpu_time.unwrap_or_default();
            }
        }
        self.root.forget_before((frame.number + 1).saturating_sub(FRAMES));
    }

    pub(crate) fn show(&self, ui: &mut Ui) {
        if self.has_timestamps {
            self.chart(ui);
        } else if self.has_work {
            ui.weak(
                "The device has no timestamp queries. `Device::raise_descriptor` asks for them.",
            );
        }
        table::heading(ui, "Span, in a frame", ["GPU mean", "GPU most", "CPU mean"]);
        let mut rows = Vec::new();
        self.rows("All work", &self.root, 0, &mut rows);
        let count = rows.len();
        rows.into_iter().take(MAX_ROWS).for_each(|row| drop(row.show(ui)));
        table::rest(ui, count, MAX_ROWS);
        if self.root.inner.is_empty() {
            ui.weak("Name parts of the work with `#[profiled]` or `profile_span!`.");
        }
    }

    fn chart(&self, ui: &mut Ui) {
        let (frames, longest) = (&self.root.times, self.root.longest());
        let latest = frames.back().map_or(0, |it| it.frame);
        let left = |times: &Times| 1.0 - (latest + 1 - times.frame) as f32 / FRAMES as f32;
        let mut chart = Chart::new(ui, 48.0);
        for times in frames {
            let sides = [left(times), left(times) + 1.0 / FRAMES as f32];
            chart.bar(sides, 0.68 * times.gpu.div_duration_f32(longest), GREEN);
        }
        chart.draw_bars();
        chart.note(ui, Align2::LEFT_TOP, milliseconds(longest));
        chart.note(ui, Align2::RIGHT_TOP, format!("the last {FRAMES} frames"));
        chart.tooltip(|pointer| {
            let times = frames.iter().rfind(|it| left(it) <= pointer.x)?;
            Some(format!("Frame {}: {}", times.frame, milliseconds(times.gpu)))
        });
    }

    /// Means are over all the timed frames, so that inner spans add up to the one around them.
    fn rows(&self, name: &str, node: &Node, depth: usize, rows: &mut Vec<Row>) {
        let (frames, gpu) = (self.root.times.len().max(1) as u32, node.total(|it| it.gpu));
        let if_known =
            |is_known: bool, time| if is_known { milliseconds(time) } else { String::new() };
        let figures = [
            if_known(self.has_timestamps, gpu / frames),
            if_known(self.has_timestamps, node.longest()),
            if_known(depth > 0, node.total(|it| it.cpu) / frames),
        ];
        let share = gpu.div_duration_f32(self.root.total(|it| it.gpu).max(Duration::from_nanos(1)));
        rows.push(Row { depth, share, ..Row::new(name, figures) });

        let mut inner: Vec<_> = node.inner.iter().collect();
        inner.sort_by_cached_key(|(_, it)| Reverse((it.total(|it| it.gpu), it.total(|it| it.cpu))));
        inner
            .iter()
            .take(SHOWN_INNER)
            .for_each(|(name, node)| self.rows(name, node, depth + 1, rows));
        if inner.len() > SHOWN_INNER {
            let rest = format!("and {} more", inner.len() - SHOWN_INNER);
            rows.push(Row { depth: depth + 1, ..Row::new(&rest, []) });
        }
    }
}
