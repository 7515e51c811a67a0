//! The Trace Event format, which Perfetto and `chrome://tracing` open.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use super::Profile;
use super::json::{Text, list, micros, save};
use crate::error::Result;

const CPU: u32 = 1;
const GPU: u32 = 2;

impl Profile {
    /// Writes [`to_chrome_trace`](Self::to_chrome_trace) to a file.
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), self.to_chrome_trace())
    }

    /// A trace with a track for each thread's spans, one for the GPU's kernels, and a memory counter.
    /// Events that overlap others, as awaited spans and some GPUs' kernels do, go on further tracks.
    pub fn to_chrome_trace(&self) -> String {
        let names = [(CPU, "CPU"), (GPU, "GPU")].map(|(pid, name)| {
            format!(r#"{{"ph":"M","name":"process_name","pid":{pid},"args":{{"name":"{name}"}}}}"#)
        });
        let closed = self
            .spans
            .iter()
            .filter_map(|span| Some((span, span.start..span.start + span.cpu_time?)));
        let tracks = tracks(closed.clone().map(|(span, time)| (span.thread, time)), true);
        let threads = self.spans.iter().map(|span| span.thread + 1).max().unwrap_or(0);
        let spans = closed.zip(tracks).map(|((span, time), track)| {
            let (name, start, length) = (Text(&span.name), micros(time.start), micros(time.end - time.start));
            let thread = track * threads + span.thread + 1;
            format!(r#"{{"ph":"X","cat":"span","name":{name},"pid":{CPU},"tid":{thread},"ts":{start},"dur":{length}}}"#)
        });
        let timed = self.kernels.iter().filter_map(|kernel| Some((kernel, kernel.gpu.clone()?)));
        let tracks = self::tracks(timed.clone().map(|(_, time)| (0, time)), false);
        let kernels = timed.zip(tracks).map(|((kernel, time), track)| {
            let (name, start, length) = (Text(&kernel.name), micros(time.start), micros(time.end - time.start));
            let (span, line) = (Text(kernel.span.map_or("", |at| &self.spans[at].name)), Text(kernel.location.to_string()));
            let args = format!(r#"{{"span":{span},"line":{line},"ops":{},"bytes":{},"flops":{}}}"#, Text(kernel.ops.join(" ")), kernel.bytes, kernel.flops);
            format!(r#"{{"ph":"X","cat":"kernel","name":{name},"pid":{GPU},"tid":{track},"ts":{start},"dur":{length},"args":{args}}}"#)
        });
        let memory = self.memory.iter().map(|sample| {
            let (time, active, pooled) = (micros(sample.time), sample.stats.active_bytes, sample.stats.pooled_bytes);
            format!(r#"{{"ph":"C","name":"memory","pid":{GPU},"ts":{time},"args":{{"active":{active},"pooled":{pooled}}}}}"#)
        });
        let events = list(names.into_iter().chain(spans).chain(kernels).chain(memory));
        format!(r#"{{"otherData":{{"torch-scope.version":1}},"traceEvents":{events}}}"#)
    }
}

/// For each event, the first of its owner's tracks on which it overlaps nothing. If events `nest`, it
/// may also lie wholly inside another. Perfetto misplaces or drops any other overlap.
///
/// The times 0..5, 1..3 and 4..8 get the tracks 0, 0 and 1.
fn tracks(events: impl Iterator<Item = (usize, Range<Duration>)>, nest: bool) -> Vec<usize> {
    let mut events: Vec<_> = events.enumerate().collect();
    events.sort_by_key(|(_, (_, time))| (time.start, Reverse(time.end)));
    // For each track of each owner, the ends of its open events, the innermost last.
    let mut open = BTreeMap::<usize, Vec<Vec<Duration>>>::new();
    let mut tracks = vec![0; events.len()];
    for (at, (owner, time)) in events {
        let own = open.entry(owner).or_default();
        let fits = |ends: &mut Vec<Duration>| {
            while ends.pop_if(|end| *end <= time.start).is_some() {}
            ends.last().is_none_or(|&end| nest && time.end <= end)
        };
        tracks[at] = own.iter_mut().position(fits).unwrap_or(own.len());
        own.resize_with(own.len().max(tracks[at] + 1), Vec::new);
        own[tracks[at]].push(time.end);
    }
    tracks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_events_that_cross_another_leave_the_first_track() {
        let times = [(0, 4, 8), (0, 0, 5), (0, 1, 3), (1, 2, 6), (0, 8, 9), (0, 6, 7)];
        let events = || {
            times.into_iter().map(|(owner, start, end)| {
                (owner, Duration::from_secs(start)..Duration::from_secs(end))
            })
        };
        assert_eq!(tracks(events(), true), [1, 0, 0, 0, 0, 0]);
        assert_eq!(tracks(events(), false), [1, 0, 1, 0, 0, 0]);
    }
}
