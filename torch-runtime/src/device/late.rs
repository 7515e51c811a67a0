//! How a program hears of the kernels that were compiled in the middle of its work, or forbids that.

use super::Device;
use crate::execute::{LateCompile, LateCompilePolicy};
use crate::util::lock;

impl Device {
    /// The latest 256 kernels that scopes, replays and jobs have had to wait for, the oldest first. Each was a hitch, if
    /// it came during play. [`Counters::late_compiles`](crate::Counters) counts them all.
    ///
    /// Nothing that a warm-up, a [`capture`](crate::capture), [`tune`](Self::tune) or
    /// [`Kernel::new`](crate::Kernel::new) compiles is late.
    pub fn late_compiles(&self) -> Vec<LateCompile> {
        lock(&self.executor().late_compiles().latest).iter().cloned().collect()
    }

    /// Empties [`late_compiles`](Self::late_compiles), as at the end of a loading screen.
    pub fn clear_late_compiles(&self) {
        lock(&self.executor().late_compiles().latest).clear();
    }

    /// Sets what becomes of work on any thread that needs a kernel which is not compiled yet.
    ///
    /// ```
    /// use torch::prelude::*;
    /// use torch::{Error, LateCompilePolicy};
    ///
    /// let (device, x) = (torch::Device::current()?, torch::ones([4]));
    /// device.set_late_compile_policy(LateCompilePolicy::Forbid);
    /// let work = || try_scope!(<x> { escape!(x.exp()) });
    /// assert!(matches!(work(), Err(Error::LateCompile { .. })));
    /// torch::dry_run(work).compile()?;
    /// work()?;
    /// # Ok::<(), torch::Error>(())
    /// ```
    pub fn set_late_compile_policy(&self, policy: LateCompilePolicy) {
        *lock(&self.executor().late_compiles().policy) = policy;
    }
}
