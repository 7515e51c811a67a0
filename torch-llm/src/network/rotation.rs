//! How queries and keys turn with their positions.

use torch::prelude::*;
use torch::{Rotary, RotaryPairs};

use crate::requests::Id;
use crate::source;

/// Whatever comes in twos here is for contexts of up to `original` tokens, and then for longer ones.
pub(super) struct Rotation {
    original: usize,
    /// Those of the pairs that turn.
    frequencies: [Vec<f64>; 2],
    magnitude: f64,
    /// What a GGUF file divides the frequencies by.
    pub(super) divisors: [Option<Id>; 2],
    loaded: Option<Loaded>,
}

/// A value for each pair of a head. The pairs that do not turn have a frequency of 0 and a magnitude of 1.
struct Loaded {
    frequencies: [Tensor; 2],
    magnitudes: Option<Tensor>,
}

impl Rotation {
    /// For heads whose first `turned` elements turn.
    pub(super) fn new(rotary: &source::Rotary, turned: usize) -> Result<Self, String> {
        let [short, long] =
            rotary.scalings.each_ref().map(|it| it.frequencies(rotary.base, turned));
        Ok(Self {
            original: rotary.original,
            frequencies: [short?, long?],
            magnitude: rotary.magnitude,
            divisors: [None; 2],
            loaded: None,
        })
    }

    /// Uploads it for heads of this many `pairs`, given the tensors of its divisors.
    #[scoped(try)]
    pub(super) fn finish(
        &mut self,
        pairs: usize,
        divisors: [Option<Tensor>; 2],
    ) -> torch::Result<()> {
        let turning = self.frequencies[0].len();
        let frequencies = [0, 1].map(|at| {
            let plain = torch::tensor(&self.frequencies[at], [turning]);
            divisors[at].as_ref().map_or(plain, |it| plain / it).pad(&[0, pairs - turning], 0.0)
        });
        let magnitudes = (self.magnitude != 1.0)
            .then(|| torch::arange(pairs).lt(turning).where_cond(self.magnitude, 1.0));
        self.loaded =
            Some(Loaded { frequencies: escape!(frequencies), magnitudes: escape!(magnitudes) });
        Ok(())
    }

    /// The angles of these tokens, which the layers share, in sequences of up to `context` tokens.
    pub(super) fn table<'s>(&self, positions: Temp<'s>, context: usize) -> Rotary<'s> {
        let Loaded { frequencies, magnitudes } = self.loaded.as_ref().expect("it is loaded");
        let frequencies = &frequencies[usize::from(context > self.original)];
        let table = Rotary::table(positions, frequencies, RotaryPairs::Interleaved);
        magnitudes.iter().fold(table, Rotary::magnitude).position_dim(0)
    }
}
