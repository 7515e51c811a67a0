//! Measures the weights that may be halves, and rounds those that can be. That is most of the time that such a model
//! takes to load, so it is done on all cores.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use torch::__private::{cores, on_threads};
use torch::f16;

use crate::ElementType;
use crate::file::Raw;
use crate::precision::fits_halves;
use crate::values::Magnitude;

/// The halves of this many weights wait for their upload at once.
const WEIGHTS_AT_ONCE: usize = 64;
/// Less than this is not worth a thread.
const BYTES_A_THREAD: usize = 1 << 20;

pub(crate) struct Measured {
    pub(crate) magnitude: Magnitude,
    /// Its elements, if they are `F32` and fit in halves.
    pub(crate) halves: Option<Vec<f16>>,
}

impl Measured {
    const UNKNOWN: Self = Self { magnitude: Magnitude::UNKNOWN, halves: None };

    fn of(raw: &Raw) -> Self {
        let singles = raw.singles();
        let magnitude = Magnitude::of(&raw.shape, singles.iter().copied().map(f64::from));
        let is_rounded = raw.ty == ElementType::F32 && fits_halves(magnitude);
        Self {
            magnitude,
            halves: is_rounded.then(|| singles.iter().copied().map(f16::from_f32).collect()),
        }
    }
}

/// An item for each of `weights`, of which nothing is known where that is `None`.
pub(crate) fn measure_each(weights: &[Option<&Raw>]) -> impl Iterator<Item = Measured> {
    weights.chunks(WEIGHTS_AT_ONCE).flat_map(|weights| {
        let bytes: usize = weights.iter().flatten().map(|raw| raw.bytes.len()).sum();
        let results: Vec<_> = weights.iter().map(|_| OnceLock::new()).collect();
        let next = AtomicUsize::new(0);
        on_threads((bytes / BYTES_A_THREAD).min(cores()), || {
            let turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            for at in turns.take_while(|&at| at < weights.len()) {
                let _ = results[at].set(weights[at].map_or(Measured::UNKNOWN, Measured::of));
            }
        });
        results.into_iter().map(|result| result.into_inner().expect("each has had its turn"))
    })
}
