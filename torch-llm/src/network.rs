//! The transformer that Llama, Qwen2 and Qwen3 share. They differ only in which weights they have.

use torch::prelude::*;
use torch::weights::{Storage, Weight};

use crate::Precision;
use crate::source::{Config, Weights};

/// A position among the weights.
type Id = usize;

/// Tensors of the file that make one weight, end to end.
pub(crate) struct Request {
    pub(crate) names: Vec<String>,
    pub(crate) storage: Storage,
}

pub(crate) struct Network {
    pub(crate) config: Config,
    pub(crate) vocabulary: usize,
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
    /// The queries, keys and values.
    heads: Projections<3>,
    /// Qwen3's, for each query and each key.
    head_norms: Option<[Id; 2]>,
    mix: Projections<1>,
    feed_norm: Id,
    /// The gate, and what it lets through.
    widen: Projections<2>,
    narrow: Projections<1>,
}

/// Matrices that take the same input. Neighbours that a file has in one format are one product.
struct Projections<const N: usize> {
    /// Each with its bias, and with how many of the matrices it has.
    products: Vec<(Id, Option<Id>, usize)>,
    widths: [usize; N],
}

/// Checks each tensor's shape as it asks for it.
struct Planner<'a> {
    file: &'a Weights,
    precision: Precision,
    requests: Vec<Request>,
}

impl Planner<'_> {
    fn name(&self, layer: Option<usize>, part: &str, kind: &str) -> String {
        format!("{}.{kind}", self.file.name(layer, part))
    }

    fn has(&self, layer: Option<usize>, part: &str) -> bool {
        self.file.shape(&self.name(layer, part, "weight")).is_some()
    }

    /// The rows and the columns of a matrix.
    fn sizes(&self, layer: Option<usize>, part: &str) -> Result<[usize; 2], String> {
        let name = self.name(layer, part, "weight");
        let shape =
            self.file.shape(&name).ok_or_else(|| format!("it lacks the tensor {name:?}"))?;
        shape
            .try_into()
            .map_err(|_| format!("the tensor {name:?} has the shape {shape:?}, and is no matrix"))
    }

    fn request(
        &mut self,
        tensors: Vec<(String, Vec<usize>)>,
        storage: Storage,
    ) -> Result<Id, String> {
        for (name, wanted) in &tensors {
            match self.file.shape(name) {
                None => return Err(format!("it lacks the tensor {name:?}")),
                Some(shape) if shape != wanted => {
                    return Err(format!(
                        "the tensor {name:?} has the shape {shape:?}, and the model needs {wanted:?}"
                    ));
                }
                Some(_) => {}
            }
        }
        self.requests
            .push(Request { names: tensors.into_iter().map(|(name, _)| name).collect(), storage });
        Ok(self.requests.len() - 1)
    }

    fn vector(&mut self, layer: Option<usize>, part: &str, length: usize) -> Result<Id, String> {
        self.request(
            vec![(self.name(layer, part, "weight"), vec![length])],
            Storage::Float(DType::F32),
        )
    }

    fn table(&mut self, part: &str, shape: [usize; 2]) -> Result<Id, String> {
        self.request(
            vec![(self.name(None, part, "weight"), shape.into())],
            self.precision.storage(shape[1], true),
        )
    }

    fn projections<const N: usize>(
        &mut self,
        layer: Option<usize>,
        inputs: usize,
        parts: [(&str, usize); N],
    ) -> Result<Projections<N>, String> {
        let described = parts.map(|(part, width)| {
            let [weight, bias] = ["weight", "bias"].map(|kind| self.name(layer, part, kind));
            ((self.file.format(&weight), self.file.shape(&bias).is_some()), weight, bias, width)
        });
        let mut products = Vec::new();
        for run in described.chunk_by(|a, b| a.0 == b.0) {
            let matrices = run
                .iter()
                .map(|(_, name, _, width)| (name.clone(), vec![*width, inputs]))
                .collect();
            let weight = self.request(matrices, self.precision.storage(inputs, false))?;
            let biases =
                run.iter().map(|(_, _, name, width)| (name.clone(), vec![*width])).collect();
            let bias =
                run[0].0.1.then(|| self.request(biases, Storage::Float(DType::F32))).transpose()?;
            products.push((weight, bias, run.len()));
        }
        Ok(Projections { products, widths: parts.map(|(_, width)| width) })
    }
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
        let mut layers = Vec::new();
        for at in (0..config.layers).map(Some) {
            let [wide, _] = plan.sizes(at, "ffn_gate")?;
            layers.push(Layer {
                attention_norm: plan.vector(at, "attn_norm", width)?,
                heads: plan.projections(
                    at,
                    width,
                    [("attn_q", queries), ("attn_k", keys), ("attn_v", keys)],
                )?,
                head_norms: match plan.has(at, "attn_q_norm") {
                    true => Some([
                        plan.vector(at, "attn_q_norm", head)?,
                        plan.vector(at, "attn_k_norm", head)?,
                    ]),
                    false => None,
                },
                mix: plan.projections(at, queries, [("attn_output", width)])?,
                feed_norm: plan.vector(at, "ffn_norm", width)?,
                widen: plan.projections(at, width, [("ffn_gate", wide), ("ffn_up", wide)])?,
                narrow: plan.projections(at, wide, [("ffn_down", width)])?,
            });
        }
        let norm = plan.vector(None, "output_norm", width)?;
        let output = if plan.has(None, "output") {
            plan.table("output", [vocabulary, width])?
        } else {
            table
        };
        let divisors = plan
            .has(None, "rope_freqs")
            .then(|| plan.vector(None, "rope_freqs", head / 2))
            .transpose()?;
        let (dtype, weights, frequencies) = (precision.dtype(), Vec::new(), None);
        Ok((
            Self {
                config,
                vocabulary,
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

    /// Gives `dtype`, or `F32` where there is a bias.
    fn project<'s, const N: usize>(
        &self,
        x: Temp<'s>,
        projections: &Projections<N>,
        dtype: DType,
    ) -> [Temp<'s>; N] {
        let (mut results, mut at) = ([x; N], 0);
        for &(weight, bias, count) in &projections.products {
            let product = self.weights[weight].linear(x).to_dtype(dtype);
            let (all, mut start) = (bias.map_or(product, |bias| product + self.vector(bias)), 0);
            for (result, &width) in results.iter_mut().zip(&projections.widths).skip(at).take(count)
            {
                *result = all.narrow(1, start, width);
                start += width;
            }
            at += count;
        }
        results
    }

    /// The last layer's result for each token. The sum that runs through the layers is `F32`, since some models'
    /// would overflow a half. Weights in blocks are multiplied in `dtype`.
    ///
    /// `attend` gets a layer's number and its queries, keys and values as `[tokens, heads, size]`, in the cache's dtype.
    pub(crate) fn trunk<'s>(
        &self,
        tokens: Temp<'s>,
        positions: Temp<'s>,
        dtype: DType,
        mut attend: impl FnMut(usize, [Temp<'s>; 3]) -> Temp<'s>,
    ) -> Temp<'s> {
        expect_shape!(tokens, [let count]);
        expect_shape!(positions, [count]);
        let frequencies = self.frequencies.as_ref().expect("it is loaded");
        let mut x = self.weights[self.table].embedding(tokens);
        for (at, layer) in self.layers.iter().enumerate() {
            {
                profile_span!("attention");
                let heads = self.project(
                    self.normed(x, layer.attention_norm).to_dtype(dtype),
                    &layer.heads,
                    DType::F32,
                );
                let [query, key, value] =
                    heads.map(|all| all.unflatten(1, [all.size(1) / self.head, self.head]));
                let [query, key] = [0, 1].map(|which| {
                    let own = [query, key][which];
                    let own = layer.head_norms.map_or(own, |norms| self.normed(own, norms[which]));
                    own.rotary_embedding_at(
                        positions.unsqueeze(1),
                        frequencies,
                        self.config.rotary.pairs,
                    )
                });
                let mixed = attend(at, [query, key, value].map(|it| it.to_dtype(self.dtype)));
                x += self.project(mixed.flatten(1, 2).to_dtype(dtype), &layer.mix, DType::F32)[0];
            }
            profile_span!("feed_forward");
            let [gate, wide] = self
                .project(self.normed(x, layer.feed_norm).to_dtype(dtype), &layer.widen, dtype)
                .map(|it| it.to_dtype(DType::F32));
            x += self.project((gate.silu() * wide).to_dtype(dtype), &layer.narrow, DType::F32)[0];
        }
        x
    }

    /// The scores of every token, as `F32`, from what [`Self::trunk`] gives.
    #[profiled]
    pub(crate) fn logits<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        self.weights[self.output].linear(self.normed(x, self.norm)).to_dtype(DType::F32)
    }
}
