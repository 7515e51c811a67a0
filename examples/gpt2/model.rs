//! GPT-2, with a key-value cache. Parameters have Hugging Face's names.

use torch::prelude::*;
use torch::weights::Weight;

use crate::matrix::Precision;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    pub(crate) vocabulary: usize,
    pub(crate) positions: usize,
    pub(crate) width: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) epsilon: f64,
}

impl Config {
    /// The 124-million-parameter model.
    pub(crate) const SMALL: Self = Self {
        vocabulary: 50_257,
        positions: 1024,
        width: 768,
        layers: 12,
        heads: 12,
        epsilon: 1e-5,
    };
}

/// Gives the parameter with this name and shape.
pub(crate) type Source<'a> = &'a dyn Fn(&str, &[usize]) -> torch::Result<Tensor>;

struct Norm {
    weight: Tensor,
    bias: Tensor,
}

impl Norm {
    fn normalise<'s>(&self, x: Temp<'s>, config: &Config) -> Temp<'s> {
        x.layer_norm(&self.weight, &self.bias, config.epsilon)
    }
}

struct Projection {
    weight: Weight,
    bias: Tensor,
}

impl Projection {
    fn project<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        x.linear(&self.weight) + &self.bias
    }
}

struct Block {
    attention_norm: Norm,
    query_key_value: Projection,
    attention_out: Projection,
    mlp_norm: Norm,
    mlp_in: Projection,
    mlp_out: Projection,
}

impl Block {
    /// `x` is `[tokens, width]`, and `seen` tokens came before it.
    #[profiled]
    fn attention<'s>(
        &self,
        x: Temp<'s>,
        cache: &mut [Tensor; 2],
        seen: usize,
        config: &Config,
    ) -> Temp<'s> {
        let tokens = x.size(0);
        let heads = self
            .query_key_value
            .project(self.attention_norm.normalise(x, config))
            .reshape([tokens, 3, config.heads, config.width / config.heads])
            .permute([1, 2, 0, 3]);
        let [keys, values] = cache;
        keys.assign_at(1, seen, heads.select(0, 1));
        values.assign_at(1, seen, heads.select(0, 2));

        let so_far = |cached: &Tensor| x.scope().lift(cached).narrow(1, 0, seen + tokens);
        let mixed = heads.select(0, 0).scaled_dot_product_attention(
            so_far(keys),
            so_far(values),
            Attention::causal_from(seen),
        );
        self.attention_out.project(mixed.transpose(0, 1).reshape([tokens, config.width]))
    }

    #[profiled]
    fn mlp<'s>(&self, x: Temp<'s>, config: &Config) -> Temp<'s> {
        self.mlp_out.project(self.mlp_in.project(self.mlp_norm.normalise(x, config)).gelu_tanh())
    }
}

/// The keys and values of the tokens so far, each `[heads, positions, head size]`.
pub(crate) struct Cache {
    layers: Vec<[Tensor; 2]>,
    /// How many tokens it holds. Lowering this forgets the last ones.
    pub(crate) len: usize,
}

pub(crate) struct Gpt2 {
    pub(crate) config: Config,
    token_embedding: Weight,
    position_embedding: Tensor,
    blocks: Vec<Block>,
    final_norm: Norm,
}

impl Gpt2 {
    pub(crate) fn load(
        config: Config,
        precision: Precision,
        source: Source,
    ) -> torch::Result<Self> {
        let width = config.width;
        let plain = |name: &str, shape: &[usize]| {
            source(name, shape).map(|it| it.to_dtype(precision.dtype()))
        };
        let norm = |name: &str| -> torch::Result<_> {
            Ok(Norm {
                weight: plain(&format!("{name}.weight"), &[width])?,
                bias: plain(&format!("{name}.bias"), &[width])?,
            })
        };
        // The file has `[inputs, outputs]`.
        let projection = |name: &str, shape: [usize; 2]| -> torch::Result<_> {
            let weight = precision.matrix(&source(&format!("{name}.weight"), &shape)?.t());
            Ok(Projection { weight, bias: plain(&format!("{name}.bias"), &shape[1..])? })
        };
        let block = |layer: usize| {
            let name = |part: &str| format!("h.{layer}.{part}");
            Ok(Block {
                attention_norm: norm(&name("ln_1"))?,
                query_key_value: projection(&name("attn.c_attn"), [width, 3 * width])?,
                attention_out: projection(&name("attn.c_proj"), [width, width])?,
                mlp_norm: norm(&name("ln_2"))?,
                mlp_in: projection(&name("mlp.c_fc"), [width, 4 * width])?,
                mlp_out: projection(&name("mlp.c_proj"), [4 * width, width])?,
            })
        };
        let tokens =
            precision.for_tokens().matrix(&source("wte.weight", &[config.vocabulary, width])?);
        Ok(Self {
            config,
            token_embedding: tokens,
            position_embedding: plain("wpe.weight", &[config.positions, width])?,
            blocks: (0..config.layers).map(block).collect::<torch::Result<_>>()?,
            final_norm: norm("ln_f")?,
        })
    }

    /// An empty cache with room for `positions` tokens.
    pub(crate) fn cache(&self, positions: usize) -> Cache {
        let shape = [self.config.heads, positions, self.config.width / self.config.heads];
        let empty = || torch::zeros(shape).to_dtype(self.position_embedding.dtype());
        Cache { layers: self.blocks.iter().map(|_| [empty(), empty()]).collect(), len: 0 }
    }

    /// Adds `tokens` to the cache, and gives the last block's result for each.
    fn hidden<'s>(&self, tokens: Temp<'s>, cache: &mut Cache) -> Temp<'s> {
        let mut x = {
            profile_span!("embedding");
            let positions = tokens.scope().lift(&self.position_embedding);
            tokens.embedding(&self.token_embedding).to_dtype(positions.dtype())
                + positions.narrow(0, cache.len, tokens.numel())
        };
        for (layer, (block, cached)) in self.blocks.iter().zip(&mut cache.layers).enumerate() {
            profile_span!("layer {layer}");
            x += block.attention(x, cached, cache.len, &self.config);
            x += block.mlp(x, &self.config);
        }
        cache.len += tokens.numel();
        x
    }

    #[profiled]
    fn head<'s>(&self, hidden: Temp<'s>) -> Temp<'s> {
        let normal = self.final_norm.normalise(hidden, &self.config);
        normal.linear(&self.token_embedding).to_dtype(DType::F32)
    }

    /// Adds `tokens` to the cache, and gives the scores of the token after them.
    #[scoped]
    pub(crate) fn logits(&self, tokens: &[u32], cache: &mut Cache) -> Tensor {
        let hidden = self.hidden(torch::tensor(tokens, [tokens.len()]), cache);
        escape!(self.head(hidden.select(0, -1)))
    }

    /// How surprised the model is by each token after the first, as a geometric mean.
    #[scoped(try)]
    pub(crate) fn perplexity(&self, tokens: &[u32]) -> torch::Result<Tensor> {
        let (count, tokens) = (tokens.len() - 1, torch::tensor(tokens, [tokens.len()]));
        let hidden = self.hidden(tokens.narrow(0, 0, count), &mut self.cache(count));
        Ok(escape!(
            self.head(hidden).cross_entropy(tokens.narrow(0, 1, count), Reduction::Mean).exp()
        ))
    }

    /// Adds `tokens` to the cache, and picks the next: the likeliest if `temperature` is 0.
    /// The inner scope joins this one, so the logits never leave the arena.
    #[scoped(try)]
    pub(crate) fn next_token(
        &self,
        tokens: &[u32],
        cache: &mut Cache,
        temperature: f32,
    ) -> torch::Result<Tensor> {
        let mut scores = lift!(self.logits(tokens, cache));
        profile_span!("sampling");
        if temperature > 0.0 {
            // The largest after adding Gumbel noise is a sample from the softmax.
            scores = scores / temperature - (-torch::rand(scores.shape()).log()).log();
        }
        Ok(escape!(scores.argmax(0, false)))
    }
}
