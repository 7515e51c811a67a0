//! Follows one device from frame to frame, and lays out the sections.

use std::sync::Arc;

use egui::mutex::Mutex;
use egui::{CollapsingHeader, Context, RichText, Ui, ViewportId};
use torch::Device;
use torch::profiler::FrameProfiler;

use crate::chart::error_color;
use crate::sections::{Arenas, GpuTime, Memory, Tensors, Watches, faults, late_compiles};

/// How often memory is sampled, pictures are redrawn, and an idle program is repainted.
pub(crate) const SECONDS_A_SAMPLE: f64 = 0.1;
/// How often the lists that take longer to gather are refreshed.
const SECONDS_A_REFRESH: f64 = 0.5;
const TWO_COLUMNS_WIDTH: f32 = 760.0;

pub(crate) struct Monitor {
    device: Device,
    always: Arc<Mutex<Always>>,
    gpu_time: GpuTime,
    tensors: Tensors,
    arenas: Arenas,
    watches: Watches,
    failure: Option<String>,
    last_refresh: f64,
}

/// What goes on while the panel is hidden. Nothing then looks at the profiler, so that costs next to nothing.
struct Always {
    profiler: FrameProfiler,
    memory: Memory,
    /// egui may lay a frame out several times.
    last_frame: Option<u64>,
}

impl Always {
    fn end_pass(&mut self, ctx: &Context) {
        let frame = Some(ctx.cumulative_frame_nr());
        if ctx.viewport_id() == ViewportId::ROOT
            && std::mem::replace(&mut self.last_frame, frame) != frame
        {
            self.profiler.end_frame();
            self.memory
                .sample(ctx.input(|input| input.time), &self.profiler.device().memory_stats());
        }
    }
}

impl Monitor {
    pub(crate) fn new(device: Device, ctx: &Context) -> Self {
        let profiler = device.with(FrameProfiler::start);
        let always =
            Arc::new(Mutex::new(Always { profiler, memory: Memory::default(), last_frame: None }));
        // egui keeps a callback for good, and it must not keep the device.
        let weak = Arc::downgrade(&always);
        let end_pass =
            move |ui: &mut Ui| weak.upgrade().into_iter().for_each(|it| it.lock().end_pass(ui));
        ctx.on_end_pass("torch-egui", Arc::new(end_pass));
        let (gpu_time, tensors, arenas, watches, failure) = Default::default();
        Self { device, always, gpu_time, tensors, arenas, watches, failure, last_refresh: f64::MIN }
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn ui(&mut self, ui: &mut Ui) {
        let now = ui.input(|input| input.time);
        if now - self.last_refresh >= SECONDS_A_REFRESH {
            self.last_refresh = now;
            self.failure = self.device.check().err().map(|error| error.to_string());
            self.tensors.sample(now, &self.device.memory_snapshot());
            self.arenas.expire();
        }
        self.always.lock().profiler.take_frames().iter().for_each(|frame| self.gpu_time.add(frame));

        ui.add(egui::Label::new(RichText::new(self.device.name()).weak()).truncate());
        if let Some(failure) = &self.failure {
            ui.colored_label(error_color(ui), failure);
        }
        if ui.available_width() < TWO_COLUMNS_WIDTH {
            self.first_column(ui);
            self.second_column(ui);
        } else {
            ui.columns_const(|[left, right]| {
                left.vertical(|ui| self.first_column(ui));
                right.vertical(|ui| self.second_column(ui));
            });
        }
    }

    fn first_column(&mut self, ui: &mut Ui) {
        let (faults, stats) = (self.device.fault_counts(), self.device.memory_stats());
        if !faults.is_empty() {
            let alert = format!("{}", faults.len());
            section(ui, "Faults", Some(alert), true, |ui| faults::show(ui, &faults));
        }
        section(ui, "Memory", Memory::alert(&stats), true, |ui| {
            self.always.lock().memory.show(ui, &stats)
        });
        section(ui, "Tensors by line", self.tensors.alert(), true, |ui| self.tensors.show(ui));
        section(ui, "GPU time", None, true, |ui| self.gpu_time.show(ui));
    }

    fn second_column(&mut self, ui: &mut Ui) {
        let late = self.device.late_compiles();
        section(ui, "Watched tensors", None, true, |ui| {
            self.watches.show(ui, self.device.watched())
        });
        section(ui, "Arenas", None, false, |ui| self.arenas.show(ui, &self.device));
        section(ui, "Late compiles", late_compiles::alert(&late), false, |ui| {
            late_compiles::show(ui, &late, &self.device);
        });
    }
}

/// A part that folds away. Its `alert` stays in sight.
fn section(
    ui: &mut Ui,
    title: &str,
    alert: Option<String>,
    is_open: bool,
    body: impl FnOnce(&mut Ui),
) {
    let heading = match alert {
        Some(alert) => RichText::new(format!("{title}: {alert}")).color(ui.visuals().warn_fg_color),
        None => RichText::new(title).strong(),
    };
    CollapsingHeader::new(heading).id_salt(title).default_open(is_open).show_unindented(ui, body);
    ui.add_space(4.0);
}
