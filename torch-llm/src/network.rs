//! The transformer that all the families share. They differ only in which weights they have.

use std::ops::Range;

use torch::prelude::*;
use torch::weights::Weight;
use torch::{Rotary, RotaryPairs};

use crate::Precision;
use crate::arithmetic::{Arithmetic, InF32, Input};
use crate::heads::Heads;
use crate::requests::{Id, Pairing, Planner, Projection, Request};
use crate::source::{Config, Size, Weights};

pub(crate) struct Network {
    pub(crate) config: Config,
    pub(crate) vocabulary: usize,
    /// The size of the sum that runs through the layers.
    pub(crate) width: usize,
    /// The size of a head.
    pub(crate) head: usize,
    /// One for each request, once it is loaded.
    pub(crate) weights: Vec<Weight>,
    table: Id,
    layers: Vec<Layer>,
    norm: Id,
    output: Projection,
    /// What a GGUF file divides the rotary frequencies by.
    divisors: Option<Id>,
    frequencies: Option<Tensor>,
    /// The tokens that are never drawn, and a mask of them unless there are none.
    suppressed: Vec<u32>,
    is_suppressed: Option<Tensor>,
}

struct Layer {
    attn_norm: Id,
    /// The queries, keys and values. The two elements that turn together are side by side, whatever the file has.
    qkv_proj: Vec<Projection>,
    /// The norms of each query's head and each key's, in a family that has them.
    qk_norms: Option<[Id; 2]>,
    /// Those norms' weights with a row for each head, once they are loaded. The values' rows are never used.
    head_weights: Option<Tensor>,
    o_proj: Projection,
    ffn_norm: Id,
    /// The gate and the up projection. Where they are one matrix, their rows alternate.
    gate_up_proj: Vec<Projection>,
    down_proj: Projection,
}

impl Network {
    /// A network with no weights yet, and what to load for it.
    pub(crate) fn plan(
        config: Config,
        file: &Weights,
        precision: Precision,
        suppressed: Vec<u32>,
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
        let (mut layers, parts) = (Vec::new(), config.parts);
        for at in (0..config.layers).map(Some) {
            let [ffn_width, _] = plan.sizes(at, "ffn_gate")?;
            for (size, key, stated) in &config.stated {
                let found = match size {
                    Size::Vocabulary => vocabulary,
                    Size::Width => width,
                    Size::FeedForward => ffn_width,
                    Size::Head => head,
                };
                if found != *stated {
                    return Err(format!(
                        "its {key} is {stated}, and only {found} fits its weights"
                    ));
                }
            }
            let one = |plan: &mut Planner, inputs, part, bias| {
                let all = plan.projections(at, inputs, &[(part, width)], bias, |_| Pairing::NONE);
                all.map(|mut all| all.remove(0))
            };
            layers.push(Layer {
                attn_norm: plan.vector(at, "attn_norm", width, Pairing::NONE)?,
                qkv_proj: plan.projections(
                    at,
                    width,
                    &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)],
                    parts.qkv_biases,
                    |rows| turned((queries + keys).saturating_sub(rows.start)),
                )?,
                qk_norms: match config.family.has_qk_norms {
                    true => Some([
                        plan.vector(at, "attn_q_norm", head, turned(head))?,
                        plan.vector(at, "attn_k_norm", head, turned(head))?,
                    ]),
                    false => None,
                },
                head_weights: None,
                o_proj: one(&mut plan, queries, "attn_output", parts.o_bias)?,
                ffn_norm: plan.vector(at, "ffn_norm", width, Pairing::NONE)?,
                gate_up_proj: plan.projections(
                    at,
                    width,
                    &[("ffn_gate", ffn_width), ("ffn_up", ffn_width)],
                    parts.ffn_biases,
                    |rows| {
                        if rows.len() > ffn_width {
                            Pairing { block: 2 * ffn_width, rows: 2 * ffn_width }
                        } else {
                            Pairing::NONE
                        }
                    },
                )?,
                down_proj: one(&mut plan, ffn_width, "ffn_down", parts.ffn_biases)?,
            });
        }
        let norm = plan.vector(None, "output_norm", width, Pairing::NONE)?;
        let is_apart = file.name(None, "output") != file.name(None, "token_embd")
            && plan.wants(None, "output", "weight", parts.output);
        let has_bias = plan.wants(None, "output", "bias", parts.output_bias);
        let output = Projection {
            weight: if is_apart { plan.table("output", [vocabulary, width])? } else { table },
            bias: has_bias.then(|| plan.bias("output", vocabulary)).transpose()?,
            rows: 0..vocabulary,
        };
        let divisors = plan
            .wants(None, "rope_freqs", "weight", parts.divisors)
            .then(|| plan.vector(None, "rope_freqs", head / 2, Pairing::NONE))
            .transpose()?;
        Ok((
            Self {
                config,
                vocabulary,
                width,
                head,
                weights: Vec::new(),
                table,
                layers,
                norm,
                output,
                divisors,
                frequencies: None,
                suppressed,
                is_suppressed: None,
            },
            plan.finish()?,
        ))
    }

    /// Makes what is left to make, once the weights are there.
    #[scoped(try)]
    pub(crate) fn finish(&mut self) -> torch::Result<()> {
        let plain = torch::tensor(&self.config.rotary.frequencies(self.head), [self.head / 2]);
        self.frequencies = Some(escape!(self.divisors.map_or(plain, |id| plain / self.vector(id))));
        let counts = [self.config.heads, 2 * self.config.kv_heads];
        for at in 0..self.layers.len() {
            let Some(norms) = self.layers[at].qk_norms else { continue };
            let rows =
                [0, 1].map(|it| lift!(self.vector(norms[it])).expand([counts[it], self.head]));
            self.layers[at].head_weights = Some(escape!(torch::cat(&rows, 0)));
        }
        if !self.suppressed.is_empty() {
            let mut mask = vec![false; self.vocabulary];
            let known = self.suppressed.iter().filter(|&&id| (id as usize) < self.vocabulary);
            known.for_each(|&id| mask[id as usize] = true);
            self.is_suppressed = Some(escape!(torch::tensor(&mask, [self.vocabulary])));
        }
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

    /// A projection's result with its bias, as `F32`.
    fn project<'s>(&self, x: Input<'s>, projection: &Projection) -> Temp<'s> {
        let product = x.times(&self.weights[projection.weight]).to_dtype(DType::F32);
        projection.bias.map_or(product, |id| product + self.vector(id))
    }

    /// The angles of these tokens, which every layer's queries and keys share.
    fn rotary<'s>(&self, positions: Temp<'s>) -> Rotary<'s> {
        let frequencies = self.frequencies.as_ref().expect("it is loaded");
        Rotary::table(positions, frequencies, RotaryPairs::Interleaved).position_dim(0)
    }

    /// One projection's heads as `[tokens, heads, size]`, turned unless they are values.
    fn heads<'s>(
        &self,
        x: Input<'s>,
        layer: &Layer,
        projection: &Projection,
        rotary: &Rotary<'s>,
    ) -> Temp<'s> {
        let own = self
            .project(x, projection)
            .unflatten(1, [projection.rows.len() / self.head, self.head]);
        let (first, turning) =
            (projection.rows.start / self.head, self.config.heads + self.config.kv_heads);
        if first >= turning {
            return own;
        }
        let heads = own.scope().arange(own.size(1)).unsqueeze(1).expand(own.shape());
        let mut turned = match &layer.head_weights {
            None => own.rotary_embedding(0, rotary),
            Some(weights) => {
                // A rotation is linear, so the norm's divisor can come last. One kernel then does both.
                let weights = own.scope().lift(weights).narrow(0, first, own.size(1));
                (own * weights).rotary_embedding(0, rotary)
                    * (own.square().mean_dim(2, true) + self.config.eps).rsqrt()
            }
        };
        if self.config.rotary.magnitude != 1.0 {
            turned *= self.config.rotary.magnitude;
        }
        heads.lt(turning - first).where_cond(turned, own)
    }

    fn gated<'s>(&self, x: Input<'s>, gate_up_proj: &[Projection]) -> Temp<'s> {
        let [gate, up] = match gate_up_proj {
            [both] => {
                let pairs = self.project(x, both).unflatten(1, [both.rows.len() / 2, 2]);
                [0, 1].map(|which| pairs.select(2, which))
            }
            apart => [0, 1].map(|which| self.project(x, &apart[which])),
        };
        gate.silu() * up
    }

    /// What the first layer takes.
    pub(crate) fn embedded<'s>(&self, tokens: Temp<'s>) -> Temp<'s> {
        tokens.embedding(&self.weights[self.table])
    }

    /// Takes each token through some `layers`. The sum that runs through them is `F32`, since some models' would
    /// overflow a half.
    ///
    /// `attend` gets a layer's number and its heads in the cache's dtype, and gives `[tokens, heads, size]`.
    pub(crate) fn trunk<'s>(
        &self,
        mut x: Temp<'s>,
        layers: Range<usize>,
        positions: Temp<'s>,
        arithmetic: Arithmetic,
        mut attend: impl FnMut(usize, &Heads<'s>) -> Temp<'s>,
    ) -> Temp<'s> {
        expect_shape!(x, [let count, _]);
        expect_shape!(positions, [count]);
        let (queries, keys) = (self.config.heads, self.config.kv_heads);
        let rotary = self.rotary(positions);
        let input = |x| arithmetic.input(x, InF32::Everything);
        for (at, layer) in layers.clone().zip(&self.layers[layers]) {
            {
                profile_span!("attention");
                let shared = input(self.normed(x, layer.attn_norm));
                let products = layer.qkv_proj.iter().map(|it| {
                    // A product of one row computes a norm of its own in its prologue, which saves a dispatch.
                    let normed =
                        if count == 1 { input(self.normed(x, layer.attn_norm)) } else { shared };
                    let heads = it.rows.start / self.head..it.rows.end / self.head;
                    (
                        heads,
                        self.heads(normed, layer, it, &rotary).to_dtype(arithmetic.in_f32.heads()),
                    )
                });
                let mixed = attend(at, &Heads { products: products.collect(), queries, keys });
                x += self.project(input(mixed.flatten(1, 2)), &layer.o_proj);
            }
            profile_span!("feed_forward");
            let gated = self.gated(input(self.normed(x, layer.ffn_norm)), &layer.gate_up_proj);
            x += self.project(arithmetic.input(gated, InF32::Gated), &layer.down_proj);
        }
        x
    }

    /// The scores of every token, as `F32`, from what [`Self::trunk`] gives.
    #[profiled]
    pub(crate) fn logits<'s>(&self, x: Temp<'s>, arithmetic: Arithmetic) -> Temp<'s> {
        self.project(arithmetic.input(self.normed(x, self.norm), InF32::Everything), &self.output)
    }

    /// The same scores, with those of the tokens that are never drawn far below any other.
    pub(crate) fn suppress<'s>(&self, logits: Temp<'s>) -> Temp<'s> {
        let lowered = |mask| logits.masked_fill(logits.scope().lift(mask), -1e30);
        self.is_suppressed.as_ref().map_or(logits, lowered)
    }
}
