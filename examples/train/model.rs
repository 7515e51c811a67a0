//! A small transformer that predicts the next character.

use torch::prelude::*;

#[derive(Module)]
struct Block {
    norm1: nn::LayerNorm,
    attention: nn::MultiheadAttention,
    norm2: nn::LayerNorm,
    mlp: nn::Sequential,
}

#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub(crate) context: usize,
    pub(crate) width: usize,
    pub(crate) layers: usize,
    pub(crate) dropout: f64,
}

#[derive(Module)]
pub(crate) struct Model {
    characters: nn::Embedding,
    positions: nn::Embedding,
    blocks: Vec<Block>,
    norm: nn::LayerNorm,
    head: nn::Linear,
}

impl Model {
    pub(crate) fn new(
        vocabulary: usize,
        Config { context, width, layers, dropout }: Config,
    ) -> Self {
        let block = |_| Block {
            norm1: nn::LayerNorm::new([width]),
            attention: nn::MultiheadAttention::new(width, 4),
            norm2: nn::LayerNorm::new([width]),
            mlp: nn::Sequential::new()
                .then(nn::Linear::new(width, 4 * width))
                .then_fn(|x| x.gelu())
                .then(nn::Linear::new(4 * width, width))
                .then(nn::Dropout::new(dropout)),
        };
        Self {
            characters: nn::Embedding::new(vocabulary, width),
            positions: nn::Embedding::new(context, width),
            blocks: (0..layers).map(block).collect(),
            norm: nn::LayerNorm::new([width]),
            head: nn::Linear::new(width, vocabulary),
        }
    }

    /// One step on windows of text, `[batch, context + 1]`, as one scope and one plan. Gives the loss.
    #[scoped(try)]
    pub(crate) fn train_step(
        &self,
        optimizer: &mut impl Optimizer,
        windows: &[i32],
        batch: usize,
    ) -> torch::Result<Tensor> {
        let windows = torch::tensor(windows, [batch, windows.len() / batch]);
        let logits = self.forward(windows.i((.., ..-1)));
        let loss =
            logits.flatten(0, 1).cross_entropy(windows.i((.., 1..)).flatten(0, 1), Reduction::Mean);
        loss.backward();
        optim::clip_grad_norm(self, 1.0);
        optimizer.step();
        optimizer.zero_grad();
        Ok(escape!(loss.detach()))
    }

    /// Draws the character that follows `text`.
    #[scoped(try)]
    pub(crate) fn sample(&self, text: &[i32]) -> torch::Result<i32> {
        let recent = &text[text.len().saturating_sub(self.positions.weight.shape()[0])..];
        let logits = self.forward(torch::tensor(recent, [1, recent.len()])).i((0, -1));
        (logits / 0.8).softmax(0).multinomial(1, false).try_item()
    }
}

impl Forward for Model {
    fn forward<'s>(&self, text: Temp<'s>) -> Temp<'s> {
        let mut x = self.characters.forward(text)
            + text.scope().lift(&self.positions.weight).narrow(0, 0, text.size(-1));
        for block in &self.blocks {
            x += block.attention.self_attention(block.norm1.forward(x), Attention::causal());
            x += block.mlp.forward(block.norm2.forward(x));
        }
        self.head.forward(self.norm.forward(x))
    }
}
