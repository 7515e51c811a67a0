//! Plans a function at each of its sizes, to find every kernel that it can need.
//!
//! No size can be left out. A tile is chosen by an estimate that jumps at every wave of workgroups, a size may happen to
//! equal another, and the function itself may branch: so a kernel can belong to one size alone.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::compilers::{Compilers, Task};
use super::sizes::{Order, Sizes};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::execute::PlanningState;
use crate::scope::find_kernels;
use crate::tensor::Tensor;
use crate::threads::on_threads;
use crate::util::Instant;

/// Past this, a warm-up would take hours, so its sizes are taken for a mistake.
const MOST_SIZES: u64 = 1 << 26;

/// What the function of a [`warm_up`](crate::warm_up) may return: nothing, a `Tensor`, or a `Result` of any value. An
/// error ends the warm-up, since the scopes after it have not been planned.
pub trait Rehearsed {
    #[doc(hidden)]
    fn failure(self) -> Option<String>;
}

impl Rehearsed for () {
    fn failure(self) -> Option<String> {
        None
    }
}

impl Rehearsed for Tensor {
    fn failure(self) -> Option<String> {
        None
    }
}

impl<T, E: Display> Rehearsed for Result<T, E> {
    fn failure(self) -> Option<String> {
        self.err().map(|error| error.to_string())
    }
}

pub(super) struct Rehearsals<'a> {
    device: Device,
    /// Calls the function with the size at a position.
    call: Box<dyn Fn(u64) -> Result<()> + Send + Sync + 'a>,
    order: Order,
    threads: usize,
    /// The turns of `order` that have been planned, all in this state of the device.
    done: u64,
    state: PlanningState,
}

impl<'a> Rehearsals<'a> {
    pub(super) fn new<S: Sizes + 'a, R: Rehearsed>(
        sizes: S,
        threads: usize,
        f: impl Fn(S::Size) -> R + Send + Sync + 'a,
    ) -> Result<Self> {
        let (device, total) = (Device::current()?, sizes.total());
        if !(1..=MOST_SIZES).contains(&total) {
            let reason = match total {
                0 => "a range of its sizes is empty".to_owned(),
                _ => format!(
                    "it plans every combination of sizes, and there are over {MOST_SIZES}; round each size up to a \
                     multiple, and give its range that step with `step_by`"
                ),
            };
            return Err(Error::WarmUp { reason });
        }
        let call = Box::new(move |position| {
            let size = sizes.size_at(position);
            let failed =
                |why| Err(Error::WarmUp { reason: format!("at the size {size:?}, {why}") });
            f(size).failure().map_or(Ok(()), failed)
        });
        let state = device.executor().planning_state();
        Ok(Self { device, call, order: Order::new(total), threads, done: 0, state })
    }

    /// How many sizes are done, and how many there are. All are to do again once a compiler has refused a fast path, or
    /// tuning has chosen other variants.
    pub(super) fn counts(&mut self) -> [u64; 2] {
        let state = self.device.executor().planning_state();
        if state != self.state {
            (self.done, self.state) = (0, state);
        }
        [self.done, self.order.total]
    }

    /// Plans one size, and more until `budget` is spent.
    pub(super) fn advance(&mut self, budget: Duration, compilers: &Compilers) -> Result<()> {
        let (start, [done, total]) = (Instant::now(), self.counts());
        let (next, failure) = (AtomicU64::new(done), OnceLock::new());
        on_threads((total - done).min(self.threads as u64) as usize, || {
            let take = |turn| (turn < total && failure.get().is_none()).then_some(turn + 1);
            while let Ok(turn) = next.fetch_update(Relaxed, Relaxed, take) {
                if let Err(error) = self.plan(turn, compilers) {
                    let _ = failure.set(error);
                }
                if start.elapsed() >= budget {
                    break;
                }
            }
        });
        self.done = next.into_inner();
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn plan(&self, turn: u64, compilers: &Compilers) -> Result<()> {
        let call = || (self.call)(self.order.position(turn));
        for run in self.device.with(|| find_kernels(call))?.into_iter().map(Arc::new) {
            for kernel in run.lacking.iter().cloned() {
                compilers.add(Task { device: run.device.clone(), kernel, run: Some(run.clone()) });
            }
        }
        Ok(())
    }
}
