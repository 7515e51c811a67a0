//! Random streams of the user's own.

use std::fmt;

use crate::device::{Choice, Stream};
use crate::error::{Error, Result};
use crate::replay::Sink;
use crate::scope::with_stack;

/// A saved state is these letters, a version as a `u32` and the stream's state as a `u64`, both little-endian.
const MAGIC: [u8; 4] = *b"TSRG";
/// Version 1 takes a SplitMix64 key for each op, and runs Threefry-2x32 on it.
const VERSION: u32 = 1;

/// A stream of random numbers of your own, which draws from the device's or from another generator never disturb. Clones are
/// the same generator. It belongs to no device.
///
/// ```
/// let simulation = torch::Generator::new(7);
/// let saved = simulation.get_state();
/// let wind = simulation.with(|| torch::rand([3]));
///
/// simulation.set_state(&saved)?;
/// let _sparks = torch::rand([1000]); // cosmetic, and so from the device's stream
/// assert_eq!(simulation.with(|| torch::rand([3])).to_vec::<f32>(), wind.to_vec::<f32>());
/// # Ok::<(), torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Generator(Stream);

impl Generator {
    /// It gives the numbers that a device gives after [`manual_seed`](crate::manual_seed) with this seed.
    pub fn new(seed: u64) -> Self {
        let generator = Self(Stream::new(seed));
        // A capture's function that makes a generator has it start anew in each replay.
        generator.manual_seed(seed);
        generator
    }

    /// Runs `f`, in which every random op on this thread draws from this generator: `rand`, `dropout`, `multinomial`,
    /// distributions, new layers' weights and the rest. It may stand inside a scope or around one, and the innermost counts.
    ///
    /// An op moves the stream on when it is called, whatever its size, and even if its work is later dropped. A
    /// [`dry_run`](crate::dry_run) never does, and a [`capture`](crate::capture) does in each replay.
    pub fn with<R>(&self, f: impl FnOnce() -> R) -> R {
        let _choice = Choice::of(Some(self.0.clone()));
        f()
    }

    /// Starts the stream again from a seed. Inside a capture, each replay does so.
    pub fn manual_seed(&self, seed: u64) {
        match with_stack(|stack| stack.sink.clone()) {
            Sink::Capture(runs) => runs.borrow_mut().draws.set_state(self.0.clone(), seed),
            Sink::DryRun(_) => {}
            _ => self.0.set_state(seed),
        }
    }

    /// Where the stream is now, as bytes for a saved game. Every later release takes them, on any platform. This does not wait
    /// for the GPU.
    pub fn get_state(&self) -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes(), &self.0.state().to_le_bytes()].concat()
    }

    /// Goes on from what [`get_state`](Self::get_state) gave.
    ///
    /// # Errors
    /// [`Error::GeneratorState`] for other bytes, or those of a later version. The generator is then as it was.
    pub fn set_state(&self, saved: &[u8]) -> Result<()> {
        self.manual_seed(parse(saved).map_err(|reason| Error::GeneratorState { reason })?);
        Ok(())
    }
}

fn parse(saved: &[u8]) -> Result<u64, String> {
    let rest = saved.strip_prefix(&MAGIC).ok_or("the bytes are not from `get_state`")?;
    let wrong_length = || format!("it has {} bytes, and not 16", saved.len());
    let (version, state) = rest.split_first_chunk().ok_or_else(wrong_length)?;
    match u32::from_le_bytes(*version) {
        VERSION => state.try_into().map(u64::from_le_bytes).map_err(|_| wrong_length()),
        other => Err(format!("it has version {other}, and this release reads version {VERSION}")),
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("state", &self.0.state()).finish()
    }
}
