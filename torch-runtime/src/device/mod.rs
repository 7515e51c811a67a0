//! The public handle of a GPU, and which one is the default.

mod default;
mod expected_reads;
mod health;
mod late;
mod random;

use std::cell::RefCell;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub(crate) use self::default::current;
pub use self::default::{
    arenas, assert_no_leaks, counters, empty_cache, get_rng_state, manual_seed, memory_snapshot,
    memory_stats, memory_summary, reset_peak_memory_stats,
};
pub(crate) use self::expected_reads::{EscapeSite, ExpectedReads};
pub(crate) use self::random::{Choice, Stream};
use crate::diagnostics::session::Sessions;
use crate::diagnostics::{ArenaLog, Arenas, Debugging};
use crate::error::{Error, Fault, Result};
use crate::execute::Executor;
use crate::gpu::{Counters, DeviceOptions, Gpu, IN_BROWSER, raise};
use crate::memory::{MemorySnapshot, MemoryStats};
use crate::util::{Instant, lock};

/// A GPU with its own memory pool, plan cache and counters. Clones are the same device.
///
/// Most programs never name one: tensors and scopes use the default device, which is opened on
/// first use. An engine shares its own with [`from_wgpu`](Self::from_wgpu).
///
/// When the last clone and the last tensor are dropped, its memory is freed. A wgpu device that we
/// opened is kept for the next one.
///
/// ```
/// let device = torch::Device::new()?;
/// let x = device.with(|| torch::ones([3, 2]));
/// assert_eq!((x.device(), device.memory_stats().num_bytes), (device.clone(), 24));
/// # Ok::<(), torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    number: u64,
    executor: Executor,
    sessions: Sessions,
    arenas: ArenaLog,
    debugging: Debugging,
    expected_reads: ExpectedReads,
    random: Stream,
}

static DEFAULT: Mutex<Option<Device>> = Mutex::new(None);

thread_local! {
    /// The devices that override the default on this thread, the innermost last.
    static OVERRIDES: RefCell<Vec<Device>> = const { RefCell::new(Vec::new()) };
}

/// Makes a device this thread's default until it is dropped.
pub(crate) struct Override(());

impl Drop for Override {
    fn drop(&mut self) {
        drop(OVERRIDES.with_borrow_mut(Vec::pop));
    }
}

impl Device {
    /// Opens the best adapter that `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF`
    /// allow, preferring a real GPU to a software one. Blocks.
    pub fn new() -> Result<Self> {
        Self::with_options(DeviceOptions::default())
    }

    /// Like [`Device::new`], with switches.
    pub fn with_options(options: DeviceOptions) -> Result<Self> {
        if IN_BROWSER {
            let instead = "start with `Device::open(options).await?.set_default()`";
            return Err(Error::WouldBlock { instead });
        }
        pollster::block_on(Self::open(options))
    }

    /// Like [`Device::with_options`], as a future. A browser has no other way to open a device, so a
    /// page awaits this first and [makes it the default](Self::set_default).
    pub async fn open(options: DeviceOptions) -> Result<Self> {
        Ok(Self::on(Arc::new(Gpu::open(&options).await?), &options))
    }

    /// Works on the engine's device, within the limits and features that the engine asked for.
    ///
    /// The device's error handlers stay as they are, and it may outlive this handle. Tensors go on it
    /// once it is [the default](Self::set_default). [`raise_descriptor`](Self::raise_descriptor) asks
    /// for what the fast kernels need, matrix units included.
    ///
    /// It fails if a limit is too low for any kernel, as WebGL's are.
    pub fn from_wgpu(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        Self::from_wgpu_with(device, queue, None, DeviceOptions::default())
    }

    /// Like [`Device::from_wgpu`], with switches, and with the device's adapter if it is at hand.
    /// An engine that asks for cooperative matrices without [`raise_descriptor`](Self::raise_descriptor)
    /// has to give the adapter, since only that knows the sizes of the GPU's matrix units.
    pub fn from_wgpu_with(
        device: wgpu::Device,
        queue: wgpu::Queue,
        adapter: Option<&wgpu::Adapter>,
        options: DeviceOptions,
    ) -> Result<Self> {
        Ok(Self::on(Arc::new(Gpu::shared(device, queue, adapter, &options)?), &options))
    }

    /// Adds to an engine's descriptor whatever `adapter` has that makes us faster: timestamps,
    /// subgroups, immediates, `f16`, cooperative matrices, pipeline caches, and its own limits on
    /// buffers and compute. Nothing that the engine asked for is lowered.
    ///
    /// Where the adapter has cooperative matrices, this accepts wgpu's
    /// [experimental features](wgpu::ExperimentalFeatures) for the engine.
    #[must_use]
    pub fn raise_descriptor<'a>(
        adapter: &wgpu::Adapter,
        mut descriptor: wgpu::DeviceDescriptor<'a>,
    ) -> wgpu::DeviceDescriptor<'a> {
        raise(&mut descriptor, adapter);
        descriptor
    }

    pub(crate) fn on(gpu: Arc<Gpu>, options: &DeviceOptions) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        crate::gpu::destroy_at_exit(&gpu, || {
            let unused = lock(&DEFAULT).take_if(|device| Arc::strong_count(&device.0) == 1);
            drop(unused);
        });
        Self(Arc::new(Shared {
            number: OPENED.fetch_add(1, Relaxed),
            executor: Executor::new(gpu, options),
            sessions: Sessions::default(),
            arenas: ArenaLog::default(),
            debugging: Debugging::new(options),
            expected_reads: ExpectedReads::default(),
            // In a browser the hasher's keys are not random.
            random: Stream::new(RandomState::new().hash_one(Instant::now())),
        }))
    }

    /// This thread's default device: the innermost [`with`](Device::with) or scope that names one,
    /// or else the process's own. If there is none yet, this opens one, which blocks.
    pub fn current() -> Result<Self> {
        if let Some(device) = Self::current_if_open() {
            return Ok(device);
        }
        let _turn = crate::gpu::Turn::take();
        let opened = Self::current_if_open().map_or_else(Self::new, Ok)?;
        Ok(lock(&DEFAULT).get_or_insert_with(|| opened.clone()).clone())
    }

    pub(crate) fn current_if_open() -> Option<Self> {
        OVERRIDES.with_borrow(|devices| devices.last().cloned()).or_else(|| lock(&DEFAULT).clone())
    }

    /// Makes this the default device of every thread. Tensors that exist stay where they are.
    ///
    /// Call it at start-up, so that no other device is opened, and again with a new device after a loss.
    pub fn set_default(&self) {
        let previous = lock(&DEFAULT).replace(self.clone());
        drop(previous);
    }

    /// Runs `f` with this device as the default on this thread.
    pub fn with<R>(&self, f: impl FnOnce() -> R) -> R {
        let _default = self.make_default();
        f()
    }

    pub(crate) fn make_default(&self) -> Override {
        OVERRIDES.with_borrow_mut(|devices| devices.push(self.clone()));
        Override(())
    }

    /// The adapter's name, as its driver gives it. Browsers mostly leave it empty.
    pub fn name(&self) -> &str {
        &self.executor().gpu.info.name
    }

    /// Whether the adapter is an emulation on the CPU.
    pub fn is_software(&self) -> bool {
        self.executor().gpu.is_software()
    }

    /// See [`memory_stats`].
    pub fn memory_stats(&self) -> MemoryStats {
        self.executor().reclaim();
        self.executor().memory.stats()
    }

    /// See [`memory_summary`].
    pub fn memory_summary(&self) -> String {
        self.memory_stats().to_string()
    }

    /// See [`memory_snapshot`].
    pub fn memory_snapshot(&self) -> MemorySnapshot {
        lock(&self.executor().memory.census).snapshot()
    }

    /// See [`arenas`].
    pub fn arenas(&self) -> Arenas {
        self.0.arenas.arenas()
    }

    /// Limits the memory that tensors and arenas may take, idle and slack bytes included. Near the
    /// limit the pool gives back what is idle; past it, a scope fails before it dispatches anything.
    /// Tensors that exist are never taken away.
    pub fn set_budget(&self, bytes: Option<u64>) {
        self.executor().set_budget(bytes.unwrap_or(u64::MAX));
    }

    /// The [faults](Fault) that kernels have raised since the last call, and that no read has given as
    /// its error. That is how a program hears of one in a result that it only draws.
    ///
    /// It never waits, so call it once a frame: a fault arrives a frame or so after its work has run,
    /// and by the end of a [`synchronize`](Self::synchronize). Up to 256 are kept. The first from each
    /// line is logged too.
    pub fn take_faults(&self) -> Vec<Fault> {
        self.executor().take_faults()
    }

    /// For testing how a program copes: after `requests` more, every request for GPU memory fails as
    /// if the driver had none, until this is called with `None`.
    pub fn fail_allocations_after(&self, requests: Option<u64>) {
        self.executor().gpu.requests_left.store(requests.unwrap_or(u64::MAX), Relaxed);
    }

    /// The wgpu device underneath.
    pub fn wgpu_device(&self) -> &wgpu::Device {
        &self.executor().gpu.device
    }

    /// The wgpu queue underneath. What is submitted to it runs after every scope that has ended.
    pub fn wgpu_queue(&self) -> &wgpu::Queue {
        self.executor().gpu.stop_gathering();
        &self.executor().gpu.queue
    }

    /// See [`empty_cache`].
    pub fn empty_cache(&self) {
        self.executor().empty_cache();
    }

    /// See [`reset_peak_memory_stats`].
    pub fn reset_peak_memory_stats(&self) {
        self.executor().memory.reset_peaks();
    }

    /// See [`get_rng_state`].
    pub fn get_rng_state(&self) -> u64 {
        self.0.random.state()
    }

    /// See [`counters`].
    pub fn counters(&self) -> Counters {
        self.executor().gpu.tally.counters()
    }

    /// What random ops draw from, outside a [`Generator`](crate::Generator).
    pub(crate) fn random_stream(&self) -> &Stream {
        &self.0.random
    }

    pub(crate) fn executor(&self) -> &Executor {
        &self.0.executor
    }

    pub(crate) fn sessions(&self) -> &Sessions {
        &self.0.sessions
    }

    pub(crate) fn debugging(&self) -> &Debugging {
        &self.0.debugging
    }

    pub(crate) fn expected_reads(&self) -> &ExpectedReads {
        &self.0.expected_reads
    }

    pub(crate) fn arena_log(&self) -> &ArenaLog {
        &self.0.arenas
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {} ({})", self.0.number, self.name())
    }
}
