//! Which weights a network has, from its settings and the shapes in its file.

use torch::RotaryPairs;
use torch::prelude::*;
use torch::weights::Weight;

use super::attention::{Reach, SelfAttention};
use super::convolution::ShortConvolution;
use super::{Layer, Mixer, Network, Rotation};
use crate::Precision;
use crate::families::Block;
use crate::requests::{Pairing, Planner, Request};
use crate::source::{self, Config, Need, Scale, Size, Turned, Weights};

/// What every layer's weights are held to.
#[derive(Clone, Copy)]
struct Sizes<'a> {
    config: &'a Config,
    width: usize,
    head: usize,
    /// How many elements of a head turn.
    turned: usize,
}

impl<'a> Sizes<'a> {
    fn new(plan: &Planner, config: &'a Config, width: usize) -> Result<Self, String> {
        let attends = |mixer: &source::Mixer| *mixer != source::Mixer::Convolution;
        let first = config.mixers.iter().position(attends).ok_or("no layer of it has attention")?;
        let (part, heads) = match config.family.block.has_joined_matrices {
            true => ("attn_qkv", config.heads.saturating_add(config.kv_heads.saturating_mul(2))),
            false => ("attn_q", config.heads),
        };
        let [rows, _] = plan.sizes(Some(first), part)?;
        let head = rows / heads;
        if head == 0 || head * heads != rows || !head.is_multiple_of(2) {
            return Err(format!("the {rows} rows of {part} make no {heads} heads of an even size"));
        }
        let turned = match config.turned {
            Turned::Share(share) => (head as f64 * share) as usize,
            Turned::Elements(count) => count,
        };
        if !(1..=head).contains(&turned) || !turned.is_multiple_of(2) {
            return Err(format!("its rotary embedding cannot turn {turned} elements of {head}"));
        }
        Ok(Self { config, width, head, turned })
    }

    /// Refuses a size that the settings state otherwise.
    fn check(self, size: Size, found: usize) -> Result<(), String> {
        match self.config.stated.iter().find(|it| it.0 == size && it.2 != found) {
            Some((_, key, stated)) => {
                Err(format!("its {key} is {stated}, and only {found} fits its weights"))
            }
            None => Ok(()),
        }
    }

    fn layer(self, plan: &mut Planner, at: usize) -> Result<Layer, String> {
        let (Self { config, width, .. }, layer) = (self, Some(at));
        let is_joined = config.family.block.has_joined_matrices;
        let [rows, _] = plan.sizes(layer, if is_joined { "ffn_up" } else { "ffn_gate" })?;
        let inner = if is_joined { rows / 2 } else { rows };
        self.check(Size::FeedForward, inner)?;
        let gate_up: &[_] = match is_joined {
            true => &[("ffn_up", 2 * inner)],
            false => &[("ffn_gate", inner), ("ffn_up", inner)],
        };
        let post_norm = |plan: &mut Planner, part| {
            let norm = || plan.norm(layer, part, width, Pairing::None);
            config.family.block.has_post_norms.then(norm).transpose()
        };
        let biases = config.parts.ffn_biases;
        Ok(Layer {
            attn_norm: plan.norm(layer, "attn_norm", width, Pairing::None)?,
            mixer: match config.mixers[at] {
                source::Mixer::Attention { window, turns } => {
                    let reach = Reach { window, scale: self.scale() };
                    let own = usize::from(window.is_some() && config.sliding_rotary.is_some());
                    Mixer::Attention(self.attention(plan, layer, reach, turns.then_some(own))?)
                }
                source::Mixer::Convolution => Mixer::Convolution(self.convolution(plan, layer)?),
            },
            ffn_norm: plan.norm(layer, "ffn_norm", width, Pairing::None)?,
            gate_up_proj: plan.projections(layer, width, &[gate_up], biases, |rows| {
                if rows.len() > inner { Pairing::Gated(inner) } else { Pairing::None }
            })?,
            down_proj: plan.projection(layer, "ffn_down", [width, inner], biases)?,
            post_norms: [
                post_norm(plan, "post_attention_norm")?,
                post_norm(plan, "post_ffw_norm")?,
            ],
        })
    }

    fn scale(self) -> f64 {
        let size = match self.config.scale {
            Scale::HeadSize => self.head as f64,
            Scale::WidthPerHead => (self.width / self.config.heads) as f64,
            Scale::Stated(size) => size,
        };
        size.powf(-0.5)
    }

    fn attention(
        self,
        plan: &mut Planner,
        layer: Option<usize>,
        reach: Reach,
        rotation: Option<usize>,
    ) -> Result<SelfAttention, String> {
        let Self { config, width, head, turned } = self;
        let [queries, keys] = [config.heads, config.kv_heads].map(|heads| heads * head);
        let paired = |rows: usize| Pairing::Rotary { head, turned, rows };
        let [q, k, v] = [("attn_q", queries), ("attn_k", keys), ("attn_v", keys)];
        let qkv: &[&[_]] = match config.family.block {
            Block { has_joined_matrices: true, .. } => &[&[("attn_qkv", queries + 2 * keys)]],
            // The kernel of a product in blocks can normalise its heads, if it does so to all of them.
            Block { has_qk_norms: true, .. } if plan.is_in_blocks(layer, "attn_q", width) => {
                &[&[q, k], &[v]]
            }
            _ => &[&[q, k, v]],
        };
        Ok(SelfAttention {
            qkv_proj: plan.projections(layer, width, qkv, config.parts.qkv_biases, |rows| {
                paired((queries + keys).saturating_sub(rows.start))
            })?,
            qk_norms: match config.family.block.has_qk_norms {
                true => Some([
                    plan.norm(layer, "attn_q_norm", head, paired(head))?,
                    plan.norm(layer, "attn_k_norm", head, paired(head))?,
                ]),
                false => None,
            },
            head_weights: None,
            rotation,
            reach,
            o_proj: plan.projection(layer, "attn_output", [width, queries], config.parts.o_bias)?,
        })
    }

    fn convolution(
        self,
        plan: &mut Planner,
        layer: Option<usize>,
    ) -> Result<ShortConvolution, String> {
        let width = self.width;
        let in_proj =
            plan.projection(layer, "shortconv.in_proj", [3 * width, width], Need::Never)?;
        let (taps, length) = plan.taps(layer, "shortconv.conv", width)?;
        self.check(Size::Taps, length)?;
        let out_proj = plan.projection(layer, "shortconv.out_proj", [width; 2], Need::Never)?;
        Ok(ShortConvolution { in_proj, taps, out_proj })
    }

    fn rotations(self, plan: &mut Planner) -> Result<Vec<Rotation>, String> {
        let (Config { rotary, sliding_rotary, parts, .. }, turned) = (self.config, self.turned);
        let all = [rotary].into_iter().chain(sliding_rotary).map(|it| Rotation::new(it, turned));
        let mut all = all.collect::<Result<Vec<_>, _>>()?;
        let mut divisors = |part, need| {
            plan.wants(None, part, "weight", need)
                .then(|| plan.vector(part, turned / 2))
                .transpose()
        };
        let always = divisors("rope_freqs", parts.divisors)?;
        all[0].divisors = [
            divisors("rope_factors_short", parts.long_rope)?.or(always),
            divisors("rope_factors_long", parts.long_rope)?.or(always),
        ];
        Ok(all)
    }
}

impl Network {
    /// A network with no weights yet, and what to load for it.
    pub(crate) fn plan(
        config: Config,
        file: &Weights,
        precision: Precision,
        suppressed: Vec<u32>,
    ) -> Result<(Self, Vec<Request>), String> {
        let is_interleaved = config.pairs == RotaryPairs::Interleaved;
        let (requests, norms, modules) = Default::default();
        let mut plan = Planner { file, precision, is_interleaved, requests, norms, modules };
        let [vocabulary, width] = plan.sizes(None, "token_embd")?;
        let sizes = Sizes::new(&plan, &config, width)?;
        let head = sizes.head;
        for (size, found) in
            [(Size::Vocabulary, vocabulary), (Size::Width, width), (Size::Head, head)]
        {
            sizes.check(size, found)?;
        }

        let table = plan.table("token_embd", [vocabulary, width])?;
        let layers = (0..config.layers).map(|at| sizes.layer(&mut plan, at));
        let layers = layers.collect::<Result<_, _>>()?;
        let norm = plan.norm(None, "output_norm", width, Pairing::None)?;
        let output = plan.output(table, [vocabulary, width], config.parts)?;
        let rotations = sizes.rotations(&mut plan)?;
        plan.refuse_others()?;
        let Planner { requests, norms, modules, .. } = plan;
        let network = Self {
            config,
            vocabulary,
            width,
            head,
            weights: Vec::new(),
            modules,
            table,
            layers,
            norm,
            output,
            norms,
            rotations,
            suppressed,
            is_suppressed: None,
        };
        Ok((network, requests))
    }

    /// Makes what is left to make, once the weights are there.
    pub(crate) fn finish(&mut self) -> torch::Result<()> {
        for &id in self.norms.iter().filter(|_| self.config.norm_shift != 0.0) {
            let shifted = try_scope!({ escape!(lift!(self.floats(id)) + self.config.norm_shift) })?;
            self.weights[id] = Weight::Float(shifted);
        }
        for at in 0..self.rotations.len() {
            let divisors = self.rotations[at].divisors.map(|id| Some(self.floats(id?).clone()));
            self.rotations[at].finish(self.head / 2, divisors)?;
        }
        let counts = [self.config.heads, 2 * self.config.kv_heads];
        for layer in &mut self.layers {
            let Mixer::Attention(attention) = &mut layer.mixer else { continue };
            let norms = attention.qk_norms.map(|ids| ids.map(|id| &self.weights[id]));
            let Some([Weight::Float(queries), Weight::Float(keys)]) = norms else { continue };
            attention.head_weights = Some(try_scope!({
                let rows = [(queries, counts[0]), (keys, counts[1])]
                    .map(|(weights, heads)| lift!(weights).expand([heads, self.head]));
                escape!(torch::cat(&rows, 0))
            })?);
        }
        if !self.suppressed.is_empty() {
            let mut mask = vec![false; self.vocabulary];
            let known = self.suppressed.iter().filter(|&&id| (id as usize) < self.vocabulary);
            known.for_each(|&id| mask[id as usize] = true);
            self.is_suppressed =
                Some(try_scope!({ escape!(torch::tensor(&mask, [self.vocabulary])) })?);
        }
        Ok(())
    }
}
