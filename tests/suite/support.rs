//! Devices, comparisons and random numbers for the tests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use torch::{Counters, Device, DeviceOptions, FastPath};

pub(crate) const MIB: u64 = 1 << 20;

/// A device on which stale memory reads as NaN. With no adapter, the test fails.
pub(crate) fn open(options: DeviceOptions) -> Device {
    Device::with_options(options.poison(true)).unwrap_or_else(|error| panic!("{error}"))
}

/// Runs a test that counts bytes or dispatches on a device of its own.
pub(crate) fn alone<R>(test: impl FnOnce() -> R) -> R {
    open(DeviceOptions::default().fusion(true)).with(test)
}

/// Runs a test with the fast kernels, and again with their portable twins.
pub(crate) fn on_both_paths(test: impl Fn()) {
    static DEVICES: Mutex<Option<[Device; 2]>> = Mutex::new(None);
    extern "C" fn release() {
        std::thread::spawn(|| drop(DEVICES.lock().unwrap().take())).join().unwrap();
    }
    let open_both = || {
        let [fast, portable] = [false, true].map(|on| DeviceOptions::default().portable(on));
        let devices = [fast, portable.without(FastPath::ManyRegisters)].map(open);
        at_exit(release);
        devices
    };
    let devices = DEVICES.lock().unwrap().get_or_insert_with(open_both).clone();
    devices.iter().for_each(|device| device.with(&test));
}

/// Runs a test with the kernels for matrix units. Where those are not emulated, it tries each variant.
pub(crate) fn on_matrix_units(test: impl Fn()) {
    if let Some((device, is_real)) = with_matrix_units() {
        device.with(&test);
        if is_real {
            device.tune(test).unwrap();
        }
    }
}

/// A device that uses matrix units for work of any size, and whether they are real. Emulating them needs features too.
pub(crate) fn with_matrix_units() -> Option<(Device, bool)> {
    let options = DeviceOptions::default().fusion(true).portable(false);
    let is_real = open(options.clone()).fast_paths().contains(&FastPath::MatrixUnits);
    let device = open(options.force_matrix_units(true));
    device.with(|| has_matrix_units("a kernel")).then_some((device, is_real))
}

/// NVIDIA's driver on Linux can crash as the process ends, the likelier the more devices are left.
/// `release` runs when its thread has no thread-locals any more.
pub(crate) fn at_exit(_release: extern "C" fn()) {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: this is the C library's signature.
        #[allow(unsafe_code)]
        unsafe extern "C" {
            safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
        }
        atexit(_release);
    }
}

/// How the counters grow during `work`.
pub(crate) fn counted(work: impl FnOnce()) -> Counters {
    let before = torch::counters();
    work();
    let mut after = torch::counters();
    after.dispatches -= before.dispatches;
    after.submits -= before.submits;
    after.pipelines_compiled -= before.pipelines_compiled;
    after.plans_built -= before.plans_built;
    after.layouts_built -= before.layouts_built;
    after.writes_not_in_place -= before.writes_not_in_place;
    after
}

pub(crate) fn held() -> u64 {
    let stats = torch::memory_stats();
    stats.active_bytes + stats.pooled_bytes
}

/// The message that `work` panics with.
#[track_caller]
pub(crate) fn panic_of<R>(work: impl FnOnce() -> R) -> String {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(_) => panic!("expected a panic"),
        Err(payload) => payload
            .downcast_ref::<String>()
            .cloned()
            .or(payload.downcast_ref::<&str>().map(|&text| text.to_owned()))
            .unwrap(),
    }
}

#[track_caller]
pub(crate) fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

/// Each value is within `tolerance` of its own size or, up to 1, of the largest. Even a small one must be
/// within a tenth of itself, unless it is no more than the rounding of the largest could leave.
#[track_caller]
pub(crate) fn assert_close(what: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    let sizes = expected.iter().map(|it| it.abs()).filter(|it| it.is_normal());
    let largest = sizes.reduce(f64::max).unwrap_or(1.0);
    assert_each(what, actual, expected, |size| {
        let small =
            if size == 0.0 { f64::INFINITY } else { 0.1 * size + 0.01 * tolerance * largest };
        small.min(tolerance * size.max(largest.min(1.0)))
    });
}

/// For sums whose terms are near 1 and may cancel: each is within `error`, absolute or relative.
#[track_caller]
pub(crate) fn assert_within(what: &str, actual: &[f64], expected: &[f64], error: f64) {
    assert_each(what, actual, expected, |size| error * size.max(1.0));
}

/// NaN and infinities must match exactly.
#[track_caller]
fn assert_each(what: &str, actual: &[f64], expected: &[f64], allowed: impl Fn(f64) -> f64) {
    assert_eq!(actual.len(), expected.len(), "{what}: the lengths differ");
    for (at, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let close = expected.is_finite() && (actual - expected).abs() <= allowed(expected.abs());
        assert!(
            close || actual == expected || (actual.is_nan() && expected.is_nan()),
            "{what}: element {at} is {actual}, not {expected}"
        );
    }
}

/// Whether the default device has matrix units. If not, it says so past the test harness's capture.
pub(crate) fn has_matrix_units(test: &str) -> bool {
    let device = Device::current().unwrap();
    let has = device.fast_paths().contains(&FastPath::MatrixUnits);
    if !has {
        let note = format!("NOT TESTED: {test} on matrix units, which {} lacks\n", device.name());
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
    }
    has
}

/// A property test draws the same cases on every run.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

/// A seeded xorshift generator.
#[derive(Clone)]
pub(crate) struct Rng(u64);

impl Rng {
    pub(crate) fn new(seed: u64) -> Self {
        Self(seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1)
    }

    pub(crate) fn below(&mut self, count: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 16) as usize % count
    }

    pub(crate) fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// From -1 to 1, and exact in half precision.
    pub(crate) fn unit(&mut self) -> f64 {
        self.below(2048) as f64 / 1024.0 - 1.0
    }
}
