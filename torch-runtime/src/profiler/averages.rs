//! A profile's events added up by name, and the table of those sums.

use std::cmp::Reverse;
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{KernelEvent, Profile};
use crate::util::table;

/// What a row of [`KeyAverages`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GroupBy {
    /// The spans of one name, with the kernels charged to them and to the spans inside them.
    Span,
    /// The kernels of one name.
    Op,
    /// The kernels charged to one source line.
    Line,
    /// The same, apart for each chain of spans that led to the line, as in `model > mlp > src/net.rs:12`.
    Stack,
    /// The kernels of one [label](crate::labelled). Those with none go by their names.
    Label,
}

/// The sums for one name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Average {
    /// The span, the ops or the line.
    pub name: String,
    /// Which of those it is.
    pub kind: GroupBy,
    /// Every op in its kernels.
    pub ops: Vec<&'static str>,
    /// Openings of the span, or runs of the kernel.
    pub calls: u64,
    /// Host time in the span. Kernels have none.
    pub cpu_time: Option<Duration>,
    /// The kernels counted here.
    pub kernels: u64,
    /// How many of those have no GPU time. They are left out of every time and rate.
    pub missing: u64,
    /// The time of all its kernels. `None` if it has kernels and none was timed.
    pub gpu_time: Option<Duration>,
    /// The part of that which is in no inner span.
    pub self_gpu_time: Option<Duration>,
    /// Its share of the profile's GPU time, from 0 to 1.
    pub share: Option<f64>,
    /// The bytes that its timed kernels read and wrote.
    pub bytes: u64,
    /// The arithmetic of its timed kernels.
    pub flops: u64,
    /// The most memory in use during any of its kernels.
    pub peak_bytes: u64,
}

/// What [`KeyAverages::sort_by`] sorts by: a field or method of [`Average`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Column {
    Name,
    Calls,
    CpuTime,
    GpuTime,
    SelfGpuTime,
    MeanGpuTime,
    Share,
    Bytes,
    GigabytesPerSecond,
    GigaflopsPerSecond,
    PeakBytes,
}

/// The columns after the name and the kind, with their titles.
pub(super) const COLUMNS: [(Column, &str); 10] = [
    (Column::Calls, "Calls"),
    (Column::CpuTime, "CPU total"),
    (Column::GpuTime, "GPU total"),
    (Column::SelfGpuTime, "GPU self"),
    (Column::MeanGpuTime, "GPU mean"),
    (Column::Share, "GPU %"),
    (Column::Bytes, "Bytes"),
    (Column::GigabytesPerSecond, "GB/s"),
    (Column::GigaflopsPerSecond, "GFLOP/s"),
    (Column::PeakBytes, "Peak memory"),
];

impl Average {
    fn new(name: String, kind: GroupBy) -> Self {
        let zero = Some(Duration::ZERO);
        Self {
            name,
            kind,
            ops: Vec::new(),
            calls: 0,
            cpu_time: None,
            kernels: 0,
            missing: 0,
            gpu_time: zero,
            self_gpu_time: zero,
            share: None,
            bytes: 0,
            flops: 0,
            peak_bytes: 0,
        }
    }

    fn add(&mut self, kernel: &KernelEvent, own: bool) {
        self.kernels += 1;
        for op in &kernel.ops {
            if !self.ops.contains(op) {
                self.ops.push(op);
            }
        }
        self.peak_bytes = self.peak_bytes.max(kernel.live_bytes);
        let Some(time) = kernel.gpu_time() else { return self.missing += 1 };
        self.gpu_time = self.gpu_time.map(|sum| sum + time);
        self.self_gpu_time = self.self_gpu_time.map(|sum| if own { sum + time } else { sum });
        self.bytes += kernel.bytes;
        self.flops += kernel.flops;
    }

    /// The bytes moved for each second of GPU time, in units of 10⁹.
    pub fn gigabytes_per_second(&self) -> Option<f64> {
        self.rate(self.bytes)
    }

    /// The arithmetic done for each second of GPU time, in units of 10⁹.
    pub fn gigaflops_per_second(&self) -> Option<f64> {
        self.rate(self.flops)
    }

    fn rate(&self, amount: u64) -> Option<f64> {
        self.gpu_time
            .filter(|time| !time.is_zero())
            .map(|time| amount as f64 / time.as_nanos() as f64)
    }

    /// The value in a column of numbers, with times in seconds.
    pub(super) fn number(&self, column: Column) -> Option<f64> {
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
        match column {
            Column::Name => None,
            Column::Calls => Some(self.calls as f64),
            Column::CpuTime => seconds(self.cpu_time),
            Column::GpuTime => seconds(self.gpu_time),
            Column::SelfGpuTime => seconds(self.self_gpu_time),
            Column::MeanGpuTime => seconds(self.mean_gpu_time()),
            Column::Share => self.share,
            Column::Bytes => Some(self.bytes as f64),
            Column::GigabytesPerSecond => self.gigabytes_per_second(),
            Column::GigaflopsPerSecond => self.gigaflops_per_second(),
            Column::PeakBytes => Some(self.peak_bytes as f64),
        }
    }

    /// The text of a column.
    pub(super) fn cell(&self, column: Column) -> String {
        use Column::*;
        match (column, self.number(column)) {
            (Name, _) => self.name.clone(),
            (GpuTime | SelfGpuTime | MeanGpuTime, None) => "unavailable".to_owned(),
            (_, None) => String::new(),
            (CpuTime | GpuTime | SelfGpuTime | MeanGpuTime, Some(seconds)) => {
                duration(Duration::from_secs_f64(seconds))
            }
            (Calls, Some(calls)) => calls.to_string(),
            (Share, Some(share)) => format!("{:.1}%", 100.0 * share),
            (Bytes | PeakBytes, Some(bytes)) => crate::error::Bytes(bytes as u64).to_string(),
            (GigabytesPerSecond | GigaflopsPerSecond, Some(rate)) => format!("{rate:.1}"),
        }
    }

    pub(super) fn kind_name(&self) -> String {
        format!("{:?}", self.kind).to_lowercase()
    }

    /// The GPU time of one call. Missing kernels are taken to be like the timed ones.
    pub fn mean_gpu_time(&self) -> Option<Duration> {
        let timed =
            if self.missing == 0 { 1.0 } else { 1.0 - self.missing as f64 / self.kernels as f64 };
        Some(self.gpu_time?.div_f64(self.calls.max(1) as f64 * timed))
    }
}

/// A profile's sums, the most GPU time first. It dereferences to its rows and prints as a table.
#[derive(Clone, Debug)]
pub struct KeyAverages {
    rows: Vec<Average>,
    gpu_time: Option<Duration>,
}

impl Profile {
    /// The time of all kernels added up. `None` if there were some and none was timed.
    pub fn gpu_time(&self) -> Option<Duration> {
        let times = self.kernels.iter().filter_map(KernelEvent::gpu_time);
        times.reduce(|a, b| a + b).or(self.kernels.is_empty().then_some(Duration::ZERO))
    }

    /// A row for each span name, and then one for each kind of kernel.
    pub fn key_averages(&self) -> KeyAverages {
        let mut averages = self.key_averages_by(GroupBy::Span);
        averages.rows.extend(self.key_averages_by(GroupBy::Op).rows);
        averages
    }

    /// A row for each span name, kind of kernel, source line, or line with its callers.
    pub fn key_averages_by(&self, kind: GroupBy) -> KeyAverages {
        let line =
            |kernel: &KernelEvent| format!("{}:{}", kernel.location.file(), kernel.location.line());
        let mut rows = match kind {
            GroupBy::Span => self.by_span(),
            GroupBy::Op => self.by_kernel(kind, |kernel| kernel.name.clone()),
            GroupBy::Label => self.by_kernel(kind, |kernel| {
                kernel.label.as_deref().unwrap_or(&kernel.name).to_owned()
            }),
            GroupBy::Line => self.by_kernel(kind, line),
            GroupBy::Stack => self.by_kernel(kind, |kernel| {
                let spans = std::iter::successors(kernel.span, |&at| self.spans[at].parent);
                spans.fold(line(kernel), |inner, at| format!("{} > {inner}", self.spans[at].name))
            }),
        };
        let gpu_time = self.gpu_time();
        for row in &mut rows {
            if row.missing > 0 && row.missing == row.kernels {
                (row.gpu_time, row.self_gpu_time) = (None, None);
            }
            row.share = row
                .gpu_time
                .zip(gpu_time.filter(|all| !all.is_zero()))
                .map(|(own, all)| own.div_duration_f64(all));
        }
        rows.sort_by_key(|row| Reverse(row.gpu_time));
        KeyAverages { rows, gpu_time }
    }

    fn by_kernel(&self, kind: GroupBy, name: impl Fn(&KernelEvent) -> String) -> Vec<Average> {
        let (mut rows, row_of) = rows_for(self.kernels.iter().map(name), kind);
        self.kernels.iter().zip(row_of).for_each(|(kernel, row)| rows[row].add(kernel, true));
        rows
    }

    fn by_span(&self) -> Vec<Average> {
        let (mut rows, row_of) =
            rows_for(self.spans.iter().map(|span| span.name.clone()), GroupBy::Span);
        let ancestry =
            |from: Option<usize>| std::iter::successors(from, |&at| self.spans[at].parent);
        // A recursive function's time counts once, at its outermost call.
        let outermost: Vec<bool> = (0..self.spans.len())
            .map(|at| ancestry(self.spans[at].parent).all(|outer| row_of[outer] != row_of[at]))
            .collect();
        for (at, span) in self.spans.iter().enumerate().filter(|&(at, _)| outermost[at]) {
            *rows[row_of[at]].cpu_time.get_or_insert_default() += span.cpu_time.unwrap_or_default();
        }
        for kernel in &self.kernels {
            for at in ancestry(kernel.span).filter(|&at| outermost[at]) {
                rows[row_of[at]]
                    .add(kernel, kernel.span.is_some_and(|own| row_of[own] == row_of[at]));
            }
        }
        rows
    }
}

/// A row for each distinct name, with its calls counted, and the row of each name given.
fn rows_for(names: impl Iterator<Item = String>, kind: GroupBy) -> (Vec<Average>, Vec<usize>) {
    let (mut rows, mut known) = (Vec::new(), FxHashMap::default());
    let row_of = names.map(|name| {
        let row = *known.entry(name).or_insert_with_key(|name| {
            rows.push(Average::new(name.clone(), kind));
            rows.len() - 1
        });
        rows[row].calls += 1;
        row
    });
    let row_of = row_of.collect();
    (rows, row_of)
}

impl KeyAverages {
    /// The first row with this name.
    pub fn get(&self, name: &str) -> Option<&Average> {
        self.rows.iter().find(|row| row.name == name)
    }

    /// Sorts the rows: names upward with their numbers in order, and anything else downward.
    #[must_use]
    pub fn sort_by(mut self, column: Column) -> Self {
        let value = |row: &Average| row.number(column).unwrap_or(f64::NEG_INFINITY);
        match column {
            Column::Name => self.rows.sort_by_cached_key(|row| natural(&row.name)),
            _ => self.rows.sort_by(|a, b| value(b).total_cmp(&value(a))),
        }
        self
    }

    /// The rows as text, with the total GPU time below.
    pub fn table(&self) -> String {
        let cells = |row: &Average| {
            [row.name.clone(), row.kind_name()]
                .into_iter()
                .chain(COLUMNS.map(|(column, _)| row.cell(column)))
                .collect()
        };
        let header: Vec<_> =
            ["Name", "Kind"].into_iter().chain(COLUMNS.map(|(_, title)| title)).collect();
        let total = self.gpu_time.map_or("unavailable".to_owned(), duration);
        format!(
            "{}\nTotal GPU time: {total}",
            table(&header, &self.rows.iter().map(cells).collect::<Vec<_>>(), 2)
        )
    }
}

/// A key under which "layer 2" comes before "layer 10".
fn natural(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run.to_vec()))
        .collect()
}

pub(super) fn duration(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds >= 1.0 => format!("{seconds:.3} s"),
        seconds if seconds >= 1e-3 => format!("{:.3} ms", seconds * 1e3),
        seconds => format!("{:.1} us", seconds * 1e6),
    }
}

impl Deref for KeyAverages {
    type Target = [Average];

    fn deref(&self) -> &[Average] {
        &self.rows
    }
}

impl fmt::Display for KeyAverages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.table())
    }
}
