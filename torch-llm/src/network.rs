//! The transformer that Llama, Qwen2 and Qwen3 share. They differ only in which weights they have.

use std::ops::Range;

use torch::RotaryPairs;
use torch::prelude::*;
use torch::weights::Weight;

use crate::Precision;
use crate::heads::Heads;
use crate::requests::{Id, Pairing, Planner, Projection, Request};
use crate::source::{Config, Weights};

pub(crate) struct Network {
    pub(crate) config: Config,
    pub(crate) vocabulary: usize,
    /// The size of the sum that runs through the layers.
    pub(crate) width: usize,
    /// The size of a head.
    pub(crate) head: usize,
    /// That of the cache.
    pub(crate) dtype: DType,
    /// One for each request, once it is loaded.
    pub(crate) weights: Vec<Weight>,
    table: Id,
    layers: Vec<Layer>,
    norm: Id,
    output: Id,
    /// What a GGUF file divides the rotary frequencies by.
    divisors: Option<Id>,
    frequencies: Option<Tensor>,
}

struct Layer {
    attention_norm: Id,
    /// The queries, keys and values. The two elements that turn together are side by side, whatever the file has.
    heads: Vec<Projection>,
    /// Qwen3's, for each query and each key.
    head_norms: Option<[Id; 2]>,
    mix: Projection,
    feed_norm: Id,
    /// The gate, and what it lets through. Where they are one matrix, their rows alternate.
    widen: Vec<Projection>,
    narrow: Projection,
}

impl Network {
    /// A network with no weights yet, and what to load for it.
    pub(crate) fn plan(
        config: Config,
        file: &Weights,
        precision: Precision,
    ) -> Result<(Self, Vec<Request>), String> {
        let mut plan = Planner { file, precision, requests: Vec::new() };
        let ([vocabulary, width], [queries, _]) =
            (plan.sizes(None, "token_embd")?, plan.sizes(Some(0), "attn_q")?);
        let head = queries / config.heads;
        if head == 0 || head * config.heads != queries || !head.is_multiple_of(2) {
            return Err(format!(
                "{queries} queries make no {} heads of an even size",
                config.heads
            ));
        }
        let (table, keys) =
            (plan.table("token_embd", [vocabulary, width])?, config.kv_heads * head);
        let turned = |rows: usize| match config.rotary.pairs {
            RotaryPairs::Halves => Pairing { block: head, rows },
            _ => Pairing::NONE,
        };
        let mut layers = Vec::new();
        for at in (0..config.layers).map(Some) {
            let [wide, _] = plan.sizes(at, "ffn_gate")?;
            let one = |plan: &mut Planner, inputs, part| {
                Ok::<_, String>(
                    plan.projections(at, inputs, &[(part, width)], |_| Pairing::NONE)?.remove(0),
                )
            };
            layers.push(Layer {
                attention_norm: plan.vector(at, "attn_norm", width, Pairing::NONE)?,
                heads: plan.projections(
                    at,
                    width,
                    &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)],
                    |rows| turned((queries + keys).saturating_sub(rows.start)),
                )?,
                head_norms: match plan.has(at, "attn_q_norm") {
                    true => Some([
                        plan.vector(at, "attn_q_norm", head, turned(head))?,
                        plan.vector(at, "attn_k_norm", head, turned(head))?,
                    ]),
                    false => None,
                },
                mix: one(&mut plan, queries, "attn_output")?,
                feed_norm: plan.vector(at, "ffn_norm", width, Pairing::NONE)?,
                widen: plan.projections(
                    at,
                    width,
                    &[("ffn_gate", wide), ("ffn_up", wide)],
                    |rows| {
                        if rows.len() > wide {
                            Pairing { block: 2 * wide, rows: 2 * wide }
                        } else {
                            Pairing::NONE
                        }
                    },
                )?,
                narrow: one(&mut plan, wide, "ffn_down")?,
            });
        }
        let norm = plan.vector(None, "output_norm", width, Pairing::NONE)?;
        let output = if plan.has(None, "output") {
            plan.table("output", [vocabulary, width])?
        } else {
            table
        };
        let divisors = plan
            .has(None, "rope_freqs")
            .then(|| plan.vector(None, "rope_freqs", head / 2, Pairing::NONE))
            .transpose()?;
        let (dtype, weights, frequencies) = (precision.dtype(), Vec::new(), None);
        Ok((
            Self {
                config,
                vocabulary,
                width,
                head,
                dtype,
                weights,
                table,
                layers,
                norm,
                output,
                divisors,
                frequencies,
            },
            plan.requests,
        ))
    }

    /// Makes what is left to make, once the weights are there.
    #[scoped(try)]
    pub(crate) fn finish(&mut self) -> torch::Result<()> {
        let plain = torch::tensor(&self.config.rotary.frequencies(self.head), [self.head / 2]);
        self.frequencies = Some(escape!(self.divisors.map_or(plain, |id| plain / self.vector(id))));
        Ok(())
    }

    fn vector(&self, id: Id) -> &Tensor {
        match &self.weights[id] {
            Weight::Float(tensor) => tensor,
            _ => unreachable!("only a matrix can be in blocks"),
        }
    }

    fn normed<'s>(&self, x: Temp<'s>, norm: Id) -> Temp<'s> {
        x.rms_norm(self.vector(norm), self.config.eps)
    }

    /// Some `view` of a projection's result with its bias, as `F32`. The view is of the product itself, and so
    /// stays in its kernel.
    fn biased<'s>(
        &self,
        product: Temp<'s>,
        projection: &Projection,
        view: impl Fn(Temp<'s>) -> Temp<'s>,
    ) -> Temp<'s> {
        let own = view(product).to_dtype(DType::F32);
        let bias = |id| view(product.scope().lift(self.vector(id)).expand(product.shape()));
        projection.bias.map_or(own, |id| own + bias(id))
    }

    fn project<'s>(&self, x: Temp<'s>, projection: &Projection) -> Temp<'s> {
        self.biased(self.weights[projection.weight].linear(x), projection, |all| all)
    }

    /// What rotary embedding multiplies each element by, and its partner by, as `[2, tokens, 1, size]`.
    fn rotations<'s>(&self, positions: Temp<'s>) -> Temp<'s> {
        let (scope, shape) = (positions.scope(), [2, positions.size(0), self.head / 2, 2]);
        let frequencies = scope.lift(self.frequencies.as_ref().expect("it is loaded"));
        let positions = positions.unsqueeze(1).unsqueeze(2).expand(shape).to_dtype(DType::F32);
        let (angles, either) = (positions * frequencies.unsqueeze(1), scope.arange(2));
        let sines = angles.sin() * (either.expand(shape) * 2 - 1);
        let is_own = either.reshape([2, 1, 1, 1]).expand(shape).eq(0);
        is_own.where_cond(angles.cos(), sines).reshape([2, shape[1], 1, self.head])
    }

    /// One projection's heads as `[tokens, heads, size]`, turned unless they are values.
    fn heads<'s>(
        &self,
        x: Temp<'s>,
        layer: &Layer,
        projection: &Projection,
        rotations: Temp<'s>,
    ) -> Temp<'s> {
        let product = self.weights[projection.weight].linear(x);
        let shape = [x.size(0), projection.rows.len() / self.head, self.head];
        // Whether each element's head comes before the one with this number.
        let is_before = |end: usize| {
            let own = end.saturating_sub(projection.rows.start / self.head);
            x.scope().arange(shape[1]).unsqueeze(1).expand(shape).lt(own)
        };
        let [own, partner] = [false, true].map(|is_swapped| {
            let view = |all: Temp<'s>| match is_swapped {
                true => all.unflatten(-1, [all.size(-1) / 2, 2]).flip(-1).reshape(shape),
                false => all.reshape(shape),
            };
            let heads = self.biased(product, projection, view);
            let Some(norms) = layer.head_norms else { return [heads; 2] };
            let [query, key] = norms.map(|id| view(x.scope().lift(self.vector(id)).expand(shape)));
            let scaled = heads * (heads.square().mean_dim(2, true) + self.config.eps).rsqrt();
            [heads, scaled * is_before(self.config.heads).where_cond(query, key)]
        });
        let turned = own[1] * rotations.select(0, 0) + partner[1] * rotations.select(0, 1);
        let is_turned = is_before(self.config.heads + self.config.kv_heads);
        is_turned.where_cond(turned, own[0]).to_dtype(self.dtype)
    }

    fn gated<'s>(&self, x: Temp<'s>, widen: &[Projection]) -> Temp<'s> {
        let [gate, wide] = match widen {
            [both] => {
                let product = self.weights[both.weight].linear(x);
                let pairs = |all: Temp<'s>| all.unflatten(1, [both.rows.len() / 2, 2]);
                [0, 1].map(|which| self.biased(product, both, |all| pairs(all).select(2, which)))
            }
            apart => [0, 1].map(|which| self.project(x, &apart[which])),
        };
        gate.silu() * wide
    }

    /// What the first layer takes.
    pub(crate) fn embedded<'s>(&self, tokens: Temp<'s>) -> Temp<'s> {
        self.weights[self.table].embedding(tokens)
    }

    /// Takes each token through some `layers`. The sum that runs through them is `F32`, since some models' would
    /// overflow a half. Weights in blocks are multiplied in `dtype`.
    ///
    /// `attend` gets a layer's number and its heads in the cache's dtype, and gives `[tokens, heads, size]`.
    pub(crate) fn trunk<'s>(
        &self,
        mut x: Temp<'s>,
        layers: Range<usize>,
        positions: Temp<'s>,
        dtype: DType,
        mut attend: impl FnMut(usize, &Heads<'s>) -> Temp<'s>,
    ) -> Temp<'s> {
        expect_shape!(x, [let count, _]);
        expect_shape!(positions, [count]);
        let (queries, keys) = (self.config.heads, self.config.kv_heads);
        let rotations = self.rotations(positions);
        for (at, layer) in layers.clone().zip(&self.layers[layers]) {
            {
                profile_span!("attention");
                let normed = self.normed(x, layer.attention_norm).to_dtype(dtype);
                let products = layer.heads.iter().map(|it| {
                    let heads = it.rows.start / self.head..it.rows.end / self.head;
                    (heads, self.heads(normed, layer, it, rotations))
                });
                let mixed = attend(at, &Heads { products: products.collect(), queries, keys });
                x += self.project(mixed.flatten(1, 2).to_dtype(dtype), &layer.mix);
            }
            profile_span!("feed_forward");
            let wide = self.gated(self.normed(x, layer.feed_norm).to_dtype(dtype), &layer.widen);
            x += self.project(wide.to_dtype(dtype), &layer.narrow);
        }
        x
    }

    /// The scores of every token, as `F32`, from what [`Self::trunk`] gives.
    #[profiled]
    pub(crate) fn logits<'s>(&self, x: Temp<'s>, dtype: DType) -> Temp<'s> {
        let normed = self.normed(x, self.norm).to_dtype(dtype);
        self.weights[self.output].linear(normed).to_dtype(DType::F32)
    }
}
