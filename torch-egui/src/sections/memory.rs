//! Memory over the last minute, against the device's budget.

use std::collections::VecDeque;

use egui::{Align2, Shape, Stroke, Ui};
use torch::MemoryStats;

use crate::chart::{BLUE, Chart, GREY, legend};
use crate::monitor::SECONDS_A_SAMPLE;
use crate::text::bytes;

const KEPT_SECONDS: f64 = 60.0;
/// The chart starts this wide, and widens as time passes.
const LEAST_SECONDS: f64 = 5.0;
/// The heading warns once this much of the budget is active. Idle memory gives way, so that does not count.
const NEARLY_FULL: f64 = 0.9;

/// The most that was seen from `time` until the next sample.
struct Sample {
    time: f64,
    active: u64,
    held: u64,
}

#[derive(Default)]
pub(crate) struct Memory(VecDeque<Sample>);

/// What the budget counts.
fn held(stats: &MemoryStats) -> u64 {
    stats.active_bytes + stats.pooled_bytes + stats.slack_bytes
}

impl Memory {
    pub(crate) fn sample(&mut self, time: f64, stats: &MemoryStats) {
        let (active, held) = (stats.active_bytes, held(stats));
        match self.0.back_mut().filter(|last| time - last.time < SECONDS_A_SAMPLE) {
            Some(last) => (last.active, last.held) = (last.active.max(active), last.held.max(held)),
            None => self.0.push_back(Sample { time, active, held }),
        }
        self.0.drain(..self.0.partition_point(|old| old.time < time - KEPT_SECONDS));
    }

    pub(crate) fn alert(stats: &MemoryStats) -> Option<String> {
        let share = stats.active_bytes as f64 / stats.budget_bytes?.max(1) as f64;
        (share >= NEARLY_FULL).then(|| format!("{:.0}% of the budget", 100.0 * share))
    }

    pub(crate) fn show(&self, ui: &mut Ui, stats: &MemoryStats) {
        let (now, warning) = (ui.input(|input| input.time), ui.visuals().warn_fg_color);
        let seconds = self.0.front().map_or(0.0, |first| now - first.time).max(LEAST_SECONDS);
        let most =
            self.0.iter().map(|it| it.held).chain(stats.budget_bytes).fold(held(stats), u64::max);
        let x = |time: f64| (1.0 - (now - time) / seconds) as f32;
        let y = |bytes: u64| 0.8 * bytes as f32 / most.max(1) as f32;

        let mut chart = Chart::new(ui, 84.0);
        let ends = self.0.iter().skip(1).map(|next| next.time).chain([now]);
        for (sample, end) in self.0.iter().zip(ends) {
            chart.bar([x(sample.time), x(end)], y(sample.held), GREY.gamma_multiply(0.5));
            chart.bar([x(sample.time), x(end)], y(sample.active), BLUE);
        }
        chart.draw_bars();
        if let Some(budget) = stats.budget_bytes {
            let line = [0.0, 1.0].map(|x| chart.at(x, y(budget)));
            chart.painter.extend(Shape::dashed_line(&line, Stroke::new(1.0, warning), 5.0, 3.0));
        }
        chart.note(ui, Align2::LEFT_TOP, bytes(most));
        chart.note(ui, Align2::RIGHT_TOP, format!("the last {seconds:.0} s"));
        chart.tooltip(|pointer| {
            let Sample { time, active, held } =
                self.0.iter().rfind(|it| x(it.time) <= pointer.x)?;
            Some(format!(
                "{:.1} s ago: {} active, {} held",
                now - time,
                bytes(*active),
                bytes(*held)
            ))
        });

        ui.horizontal_wrapped(|ui| {
            legend(ui, BLUE, format!("{} active", bytes(stats.active_bytes)));
            legend(ui, GREY.gamma_multiply(0.5), format!("{} held", bytes(held(stats))));
            match stats.budget_bytes {
                Some(budget) => legend(ui, warning, format!("{} budget", bytes(budget))),
                None => drop(ui.weak("no budget")),
            }
        });
    }
}
