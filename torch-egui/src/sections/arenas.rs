//! Each scope's arena: where its values lay, against the kernels that they lived through.

use std::cmp::Reverse;

use egui::{Align2, CollapsingHeader, Rect, Stroke, StrokeKind, Ui};
use torch::{Arena, ArenaSlot, Device, Residence};

use crate::chart::{BLUE, Chart, GREEN};
use crate::table::{self, Row};
use crate::text;

const SHOWN_ARENAS: usize = 24;
const SHOWN_VALUES: usize = 4;

/// The outermost scopes, the largest arena first. They are described only while the section is open.
#[derive(Default)]
pub(crate) struct Arenas(Option<Vec<Arena>>);

impl Arenas {
    pub(crate) fn expire(&mut self) {
        self.0 = None;
    }

    pub(crate) fn show(&mut self, ui: &mut Ui, device: &Device) {
        let arenas = self.0.get_or_insert_with(|| {
            let mut arenas: Vec<_> = device.arenas().into_iter().filter(|it| !it.joined).collect();
            arenas.sort_by_key(|arena| Reverse(arena.bytes));
            arenas
        });
        if arenas.is_empty() {
            ui.weak("No scope has run yet.");
        }
        for (at, arena) in arenas.iter().take(SHOWN_ARENAS).enumerate() {
            let name = text::one_line(arena.label.as_deref().unwrap_or(arena.name));
            let title = format!(
                "{}: {name} at {}",
                text::bytes(arena.bytes),
                text::place(arena.file, arena.line)
            );
            let header =
                CollapsingHeader::new(title).id_salt((arena.file, arena.line, &arena.label));
            ui.indent((arena.file, arena.line, &arena.label), |ui| {
                header
                    .wrap_mode(egui::TextWrapMode::Truncate)
                    .default_open(at == 0)
                    .show_unindented(ui, |ui| show(ui, arena));
            });
        }
        table::rest(ui, arenas.len(), SHOWN_ARENAS);
    }
}

/// As in `hidden: f32[64, 64] at src/net.rs:12`.
fn describe(slot: &ArenaSlot) -> String {
    let name = slot.label.as_deref().or(slot.variable).unwrap_or(slot.op);
    format!("{name}: {}{} at {}", slot.dtype, slot.shape, text::location(slot.location))
}

fn show(ui: &mut Ui, arena: &Arena) {
    let in_arena = |slot| match slot {
        &ArenaSlot { residence: Residence::Arena { offset, ref live, .. }, .. } => {
            Some((slot, offset, [*live.start(), live.end() + 1]))
        }
        _ => None,
    };
    let mut values: Vec<_> = arena.slots.iter().filter_map(in_arena).collect();
    let Some(kernels) = values.iter().map(|&(.., [_, end])| end).max() else {
        ui.weak("Every value is fused or escapes.");
        return;
    };
    let chart = Chart::new(ui, 72.0);
    let place = |&(slot, offset, live): &(&ArenaSlot, u64, [u32; 2])| -> Rect {
        let bytes = [offset, offset + slot.bytes].map(|at| at as f32 / arena.bytes.max(1) as f32);
        let rect = chart.rect(live.map(|at| at as f32 / kernels as f32), bytes);
        // A small value can still be seen and pointed at.
        Rect::from_center_size(rect.center(), rect.size().max(egui::Vec2::splat(3.0)))
    };
    let outline = Stroke::new(0.5, ui.visuals().extreme_bg_color);
    for (value, color) in values.iter().zip([BLUE, GREEN].into_iter().cycle()) {
        chart.painter.rect(place(value), 0.0, color, outline, StrokeKind::Inside);
    }
    chart.note(ui, Align2::LEFT_TOP, text::bytes(arena.bytes));
    chart.note(ui, Align2::RIGHT_BOTTOM, format!("{kernels} kernels"));
    let pointed =
        chart.response.hover_pos().and_then(|at| values.iter().rfind(|it| place(it).contains(at)));
    chart.tooltip(|_| {
        pointed.map(|(slot, ..)| format!("{}\n{}", describe(slot), text::bytes(slot.bytes)))
    });

    values.sort_by_key(|(slot, ..)| Reverse(slot.bytes));
    for (slot, ..) in values.iter().take(SHOWN_VALUES) {
        Row::new(&describe(slot), [text::bytes(slot.bytes)]).show(ui);
    }
    table::rest(ui, values.len(), SHOWN_VALUES);
}
