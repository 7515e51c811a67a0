//! The frame that all charts are drawn in, and colours that read on both themes.

use egui::{
    Align2, Color32, Mesh, Painter, Pos2, Rect, Response, Sense, TextStyle, Ui, pos2, vec2,
};

pub(crate) const BLUE: Color32 = Color32::from_rgb(66, 135, 220);
pub(crate) const GREY: Color32 = Color32::from_rgb(140, 150, 165);
pub(crate) const GREEN: Color32 = Color32::from_rgb(56, 160, 130);
/// Marks an element that is NaN or infinite.
pub(crate) const MAGENTA: Color32 = Color32::from_rgb(255, 0, 200);

/// An area in which both coordinates go from 0 to 1, with the origin at the bottom left.
pub(crate) struct Chart {
    pub(crate) response: Response,
    pub(crate) painter: Painter,
    bars: Mesh,
}

impl Chart {
    pub(crate) fn new(ui: &mut Ui, height: f32) -> Self {
        let (response, painter) =
            ui.allocate_painter(vec2(ui.available_width(), height), Sense::hover());
        painter.rect_filled(response.rect, 2.0, ui.visuals().extreme_bg_color);
        Self { response, painter, bars: Mesh::default() }
    }

    pub(crate) fn at(&self, x: f32, y: f32) -> Pos2 {
        self.response.rect.lerp_inside([x, 1.0 - y])
    }

    pub(crate) fn rect(&self, [left, right]: [f32; 2], [bottom, top]: [f32; 2]) -> Rect {
        Rect::from_two_pos(self.at(left, bottom), self.at(right, top))
    }

    /// Adds a bar that rises from the bottom. One that is not zero is at least a point high.
    pub(crate) fn bar(&mut self, sides: [f32; 2], height: f32, color: Color32) {
        if height > 0.0 {
            let height = height.max(1.0 / self.response.rect.height());
            self.bars.add_colored_rect(self.rect(sides, [0.0, height]), color);
        }
    }

    /// Draws the bars as one mesh, which leaves no seams between neighbours.
    pub(crate) fn draw_bars(&mut self) {
        self.painter.add(std::mem::take(&mut self.bars));
    }

    /// Writes in a corner, on a patch of the background.
    pub(crate) fn note(&self, ui: &Ui, corner: Align2, text: String) {
        let font = TextStyle::Small.resolve(ui.style());
        let galley = self.painter.layout_no_wrap(text, font, ui.visuals().text_color());
        let place = corner.align_size_within_rect(galley.size(), self.response.rect.shrink(3.0));
        self.painter.rect_filled(
            place.expand(1.0),
            2.0,
            ui.visuals().extreme_bg_color.gamma_multiply(0.8),
        );
        self.painter.galley(place.min, galley, Color32::PLACEHOLDER);
    }

    /// Shows what `describe` says of the place under the pointer.
    pub(crate) fn tooltip(self, describe: impl FnOnce(Pos2) -> Option<String>) {
        let rect = self.response.rect;
        let place = |it: Pos2| {
            pos2((it.x - rect.left()) / rect.width(), (rect.bottom() - it.y) / rect.height())
        };
        if let Some(text) = self.response.hover_pos().map(place).and_then(describe) {
            self.response.on_hover_text_at_pointer(text);
        }
    }
}

/// A square of `color`, and what it stands for.
pub(crate) fn legend(ui: &mut Ui, color: Color32, text: String) {
    let (square, _) = ui.allocate_exact_size(vec2(8.0, 8.0), Sense::hover());
    ui.painter().rect_filled(square, 1.0, color);
    ui.label(text);
}

/// The theme's colour for errors is a pure red, which is hard to read on a dark panel.
pub(crate) fn error_color(ui: &Ui) -> Color32 {
    ui.visuals().error_fg_color.lerp_to_gamma(ui.visuals().strong_text_color(), 0.35)
}
