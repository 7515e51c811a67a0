//! The layers that all the families share. They differ only in which weights they have.

mod attention;
mod convolution;
mod heads;
mod plan;
mod rotation;

use std::ops::Range;

use torch::prelude::*;
use torch::weights::Weight;

pub(crate) use self::attention::Reach;
pub(crate) use self::heads::Heads;
use self::rotation::Rotation;
use crate::adapters::Adapted;
use crate::arithmetic::{Arithmetic, InF32, Input};
use crate::requests::{Id, Modules, Projection};
use crate::source::Config;

pub(crate) struct Network {
    pub(crate) config: Config,
    pub(crate) vocabulary: usize,
    /// The size of the sum that runs through the layers.
    pub(crate) width: usize,
    /// The size of a head.
    pub(crate) head: usize,
    /// One for each request, once it is loaded.
    pub(crate) weights: Vec<Weight>,
    /// One for each projection.
    pub(crate) modules: Vec<Modules>,
    table: Id,
    layers: Vec<Layer>,
    norm: Id,
    output: Projection,
    /// The weights of all its norms.
    norms: Vec<Id>,
    /// The usual one, and then any that the layers with a window have for themselves.
    rotations: Vec<Rotation>,
    /// The tokens that are never drawn, and a mask of them unless there are none.
    suppressed: Vec<u32>,
    is_suppressed: Option<Tensor>,
}

struct Layer {
    attn_norm: Id,
    mixer: Mixer,
    ffn_norm: Id,
    /// The gate and the up projection. Where they are one matrix, their rows alternate.
    gate_up_proj: Vec<Projection>,
    down_proj: Projection,
    /// The norms of what the mixer and the feed-forward network give, in a family that has them.
    post_norms: [Option<Id>; 2],
}

enum Mixer {
    Attention(attention::SelfAttention),
    Convolution(convolution::ShortConvolution),
}

/// Where the layers keep what later tokens need of these, and find what they need of earlier ones.
pub(crate) trait Memory<'s> {
    /// Attention of the queries among `heads`, which are in the cache's dtype. It gives `[tokens, heads, size]`.
    fn attend(&self, layer: usize, heads: &Heads<'s>, reach: Reach) -> Temp<'s>;

    /// Keeps a row for each token. It gives the rows of all tokens so far, and the place among them of each of these.
    /// That is -1 for padding, and otherwise one past the place of the token before.
    fn keep(&self, layer: usize, rows: Temp<'s>) -> [Temp<'s>; 2];
}

/// One way through the network, for some tokens.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a, 's> {
    pub(crate) network: &'a Network,
    pub(crate) memory: &'a dyn Memory<'s>,
    pub(crate) positions: Temp<'s>,
    /// The most tokens that their sequences can have.
    pub(crate) context: usize,
    pub(crate) arithmetic: Arithmetic,
    pub(crate) adapted: Option<Adapted<'a, 's>>,
}

impl Network {
    fn floats(&self, id: Id) -> &Tensor {
        match &self.weights[id] {
            Weight::Float(tensor) => tensor,
            _ => unreachable!("only a matrix can be in blocks"),
        }
    }

    /// The heads of each of a layer's products that has keys or values. A convolution has none.
    pub(crate) fn cached_products(&self, layer: usize) -> impl Iterator<Item = Range<usize>> {
        let all = match &self.layers[layer].mixer {
            Mixer::Attention(own) => &own.qkv_proj[..],
            Mixer::Convolution(_) => &[],
        };
        all.iter().map(|it| it.heads(self.head)).filter(|heads| heads.end > self.config.heads)
    }

    /// What the first layer takes.
    pub(crate) fn embedded<'s>(&self, tokens: Temp<'s>) -> Temp<'s> {
        let rows = tokens.embedding(&self.weights[self.table]);
        match self.config.family.block.scales_embeddings {
            true => rows.to_dtype(DType::F32) * (self.width as f64).sqrt(),
            false => rows,
        }
    }

    /// The same scores, with those of the tokens that are never drawn far below any other.
    pub(crate) fn suppress<'s>(&self, logits: Temp<'s>) -> Temp<'s> {
        let lowered = |mask| logits.masked_fill(logits.scope().lift(mask), -1e30);
        self.is_suppressed.as_ref().map_or(logits, lowered)
    }
}

impl<'s> Pass<'_, 's> {
    /// Takes each token through some `layers`. The sum that runs through them is `F32`, since some models' would
    /// overflow a half.
    pub(crate) fn trunk(self, mut x: Temp<'s>, layers: Range<usize>) -> Temp<'s> {
        let positions = self.positions;
        expect_shape!(x, [let count, _]);
        expect_shape!(positions, [count]);
        let tables: Vec<_> =
            self.network.rotations.iter().map(|it| it.table(positions, self.context)).collect();
        let finished = |x, norm: Option<Id>| norm.map_or(x, |norm| self.normed(x, norm));
        for (at, layer) in layers.clone().zip(&self.network.layers[layers]) {
            let normed = self.normed(x, layer.attn_norm);
            let mixed = match &layer.mixer {
                Mixer::Attention(own) => own.forward(self, at, normed, &tables),
                Mixer::Convolution(own) => own.forward(self, at, normed),
            };
            x += finished(mixed, layer.post_norms[0]);
            x += finished(self.feed_forward(x, layer), layer.post_norms[1]);
        }
        x
    }

    /// The scores of every token, as `F32`, from what [`Self::trunk`] gives.
    #[profiled]
    pub(crate) fn logits(self, x: Temp<'s>) -> Temp<'s> {
        self.project(self.input(self.normed(x, self.network.norm)), &self.network.output)
    }

    #[profiled]
    fn feed_forward(self, x: Temp<'s>, layer: &Layer) -> Temp<'s> {
        let x = self.input(self.normed(x, layer.ffn_norm));
        let [gate, up] = match &layer.gate_up_proj[..] {
            [both] => {
                let pairs = self.project(x, both).unflatten(1, [both.rows.len() / 2, 2]);
                [0, 1].map(|which| pairs.select(2, which))
            }
            apart => [0, 1].map(|which| self.project(x, &apart[which])),
        };
        let gated = (self.network.config.family.block.activation)(gate) * up;
        self.project(self.arithmetic.input(gated, InF32::Gated), &layer.down_proj)
    }

    fn normed(self, x: Temp<'s>, norm: Id) -> Temp<'s> {
        x.rms_norm(self.network.floats(norm), self.network.config.eps)
    }

    /// A product's input, for a step that is in halves unless every step is in `F32`.
    fn input(self, x: Temp<'s>) -> Input<'s> {
        self.arithmetic.input(x, InF32::Everything)
    }

    /// A projection's result with its bias and any adapter's change, as `F32`.
    fn project(self, x: Input<'s>, projection: &Projection) -> Temp<'s> {
        let product = x.times(&self.network.weights[projection.weight]).to_dtype(DType::F32);
        let biased = projection.bias.map_or(product, |id| product + self.network.floats(id));
        let change = self.adapted.and_then(|it| it.change(x.x, projection.weight));
        change.map_or(biased, |change| biased + change)
    }
}
