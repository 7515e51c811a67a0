//! GPT-2, with a key-value cache. Parameters have Hugging Face's names and layouts.

use torch::prelude::*;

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

/// The weight and bias of a projection or a norm.
struct Affine {
    weight: Tensor,
    bias: Tensor,
}

impl Affine {
    fn load(source: Source, name: &str, shape: &[usize]) -> torch::Result<Self> {
        Ok(Self {
            weight: source(&format!("{name}.weight"), shape)?,
            bias: source(&format!("{name}.bias"), &shape[shape.len() - 1..])?,
        })
    }

    fn project<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        x.matmul(&self.weight) + &self.bias
    }

    fn normalise<'s>(&self, x: Temp<'s>, config: &Config) -> Temp<'s> {
        x.layer_norm(&self.weight, &self.bias, config.epsilon)
    }
}

struct Block {
    attention_norm: Affine,
    query_key_value: Affine,
    attention_out: Affine,
    mlp_norm: Affine,
    mlp_in: Affine,
    mlp_out: Affine,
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
    token_embedding: Tensor,
    position_embedding: Tensor,
    blocks: Vec<Block>,
    final_norm: Affine,
}

impl Gpt2 {
    pub(crate) fn load(config: Config, source: Source) -> torch::Result<Self> {
        let width = config.width;
        let block = |layer: usize| {
            let part = |name: &str, shape: &[usize]| {
                Affine::load(source, &format!("h.{layer}.{name}"), shape)
            };
            Ok(Block {
                attention_norm: part("ln_1", &[width])?,
                query_key_value: part("attn.c_attn", &[width, 3 * width])?,
                attention_out: part("attn.c_proj", &[width, width])?,
                mlp_norm: part("ln_2", &[width])?,
                mlp_in: part("mlp.c_fc", &[width, 4 * width])?,
                mlp_out: part("mlp.c_proj", &[4 * width, width])?,
            })
        };
        Ok(Self {
            config,
            token_embedding: source("wte.weight", &[config.vocabulary, width])?,
            position_embedding: source("wpe.weight", &[config.positions, width])?,
            blocks: (0..config.layers).map(block).collect::<torch::Result<_>>()?,
            final_norm: Affine::load(source, "ln_f", &[width])?,
        })
    }

    /// An empty cache with room for `positions` tokens.
    pub(crate) fn cache(&self, positions: usize) -> Cache {
        let empty =
            || torch::zeros([self.config.heads, positions, self.config.width / self.config.heads]);
        Cache { layers: self.blocks.iter().map(|_| [empty(), empty()]).collect(), len: 0 }
    }

    /// Adds `tokens` to the cache, and gives the scores of the token after them.
    #[scoped]
    pub(crate) fn logits(&self, tokens: &[u32], cache: &mut Cache) -> Tensor {
        let mut x = {
            profile_span!("embedding");
            let positions = lift!(self.position_embedding).narrow(0, cache.len, tokens.len());
            torch::tensor(tokens, [tokens.len()]).embedding(&self.token_embedding) + positions
        };
        for (layer, (block, cached)) in self.blocks.iter().zip(&mut cache.layers).enumerate() {
            profile_span!("layer {layer}");
            x += block.attention(x, cached, cache.len, &self.config);
            x += block.mlp(x, &self.config);
        }
        cache.len += tokens.len();

        profile_span!("head");
        escape!(
            self.final_norm.normalise(x.select(0, -1), &self.config).linear(&self.token_embedding)
        )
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
