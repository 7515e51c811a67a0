//! The wgpu device under everything: its limits, its queue, its failures and its counters.

mod abilities;
mod adapter;
mod barriers;
mod compiler;
mod driver_cache;
mod exit;
mod failure;
mod gate;
mod gather;
mod offer;
mod options;
#[cfg_attr(target_family = "wasm", path = "browser.rs")]
#[cfg_attr(not(target_family = "wasm"), path = "native.rs")]
mod platform;
mod queue;
mod receipts;
mod source;
mod spare;
mod textures;
mod thread;
mod turn;
mod version;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use abilities::raise;
pub use compiler::ShaderCompiler;
pub(crate) use exit::destroy_at_exit;
pub use gate::SubmitPause;
pub(crate) use gather::Unsent;
pub use options::DeviceOptions;
pub(crate) use platform::{announce_arrival, wake_soon};
pub(crate) use queue::UPLOAD_CHUNK;
pub(crate) use receipts::Receipts;
pub(crate) use source::KernelSource;
pub(crate) use textures::{Plane, binding_type, refuse_texture, sampled_aspect, texture_format};
pub(crate) use thread::{
    Restore, callback_depth, expect_callbacks, is_capturing, is_formatting, start_capturing,
    start_formatting,
};
pub(crate) use turn::Turn;
pub(crate) use version::{Submission, is_known_unmapped, is_srgb, mapped};

use torch_plan::Profile;
use wgpu::{ErrorFilter, naga};

use crate::error::{Error, Result};

/// In a browser nothing can wait, and wgpu reports nothing until the present task has ended.
pub(crate) const IN_BROWSER: bool = cfg!(target_family = "wasm");

/// PCI's numbers for these vendors.
const NVIDIA: u32 = 0x10de;
const AMD: u32 = 0x1002;

/// Running totals for one device, from [`counters`](crate::counters).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Kernels dispatched.
    pub dispatches: u64,
    /// Submissions to the queue. Those that are [gathered](crate::DeviceOptions::gather) count one by one.
    pub submits: u64,
    /// Compute pipelines compiled.
    pub pipelines_compiled: u64,
    /// Kernels that work had to wait for. [`Device::late_compiles`](crate::Device::late_compiles) names them.
    pub late_compiles: u64,
    /// Traces fused into a new plan.
    pub plans_built: u64,
    /// Times that a plan was fitted to new sizes, its first included.
    pub layouts_built: u64,
    /// Writes that took new memory, and not the old value's. [`arenas`](crate::arenas) says why.
    pub writes_not_in_place: u64,
}

/// The live form of [`Counters`].
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) dispatches: AtomicU64,
    pub(crate) submits: AtomicU64,
    pub(crate) pipelines_compiled: AtomicU64,
    pub(crate) late_compiles: AtomicU64,
    pub(crate) plans_built: AtomicU64,
    pub(crate) layouts_built: AtomicU64,
    pub(crate) writes_not_in_place: AtomicU64,
    pub(crate) buffers_created: AtomicU64,
    pub(crate) blocking_reads: AtomicU64,
}

impl Tally {
    pub(crate) fn counters(&self) -> Counters {
        Counters {
            dispatches: self.dispatches.load(Relaxed),
            submits: self.submits.load(Relaxed),
            pipelines_compiled: self.pipelines_compiled.load(Relaxed),
            late_compiles: self.late_compiles.load(Relaxed),
            plans_built: self.plans_built.load(Relaxed),
            layouts_built: self.layouts_built.load(Relaxed),
            writes_not_in_place: self.writes_not_in_place.load(Relaxed),
        }
    }
}

pub(crate) struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    /// What we opened the device with. `None` if it is the engine's.
    request: Option<spare::Request>,
    pub(crate) info: wgpu::AdapterInfo,
    /// Those of the device's features, and as much of its limits, as the options let us use.
    pub(crate) features: wgpu::Features,
    pub(crate) limits: wgpu::Limits,
    /// The matrix units that kernels can use. Only the adapter can tell.
    pub(crate) matrix_units: Option<torch_shaders::MatrixUnits>,
    pub(crate) compiler: ShaderCompiler,
    /// Whether Metal's limits on timestamps and command buffers hold.
    pub(crate) metal_rules: bool,
    /// Whether wgpu may be polled freely: a panic over a lost device can be caught, or never comes.
    catches_panics: bool,
    /// Made when it is first needed.
    driver_cache: Mutex<Option<wgpu::PipelineCache>>,
    pub(crate) tally: Tally,
    pub(crate) receipts: Receipts,
    pub(crate) wants_receipts: bool,
    pub(crate) gate: gate::Gate,
    /// The first failure that wgpu reported. The device does no more work after one.
    fault: Arc<OnceLock<String>>,
    state: queue::QueueState,
    gathering: gather::Gathering,
    /// How many more requests for memory may succeed. Tests lower it.
    pub(crate) requests_left: AtomicU64,
}

impl Gpu {
    pub(crate) async fn open(options: &DeviceOptions) -> Result<Self> {
        let gpu = match IN_BROWSER {
            true => Self::request(options, 0).await?,
            // Outside a browser wgpu's futures are ready at once, so no executor is held up.
            false => {
                let opening = turn::Opening::start();
                pollster::block_on(Self::request(options, opening.depth))?
            }
        };
        adapter::mention_if_software(&gpu.info);
        Ok(gpu)
    }

    /// `depth` counts the openings on this thread that a logger has interrupted.
    async fn request(options: &DeviceOptions, depth: usize) -> Result<Self> {
        let (mut gpu, request) = loop {
            let (spare::Opened { request, device, queue }, adapter, is_spare) =
                adapter::open(options, depth).await?;
            // A reset of the GPU takes spare devices too, and only a submit finds that out.
            if is_spare {
                version::submit(&queue, None);
            }
            match Self::shared(device.clone(), queue.clone(), Some(&adapter), options) {
                Err(_) if is_spare => spare::keep(spare::Opened { request, device, queue }, false),
                gpu => break (gpu?, request),
            }
        };
        // The device is ours alone, so its handlers are too.
        let (on_error, on_loss) = (gpu.fault.clone(), gpu.fault.clone());
        gpu.device
            .on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        gpu.device.set_device_lost_callback(move |_, message| {
            drop(on_loss.set(format!("it was lost: {message}")))
        });
        gpu.request = Some(request);
        // It takes a timer's thread, and polls that cannot end the process.
        if options.gather.unwrap_or(!gpu.is_software()) && gpu.catches_panics && !IN_BROWSER {
            gpu.start_gathering();
        }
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
        // An error here would go to the engine's handler. It shows again in the first submit.
        let scopes = [ErrorFilter::OutOfMemory, ErrorFilter::Internal, ErrorFilter::Validation]
            .map(|kind| device.push_error_scope(kind));
        let receipts = Receipts::new(&device);
        scopes.into_iter().rev().for_each(drop);
        // Receipts cost each submit some microseconds, which shows only on the quickest GPUs. Their
        // drivers report a reset as a lost device.
        let reports_resets = info.device_type == wgpu::DeviceType::DiscreteGpu
            && matches!(info.backend, wgpu::Backend::Vulkan | wgpu::Backend::Dx12);
        let offer = offer::Offer::find(&device, adapter);
        let gpu = Self {
            wants_receipts: !reports_resets || options.metal_rules || options.bounds_checks,
            matrix_units: offer.and_then(|offer| abilities::matrix_units(features, offer, options)),
            compiler: ShaderCompiler::of(&device, offer),
            metal_rules: options.metal_rules || info.backend == wgpu::Backend::Metal,
            catches_panics: options.catch_panics || IN_BROWSER,
            features,
            limits,
            device,
            queue,
            info,
            request: None,
            driver_cache: Mutex::default(),
            tally: Tally::default(),
            receipts,
            gate: gate::Gate::default(),
            fault: Arc::default(),
            state: queue::QueueState::default(),
            gathering: gather::Gathering::default(),
            requests_left: AtomicU64::new(u64::MAX),
        };
        gpu.check_for_loss().map(|()| gpu)
    }

    pub(crate) fn is_software(&self) -> bool {
        self.info.device_type == wgpu::DeviceType::Cpu
    }

    /// A software adapter counts as a large GPU, so that tests meet the same kernels.
    pub(crate) fn profile(&self) -> Profile {
        match self.info.device_type {
            wgpu::DeviceType::DiscreteGpu | wgpu::DeviceType::Cpu => Profile::DISCRETE,
            _ => Profile::INTEGRATED,
        }
    }

    /// Whether a thread can hold 256 values. No API tells, and a browser does not name the vendor.
    pub(crate) fn has_many_registers(&self) -> bool {
        [NVIDIA, AMD].contains(&self.info.vendor) || self.is_software()
    }

    /// Whether unrolled loops compile in reasonable time. FXC takes seconds over them, and SwiftShader
    /// minutes and gigabytes.
    pub(crate) fn compiles_long_code(&self) -> bool {
        !self.compiler.may_be_fxc() && !self.info.name.contains("SwiftShader")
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
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        let buffer = self
            .catch_kind(ErrorFilter::OutOfMemory, || self.device.create_buffer(&descriptor))
            .map_err(|_| Error::OutOfMemory { needed: size, largest: Vec::new() })?;
        self.check_for_loss()?;
        self.tally.buffers_created.fetch_add(1, Relaxed);
        Ok(buffer)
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
        let works = self.check().is_ok() && {
            self.submit_through_gate(None);
            self.wait_for_all().is_ok()
        };
        if !works && self.is_software() {
            self.let_driver_finish();
        }
        let (device, queue) = (self.device.clone(), self.queue.clone());
        spare::keep(spare::Opened { request, device, queue }, works);
    }
}

/// The pipeline of a shader of our own that has one entry point and is not generated.
pub(crate) fn fixed_pipeline(
    device: &wgpu::Device,
    label: Option<&str>,
    source: &str,
    layout: Option<&wgpu::PipelineLayout>,
) -> wgpu::ComputePipeline {
    log::trace!(target: "torch::wgsl", "{source}");
    let source = wgpu::ShaderSource::Wgsl(source.into());
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    })
}
