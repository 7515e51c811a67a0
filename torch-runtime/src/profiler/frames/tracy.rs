//! Sends frames to Tracy: their work as GPU zones, and their memory as plots.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tracy_client::{
    Client, GpuContext, GpuContextType, PlotConfiguration, PlotFormat, PlotName, plot_name,
};

use super::Frame;
use crate::util::Instant;

/// The zone of work that is in no span.
const NO_SPAN: &str = "(no span)";
/// Tracy's protocol has 16 bits for the size of a zone's description.
const MAX_NAME_BYTES: usize = 1024;

/// A panel and an engine's plugin may each run a profiler, and Tracy should show the work once.
static IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// One profiler's link to Tracy, which is made when a viewer first connects.
#[derive(Default)]
pub(super) struct Tracy(Option<Track>);

struct Track {
    client: Client,
    context: GpuContext,
    /// When the track was made or its latest zone began or ended. Tracy wants these times in order.
    time: Duration,
    next_query: u16,
}

impl Tracy {
    /// Whether a viewer is connected and gets this profiler's frames, whose times count from `origin`.
    pub(super) fn is_looking(&mut self, origin: Instant, backend: wgpu::Backend) -> bool {
        if !Client::is_connected() {
            return false;
        }
        if self.0.is_none() && !IS_TAKEN.swap(true, Relaxed) {
            self.0 = Track::new(origin.elapsed(), backend);
        }
        self.0.is_some()
    }

    pub(super) fn send(&mut self, frame: &Frame) {
        if let Some(track) = self.0.as_mut().filter(|_| Client::is_connected()) {
            track.send_zones(frame);
            for (name, bytes) in plots(frame) {
                track.client.plot(name, bytes as f64);
            }
        }
    }
}

fn plots(frame: &Frame) -> [(PlotName, u64); 3] {
    [
        (plot_name!("torch-scope active memory"), frame.memory.active_bytes),
        (plot_name!("torch-scope active memory at its peak"), frame.peak_active_bytes),
        (plot_name!("torch-scope pooled memory"), frame.memory.pooled_bytes),
    ]
}

impl Track {
    fn new(now: Duration, backend: wgpu::Backend) -> Option<Self> {
        let (client, nanos) = (Client::running()?, now.as_nanos() as i64);
        let api = match backend {
            wgpu::Backend::Dx12 => GpuContextType::Direct3D12,
            wgpu::Backend::Gl => GpuContextType::OpenGL,
            // The crate has no name for Metal, and Tracy only shows this as text.
            _ => GpuContextType::Vulkan,
        };
        // Frames' times are on the host's clock already.
        let context = client.clone().new_gpu_context(Some("torch-scope"), api, nanos, 1.0);
        for (name, _) in plots(&Frame::default()) {
            client.plot_config(name, PlotConfiguration::default().format(PlotFormat::Memory));
        }
        Some(Self { client, context: context.ok()?, time: now, next_query: 0 })
    }

    /// A span's zone goes from the start of its work to the end, for as long as no other span's comes between.
    fn send_zones(&mut self, frame: &Frame) {
        let mut open: Vec<Option<usize>> = Vec::new();
        for work in &frame.work {
            let Some(time) = work.time.as_ref().filter(|time| time.end > self.time) else {
                continue;
            };
            let mut zones: Vec<_> = frame.spans_around(work).map(Some).collect();
            zones.reverse();
            zones.extend(work.span.is_none().then_some(None));
            let kept = open.iter().zip(&zones).take_while(|(a, b)| a == b && a.is_some()).count();
            (kept..open.len()).for_each(|_| self.end_zone());
            self.time = self.time.max(time.start);
            for zone in &zones[kept..] {
                self.begin_zone(zone.map_or(NO_SPAN, |at| &frame.spans[at].name));
            }
            (self.time, open) = (time.end, zones);
        }
        open.iter().for_each(|_| self.end_zone());
    }

    fn begin_zone(&mut self, name: &str) {
        let end = (0..=MAX_NAME_BYTES).rfind(|&end| name.is_char_boundary(end)).unwrap_or(0);
        self.context.begin_span_alloc(&name[..end], "", "", 0, self.next_query);
        self.answer_query();
    }

    fn end_zone(&mut self) {
        self.context.end_span(self.next_query);
        self.answer_query();
    }

    fn answer_query(&mut self) {
        self.context.upload_gpu_timestamp(self.next_query, self.time.as_nanos() as i64);
        self.next_query = self.next_query.wrapping_add(1);
    }
}

impl Drop for Track {
    fn drop(&mut self) {
        IS_TAKEN.store(false, Relaxed);
    }
}
