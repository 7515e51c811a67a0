//! Whole training steps.

use torch::prelude::*;

use crate::workload::{Prepared, Size, Workload};

pub(crate) const TRAINING: &[Workload] = &[
    Workload::new("train_gpt_256", 2, |size| gpt([16, size.of(256)], DType::F32)).adam(),
    Workload::new("train_gpt_2048", 2, |size| gpt([2, size.of(2048)], DType::F32))
        .adam()
        .fitting(400),
    Workload::new("train_cnn", 4, cnn).adam(),
    Workload::new("train_field", 10, field).adam(),
];

/// Steps of Adam on a `loss` of `input`, whose elements are the work.
fn learn<M: Module + 'static>(
    model: M,
    mut adam: optim::Adam,
    input: Tensor,
    loss: impl for<'s> Fn(&M, Temp<'s>) -> Temp<'s> + 'static,
) -> Prepared {
    let first_weight = model.parameters().swap_remove(0);
    let prepared = Prepared::elements(input.numel(), move || {
        scope!(<input> {
            let loss = loss(&model, input);
            loss.backward();
            adam.step();
            adam.zero_grad();
            escape!(loss.detach())
        })
    });
    prepared.checking_the_change_of(first_weight)
}

#[derive(Module)]
struct Block {
    before_attention: nn::LayerNorm,
    attention: nn::MultiheadAttention,
    feed_forward: nn::Sequential,
}

#[derive(Module)]
struct Gpt {
    tokens: nn::Embedding,
    blocks: Vec<Block>,
    head: nn::Linear,
}

/// Its weights are `F32`, and its products are done in `dtype`.
pub(crate) fn gpt(shape: [usize; 2], dtype: DType) -> Prepared {
    const WIDTH: usize = 384;
    const TOKENS: usize = 8192;
    let block = |_| Block {
        before_attention: nn::LayerNorm::new([WIDTH]),
        attention: nn::MultiheadAttention::new(WIDTH, 6),
        feed_forward: nn::Sequential::new()
            .then(nn::LayerNorm::new([WIDTH]))
            .then(nn::Linear::new(WIDTH, 4 * WIDTH))
            .then_fn(|x| x.gelu())
            .then(nn::Linear::new(4 * WIDTH, WIDTH)),
    };
    let model = Gpt {
        tokens: nn::Embedding::new(TOKENS, WIDTH),
        blocks: (0..6).map(block).collect(),
        head: nn::Linear::new(WIDTH, TOKENS),
    };
    let adam = optim::Adam::adamw(&model, 1e-4);
    learn(model, adam, torch::randint(0..TOKENS as i32, shape), move |model, ids| {
        let loss = || {
            let mut x = model.tokens.forward(ids);
            for block in &model.blocks {
                x += block
                    .attention
                    .self_attention(block.before_attention.forward(x), Attention::causal());
                x += block.feed_forward.forward(x);
            }
            model.head.forward(x).flatten(0, 1).cross_entropy(ids.flatten(0, 1), Reduction::Mean)
        };
        // Adam does not mind a fixed scale, which keeps the gradients in the range of halves.
        if dtype == DType::F16 { torch::autocast(true, loss) * 1024.0 } else { loss() }
    })
}

fn cnn(size: Size) -> Prepared {
    let mut model = nn::Sequential::new();
    for (inputs, outputs) in [(3, 32), (32, 64), (64, 128)] {
        model = model
            .then(nn::Conv2d::new(inputs, outputs, [3, 3], Conv::default().padding(1)))
            .then(nn::BatchNorm::new(outputs))
            .then_fn(|x| x.relu().max_pool2d(Window::new(2)));
    }
    let model = model.then_fn(|x| x.flatten(1, 3)).then(nn::Linear::new(128 * 8 * 8, 10));
    let (adam, batch) = (optim::Adam::new(&model, 1e-4), size.of(128));
    let labels = torch::randint(0..10, [batch]);
    learn(model, adam, torch::randn([batch, 3, 64, 64]), move |model, images| {
        model.forward(images).cross_entropy(&labels, Reduction::Mean)
    })
}

/// A hash grid of 16 levels, and a small network on its features.
#[derive(Module)]
struct Field {
    table: nn::Embedding,
    decoder: nn::Sequential,
}

fn field(size: Size) -> Prepared {
    let (entries, samples) = (size.of(1 << 20), size.of(1 << 16));
    let decoder = nn::Sequential::new()
        .then(nn::Linear::new(32, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, 3));
    let model = Field { table: nn::Embedding::new(entries, 2), decoder };
    let adam = optim::Adam::new(&model, 1e-4);
    let (shares, colours) = (torch::randn([samples, 16, 4, 1]), torch::randn([samples, 3]));
    learn(
        model,
        adam,
        torch::randint(0..entries as i32, [samples, 16, 4]),
        move |model, corners| {
            let features = (model.table.forward(corners) * &shares).sum_dim(2, false).flatten(1, 2);
            model.decoder.forward(features).mse_loss(&colours, Reduction::Mean)
        },
    )
}
