//! The memory accounts and the frame profiler's spans, as Bevy's diagnostics.

use bevy::diagnostic::{Diagnostic, DiagnosticMeasurement, DiagnosticPath, DiagnosticsStore};
use bevy::platform::time::Instant;
use bevy::prelude::*;
use torch::profiler::FrameProfiler;

use crate::TorchDevice;

/// Bevy cannot forget a diagnostic, so spans with ever new names stop being added at this many.
const MAX_DIAGNOSTICS: usize = 4096;

/// Reports memory in every frame, and the time of each `#[profiled]` span. It needs
/// [`TorchPlugin`](crate::TorchPlugin), and never waits for the GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct TorchDiagnosticsPlugin;

impl TorchDiagnosticsPlugin {
    /// Megabytes that live tensors hold.
    pub const ACTIVE: DiagnosticPath = DiagnosticPath::const_new("torch/memory/active");
    /// Megabytes that are idle, and held for reuse.
    pub const POOLED: DiagnosticPath = DiagnosticPath::const_new("torch/memory/pooled");
    /// The most that those two have been together.
    pub const PEAK: DiagnosticPath = DiagnosticPath::const_new("torch/memory/peak");
    /// The number of live tensors.
    pub const TENSORS: DiagnosticPath = DiagnosticPath::const_new("torch/memory/tensors");

    /// A span's milliseconds on the host in a frame, as a mean over the last 240 frames.
    pub fn span_cpu(name: &str) -> DiagnosticPath {
        span_path(name, "cpu")
    }

    /// Likewise on the GPU. It is absent if the device has no timestamps.
    pub fn span_gpu(name: &str) -> DiagnosticPath {
        span_path(name, "gpu")
    }
}

fn span_path(name: &str, clock: &str) -> DiagnosticPath {
    // Bevy takes a slash as a separator, and refuses an empty part.
    let name = if name.is_empty() { "_".to_owned() } else { name.replace('/', "_") };
    DiagnosticPath::from_components(["torch", "spans", &name, clock])
}

impl Plugin for TorchDiagnosticsPlugin {
    fn build(&self, app: &mut App) {
        app.init_resource::<DiagnosticsStore>()
            .add_systems(Last, measure.run_if(resource_exists::<TorchDevice>));
    }
}

fn measure(
    device: Res<TorchDevice>,
    mut profiler: Local<Option<FrameProfiler>>,
    mut added: Local<usize>,
    mut store: ResMut<DiagnosticsStore>,
) {
    let time = Instant::now();
    let mut report = |path: DiagnosticPath, suffix: &'static str, value: f64| {
        if store.get(&path).is_none() && *added < MAX_DIAGNOSTICS {
            *added += 1;
            store.add(Diagnostic::new(path.clone()).with_suffix(suffix).with_smoothing_factor(0.0));
        }
        if let Some(diagnostic) = store.get_mut(&path).filter(|it| it.is_enabled) {
            diagnostic.add_measurement(DiagnosticMeasurement { time, value });
        }
    };

    let stats = device.memory_stats();
    for (path, bytes) in [
        (TorchDiagnosticsPlugin::ACTIVE, stats.active_bytes),
        (TorchDiagnosticsPlugin::POOLED, stats.pooled_bytes),
        (TorchDiagnosticsPlugin::PEAK, stats.peak_bytes),
    ] {
        report(path, " MB", bytes as f64 / f64::from(1 << 20));
    }
    report(TorchDiagnosticsPlugin::TENSORS, "", stats.num_tensors as f64);

    profiler.take_if(|_| device.is_changed());
    let profiler = profiler.get_or_insert_with(|| device.with(FrameProfiler::start));
    profiler.end_frame();
    for span in profiler.spans() {
        for (clock, times) in [("cpu", Some(span.cpu)), ("gpu", span.gpu)] {
            if let Some(times) = times {
                report(span_path(&span.name, clock), " ms", times.mean.as_secs_f64() * 1e3);
            }
        }
    }
}
