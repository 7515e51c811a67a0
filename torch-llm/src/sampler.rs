//! From scores to tokens, on the GPU. Each seat has its own settings, which are data, so they compile nothing.

use torch::prelude::*;

/// The most tokens that a draw chooses among, and so the limit of `top_k` and of the number of choices.
pub(crate) const CANDIDATES: usize = 64;

/// How one seat draws its next token.
#[derive(Clone, Debug)]
pub(crate) struct Draw {
    pub(crate) temperature: f32,
    pub(crate) top_k: usize,
    pub(crate) top_p: f32,
    pub(crate) min_p: f32,
    pub(crate) penalty: f32,
    /// How many of the latest tokens the penalty is for.
    pub(crate) window: usize,
    /// From 0 up to 1.
    pub(crate) uniform: f32,
    /// Unless this is empty, the only tokens that it may draw.
    pub(crate) allowed: Vec<u32>,
}

impl Draw {
    pub(crate) const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 1,
        top_p: 1.0,
        min_p: 0.0,
        penalty: 1.0,
        window: 0,
        uniform: 0.0,
        allowed: Vec::new(),
    };
    const SETTINGS: usize = 7;
    pub(crate) const WIDTH: usize = Self::SETTINGS + CANDIDATES;

    pub(crate) fn is_greedy(&self) -> bool {
        (self.temperature == 0.0 || self.top_k == 1)
            && self.penalty == 1.0
            && self.allowed.is_empty()
    }

    /// Its row of what [`sample`] takes. An `f32` holds any token's number exactly.
    pub(crate) fn row(&self) -> impl Iterator<Item = f32> {
        let Self { temperature, top_p, min_p, penalty, uniform, .. } = *self;
        let top_k = if temperature == 0.0 { 1 } else { self.top_k };
        let settings: [_; Self::SETTINGS] = [
            temperature.max(1e-6),
            top_k as f32,
            top_p,
            min_p,
            penalty,
            self.window as f32,
            uniform,
        ];
        settings
            .into_iter()
            .chain(self.allowed.iter().map(|&id| id as f32))
            .chain(std::iter::repeat(-1.0))
            .take(Self::WIDTH)
    }
}

/// A token for each seat. `history` has the tokens up to each seat's position. The steps are in transformers' order.
#[profiled]
pub(crate) fn sample<'s>(
    logits: Temp<'s>,
    history: Temp<'s>,
    positions: Temp<'s>,
    draws: Temp<'s>,
) -> Temp<'s> {
    expect_shape!(logits, [let seats, let vocabulary]);
    expect_shape!(history, [seats, let context]);
    expect_shape!(draws, [seats, Draw::WIDTH]);
    let [temperature, top_k, top_p, min_p, penalty, window, uniform] =
        std::array::from_fn(|at| draws.narrow(1, at, 1));
    let scope = logits.scope();

    // An index of -1 writes nothing. A token that is there twice writes the same score twice.
    let age = positions.unsqueeze(1) - scope.arange(context);
    let recent = (age.ge(0) & age.lt(window)).where_cond(history, -1);
    let scores = logits.gather(1, recent);
    let logits =
        logits.scatter(1, recent, scores.gt(0).where_cond(scores / penalty, scores * penalty));

    let count = CANDIDATES.min(vocabulary);
    let allowed = draws.narrow(1, Draw::SETTINGS, count).to_dtype(DType::I32);
    // A setting is spread over the candidates before it is used, so that it takes no kernel of its own.
    let spread = |one: Temp<'s>| one.expand([seats, count]);
    let ids = spread(draws.narrow(1, Draw::SETTINGS, 1))
        .ge(0)
        .where_cond(allowed, logits.topk(count, 1, true).1);
    let (scores, order) =
        ids.ge(0).where_cond(logits.gather(1, ids), f32::NEG_INFINITY).sort(1, true);

    // Each is relative to the likeliest, whose weight is 1.
    let (ranks, weights) =
        (spread(scope.arange(count)), ((scores - scores.narrow(1, 0, 1)) / temperature).exp());
    let weights = ranks.lt(top_k).where_cond(weights, 0);
    let sums = weights.cumsum(1);
    let is_kept = (sums - weights).lt(spread(top_p) * sums.narrow(1, -1, 1))
        & weights.ge(min_p)
        & weights.gt(0);
    // Those that are kept come first.
    let last = (is_kept.sum_dim(1, true) - 1).clamp_min(0);
    let drawn =
        sums.le(spread(uniform) * sums.gather(1, spread(last))).sum_dim(1, true).minimum(last);
    ids.gather(1, order.gather(1, drawn)).squeeze(1)
}
