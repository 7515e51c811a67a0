//! What the layers remember of each seat's tokens, and the passes through the network that use it.
//!
//! Every cache has `context` rows for each seat, and a row depends only on the tokens up to its own. So a seat can
//! go back to any position, a pass can be repeated, and the rows of a shared prefix can be copied between seats.

use std::ops::Range;
use std::sync::Arc;

use torch::prelude::*;
use torch::{Result, Scope};

use crate::Model;
use crate::arithmetic::{Arithmetic, InF32};
use crate::heads::Heads;
use crate::model::Loaded;
use crate::source::Config;

pub(crate) struct Caches {
    model: Arc<Loaded>,
    seats: usize,
    context: usize,
    in_f32: InF32,
    /// For each layer, `[seats * context, heads, size]` with the heads of keys and then those of values.
    layers: Vec<Param>,
}

/// Some tokens on their way through the network.
pub(crate) struct Forward<'a, 's> {
    caches: &'a Caches,
    tokens: Tokens,
    positions: Temp<'s>,
    /// Each token's row in the caches, or -1 for padding and idle seats.
    rows: Temp<'s>,
}

enum Tokens {
    /// Those at these positions of one seat, and then padding.
    Chunk { seat: usize, positions: Range<usize> },
    /// One for each seat, all at positions under `seen`.
    Step { seen: usize },
}

pub(crate) fn zeros(shape: &[usize], dtype: DType) -> Result<Tensor> {
    try_scope!({ escape!(torch::scalar(0).to_dtype(dtype).expand(shape)) })
}

/// Writes `values` at these rows of a buffer, but for those that are -1.
pub(crate) fn write_rows<'s>(to: &Param, rows: Temp<'s>, values: Temp<'s>) {
    to.assign(rows.scope().lift(to).index_copy_or_skip(0, rows, values));
}

impl Caches {
    /// The elements in a row of a model's widest cache.
    pub(crate) fn widest_row(model: &Model) -> usize {
        2 * model.0.network.config.kv_heads * model.0.network.head
    }

    /// Allocates on the default device.
    pub(crate) fn new(model: &Model, seats: usize, context: usize, in_f32: InF32) -> Result<Self> {
        let network = &model.0.network;
        let shape = [seats * context, 2 * network.config.kv_heads, network.head];
        let cache = |_| zeros(&shape, in_f32.heads()).map(Param::buffer);
        let layers = (0..network.config.layers).map(cache).collect::<Result<_>>()?;
        Ok(Self { model: model.0.clone(), seats, context, in_f32, layers })
    }

    /// Each has `seats * context` rows.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = &Param> {
        self.layers.iter()
    }

    /// The rows of a seat at these positions, and -1 for the rest of `count`.
    pub(crate) fn rows<'s>(
        &self,
        scope: Scope<'s>,
        seat: usize,
        positions: &Range<usize>,
        count: usize,
    ) -> Temp<'s> {
        let at = scope.arange(count);
        at.lt(positions.len()).where_cond(at + (seat * self.context + positions.start), -1)
    }

    /// The tokens at a seat's `positions`, padded to `count`.
    pub(crate) fn chunk<'s>(
        &self,
        scope: Scope<'s>,
        seat: usize,
        positions: &Range<usize>,
        count: usize,
    ) -> Forward<'_, 's> {
        Forward {
            caches: self,
            tokens: Tokens::Chunk { seat, positions: positions.clone() },
            rows: self.rows(scope, seat, positions, count),
            positions: scope.arange(count) + positions.start,
        }
    }

    /// A token for each seat, at a position that is under `seen`, or -1 if the seat is idle.
    pub(crate) fn step<'s>(&self, positions: Temp<'s>, seen: usize) -> Forward<'_, 's> {
        let firsts = positions.scope().arange(self.seats) * self.context;
        let rows = positions.ge(0).where_cond(firsts + positions, -1);
        Forward { caches: self, tokens: Tokens::Step { seen }, positions, rows }
    }

    /// For each head of the tokens in these `rows`, its place among those of a cache. A query has none.
    fn slots<'s>(&self, rows: Temp<'s>) -> Temp<'s> {
        let Config { heads, kv_heads, .. } = self.model.network.config;
        let shape = [rows.size(0), heads + 2 * kv_heads];
        let (rows, own) =
            (rows.unsqueeze(1).expand(shape), rows.scope().arange(shape[1]).expand(shape));
        (rows.ge(0) & own.ge(heads)).where_cond(rows * (2 * kv_heads) + own - heads, -1)
    }

    /// Writes a layer's keys and values, and gives all that it has as `[seats, heads, context, size]`.
    fn remember<'s>(&self, layer: usize, slots: Temp<'s>, new: &Heads<'s>) -> [Temp<'s>; 2] {
        let (cache, scope) = (&self.layers[layer], slots.scope());
        // Each product is written whole, which its own kernel can do.
        for (heads, product) in new.with_keys_or_values() {
            let slots =
                slots.narrow(1, heads.start, heads.len()).unsqueeze(2).expand(product.shape());
            let [all, slots, product] =
                [scope.lift(cache), slots, product].map(|it| it.flatten(0, 1));
            cache.assign(all.scatter_or_skip(0, slots, product).reshape(cache.shape()));
        }
        let all = scope.lift(cache).unflatten(0, [self.seats, self.context]);
        let heads = self.model.network.config.kv_heads;
        [0, heads].map(|first| all.narrow(2, first, heads).transpose(1, 2))
    }
}

impl<'s> Forward<'_, 's> {
    /// Each token's row in the caches, or -1 for padding and idle seats.
    pub(crate) fn rows(&self) -> Temp<'s> {
        self.rows
    }

    /// What the first layer takes.
    pub(crate) fn embedded(&self, tokens: Temp<'s>) -> Temp<'s> {
        self.caches.model.network.embedded(tokens)
    }

    /// Takes the tokens through some layers, and writes their rows of those layers' caches.
    pub(crate) fn through(&self, layers: Range<usize>, x: Temp<'s>) -> Temp<'s> {
        let (network, slots) = (&self.caches.model.network, self.caches.slots(self.rows));
        network.trunk(x, layers, self.positions, self.arithmetic(), |layer, heads| {
            self.attend(heads.queries(), self.caches.remember(layer, slots, heads))
        })
    }

    /// The scores of every token, as `F32`, from what the last layer gives. Those of tokens that the model never
    /// draws are far below any other.
    pub(crate) fn logits(&self, hidden: Temp<'s>) -> Temp<'s> {
        let network = &self.caches.model.network;
        network.suppress(network.logits(hidden, self.arithmetic()))
    }

    fn arithmetic(&self) -> Arithmetic {
        // One row gains nothing from halves, and several can go to matrix units.
        let is_one_row = matches!(self.tokens, Tokens::Step { .. }) && self.caches.seats == 1;
        let blocks = if is_one_row { DType::F32 } else { DType::F16 };
        Arithmetic { in_f32: self.caches.in_f32, blocks }
    }

    fn attend(&self, queries: Temp<'s>, cached: [Temp<'s>; 2]) -> Temp<'s> {
        match &self.tokens {
            Tokens::Chunk { seat, positions } => {
                let [keys, values] =
                    cached.map(|it| it.select(0, *seat).narrow(1, 0, positions.end));
                let causal = Attention::causal_from(positions.start);
                let queries = queries.transpose(0, 1);
                queries.scaled_dot_product_attention(keys, values, causal).transpose(0, 1)
            }
            Tokens::Step { seen } => {
                let [keys, values] = cached.map(|it| it.narrow(2, 0, *seen));
                let causal = Attention::causal_from(self.positions);
                queries.unsqueeze(2).scaled_dot_product_attention(keys, values, causal).squeeze(2)
            }
        }
    }
}
