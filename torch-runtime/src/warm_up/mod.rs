//! Compiles kernels on a loading screen: those of every size in a range, or those that an earlier process saved.

mod compilers;
mod format;
mod rehearse;
mod saved;
mod sizes;

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use self::compilers::Compilers;
use self::rehearse::Rehearsals;
pub use self::rehearse::Rehearsed;
pub use self::saved::KernelFile;
pub use self::sizes::Sizes;
use crate::error::{Error, Result};
use crate::gpu::IN_BROWSER;
use crate::threads::cores;
use crate::util::lock;

/// Prepares to compile every kernel that `f` needs at any of the `sizes`, on the default device. Once the result has
/// finished, no call of `f` at one of those sizes compiles anything.
///
/// `f` is called in a [`dry_run`](crate::dry_run) for each size, or for each combination of several, and
/// again where the work can go another way. It should make its
/// inputs with [`zeros`](crate::zeros), which takes no memory there, and otherwise do just what the game will.
/// [Tune](crate::Device::tune) first, since that chooses other kernels.
///
/// ```
/// use torch::prelude::*;
///
/// #[scoped]
/// fn policy(seen: &Tensor, weight: &Tensor) -> Tensor {
///     escape!(seen.matmul(weight).softmax(1))
/// }
///
/// let weight = torch::randn([16, 4]);
/// torch::warm_up(1..=50, |agents| policy(&torch::zeros([agents, 16]), &weight)).finish()?;
///
/// let late = torch::counters().late_compiles;
/// policy(&torch::tensor(&[0.5; 2 * 16], [2, 16]), &weight);
/// assert_eq!(torch::counters().late_compiles, late);
/// # Ok::<(), torch::Error>(())
/// ```
pub fn warm_up<'a, S: Sizes + 'a, R: Rehearsed>(
    sizes: S,
    f: impl FnMut(S::Size) -> R + Send + 'a,
) -> WarmUp<'a> {
    let f = Mutex::new(f);
    WarmUp::planning(Rehearsals::new(sizes, 1, move |size| lock(&f)(size)))
}

/// Like [`warm_up`], and plans sizes on all cores at once. It is for a function that writes no tensor which its calls
/// share. A mode of the calling thread, such as [`no_grad`](crate::autograd::no_grad), has to be set inside `f`.
pub fn warm_up_in_parallel<'a, S: Sizes + 'a, R: Rehearsed>(
    sizes: S,
    f: impl Fn(S::Size) -> R + Send + Sync + 'a,
) -> WarmUp<'a> {
    WarmUp::planning(Rehearsals::new(sizes, cores(), f))
}

/// Kernels that are being found and compiled, from [`warm_up`] or [`Device::load_kernels`](crate::Device::load_kernels).
/// Call [`advance`](Self::advance) once a frame, or [`finish`](Self::finish).
///
/// Dropping it cancels the rest, and waits for the kernels that are being compiled. The device keeps all that are done.
#[must_use = "a warm-up is cancelled when it is dropped"]
#[derive(Default)]
pub struct WarmUp<'a> {
    rehearsals: Option<Rehearsals<'a>>,
    compilers: Compilers,
    file: Option<KernelFile>,
    failure: Option<Error>,
    /// The most that has been reported.
    fraction: f32,
}

/// How far a [`WarmUp`] has come.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct WarmUpProgress {
    /// The sizes that have been planned.
    pub sizes_done: u64,
    /// All of the sizes. A file has none.
    pub sizes: u64,
    /// The kernels that have been compiled.
    pub kernels_done: usize,
    /// The kernels that have been found to need that. There may be more until all sizes are done.
    pub kernels: usize,
    /// For a progress bar: from 0 to 1, and never less than before.
    pub fraction: f32,
}

impl WarmUpProgress {
    /// Whether all is done.
    pub fn is_finished(&self) -> bool {
        (self.sizes_done, self.kernels_done) == (self.sizes, self.kernels)
    }
}

impl<'a> WarmUp<'a> {
    fn planning(rehearsals: Result<Rehearsals<'a>>) -> Self {
        match rehearsals {
            Ok(rehearsals) => Self { rehearsals: Some(rehearsals), ..Self::default() },
            Err(error) => Self { failure: Some(error), ..Self::default() },
        }
    }

    /// Plans sizes for about `budget` of this thread's time, and at least one. It never waits for a compiler: those
    /// work in the background, between calls too. After an error, every call gives that error.
    pub fn advance(&mut self, budget: Duration) -> Result<WarmUpProgress> {
        if let (None, Some(rehearsals)) = (&self.failure, &mut self.rehearsals) {
            self.failure = rehearsals.advance(budget, &self.compilers).err();
        }
        self.compilers.start();
        self.progress()
    }

    /// Blocks until all is done. A browser cannot, so use [`advance`](Self::advance) there.
    pub fn finish(&mut self) -> Result<WarmUpProgress> {
        /// How long a kernel that has been found may wait for its compiler to start.
        const SLICE: Duration = Duration::from_millis(20);
        if IN_BROWSER {
            return Err(Error::WouldBlock { instead: "call `advance` once a frame" });
        }
        loop {
            let progress = self.advance(SLICE)?;
            if progress.is_finished() {
                return Ok(progress);
            } else if progress.sizes_done == progress.sizes {
                self.compilers.finish();
            }
        }
    }

    /// What became of the file, if it is from [`Device::load_kernels`](crate::Device::load_kernels).
    pub fn file(&self) -> Option<&KernelFile> {
        self.file.as_ref()
    }

    fn progress(&mut self) -> Result<WarmUpProgress> {
        self.failure.clone().map_or(Ok(()), Err)?;
        // In this order, since a kernel that is refused leaves every size to be done again.
        let [kernels_done, kernels] = self.compilers.counts()?;
        let [sizes_done, sizes] = self.rehearsals.as_mut().map_or([0, 0], Rehearsals::counts);
        let share = |done: u64, all: u64| if all == 0 { 1.0 } else { done as f64 / all as f64 };
        let (planned, compiled) =
            (share(sizes_done, sizes), share(kernels_done as u64, kernels as u64));
        let fraction = if sizes == 0 { compiled } else { planned * (1.0 + compiled) / 2.0 };
        self.fraction = self.fraction.max(fraction as f32);
        Ok(WarmUpProgress { sizes_done, sizes, kernels_done, kernels, fraction: self.fraction })
    }
}

impl fmt::Debug for WarmUp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("WarmUp");
        fields.field("fraction", &self.fraction).field("file", &self.file).finish_non_exhaustive()
    }
}
