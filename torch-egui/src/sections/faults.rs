//! The ops that have raised a fault, such as the first to make a NaN.

use egui::Ui;
use torch::profiler::FaultCount;

use crate::chart::error_color;
use crate::{table, text};

const SHOWN: usize = 8;

pub(crate) fn show(ui: &mut Ui, faults: &[FaultCount]) {
    for FaultCount { first, count, .. } in faults.iter().take(SHOWN) {
        let times = if *count == 1 { String::new() } else { format!(" ({count} times)") };
        ui.colored_label(error_color(ui), text::one_line(&format!("{first}{times}")));
    }
    table::rest(ui, faults.len(), SHOWN);
}
