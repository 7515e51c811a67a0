//! What a workload is, and how it is checked and timed.

use std::time::{Duration, Instant};

use torch::{Device, DeviceOptions, Tensor};

use crate::Result;

/// A GPU that has idled while kernels compiled needs this long to raise its clock.
const WARM_UP: Duration = Duration::from_millis(500);
pub(crate) const BATCHES: usize = 15;

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) calls_per_batch: usize,
    /// The relative error allowed.
    tolerance: f64,
    /// Makes the inputs, on the default device.
    prepare: fn(Size) -> Prepared,
}

/// Gives a workload's sizes from the stated ones.
#[derive(Clone, Copy)]
pub(crate) struct Size(fn(usize) -> usize);

impl Size {
    pub(crate) const STATED: Self = Self(|size| size);
    pub(crate) const OFF: [(&str, Self); 4] = [
        ("-10%", Self(|size| (size * 9 / 10).next_multiple_of(8))),
        ("+10%", Self(|size| (size * 11 / 10).next_multiple_of(8))),
        ("-10% odd", Self(|size| (size * 9 / 10) | 1)),
        ("+10% odd", Self(|size| (size * 11 / 10) | 1)),
    ];

    pub(crate) fn of(self, stated: usize) -> usize {
        self.0(stated)
    }
}

/// A workload with its inputs.
pub(crate) struct Prepared {
    /// Gives the tensor to check.
    call: Box<dyn FnMut() -> Tensor>,
    /// The least that a call must do of what bounds it.
    work: usize,
    pub(crate) unit: &'static str,
}

/// What a workload showed before it was tuned.
pub(crate) struct First {
    pub(crate) result_at: Instant,
    pub(crate) error: f64,
    /// The memory that it needed beyond its inputs.
    pub(crate) peak_bytes: u64,
    pub(crate) dispatches: u64,
    /// That of a warm call, if it was tuned afterwards.
    pub(crate) untuned_micros: Option<f64>,
}

impl Workload {
    pub(crate) const fn new(
        name: &'static str,
        calls_per_batch: usize,
        prepare: fn(Size) -> Prepared,
    ) -> Self {
        Self { name, calls_per_batch, tolerance: 1e-3, prepare }
    }

    /// Allows for the rounding of `F16`.
    pub(crate) const fn half(self) -> Self {
        Self { tolerance: 1e-2, ..self }
    }

    /// Prepares it, and checks the first result against unfused portable kernels, which the tests
    /// hold to PyTorch. With `tune`, it checks the tuned kernels too.
    pub(crate) fn checked(&self, size: Size, tune: bool) -> Result<(Prepared, First)> {
        let prepare = || {
            torch::manual_seed(0);
            (self.prepare)(size)
        };
        let mut prepared = prepare();
        torch::reset_peak_memory_stats();
        let (inputs, dispatched) =
            (torch::memory_stats().active_bytes, torch::counters().dispatches);
        let result = (prepared.call)().try_to_vec::<f32>()?;
        let result_at = Instant::now();
        let peak_bytes = torch::memory_stats().peak_active_bytes - inputs;
        let dispatches = torch::counters().dispatches - dispatched;

        // No portable buffer is over 256 MiB.
        let portable = torch::memory_snapshot().tensors().all(|tensor| tensor.bytes <= 256 << 20);
        let plain =
            Device::with_options(DeviceOptions::default().portable(portable).fusion(false))?;
        let expected = plain.with(|| (prepare().call)().try_to_vec::<f32>())?;
        let check = |result: &[f32]| match relative_error(result, &expected) {
            error if error <= self.tolerance => Ok(error),
            error => Err(format!("{} is wrong: its relative error is {error:.1e}", self.name)),
        };
        let mut first = First {
            result_at,
            error: check(&result)?,
            peak_bytes,
            dispatches,
            untuned_micros: None,
        };
        if tune {
            first.untuned_micros = Some(self.time(&mut prepared)?);
            Device::current()?.tune(&mut prepared.call)?;
            prepared = prepare();
            check(&(prepared.call)().try_to_vec::<f32>()?)?;
        }
        Ok((prepared, first))
    }

    /// The microseconds of a warm call.
    pub(crate) fn time(&self, prepared: &mut Prepared) -> Result<f64> {
        let warming = Instant::now();
        while warming.elapsed() < WARM_UP {
            prepared.batch(self.calls_per_batch);
        }
        let made = || (torch::memory_stats().device_allocs, torch::counters().pipelines_compiled);
        let before = made();
        let micros = median((0..BATCHES).map(|_| prepared.batch(self.calls_per_batch)).collect());
        match made() == before {
            true => Ok(micros),
            false => Err(format!("{} goes on creating buffers or pipelines", self.name).into()),
        }
    }
}

impl Prepared {
    pub(crate) fn flops(work: usize, call: impl FnMut() -> Tensor + 'static) -> Self {
        Self { call: Box::new(call), work, unit: "TFLOP/s" }
    }

    pub(crate) fn bytes(work: usize, call: impl FnMut() -> Tensor + 'static) -> Self {
        Self { call: Box::new(call), work, unit: "TB/s" }
    }

    /// The microseconds of one of `calls` calls, which end in a sync.
    pub(crate) fn batch(&mut self, calls: usize) -> f64 {
        let start = Instant::now();
        (0..calls).for_each(|_| drop((self.call)()));
        torch::synchronize();
        start.elapsed().as_secs_f64() * 1e6 / calls as f64
    }

    /// The throughput, in its unit.
    pub(crate) fn rate(&self, micros: f64) -> f64 {
        self.work as f64 / micros / 1e6
    }
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    };
    norm(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied())
}
