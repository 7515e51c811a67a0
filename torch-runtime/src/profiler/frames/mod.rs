//! The profiler that a game leaves on: it times spans, not kernels, and never waits.

mod clock;
mod frame;
mod statistics;
mod timeline;
#[cfg(all(feature = "tracy", not(target_family = "wasm")))]
mod tracy;

use std::fmt;

pub use self::frame::{Frame, GpuWork};
pub use self::statistics::{Rolling, SpanTimes};
use self::timeline::Timeline;
use super::averages::duration;
use super::subscription::Subscription;
use crate::device::{Device, current};
use crate::diagnostics::kernels::Detail;
use crate::util::table;

/// What stands in for the link to Tracy without that feature.
#[cfg(not(all(feature = "tracy", not(target_family = "wasm"))))]
mod tracy {
    #[derive(Default)]
    pub(super) struct Tracy(());

    impl Tracy {
        pub(super) fn is_looking(&mut self, _: crate::util::Instant, _: wgpu::Backend) -> bool {
            false
        }

        pub(super) fn send(&mut self, _frame: &super::Frame) {}
    }
}

/// Each frame's spans, GPU times and memory, and rolling times for each span. A frame counts once its times have arrived,
/// which is up to about 12 frames late. It prints as a table.
///
/// It is cheap enough to leave on, since it times every frame only while somebody looks: for 240 frames after a call of
/// [`spans`](Self::spans) or [`take_frames`](Self::take_frames), while Tracy is connected, and for its first 32 frames.
/// Otherwise it times one frame in 31.
///
/// ```
/// let (x, mut profiler) = (torch::ones([64]), torch::profiler::FrameProfiler::start());
/// for _ in 0..3 {
///     {
///         torch::profile_span!("physics");
///         drop(x.exp());
///     }
///     profiler.end_frame();
/// }
/// println!("{profiler}");
/// ```
#[must_use = "a profiler stops when it is dropped"]
pub struct FrameProfiler {
    subscription: Subscription,
    /// Whether the frame that has not ended is timed.
    is_timing: bool,
    tracy: tracy::Tracy,
}

impl FrameProfiler {
    /// Starts to follow the default device.
    #[track_caller]
    pub fn start() -> Self {
        let subscription = Subscription::new(current(), Detail::Spans, Timeline::new());
        Self { subscription, is_timing: true, tracy: tracy::Tracy::default() }
    }

    /// The device that it follows.
    pub fn device(&self) -> &Device {
        &self.subscription.device
    }

    /// Ends a frame. It never waits for the GPU.
    pub fn end_frame(&mut self) {
        let Self { subscription, tracy, .. } = self;
        let memory = self.is_timing.then(|| subscription.device.memory_stats());
        let (is_timing, is_overdue) = subscription.with(|timeline: &mut Timeline, progress| {
            if tracy.is_looking(timeline.origin, subscription.device.executor().gpu.info.backend) {
                timeline.look();
            }
            timeline.end_frame(progress, memory, |frame| tracy.send(frame));
            (timeline.is_timing(), timeline.is_overdue())
        });
        if std::mem::replace(&mut self.is_timing, is_timing) != is_timing {
            subscription.ask_for_events(is_timing);
        }
        if is_overdue {
            subscription.fetch_times();
        }
    }

    /// Each span that ran in the last 240 complete frames, by name.
    pub fn spans(&self) -> Vec<SpanTimes> {
        self.look(|timeline| timeline.spans())
    }

    /// The timed frames that have become complete since the last call, the oldest first. Those of the last 240 frames
    /// are kept. It never waits for the GPU.
    pub fn take_frames(&mut self) -> Vec<Frame> {
        self.look(Timeline::take_frames)
    }

    fn look<R>(&self, at: impl FnOnce(&mut Timeline) -> R) -> R {
        self.subscription.with(|timeline: &mut Timeline, _| {
            timeline.look();
            at(timeline)
        })
    }
}

impl fmt::Debug for FrameProfiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameProfiler").field("device", self.device()).finish_non_exhaustive()
    }
}

impl fmt::Display for FrameProfiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |SpanTimes { name, cpu, gpu, .. }| {
            let gpu = gpu.map_or(["unavailable"; 2].map(String::from), |gpu| {
                [gpu.mean, gpu.p99].map(duration)
            });
            [name, duration(cpu.mean), duration(cpu.p99)].into_iter().chain(gpu).collect()
        };
        f.write_str(&table(
            &["Span", "CPU mean", "CPU p99", "GPU mean", "GPU p99"],
            &self.spans().into_iter().map(row).collect::<Vec<_>>(),
            1,
        ))
    }
}
