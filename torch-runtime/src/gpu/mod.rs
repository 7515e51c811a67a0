//! The wgpu device under everything: its limits, its queue, its failures and its counters.

mod abilities;
mod adapter;
mod exit;
mod options;
#[cfg_attr(target_family = "wasm", path = "browser.rs")]
#[cfg_attr(not(target_family = "wasm"), path = "native.rs")]
mod platform;
mod spare;
mod thread;
mod version;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use abilities::raise;
pub use options::DeviceOptions;
pub(crate) use platform::{announce_arrival, wake_soon};
pub(crate) use thread::{Restore, callback_depth};
pub(crate) use version::{Submission, is_srgb, mapped};

use crate::error::{Error, Result};
use crate::util::lock;

/// In a browser nothing can wait, and wgpu reports nothing until the present task has ended.
pub(crate) const IN_BROWSER: bool = cfg!(target_family = "wasm");

/// Submitting waits for the GPU so that at most twice this many submissions are in flight.
const SUBMITS_PER_FENCE: u64 = 32;

/// Uploads are staged in chunks of this size, at most a few at once: running out of staging memory
/// loses the device.
pub(crate) const UPLOAD_CHUNK: usize = 8 << 20;

/// Running totals for one device, from [`counters`](crate::counters).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Kernels dispatched.
    pub dispatches: u64,
    /// Submissions to the queue.
    pub submits: u64,
    /// Compute pipelines compiled.
    pub pipelines_compiled: u64,
    /// Traces fused into a new plan.
    pub plans_built: u64,
    /// Times that a plan was fitted to new sizes, its first included.
    pub layouts_built: u64,
}

/// The live form of [`Counters`].
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) dispatches: AtomicU64,
    pub(crate) submits: AtomicU64,
    pub(crate) pipelines_compiled: AtomicU64,
    pub(crate) plans_built: AtomicU64,
    pub(crate) layouts_built: AtomicU64,
    pub(crate) buffers_created: AtomicU64,
}

impl Tally {
    pub(crate) fn counters(&self) -> Counters {
        Counters {
            dispatches: self.dispatches.load(Relaxed),
            submits: self.submits.load(Relaxed),
            pipelines_compiled: self.pipelines_compiled.load(Relaxed),
            plans_built: self.plans_built.load(Relaxed),
            layouts_built: self.layouts_built.load(Relaxed),
        }
    }
}

pub(crate) struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    /// What we opened the device with. `None` if it is the host's.
    request: Option<spare::Request>,
    pub(crate) info: wgpu::AdapterInfo,
    /// Those of the device's features, and as much of its limits, as the options let us use.
    pub(crate) features: wgpu::Features,
    pub(crate) limits: wgpu::Limits,
    /// The least and the most threads in a subgroup, if kernels may use subgroups.
    pub(crate) subgroup_sizes: Option<[u32; 2]>,
    /// Whether 16×16×16 cooperative products of `f16` into `f32` work. Only the adapter can tell.
    pub(crate) cooperative_f16: bool,
    pub(crate) tally: Tally,
    /// The first failure that wgpu reported. The device does no more work after one.
    fault: Arc<OnceLock<String>>,
    /// The submission to wait for before the queue gets much longer.
    fence: Mutex<Option<Submission>>,
    /// The bytes staged for upload since the last fence.
    staged: AtomicU64,
    has_unsent_uploads: AtomicBool,
    /// How many more requests for memory may succeed. Tests lower it.
    pub(crate) requests_left: AtomicU64,
}

impl Gpu {
    pub(crate) async fn open(options: &DeviceOptions) -> Result<Self> {
        let (spare::Opened { request, device, queue }, adapter) = adapter::open(options).await?;
        let mut gpu = Self::shared(device, queue, Some(&adapter), options)?;
        // The device is ours alone, so its handlers are too.
        let (on_error, on_loss) = (gpu.fault.clone(), gpu.fault.clone());
        gpu.device
            .on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        gpu.device.set_device_lost_callback(move |_, message| {
            drop(on_loss.set(format!("it was lost: {message}")))
        });
        gpu.request = Some(request);
        Ok(gpu)
    }

    /// Works on a device that is someone else's, and changes nothing about it.
    pub(crate) fn shared(
        device: wgpu::Device,
        queue: wgpu::Queue,
        adapter: Option<&wgpu::Adapter>,
        options: &DeviceOptions,
    ) -> Result<Self> {
        let info = device.adapter_info();
        let features = abilities::features(device.features(), options);
        let limits = abilities::limits(device.limits(), options);
        abilities::check(&limits)?;
        Ok(Self {
            subgroup_sizes: features
                .contains(wgpu::Features::SUBGROUP)
                .then_some([info.subgroup_min_size, info.subgroup_max_size]),
            cooperative_f16: adapter
                .is_some_and(|adapter| abilities::cooperative_f16(features, adapter)),
            features,
            limits,
            device,
            queue,
            info,
            request: None,
            tally: Tally::default(),
            fault: Arc::default(),
            fence: Mutex::default(),
            staged: AtomicU64::new(0),
            has_unsent_uploads: AtomicBool::new(false),
            requests_left: AtomicU64::new(u64::MAX),
        })
    }

    pub(crate) fn is_software(&self) -> bool {
        self.info.device_type == wgpu::DeviceType::Cpu
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |reason| Err(Error::Device { reason: reason.clone() }))
    }

    /// Stops all further work. On a shared device, a failed read is how we hear of a loss.
    pub(crate) fn fail(&self, reason: String) -> Error {
        Error::Device { reason: self.fault.get_or_init(|| reason).clone() }
    }

    /// Fails as the driver would, once a test's count of requests has run out.
    pub(crate) fn admit(&self, bytes: u64) -> Result<()> {
        let counted = self.requests_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        counted.map(drop).map_err(|_| Error::OutOfMemory { needed: bytes, largest: Vec::new() })
    }

    pub(crate) fn create_buffer(
        &self,
        label: &str,
        size: u64,
        usage: wgpu::BufferUsages,
    ) -> Result<wgpu::Buffer> {
        self.admit(size)?;
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        let buffer = self.device.create_buffer(&descriptor);
        if self.caught(scope).is_some() {
            return Err(Error::OutOfMemory { needed: size, largest: Vec::new() });
        }
        self.check()?;
        self.tally.buffers_created.fetch_add(1, Relaxed);
        Ok(buffer)
    }

    /// Writes `bytes` before all work that is submitted from now on.
    pub(crate) fn write(
        self: &Arc<Self>,
        buffer: &wgpu::Buffer,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        for (at, chunk) in (offset..).step_by(UPLOAD_CHUNK).zip(bytes.chunks(UPLOAD_CHUNK)) {
            if !self.is_recording()
                && self.staged.fetch_add(chunk.len() as u64, Relaxed) >= 2 * UPLOAD_CHUNK as u64
            {
                self.advance_fence(self.submit(None)?)?;
            }
            self.queue.write_buffer(buffer, at, chunk);
            self.has_unsent_uploads.store(true, Relaxed);
        }
        self.check()
    }

    pub(crate) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device
            .create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("torch-scope") })
    }

    pub(crate) fn submit(
        self: &Arc<Self>,
        commands: Option<wgpu::CommandBuffer>,
    ) -> Result<Submission> {
        self.check()?;
        self.has_unsent_uploads.store(false, Relaxed);
        let index = thread::with_callbacks(|| version::submit(&self.queue, commands));
        if self.is_software() && !IN_BROWSER {
            exit::finish_before_exit(self);
        }
        if (self.tally.submits.fetch_add(1, Relaxed) + 1).is_multiple_of(SUBMITS_PER_FENCE) {
            self.advance_fence(index.clone())?;
        }
        self.check().map(|()| index)
    }

    fn advance_fence(&self, index: Submission) -> Result<()> {
        self.staged.store(0, Relaxed);
        let previous = lock(&self.fence).replace(index);
        previous.map_or(Ok(()), |previous| self.wait(previous))
    }

    /// Blocks until the submission `index` is done and its callbacks have run.
    pub(crate) fn wait(&self, index: Submission) -> Result<()> {
        self.poll(wgpu::PollType::Wait { submission_index: index, timeout: None })
    }

    /// Blocks until all that was submitted or uploaded is done.
    pub(crate) fn finish(self: &Arc<Self>) -> Result<()> {
        /// A sleeping thread can take a tenth of a millisecond to wake, so it polls this long first.
        const SPIN: std::time::Duration = std::time::Duration::from_millis(8);
        if self.has_unsent_uploads.load(Relaxed) {
            self.submit(None)?;
        }
        // A software adapter needs the cores that spinning would take.
        if !self.is_software() && !IN_BROWSER {
            let start = std::time::Instant::now();
            let poll = || thread::with_callbacks(|| self.device.poll(wgpu::PollType::Poll));
            while start.elapsed() < SPIN && poll().is_ok_and(|status| !status.is_queue_empty()) {}
        }
        self.wait(None)
    }

    /// Runs the callbacks of finished work, without waiting.
    pub(crate) fn tick(&self) -> Result<()> {
        self.poll(wgpu::PollType::Poll)
    }

    fn poll(&self, how: wgpu::PollType) -> Result<()> {
        self.check()?;
        thread::with_callbacks(|| self.device.poll(how))
            .map_err(|error| Error::Device { reason: error.to_string() })?;
        self.check()
    }

    /// Nanoseconds for each tick of a timestamp.
    pub(crate) fn timestamp_period(&self) -> f64 {
        self.queue.get_timestamp_period().into()
    }
}

/// Everything that holds buffers declares its `Gpu` last, so by now they are all dropped.
impl Drop for Gpu {
    fn drop(&mut self) {
        let Some(request) = self.request.take() else { return };
        // wgpu frees them once their work is done.
        let done = || self.wait(version::submit(&self.queue, None));
        let works = self.check().and_then(|()| done()).is_ok();
        let (device, queue) = (self.device.clone(), self.queue.clone());
        spare::keep(spare::Opened { request, device, queue }, works);
    }
}
