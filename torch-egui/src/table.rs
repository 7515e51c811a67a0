//! Rows of a name and some figures. The name gives way when room is short, so that a long one never widens the panel.

use egui::{Align, Color32, Label, Layout, Response, RichText, Sense, Ui, UiBuilder, vec2};

use crate::text::one_line;

const FIGURE_WIDTH: f32 = 68.0;
const INDENT: f32 = 12.0;

#[derive(Default)]
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) figures: Vec<String>,
    pub(crate) depth: usize,
    /// How much of the row a bar behind it fills, from 0 to 1.
    pub(crate) share: f32,
    pub(crate) color: Option<Color32>,
}

impl Row {
    pub(crate) fn new<const N: usize>(name: &str, figures: [String; N]) -> Self {
        Self { name: one_line(name), figures: figures.into(), ..Self::default() }
    }

    pub(crate) fn show(self, ui: &mut Ui) -> Response {
        let size = vec2(ui.available_width(), ui.text_style_height(&egui::TextStyle::Body));
        let (mut rect, response) = ui.allocate_exact_size(size, Sense::hover());
        let bar = rect.with_max_x(rect.left() + rect.width() * self.share.clamp(0.0, 1.0));
        ui.painter().rect_filled(bar, 2.0, crate::chart::BLUE.gamma_multiply(0.22));

        let color = self.color.unwrap_or(ui.visuals().widgets.inactive.text_color());
        let mut cell = |rect, layout, text: String| {
            let mut cell = ui.new_child(UiBuilder::new().max_rect(rect).layout(layout));
            cell.add(Label::new(RichText::new(text).color(color)).truncate().selectable(false));
        };
        let width = FIGURE_WIDTH.min(rect.width() / (self.figures.len() + 1) as f32);
        for figure in self.figures.into_iter().rev() {
            cell(
                rect.with_min_x(rect.right() - width),
                Layout::right_to_left(Align::Center),
                figure,
            );
            rect.max.x -= width;
        }
        rect.min.x = rect.right().min(rect.left() + 2.0 + INDENT * self.depth as f32);
        cell(rect, Layout::left_to_right(Align::Center), self.name);
        response
    }
}

pub(crate) fn heading<const N: usize>(ui: &mut Ui, name: &str, figures: [&str; N]) {
    let color = Some(ui.visuals().weak_text_color());
    Row { color, ..Row::new(name, figures.map(str::to_owned)) }.show(ui);
}

/// Says how many rows of a list were left out, if any were.
pub(crate) fn rest(ui: &mut Ui, all: usize, shown: usize) {
    if all > shown {
        ui.weak(format!("and {} more", all - shown));
    }
}
