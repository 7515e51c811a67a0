//! The workloads that Burn runs too, written as a user would write them.

use torch::prelude::*;

use crate::workload::{Prepared, Size, Workload};

pub(crate) const COMPARED: &[Workload] = &[
    Workload::new("policy", 50, policy).reading(),
    Workload::new("particles", 5, particles),
    Workload::new("train", 20, train),
    Workload::new("decode_f32", 5, |size| transformer(Tokens::One(size.of(256)), DType::F32)),
    Workload::new("decode_f16", 5, |size| transformer(Tokens::One(size.of(256)), DType::F16))
        .half(),
    Workload::new("prefill_f32", 5, |size| transformer(Tokens::Many(size.of(512)), DType::F32)),
    Workload::new("prefill_f16", 5, |size| transformer(Tokens::Many(size.of(512)), DType::F16))
        .half(),
    Workload::new("gram", 20, gram).reading(),
    Workload::new("conv", 10, conv),
    Workload::new("matmul_f32", 10, |size| matmul(size, DType::F32)),
    Workload::new("matmul_f16", 10, |size| matmul(size, DType::F16)).half(),
    Workload::new("chain", 10, chain),
    Workload::new("sum", 20, sum),
    Workload::new("softmax", 20, softmax),
];

#[scoped]
pub(crate) fn random(shape: &[usize], scale: f32, dtype: DType) -> Tensor {
    escape!((torch::randn(shape) * scale).to_dtype(dtype))
}

/// Each layer's weight and bias.
fn mlp(sizes: &[usize]) -> Vec<[Tensor; 2]> {
    let layer = |pair: &[usize]| {
        [
            random(&[pair[1], pair[0]], (pair[0] as f32).powf(-0.5), DType::F32),
            random(&[pair[1]], 0.1, DType::F32),
        ]
    };
    sizes.windows(2).map(layer).collect()
}

/// The arithmetic of one pass through layers of these sizes.
fn mlp_flops(batch: usize, sizes: &[usize]) -> usize {
    2 * batch * sizes.windows(2).map(|pair| pair[0] * pair[1]).sum::<usize>()
}

fn policy(size: Size) -> Prepared {
    let (batch, sizes) = (size.of(256), [64, 256, 256, 256, 16]);
    let (layers, observations) = (mlp(&sizes), torch::randn([batch, 64]).to_vec::<f32>());
    Prepared::flops(mlp_flops(batch, &sizes), move || {
        scope!({
            let mut x = torch::tensor(&observations, [batch, 64]);
            for (at, [weight, bias]) in layers.iter().enumerate() {
                x = x.linear(weight) + bias;
                x = if at + 1 < layers.len() { x.relu() } else { x.softmax(1) };
            }
            let actions = escape!(x);
            std::hint::black_box(actions.to_vec::<f32>());
            actions
        })
    })
}

fn particles(size: Size) -> Prepared {
    let [p, v] = [(); 2].map(|()| torch::randn([size.of(4096), 4]));
    Prepared::bytes(20 * 5 * 4 * p.numel(), move || {
        let (positions, _velocities) = scope!(<mut p, mut v> {
            for _ in 0..20 {
                let d = p - p.mean_dim(0, true);
                let r = (d * d).sum_dim(1, true) + 0.1;
                v = v * 0.99 - d / (r * r.sqrt()) * 0.01;
                p += v * 0.01;
            }
            escape!((p, v))
        });
        positions
    })
}

fn train(size: Size) -> Prepared {
    let batch = size.of(256);
    let model = nn::Sequential::new()
        .then(nn::Linear::new(784, 1024))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(1024, 1024))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(1024, 10));
    let (x, classes) =
        (torch::randn([batch, 784]), (torch::rand([batch]) * 10).to_dtype(DType::I32));
    let (mut sgd, checked) = (optim::Sgd::new(&model, 0.01), model.parameters().swap_remove(0));
    // The first layer needs no gradient for its input.
    let flops = 3 * mlp_flops(batch, &[784, 1024, 1024, 10]) - mlp_flops(batch, &[784, 1024]);
    let step = move || {
        scope!(<x> {
            let loss = model.forward(x).cross_entropy(&classes, Reduction::Mean);
            loss.backward();
            sgd.step();
            sgd.zero_grad();
            escape!(loss.detach())
        })
    };
    Prepared::flops(flops, step).checking_the_change_of(checked)
}

/// What one call of a transformer is given.
#[derive(Clone, Copy)]
pub(crate) enum Tokens {
    /// One, which is the last of this many in the cache.
    One(usize),
    /// One, after a cache that is longer on each call. It has this many on average.
    Growing(usize),
    /// This many, which attend to each other.
    Many(usize),
}

/// Twelve GPT-2 blocks.
pub(crate) fn transformer(given: Tokens, dtype: DType) -> Prepared {
    const WEIGHTS: usize = 12 * 12 * 768 * 768;
    let (tokens, lengths) = match given {
        Tokens::One(cached) => (1, cached..=cached),
        Tokens::Growing(cached) => (1, cached / 2..=cached * 3 / 2),
        Tokens::Many(tokens) => (tokens, 1..=1),
    };
    let small = |shape: &[usize]| random(shape, 0.02, dtype);
    let affine = |outputs: usize, inputs: usize| [small(&[outputs, inputs]), small(&[outputs])];
    let norm = || [small(&[768]) + 1, small(&[768])];
    let blocks: Vec<_> = (0..12)
        .map(|_| {
            [
                norm(),
                affine(2304, 768),
                affine(768, 768),
                norm(),
                affine(3072, 768),
                affine(768, 3072),
            ]
        })
        .collect();
    let mut caches: Vec<_> = (0..12)
        .map(|_| [(); 2].map(|()| random(&[1, 12, *lengths.end(), 64], 1.0, dtype)))
        .collect();
    let x = random(&[1, tokens, 768], 1.0, dtype);

    fn linear<'s>(x: Temp<'s>, [weight, bias]: &[Tensor; 2]) -> Temp<'s> {
        x.linear(weight) + bias
    }
    fn normalise<'s>(x: Temp<'s>, [weight, bias]: &[Tensor; 2]) -> Temp<'s> {
        x.layer_norm(weight, bias, 1e-5)
    }
    let mut lengths = lengths.cycle();
    let call = move || {
        let cached = lengths.next().unwrap_or_default();
        scope!(<mut x> {
            for ([norm1, qkv, out, norm2, up, down], [keys, values]) in blocks.iter().zip(&mut caches) {
                profile_span!("block");
                let parts = linear(normalise(x, norm1), qkv).split(768, 2);
                let [q, k, v] = [0, 1, 2].map(|at| parts[at].reshape([1, tokens, 12, 64]).transpose(1, 2));
                let mixed = if tokens == 1 {
                    keys.assign_at(2, cached - 1, k);
                    values.assign_at(2, cached - 1, v);
                    let (k, v) = (lift!(keys).narrow(2, 0, cached), lift!(values).narrow(2, 0, cached));
                    q.scaled_dot_product_attention(k, v, Attention::default())
                } else {
                    q.scaled_dot_product_attention(k, v, Attention::causal())
                };
                x += linear(mixed.transpose(1, 2).reshape([1, tokens, 768]), out);
                x += linear(linear(normalise(x, norm2), up).gelu(), down);
            }
            escape!(x)
        })
    };
    match given {
        Tokens::One(cached) | Tokens::Growing(cached) => {
            Prepared::bytes((WEIGHTS + 12 * 2 * 768 * cached) * dtype.size(), call)
        }
        Tokens::Many(_) => Prepared::flops(2 * tokens * (WEIGHTS + 12 * 768 * tokens), call),
    }
}

fn gram(size: Size) -> Prepared {
    let n = size.of(1024);
    Prepared::flops(2 * n.pow(3), move || {
        scope!({
            let x = torch::randn([n, n]);
            let sum = escape!(x.matmul(x.t()).sum());
            std::hint::black_box(sum.item::<f32>());
            sum
        })
    })
}

fn conv(size: Size) -> Prepared {
    let image = torch::randn([1, 3, size.of(720), size.of(1280)]);
    let weights = [(3, 16), (16, 16), (16, 16), (16, 3)]
        .map(|(inputs, outputs)| random(&[outputs, inputs, 3, 3], 0.1, DType::F32));
    let same = Conv::default().padding(1);
    let flops = 2 * image.numel() / 3 * weights.iter().map(Tensor::numel).sum::<usize>();
    Prepared::flops(flops, move || {
        let [hidden @ .., last] = &weights;
        scope!(<image> {
            let x = hidden.iter().fold(image, |x, weight| x.conv2d(weight, same).relu());
            escape!(x.conv2d(last, same))
        })
    })
}

fn matmul(size: Size, dtype: DType) -> Prepared {
    let n = size.of(4096);
    let [a, b] = [(); 2].map(|()| random(&[n, n], 1.0, dtype));
    Prepared::flops(2 * n.pow(3), move || a.matmul(&b))
}

fn chain(size: Size) -> Prepared {
    let [a, b] = [(); 2].map(|()| torch::randn([size.of(1 << 26)]));
    Prepared::bytes(
        12 * a.numel(),
        move || scope!(<a, b> { escape!(((a * b + a).tanh() * 0.5 + b).relu() * a - 1.0) }),
    )
}

fn sum(size: Size) -> Prepared {
    let a = torch::randn([size.of(1 << 26)]);
    Prepared::bytes(4 * a.numel(), move || a.sum())
}

fn softmax(size: Size) -> Prepared {
    let scores = torch::randn([size.of(8192), size.of(4096)]);
    Prepared::bytes(8 * scores.numel(), move || scores.softmax(1))
}
