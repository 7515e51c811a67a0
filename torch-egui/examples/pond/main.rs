//! The panel over a running workload, in which it finds a leak and a NaN. The window and the tensors share one GPU device.
//!
//! `cargo run --release --example pond [SCREENSHOT.png]` ends after a few seconds if it is given a file.

mod water;

use std::path::PathBuf;
use std::sync::Arc;

use eframe::egui::{self, Color32, ColorImage, TextureHandle};
use eframe::egui_wgpu::WgpuSetup;
use torch::{Device, DeviceOptions, Read};

use crate::water::{SIDE, Water};

const SECONDS_A_THUMBNAIL: f64 = 0.1;
/// The seconds and frames that a screenshot waits for. The panel takes a few seconds to be sure of a leak.
const SCREENSHOT_AFTER: (f64, u64) = (5.0, 75);

/// The room that is left for the panel's window.
const PANEL_WIDTH: f32 = 470.0;

struct Pond {
    water: Water,
    next_thumbnail: f64,
    /// The heights that are on their way to be drawn.
    heights: Option<Read<f32>>,
    picture: Option<TextureHandle>,
    screenshot: Option<PathBuf>,
}

impl eframe::App for Pond {
    fn ui(&mut self, ui: &mut egui::Ui, _: &mut eframe::Frame) {
        let now = ui.input(|input| input.time);
        let is_due = now >= self.next_thumbnail;
        if is_due {
            self.next_thumbnail = now + SECONDS_A_THUMBNAIL;
        }
        self.water.advance(is_due);
        egui::CentralPanel::default().show(ui, |ui| {
            ui.with_layout(egui::Layout::top_down(egui::Align::Max), |ui| {
                ui.checkbox(&mut self.water.leaks, "Never let a thumbnail go");
                ui.checkbox(&mut self.water.divides_by_zero, "Divide by a slope that may be zero");
                self.draw_water(ui);
            });
        });

        torch_egui::window(ui);

        let (seconds, frames) = SCREENSHOT_AFTER;
        let is_time = now > seconds && ui.cumulative_frame_nr() > frames;
        if let Some(path) = self.screenshot.take_if(|_| is_time) {
            save_and_close(ui.ctx(), path);
        }
        ui.ctx().request_repaint();
    }
}

impl Pond {
    fn draw_water(&mut self, ui: &mut egui::Ui) {
        let arrived = self.heights.get_or_insert_with(|| self.water.height.read()).try_take();
        self.heights.take_if(|_| arrived.is_some());
        if let Some(Ok(heights)) = arrived {
            let (deep, crest) = (Color32::from_rgb(8, 40, 70), Color32::from_rgb(170, 220, 240));
            let colour =
                |height: f32| deep.lerp_to_gamma(crest, (0.3 + 3.0 * height).clamp(0.0, 1.0));
            let image = ColorImage::new([SIDE, SIDE], heights.into_iter().map(colour).collect());
            self.picture = Some(ui.ctx().load_texture("water", image, Default::default()));
        }
        if let Some(picture) = &self.picture {
            ui.image((
                picture.id(),
                egui::Vec2::splat((ui.available_width() - PANEL_WIDTH).clamp(64.0, 768.0)),
            ));
        }
    }
}

fn save_and_close(ctx: &egui::Context, path: PathBuf) {
    let window = ctx.clone();
    ctx.request_screenshot(move |shot| {
        let (bytes, [width, height]) = (shot.as_raw(), shot.resolution());
        if let Err(error) =
            image::save_buffer(&path, bytes, width as u32, height as u32, image::ColorType::Rgba8)
        {
            eprintln!("error: {} cannot be written: {error}", path.display());
            std::process::exit(1);
        }
        window.send_viewport_cmd(egui::ViewportCommand::Close);
    });
}

fn main() -> eframe::Result {
    let viewport = egui::ViewportBuilder::default().with_inner_size([1000.0, 850.0]);
    let mut options = eframe::NativeOptions { viewport, ..Default::default() };
    if let WgpuSetup::CreateNew(setup) = &mut options.wgpu_options.wgpu_setup {
        // Among what this asks for are the timestamps that GPU times need.
        setup.device_descriptor =
            Arc::new(|adapter| Device::raise_descriptor(adapter, Default::default()));
    }
    let create = |context: &eframe::CreationContext| {
        let gpu = context.wgpu_render_state.as_ref().ok_or("eframe has no wgpu device")?;
        let options = DeviceOptions::default().check_finite(true);
        Device::from_wgpu_with(gpu.device.clone(), gpu.queue.clone(), Some(&gpu.adapter), options)?
            .set_default();
        let screenshot = std::env::args_os().nth(1).map(PathBuf::from);
        Ok(Box::new(Pond {
            water: Water::new(),
            next_thumbnail: 0.0,
            heights: None,
            picture: None,
            screenshot,
        }) as _)
    };
    eframe::run_native("Pond", options, Box::new(create))
}
