#![doc = include_str!("../README.md")]

mod chart;
mod monitor;
mod sections;
mod table;
mod text;

use std::sync::Arc;

use egui::mutex::Mutex;
use egui::{Context, Id, Ui};
use torch::Device;

use crate::monitor::Monitor;

/// Shows a [`Panel`] for the default device in a window. Call it in each frame that should have the window.
pub fn window(ctx: &Context) {
    let panel = ctx.data_mut(|data| {
        data.get_temp_mut_or_default::<Arc<Mutex<Panel>>>(Id::unique("torch-egui")).clone()
    });
    panel.lock().window(ctx);
}

/// A live view of one device. The default one follows the default device, whichever that is at the time.
///
/// Each of egui's frames is a frame of its profiler, whether or not it is shown. Drop it if egui stops running, since
/// the device would go on timing a frame that never ends.
#[derive(Default)]
pub struct Panel {
    /// `None` for the default device.
    device: Option<Device>,
    monitor: Option<Monitor>,
}

impl Panel {
    /// A panel for `device`.
    pub fn new(device: &Device) -> Self {
        Self { device: Some(device.clone()), monitor: None }
    }

    /// Shows it in a window of its own.
    pub fn window(&mut self, ctx: &Context) {
        // Two devices' windows must not share their place and size.
        let id =
            Id::unique(("torch-egui window", self.device.as_ref().map(|it| format!("{it:?}"))));
        let window = egui::Window::new("torch-scope").id(id).default_size([440.0, 820.0]);
        window.vscroll(true).show(ctx, |ui| self.ui(ui));
    }

    /// Shows it in `ui`, in two columns if there is room. It does not scroll by itself.
    pub fn ui(&mut self, ui: &mut Ui) {
        ui.ctx().request_repaint_after_secs(monitor::SECONDS_A_SAMPLE as f32);
        let Some(device) = self.device.clone().or_else(Device::try_current) else {
            ui.weak("No device is open yet.");
            return;
        };
        self.monitor.take_if(|monitor| *monitor.device() != device);
        self.monitor.get_or_insert_with(|| Monitor::new(device, ui.ctx())).ui(ui);
    }
}

impl std::fmt::Debug for Panel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Panel").field("device", &self.device).finish_non_exhaustive()
    }
}
