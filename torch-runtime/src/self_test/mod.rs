//! Checks a driver's results against the CPU's, and turns off the fast paths that it gets wrong.

mod families;
pub(crate) mod matrix_units;
mod report;

use self::families::{FAMILIES, Family};
pub use self::report::{Check, CheckOutcome, SelfTest};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::gpu::IN_BROWSER;
use crate::tensor::Escape;
use crate::tensor::guard::Guard;
use torch_plan::FastPaths;

impl Device {
    /// Runs each family of kernel, and compares its results with values that the CPU works out.
    ///
    /// Drivers and shader compilers have bugs, so a game can call this on a player's machine, on its
    /// first start and after a driver's update. A fast path that gives wrong values or does not
    /// compile is turned off for this device, in favour of its portable twin.
    /// [`DeviceOptions::without`](crate::DeviceOptions::without) does the same at a later start.
    ///
    /// It blocks, and compiles about 50 kernels. It takes up to 64 MB of memory apart from this
    /// device's pool, and leaves its plans, profilers and random numbers alone.
    ///
    /// ```no_run
    /// let report = torch::Device::current()?.self_test()?;
    /// if !report.passed() {
    ///     eprintln!("This GPU's driver gives wrong results:\n{report}");
    /// }
    /// # Ok::<(), torch::Error>(())
    /// ```
    pub fn self_test(&self) -> Result<SelfTest> {
        if IN_BROWSER {
            return Err(Error::WouldBlock { instead: "await `self_test_async`" });
        }
        pollster::block_on(self.self_test_async())
    }

    /// Like [`self_test`](Self::self_test), as a future. A browser has only this form.
    pub fn self_test_async(&self) -> impl Future<Output = Result<SelfTest>> + Send + 'static {
        let device = self.clone();
        async move {
            let mut checks = Vec::new();
            for family in FAMILIES {
                checks.push(Check { name: family.name, outcome: check(&device, family).await? });
            }
            Ok(SelfTest { checks })
        }
    }
}

async fn check(device: &Device, family: &Family) -> Result<CheckOutcome> {
    let in_use = device.executor().target().fast_paths;
    let (fault, refused) = attempt(device, family, FastPaths::NONE).await?;
    let (fault, faulty) = match fault {
        None if refused == FastPaths::NONE => return Ok(CheckOutcome::Passed),
        None => ("the driver refused a kernel".to_owned(), refused),
        Some(fault) if attempt(device, family, in_use).await?.0.is_some() => {
            return Ok(CheckOutcome::Failed { fault });
        }
        // It passes with no fast path. Each goes back on if it can, those that matter most first.
        Some(fault) => {
            let mut faulty = in_use;
            for path in in_use.iter().rev() {
                let others = FastPaths::of(faulty.iter().map(|other| (other, other != path)));
                if attempt(device, family, others).await? == (None, FastPaths::NONE) {
                    faulty = others;
                }
            }
            (fault, faulty)
        }
    };
    // With nothing to blame, the fault did not repeat.
    if faulty == FastPaths::NONE {
        return Ok(CheckOutcome::Failed { fault });
    }
    device.executor().turn_off(faulty, &format!("{}: {fault}", family.name));
    Ok(CheckOutcome::Mended { fault, turned_off: faulty.iter().collect() })
}

/// Runs a family `without` some paths. Gives what was wrong, and the paths that the driver refused.
async fn attempt(
    device: &Device,
    family: &Family,
    without: FastPaths,
) -> Result<(Option<String>, FastPaths)> {
    let sibling = device.sibling(without);
    let before = sibling.executor().target().fast_paths;
    let (expected, read) = {
        let _on_the_queue = sibling.executor().gpu.set_recording(false);
        let guard = Guard::for_op(sibling.clone());
        let (result, expected) = (family.record)(guard.scope())?;
        let result = guard.finish(result.to_dtype(torch_shaders::DType::F32).escape());
        (expected, result.map(|result| result.read::<f32>()))
    };
    let values = match read {
        Ok(read) => read.await,
        Err(error) => Err(error),
    };
    let fault = match values {
        Ok(values) => expected.fault_in(&values),
        // If the device still works, a kernel did not compile.
        Err(Error::Device { reason }) => device.check().map(|()| Some(reason))?,
        Err(error) => return Err(error),
    };
    let after = sibling.executor().target().fast_paths;
    Ok((fault, FastPaths::of(before.iter().map(|path| (path, !after.has(path))))))
}
