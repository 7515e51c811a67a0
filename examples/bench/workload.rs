//! What a workload is, and how it is checked and timed.

use std::time::{Duration, Instant};

use torch::FastPath::{LargeTiles, MatrixUnits, NativeHalves, Subgroups};
use torch::{Capture, DType, Device, DeviceOptions, DryRun, Param, Tensor};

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
    /// Whether a call reads a value back.
    reads: bool,
    /// The arena that `--fit` asks for.
    pub(crate) arena_mib: Option<u64>,
    /// Makes the inputs, on the default device.
    prepare: fn(Size) -> Prepared,
}

/// Gives a workload's sizes from the stated ones.
#[derive(Clone, Copy)]
pub(crate) struct Size(fn(usize) -> usize);

impl Size {
    pub(crate) const STATED: Self = Self(|size| size);
    /// What a software adapter can run.
    pub(crate) const SMALL: Self = Self(|size| size.div_ceil(32).max(8));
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
    pub(crate) call: Box<dyn FnMut() -> Tensor>,
    /// What is checked in place of the call's result: the change that it makes to this.
    learnt: Option<Param>,
    /// The least that a call must do of what bounds it, in its unit times microseconds.
    work: f64,
    pub(crate) unit: &'static str,
}

/// What a workload showed before it was tuned.
pub(crate) struct First {
    pub(crate) result_at: Instant,
    pub(crate) error: f64,
    /// That of a warm call, if it was tuned afterwards.
    pub(crate) untuned_micros: Option<f64>,
}

/// The microseconds of a warm call, over several batches.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) median: f64,
    pub(crate) range: [f64; 2],
}

impl Workload {
    pub(crate) const fn new(
        name: &'static str,
        calls_per_batch: usize,
        prepare: fn(Size) -> Prepared,
    ) -> Self {
        Self { name, calls_per_batch, tolerance: 1e-3, reads: false, arena_mib: None, prepare }
    }

    /// Allows for the rounding of `F16`.
    pub(crate) const fn half(self) -> Self {
        Self { tolerance: 1e-2, ..self }
    }

    /// Allows for Adam's first step, which goes by a gradient's sign however near zero that is.
    pub(crate) const fn adam(self) -> Self {
        Self { tolerance: 1e-1, ..self }
    }

    pub(crate) const fn exact(self) -> Self {
        Self { tolerance: 0.0, ..self }
    }

    pub(crate) const fn reading(self) -> Self {
        Self { reads: true, ..self }
    }

    pub(crate) const fn fitting(self, arena_mib: u64) -> Self {
        Self { arena_mib: Some(arena_mib), ..self }
    }

    /// It always has the same inputs.
    pub(crate) fn prepared(&self, size: Size) -> Prepared {
        torch::manual_seed(0);
        (self.prepare)(size)
    }

    /// Prepares it, and checks the first result against unfused portable kernels, which the tests hold to
    /// PyTorch. With `tune`, it checks the tuned kernels too.
    pub(crate) fn checked(&self, size: Size, tune: bool) -> Result<(Prepared, First)> {
        let prepare = || self.prepared(size);
        let mut prepared = prepare();
        let result = prepared.outcome()?;
        let result_at = Instant::now();

        // Unfused work has values that are too large for WebGPU's default limits.
        let plain = DeviceOptions::default().portable(false).fusion(false);
        let plain = [MatrixUnits, Subgroups, NativeHalves, LargeTiles]
            .into_iter()
            .fold(plain, DeviceOptions::without);
        let expected = Device::with_options(plain)?.with(|| prepare().outcome())?;
        let error = self.compare(&result, &expected)?;
        let mut first = First { result_at, error, untuned_micros: None };
        if tune {
            first.untuned_micros = Some(self.time(&mut prepared.call)?.median);
            Device::current()?.tune(&mut prepared.call)?;
            prepared = prepare();
            self.compare(&prepared.outcome()?, &expected)?;
        }
        Ok((prepared, first))
    }

    /// One call at the stated sizes, planned and not run. `None` if it reads.
    pub(crate) fn plan(&self) -> Option<DryRun> {
        (!self.reads).then(|| torch::dry_run((self.prepare)(Size::STATED).call).split().1)
    }

    /// The relative error, if that is allowed.
    pub(crate) fn compare(&self, actual: &[f32], expected: &[f32]) -> Result<f64> {
        let norm = |values: &mut dyn Iterator<Item = f32>| {
            values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
        };
        let distance = norm(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
        match distance / norm(&mut expected.iter().copied()) {
            error if error <= self.tolerance => Ok(error),
            error => {
                Err(format!("{} is wrong: its relative error is {error:.1e}", self.name).into())
            }
        }
    }

    pub(crate) fn time<R>(&self, call: &mut impl FnMut() -> R) -> Result<Timing> {
        let warming = Instant::now();
        while warming.elapsed() < WARM_UP {
            batch(call, self.calls_per_batch);
        }
        let made = || (torch::memory_stats().device_allocs, torch::counters().pipelines_compiled);
        let before = made();
        let mut times: Vec<_> = (0..BATCHES).map(|_| batch(call, self.calls_per_batch)).collect();
        let median = median(&mut times);
        match made() == before {
            true => Ok(Timing { median, range: [times[0], times[BATCHES - 1]] }),
            false => Err(format!("{} goes on creating buffers or pipelines", self.name).into()),
        }
    }

    /// `None` if the call reads, or writes what a capture cannot.
    pub(crate) fn capture(&self, prepared: &mut Prepared) -> Option<Capture> {
        (!self.reads).then(|| torch::capture(&[], |_| [(prepared.call)()]).ok())?
    }

    /// The time of a replay.
    pub(crate) fn time_captured(&self, prepared: &mut Prepared) -> Result<Option<Timing>> {
        let Some(mut capture) = self.capture(prepared) else { return Ok(None) };
        self.time(&mut || assert!(capture.replay(&[]).is_ok())).map(Some)
    }
}

impl Prepared {
    fn new(work: f64, unit: &'static str, call: impl FnMut() -> Tensor + 'static) -> Self {
        Self { call: Box::new(call), learnt: None, work, unit }
    }

    pub(crate) fn flops(work: usize, call: impl FnMut() -> Tensor + 'static) -> Self {
        Self::new(work as f64 / 1e6, "TFLOP/s", call)
    }

    pub(crate) fn bytes(work: usize, call: impl FnMut() -> Tensor + 'static) -> Self {
        Self::new(work as f64 / 1e6, "TB/s", call)
    }

    /// For work that no one thing bounds.
    pub(crate) fn elements(work: usize, call: impl FnMut() -> Tensor + 'static) -> Self {
        Self::new(work as f64, "per us", call)
    }

    /// One step moves a weight by less than any tolerance, so it is the movement that must be right.
    pub(crate) fn checking_the_change_of(self, weight: Param) -> Self {
        Self { learnt: Some(weight), ..self }
    }

    /// Calls it, and gives the values to check.
    pub(crate) fn outcome(&mut self) -> torch::Result<Vec<f32>> {
        let read = |tensor: Tensor| tensor.to_dtype(DType::F32).try_to_vec::<f32>();
        let Some(weight) = &self.learnt else { return read((self.call)()) };
        let before = read(weight.tensor())?;
        (self.call)();
        Ok(read(weight.tensor())?
            .iter()
            .zip(before)
            .map(|(after, before)| after - before)
            .collect())
    }

    /// The dispatches of a warm call, and the memory that it needs beyond what it keeps between calls.
    pub(crate) fn costs(&mut self) -> (u64, u64) {
        torch::synchronize();
        torch::reset_peak_memory_stats();
        let (held, dispatched) = (torch::memory_stats().active_bytes, torch::counters().dispatches);
        (self.call)();
        (torch::counters().dispatches - dispatched, torch::memory_stats().peak_active_bytes - held)
    }

    /// The throughput, in its unit.
    pub(crate) fn rate(&self, micros: f64) -> f64 {
        self.work / micros
    }
}

/// The microseconds of one of `calls` calls, which end in a sync.
pub(crate) fn batch<R>(call: &mut impl FnMut() -> R, calls: usize) -> f64 {
    let start = Instant::now();
    (0..calls).for_each(|_| drop(call()));
    torch::synchronize();
    start.elapsed().as_secs_f64() * 1e6 / calls as f64
}

/// It leaves the values in order.
pub(crate) fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[cfg(test)]
mod tests {
    use torch::prelude::*;

    use super::{Prepared, Size, Workload};

    /// A small step on large weights. With `WRONG`, the first device to run it loses the gradient.
    fn step<const WRONG: bool>(_: Size) -> Prepared {
        static HAS_RUN: std::sync::Once = std::sync::Once::new();
        let mut scale = 1.0;
        if WRONG {
            HAS_RUN.call_once(|| scale = 0.0);
        }
        let weight = Param::new(torch::ones([8]));
        let (mut sgd, checked) = (optim::Sgd::new(&weight, 1e-4), weight.clone());
        let call = move || {
            scope!(<weight> {
                (weight.sum() * scale).backward();
                sgd.step();
                escape!(weight.detach().sum())
            })
        };
        Prepared::elements(8, call).checking_the_change_of(checked)
    }

    #[test]
    fn a_step_with_no_gradient_fails_its_check() {
        assert!(Workload::new("right", 1, step::<false>).checked(Size::STATED, false).is_ok());
        let wrong = Workload::new("lost", 1, step::<true>).adam().checked(Size::STATED, false);
        assert!(wrong.is_err_and(|error| error.to_string().starts_with("lost is wrong")));
    }
}
