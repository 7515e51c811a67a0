//! Live tensors by the line that made them, and the lines whose tensors pile up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use egui::Ui;
use torch::MemorySnapshot;

use crate::table::{self, Row};
use crate::text;

/// Growth is looked for over this many of the latest samples. The short stretch finds a new leak soon, and the long one a slow leak.
const STRETCHES: [usize; 3] = [6, 24, 120];
const SHOWN: usize = 6;

#[derive(Default)]
struct Line {
    tensors: usize,
    bytes: u64,
    /// The dtype and shape of its latest tensor.
    latest: String,
    /// Times and bytes, the oldest first.
    history: VecDeque<(f64, u64)>,
    /// In bytes a second, if its tensors pile up.
    growth: Option<f64>,
}

#[derive(Default)]
pub(crate) struct Tensors(BTreeMap<(&'static str, u32), Line>);

/// How fast these samples grow, if the least of each third is above that of the third before. So neither a load that
/// happens once nor a buffer that fills and empties counts.
fn growth(samples: &[(f64, u64)]) -> Option<f64> {
    let third = samples.len() / 3;
    let least =
        |part: usize| samples[part * third..][..third].iter().min_by_key(|&&(_, bytes)| bytes);
    let [first, second, last] = [least(0)?, least(1)?, least(2)?];
    (first.1 < second.1 && second.1 < last.1)
        .then(|| (last.1 - first.1) as f64 / (last.0 - first.0))
}

impl Tensors {
    pub(crate) fn sample(&mut self, time: f64, snapshot: &MemorySnapshot) {
        let mut by_line: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for tensor in snapshot.tensors() {
            by_line
                .entry((tensor.location.file(), tensor.location.line()))
                .or_default()
                .push(tensor);
        }
        self.0.retain(|place, _| by_line.contains_key(place));
        for (place, tensors) in by_line {
            let (line, latest) = (self.0.entry(place).or_default(), tensors[tensors.len() - 1]);
            (line.tensors, line.bytes) = (tensors.len(), tensors.iter().map(|it| it.bytes).sum());
            line.latest = format!("{}{}", latest.dtype, latest.shape);
            if line.history.len() == STRETCHES[2] {
                line.history.pop_front();
            }
            line.history.push_back((time, line.bytes));
            let history = line.history.make_contiguous();
            line.growth = STRETCHES
                .iter()
                .find_map(|&count| growth(&history[history.len().checked_sub(count)?..]));
        }
    }

    pub(crate) fn alert(&self) -> Option<String> {
        let piling = self.0.values().filter(|line| line.growth.is_some()).count();
        (piling > 0).then(|| format!("{piling} piling up"))
    }

    pub(crate) fn show(&self, ui: &mut Ui) {
        let mut lines: Vec<_> = self.0.iter().collect();
        lines.sort_by_key(|(_, line)| Reverse((line.growth.is_some(), line.bytes)));
        let total = lines.iter().map(|(_, line)| line.bytes).sum::<u64>().max(1);
        table::heading(ui, "Line", ["Tensors", "Size", "A second"]);
        for &(&(file, number), line) in lines.iter().take(SHOWN) {
            let growth = line.growth.map(|rate| format!("+{}", text::bytes(rate.ceil() as u64)));
            let color = growth.is_some().then(|| ui.visuals().warn_fg_color);
            let figures =
                [line.tensors.to_string(), text::bytes(line.bytes), growth.unwrap_or_default()];
            let row = Row::new(&text::place(file, number), figures);
            Row { share: line.bytes as f32 / total as f32, color, ..row }
                .show(ui)
                .on_hover_text_at_pointer(format!(
                    "{file}:{number}\nThe latest is {}",
                    line.latest
                ));
        }
        table::rest(ui, lines.len(), SHOWN);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_steady_growth_counts() {
        let growth =
            |bytes: [u64; 6]| super::growth(&(0..).map(f64::from).zip(bytes).collect::<Vec<_>>());
        assert_eq!(growth([10, 20, 30, 40, 50, 60]), Some(10.0));
        assert_eq!(growth([10, 90, 30, 90, 50, 90]), Some(10.0), "passing tensors hide no leak");
        assert_eq!(growth([10, 10, 10, 90, 90, 90]), None, "a level was loaded");
        assert_eq!(growth([10, 20, 30, 10, 20, 30]), None, "a buffer fills and empties");
    }
}
