//! What the layers remember of each seat's tokens, and the passes through the network that use it.
//!
//! Every cache has `context` rows for each seat, and a row depends only on the tokens up to its own. So a seat can
//! go back to any position, a pass can be repeated, and the rows of a shared prefix can be copied between seats.

use std::ops::Range;

use torch::prelude::*;
use torch::{Result, Scope};

use crate::Model;
use crate::adapters::{Adapted, Choice};
use crate::arithmetic::{Arithmetic, InF32};
use crate::network::{Heads, Memory, Pass, Reach};
use crate::source::{Config, Mixer};

pub(crate) struct Caches {
    model: Model,
    seats: usize,
    context: usize,
    in_f32: InF32,
    /// A layer of attention has a cache for each product with keys or values, as `[seats * context, heads, size]`, so
    /// that those products can share a dispatch. A convolution has one of its inputs, as `[seats * context, width]`.
    layers: Vec<Vec<Param>>,
}

/// Some tokens on their way through the network.
pub(crate) struct Forward<'a, 's> {
    caches: &'a Caches,
    tokens: Tokens,
    positions: Temp<'s>,
    /// Each token's row in the caches, or -1 for padding and idle seats.
    rows: Temp<'s>,
    /// The [`Caches::slots`] of each range of heads that any layer has as one product.
    slots: Vec<(Range<usize>, Temp<'s>)>,
    adapters: Option<Choice<'s>>,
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

/// The keys and values among some heads.
fn cached(heads: &Range<usize>, config: &Config) -> Range<usize> {
    heads.start.max(config.heads)..heads.end
}

impl Caches {
    /// The elements in a row of a model's widest cache.
    pub(crate) fn widest_row(model: &Model) -> usize {
        Self::row_shapes(model).flatten().map(|shape| shape.iter().product()).max().unwrap_or(0)
    }

    /// For each layer, the shape of a row in each of its caches.
    fn row_shapes(model: &Model) -> impl Iterator<Item = Vec<Vec<usize>>> {
        let network = &model.0.network;
        network.config.mixers.iter().enumerate().map(|(layer, mixer)| match mixer {
            Mixer::Attention { .. } => network
                .cached_products(layer)
                .map(|heads| vec![cached(&heads, &network.config).len(), network.head])
                .collect(),
            Mixer::Convolution => vec![vec![network.width]],
        })
    }

    /// Allocates on the default device.
    pub(crate) fn new(model: &Model, seats: usize, context: usize, in_f32: InF32) -> Result<Self> {
        let cache =
            |row| zeros(&[vec![seats * context], row].concat(), in_f32.heads()).map(Param::buffer);
        let layers = Self::row_shapes(model).map(|rows| rows.into_iter().map(cache).collect());
        let layers = layers.collect::<Result<_>>()?;
        Ok(Self { model: model.clone(), seats, context, in_f32, layers })
    }

    /// Each has `seats * context` rows.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = &Param> {
        self.layers.iter().flatten()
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
        let tokens = Tokens::Chunk { seat, positions: positions.clone() };
        let rows = self.rows(scope, seat, positions, count);
        self.forward(tokens, scope.arange(count) + positions.start, rows)
    }

    /// A token for each seat, at a position that is under `seen`, or -1 if the seat is idle.
    pub(crate) fn step<'s>(&self, positions: Temp<'s>, seen: usize) -> Forward<'_, 's> {
        let firsts = positions.scope().arange(self.seats) * self.context;
        let rows = positions.ge(0).where_cond(firsts + positions, -1);
        self.forward(Tokens::Step { seen }, positions, rows)
    }

    fn forward<'s>(&self, tokens: Tokens, positions: Temp<'s>, rows: Temp<'s>) -> Forward<'_, 's> {
        let mut slots = Vec::<(Range<usize>, _)>::new();
        for heads in (0..self.layers.len()).flat_map(|it| self.model.0.network.cached_products(it))
        {
            if slots.iter().all(|it| it.0 != heads) {
                slots.push((heads.clone(), self.slots(rows, &heads)));
            }
        }
        Forward { caches: self, tokens, positions, rows, slots, adapters: None }
    }

    /// For each of a product's `heads` in the tokens at these `rows`, its place among those of the product's cache.
    /// A query has none.
    fn slots<'s>(&self, rows: Temp<'s>, heads: &Range<usize>) -> Temp<'s> {
        let kept = cached(heads, &self.model.0.network.config).len();
        let (shape, queries) = ([rows.size(0), heads.len()], heads.len() - kept);
        let (rows, own) =
            (rows.unsqueeze(1).expand(shape), rows.scope().arange(shape[1]).expand(shape));
        (rows.ge(0) & own.ge(queries)).where_cond(rows * kept + own - queries, -1)
    }
}

impl<'s> Forward<'_, 's> {
    /// Each token's row in the caches, or -1 for padding and idle seats.
    pub(crate) fn rows(&self) -> Temp<'s> {
        self.rows
    }

    /// Has every token go through this adapter of the model.
    pub(crate) fn adapted(self, adapter: Option<usize>) -> Self {
        Self { adapters: adapter.map(Choice::All), ..self }
    }

    /// Has each token go through the adapter with its number in `adapters`, where -1 is none.
    pub(crate) fn adapted_each(self, adapters: Temp<'s>) -> Self {
        Self { adapters: Some(Choice::Each(adapters)), ..self }
    }

    /// What the first layer takes.
    pub(crate) fn embedded(&self, tokens: Temp<'s>) -> Temp<'s> {
        self.caches.model.0.network.embedded(tokens)
    }

    /// Takes the tokens through some layers, and writes their rows of those layers' caches.
    pub(crate) fn through(&self, layers: Range<usize>, x: Temp<'s>) -> Temp<'s> {
        self.pass().trunk(x, layers)
    }

    /// The scores of every token, as `F32`, from what the last layer gives. Those of tokens that the model never
    /// draws are far below any other.
    pub(crate) fn logits(&self, hidden: Temp<'s>) -> Temp<'s> {
        self.caches.model.0.network.suppress(self.pass().logits(hidden))
    }

    fn pass(&self) -> Pass<'_, 's> {
        let Model(loaded, adapters) = &self.caches.model;
        Pass {
            network: &loaded.network,
            memory: self,
            positions: self.positions,
            context: self.caches.context,
            arithmetic: self.arithmetic(),
            adapted: self.adapters.map(|choice| Adapted { adapters, choice }),
        }
    }

    /// Writes a layer's keys and values, and gives all that it has of each as `[seats, heads, context, size]`.
    fn remember(&self, layer: usize, new: &Heads<'s>) -> [Temp<'s>; 2] {
        let (Caches { model, seats, context, layers, .. }, scope) =
            (self.caches, self.rows.scope());
        let mut products = Vec::new();
        // Each product is written whole, which its own kernel can do.
        for ((heads, product), cache) in new.with_keys_or_values().zip(&layers[layer]) {
            let (_, slots) = self.slots.iter().find(|it| it.0 == heads).expect("it has them all");
            let slots = slots.unsqueeze(2).expand(product.shape());
            let [all, slots, product] =
                [scope.lift(cache), slots, product].map(|it| it.flatten(0, 1));
            cache.assign(all.scatter_or_skip(0, slots, product).reshape(cache.shape()));
            products.push((cached(&heads, &model.0.network.config), scope.lift(cache)));
        }
        let all = Heads { products, ..*new }.keys_and_values();
        all.map(|it| it.unflatten(0, [*seats, *context]).transpose(1, 2))
    }

    fn arithmetic(&self) -> Arithmetic {
        // One row gains nothing from halves, and several can go to matrix units.
        let is_one_row = matches!(self.tokens, Tokens::Step { .. }) && self.caches.seats == 1;
        let blocks = if is_one_row { DType::F32 } else { DType::F16 };
        Arithmetic { in_f32: self.caches.in_f32, blocks }
    }
}

impl<'s> Memory<'s> for Forward<'_, 's> {
    fn keep(&self, layer: usize, rows: Temp<'s>) -> [Temp<'s>; 2] {
        let cache = &self.caches.layers[layer][0];
        write_rows(cache, self.rows, rows);
        [rows.scope().lift(cache), self.rows]
    }

    fn attend(&self, layer: usize, heads: &Heads<'s>, reach: Reach) -> Temp<'s> {
        let (queries, cached) = (heads.queries(), self.remember(layer, heads));
        match &self.tokens {
            Tokens::Chunk { seat, positions } => {
                let [keys, values] =
                    cached.map(|it| it.select(0, *seat).narrow(1, 0, positions.end));
                let causal = reach.options(positions.start, self.caches.context);
                let queries = queries.transpose(0, 1);
                queries.scaled_dot_product_attention(keys, values, causal).transpose(0, 1)
            }
            Tokens::Step { seen } => {
                let [keys, values] = cached.map(|it| it.narrow(2, 0, *seen));
                let causal = reach.options(self.positions, *seen);
                queries.unsqueeze(2).scaled_dot_product_attention(keys, values, causal).squeeze(2)
            }
        }
    }
}
