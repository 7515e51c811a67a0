//! The kernels that were compiled in the middle of the work.

use egui::Ui;
use torch::{Device, LateCompile};

use crate::table::{self, Row};
use crate::text;

const SHOWN: usize = 12;

pub(crate) fn alert(late: &[LateCompile]) -> Option<String> {
    let longest = late.iter().map(|it| it.duration).max()?;
    Some(format!("{}, of up to {}", late.len(), text::milliseconds(longest)))
}

pub(crate) fn show(ui: &mut Ui, late: &[LateCompile], device: &Device) {
    if late.is_empty() {
        ui.weak("No work has waited for a kernel to compile.");
        return;
    }
    table::heading(ui, "Kernel, the latest first", ["Time"]);
    for compile in late.iter().rev().take(SHOWN) {
        let place = compile
            .label
            .as_deref()
            .map_or_else(|| text::location(compile.location), str::to_owned);
        Row::new(&format!("{} at {place}", compile.kernel), [text::milliseconds(compile.duration)])
            .show(ui);
    }
    table::rest(ui, late.len(), SHOWN);
    if ui.button("Clear").clicked() {
        device.clear_late_compiles();
    }
}
