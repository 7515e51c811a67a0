//! A short causal convolution of each channel, with a gate before it and one after.

use torch::prelude::*;

use super::Pass;
use crate::requests::{Id, Projection};

pub(super) struct ShortConvolution {
    /// The first gate, the second, and the signal.
    pub(super) in_proj: Projection,
    /// The weights of each channel, of which the last is for the token itself.
    pub(super) taps: Id,
    pub(super) out_proj: Projection,
}

impl ShortConvolution {
    pub(super) fn forward<'s>(&self, pass: Pass<'_, 's>, layer: usize, x: Temp<'s>) -> Temp<'s> {
        profile_span!("convolution");
        let width = pass.network.width;
        let all = pass.project(pass.input(x), &self.in_proj);
        let [before, after, signal] = [0, 1, 2].map(|at| all.narrow(1, at * width, width));
        let gated = (before * signal).to_dtype(pass.arithmetic.in_f32.heads());
        let [kept, rows] = pass.memory.keep(layer, gated);

        let taps = x.scope().lift(pass.network.floats(self.taps)).reshape([width as i64, -1]);
        let term = |back: usize| {
            let earlier = (rows.ge(0) & pass.positions.ge(back)).where_cond(rows - back, -1);
            let weights = taps.select(1, taps.size(1) - 1 - back);
            kept.index_select_or_zero(0, earlier).to_dtype(DType::F32) * weights
        };
        let convolved = (1..taps.size(1)).fold(term(0), |sum, back| sum + term(back));
        pass.project(pass.input(after * convolved), &self.out_proj)
    }
}
