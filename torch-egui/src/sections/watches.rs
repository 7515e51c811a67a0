//! A picture or a histogram of each watched tensor.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use egui::{Align2, CollapsingHeader, Sense, Slider, TextureHandle, TextureOptions, Ui, vec2};
use torch::profiler::Watched;

use super::picture::Planes;
use crate::chart::{BLUE, Chart, MAGENTA, error_color, legend};
use crate::monitor::SECONDS_A_SAMPLE;
use crate::text::{self, number};

const BINS: usize = 48;
const PICTURE_HEIGHT: f32 = 128.0;
/// Past this many names, the rest start folded.
const OPEN_AT_FIRST: usize = 4;

#[derive(Default)]
pub(crate) struct Watches(BTreeMap<Arc<str>, View>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    Picture,
    Histogram,
}

struct View {
    style: Style,
    plane: usize,
    summary: Summary,
    /// The picture of `plane`, once it has been drawn.
    texture: Option<TextureHandle>,
}

/// One arrival of a tensor.
struct Summary {
    number: u64,
    /// When it was made.
    time: f64,
    values: Vec<f64>,
    planes: Planes,
    /// The range and the mean of the finite values, if there are any.
    finite: Option<(RangeInclusive<f64>, f64)>,
    bins: [usize; BINS],
}

impl Summary {
    fn new(watched: &Watched, time: f64) -> Self {
        let (values, mut bins) = (watched.values(), [0; BINS]);
        let finite = || values.iter().copied().filter(|value| value.is_finite());
        let finite =
            finite().reduce(f64::min).zip(finite().reduce(f64::max)).map(|(least, most)| {
                let bin = |value: f64| {
                    (((value - least) / (most - least) * BINS as f64) as usize).min(BINS - 1)
                };
                finite().for_each(|value| bins[bin(value)] += 1);
                (least..=most, finite().sum::<f64>() / finite().count() as f64)
            });
        Self {
            number: watched.number,
            time,
            values,
            planes: Planes::of(&watched.sampled_shape),
            finite,
            bins,
        }
    }
}

impl Watches {
    pub(crate) fn show(&mut self, ui: &mut Ui, all: Vec<Watched>) {
        if all.is_empty() {
            ui.weak("Call `watch(\"name\")` on a tensor to see it here.");
        }
        self.0.retain(|name, _| all.iter().any(|watched| watched.name == *name));
        for (at, watched) in all.iter().enumerate() {
            let title =
                format!("{}: {}{}", text::one_line(&watched.name), watched.dtype, watched.shape);
            let header = CollapsingHeader::new(title)
                .id_salt(&watched.name)
                .default_open(at < OPEN_AT_FIRST);
            ui.indent(&watched.name, |ui| {
                let shown =
                    header.wrap_mode(egui::TextWrapMode::Truncate).show_unindented(ui, |ui| {
                        let now = ui.input(|input| input.time);
                        let view = self
                            .0
                            .entry(watched.name.clone())
                            .or_insert_with(|| View::new(watched, now));
                        view.show(ui, watched, now);
                    });
                shown.header_response.on_hover_text(watched.location.to_string());
            });
        }
    }
}

impl View {
    fn new(watched: &Watched, now: f64) -> Self {
        let summary = Summary::new(watched, now);
        let style = if summary.planes.size[1] > 1 { Style::Picture } else { Style::Histogram };
        Self { style, plane: 0, summary, texture: None }
    }

    fn show(&mut self, ui: &mut Ui, watched: &Watched, now: f64) {
        if watched.number != self.summary.number && now - self.summary.time >= SECONDS_A_SAMPLE {
            (self.summary, self.texture) = (Summary::new(watched, now), None);
        }
        let Summary { values, planes, finite, bins, .. } = &self.summary;
        if values.is_empty() {
            ui.weak("It has no elements.");
            return;
        }
        self.plane = self.plane.min(planes.count - 1);
        ui.horizontal_wrapped(|ui| {
            ui.selectable_value(&mut self.style, Style::Picture, "Picture");
            ui.selectable_value(&mut self.style, Style::Histogram, "Histogram");
            let slider = Slider::new(&mut self.plane, 0..=planes.count - 1).text("plane");
            if self.style == Style::Picture && planes.count > 1 && ui.add(slider).changed() {
                self.texture = None;
            }
        });
        ui.horizontal_wrapped(|ui| {
            if let Some((range, mean)) = finite {
                ui.label(format!(
                    "{} to {}, mean {}",
                    number(*range.start()),
                    number(*range.end()),
                    number(*mean)
                ));
            }
            let not_finite = values.len() - bins.iter().sum::<usize>();
            if not_finite > 0 {
                legend(ui, MAGENTA, format!("{not_finite} not finite"));
            }
            if watched.sampled_shape != watched.shape {
                ui.weak(format!("in a sample of {}", watched.sampled_shape));
            }
        });
        if let Some(fault) = &watched.fault {
            let cause = format!("Spoilt by {} at {}", fault.op, text::location(fault.location));
            ui.colored_label(error_color(ui), cause);
        }
        match self.style {
            Style::Picture => self.picture(ui),
            Style::Histogram => self.histogram(ui),
        }
    }

    fn picture(&mut self, ui: &mut Ui) {
        let (Summary { values, planes, finite, .. }, plane) = (&self.summary, self.plane);
        let texture = self.texture.get_or_insert_with(|| {
            let range = finite.as_ref().map_or(0.0..=0.0, |(range, _)| range.clone());
            ui.ctx().load_texture(
                "torch-egui",
                planes.draw(values, plane, range),
                TextureOptions::NEAREST,
            )
        });
        let [width, height] = planes.size.map(|side| side as f32);
        let scale = (ui.available_width() / width).min(PICTURE_HEIGHT / height);
        // A long row or column is stretched until it can be seen.
        let size = (vec2(width, height) * scale).max(vec2(16.0, 16.0));
        let response = ui.add(egui::Image::new((texture.id(), size)).sense(Sense::hover()));
        if let Some(pointer) = response.hover_pos() {
            let share = (pointer - response.rect.min) / response.rect.size();
            let [x, y] = [0, 1].map(|axis| {
                ((share[axis] * planes.size[axis] as f32) as usize).min(planes.size[axis] - 1)
            });
            let elements: Vec<_> =
                planes.elements(plane, [x, y]).map(|at| number(values[at])).collect();
            response
                .on_hover_text_at_pointer(format!("Row {y}, column {x}: {}", elements.join(", ")));
        }
    }

    fn histogram(&self, ui: &mut Ui) {
        let Summary { finite: Some((range, _)), bins, .. } = &self.summary else { return };
        let (mut chart, fullest) = (Chart::new(ui, 64.0), bins.iter().copied().fold(1, usize::max));
        for (at, &count) in bins.iter().enumerate() {
            let sides = [at as f32, at as f32 + 0.85].map(|side| side / BINS as f32);
            chart.bar(sides, 0.75 * count as f32 / fullest as f32, BLUE);
        }
        chart.draw_bars();
        chart.note(ui, Align2::LEFT_TOP, number(*range.start()));
        chart.note(ui, Align2::RIGHT_TOP, number(*range.end()));
        chart.tooltip(|pointer| {
            let at = ((pointer.x * BINS as f32) as usize).min(BINS - 1);
            let edge = |at: usize| number(egui::lerp(range.clone(), at as f64 / BINS as f64));
            Some(format!("{} from {} to {}", bins[at], edge(at), edge(at + 1)))
        });
    }
}
