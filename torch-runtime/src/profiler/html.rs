//! One self-contained page: `report.html`, with the profile in it as JSON.

use std::path::Path;

use super::averages::COLUMNS;
use super::json::{Text, list, micros, save};
use super::{Average, GroupBy, Profile};
use crate::diagnostics::{Arena, Residence};
use crate::error::Result;

impl Profile {
    /// Writes [`to_html`](Self::to_html) to a file.
    pub fn export_html(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), self.to_html())
    }

    /// A page with a sortable table, a zoomable timeline, memory over time, and each arena.
    pub fn to_html(&self) -> String {
        let groups = [GroupBy::Span, GroupBy::Op, GroupBy::Line, GroupBy::Stack, GroupBy::Label]
            .map(|kind| self.key_averages_by(kind));
        let rows = list(groups.iter().flat_map(|group| group.iter().map(row)));
        let titles = list(COLUMNS.iter().map(|(_, title)| Text(title).to_string()));
        let spans = list(self.spans.iter().map(|span| {
            let (parent, length) =
                (span.parent.map_or(-1, |at| at as i64), span.cpu_time.map_or(0.0, micros));
            format!(
                "[{},{},{length},{},{parent}]",
                Text(&span.name),
                micros(span.start),
                span.thread
            )
        }));
        let kernels = list(self.kernels.iter().filter_map(|kernel| {
            let (start, length, span) = (
                micros(kernel.gpu.as_ref()?.start),
                micros(kernel.gpu_time()?),
                kernel.span.map_or(-1, |at| at as i64),
            );
            // A short name lists its ops already.
            let ops = if kernel.ops.len() > 3 { kernel.ops.join(", ") } else { String::new() };
            Some(format!("[{},{start},{length},{span},{}]", Text(&kernel.name), Text(ops)))
        }));
        let memory = list(self.memory.iter().map(|sample| {
            format!(
                "[{},{},{},{},{}]",
                micros(sample.time),
                sample.stats.active_bytes,
                sample.stats.pooled_bytes,
                sample.stats.peak_bytes,
                sample.stats.num_bytes
            )
        }));
        let arenas =
            list(self.arenas.iter().filter(|arena| !arena.joined && arena.bytes > 0).map(arena));
        let dropped = self.dropped_spans + self.dropped_kernels;
        let untimed = self.kernels.iter().filter(|kernel| kernel.gpu.is_none()).count();
        let data = format!(
            r#"{{"version":1,"titles":{titles},"rows":{rows},"spans":{spans},"kernels":{kernels},"memory":{memory},"arenas":{arenas},"dropped":{dropped},"untimed":{untimed}}}"#
        );
        include_str!("report.html")
            .replacen("/*SCRIPT*/", include_str!("report.js"), 1)
            .replacen("/*DATA*/", &data, 1)
    }
}

/// The kind, the name, each cell as its text and its number, and the ops.
fn row(row: &Average) -> String {
    let cells = list(COLUMNS.iter().map(|&(column, _)| {
        format!("[{},{}]", Text(row.cell(column)), row.number(column).unwrap_or(-1.0))
    }));
    format!("[{},{},{cells},{}]", Text(row.kind_name()), Text(&row.name), Text(row.ops.join(", ")))
}

fn arena(arena: &Arena) -> String {
    let slots = list(arena.slots.iter().filter_map(|slot| {
        let Residence::Arena { offset, live } = &slot.residence else { return None };
        let name = slot.label.as_deref().or(slot.variable);
        let detail = format!("{} {}{} at {}", slot.op, slot.dtype, slot.shape, slot.location);
        Some(format!(
            "[{},{},{offset},{},{},{},{}]",
            Text(name.unwrap_or(slot.op)),
            Text(detail),
            slot.bytes,
            live.start(),
            live.end(),
            name.is_some()
        ))
    }));
    format!(
        "[{},{},{},{slots}]",
        Text(format!(
            "{} ({}:{})",
            arena.label.as_deref().unwrap_or(arena.name),
            arena.file,
            arena.line
        )),
        arena.bytes,
        arena.intermediate_bytes
    )
}
