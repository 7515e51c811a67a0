//! The workloads, written as a user would write them.

use torch::prelude::*;

/// One call of a workload, which gives the tensor to check.
type Call = Box<dyn FnMut() -> Tensor>;

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) calls_per_batch: usize,
    /// The arithmetic of one call, where a rate of it is telling.
    pub(crate) flops: Option<f64>,
    /// The relative error allowed.
    pub(crate) tolerance: f64,
    /// Makes the inputs, on the default device.
    pub(crate) prepare: fn() -> Call,
}

const fn workload(name: &'static str, calls_per_batch: usize, prepare: fn() -> Call) -> Workload {
    Workload { name, calls_per_batch, flops: None, tolerance: 1e-3, prepare }
}

const HALF: f64 = 1e-2;
const MATMUL_FLOPS: Option<f64> = Some(2.0 * 4096.0 * 4096.0 * 4096.0);

pub(crate) const WORKLOADS: &[Workload] = &[
    workload("policy", 50, policy),
    workload("particles", 5, particles),
    workload("train", 20, train),
    workload("decode_f32", 5, || transformer(1, DType::F32)),
    Workload { tolerance: HALF, ..workload("decode_f16", 5, || transformer(1, DType::F16)) },
    workload("prefill_f32", 5, || transformer(512, DType::F32)),
    Workload { tolerance: HALF, ..workload("prefill_f16", 5, || transformer(512, DType::F16)) },
    workload("gram", 20, gram),
    workload("conv", 10, conv),
    Workload { flops: MATMUL_FLOPS, ..workload("matmul_f32", 10, || matmul(DType::F32)) },
    Workload {
        flops: MATMUL_FLOPS,
        tolerance: HALF,
        ..workload("matmul_f16", 10, || matmul(DType::F16))
    },
    workload("chain", 10, chain),
    workload("sum", 20, sum),
    workload("softmax", 20, softmax),
];

#[scoped]
fn random(shape: &[usize], scale: f32, dtype: DType) -> Tensor {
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

fn policy() -> Call {
    let (layers, observations) =
        (mlp(&[64, 256, 256, 256, 16]), torch::randn([256, 64]).to_vec::<f32>());
    Box::new(move || {
        scope!({
            let mut x = torch::tensor(&observations, [256, 64]);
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

fn particles() -> Call {
    let (p, v) = (torch::randn([4096, 4]), torch::randn([4096, 4]));
    Box::new(move || {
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

fn train() -> Call {
    let model = nn::Sequential::new()
        .then(nn::Linear::new(784, 1024))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(1024, 1024))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(1024, 10));
    let (x, classes) = (torch::randn([256, 784]), (torch::rand([256]) * 10).to_dtype(DType::I32));
    let (mut sgd, checked) = (optim::Sgd::new(&model, 0.01), model.parameters().swap_remove(0));
    Box::new(move || {
        scope!(<x> {
            model.forward(x).cross_entropy(&classes, Reduction::Mean).backward();
            sgd.step();
            sgd.zero_grad();
        });
        checked.tensor()
    })
}

/// Twelve GPT-2 blocks. One token is decoded against a cache of 256; more attend to each other.
fn transformer(tokens: usize, dtype: DType) -> Call {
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
    let mut caches: Vec<_> =
        (0..12).map(|_| [(); 2].map(|()| random(&[1, 12, 256, 64], 1.0, dtype))).collect();
    let x = random(&[1, tokens, 768], 1.0, dtype);

    fn linear<'s>(x: Temp<'s>, [weight, bias]: &[Tensor; 2]) -> Temp<'s> {
        x.linear(weight) + bias
    }
    fn normalise<'s>(x: Temp<'s>, [weight, bias]: &[Tensor; 2]) -> Temp<'s> {
        x.layer_norm(weight, bias, 1e-5)
    }
    Box::new(move || {
        scope!(<mut x> {
            for ([norm1, qkv, out, norm2, up, down], [keys, values]) in blocks.iter().zip(&mut caches) {
                profile_span!("block");
                let parts = linear(normalise(x, norm1), qkv).split(768, 2);
                let [q, k, v] = [0, 1, 2].map(|at| parts[at].reshape([1, tokens, 12, 64]).transpose(1, 2));
                let mixed = if tokens == 1 {
                    keys.assign_at(2, 255, k);
                    values.assign_at(2, 255, v);
                    q.scaled_dot_product_attention(&*keys, &*values, Attention::default())
                } else {
                    q.scaled_dot_product_attention(k, v, Attention::causal())
                };
                x += linear(mixed.transpose(1, 2).reshape([1, tokens, 768]), out);
                x += linear(linear(normalise(x, norm2), up).gelu(), down);
            }
            escape!(x)
        })
    })
}

fn gram() -> Call {
    Box::new(|| {
        scope!({
            let x = torch::randn([1024, 1024]);
            let sum = escape!(x.matmul(x.t()).sum());
            std::hint::black_box(sum.item::<f32>());
            sum
        })
    })
}

fn conv() -> Call {
    let image = torch::randn([1, 3, 720, 1280]);
    let weights = [(3, 16), (16, 16), (16, 16), (16, 3)]
        .map(|(inputs, outputs)| random(&[outputs, inputs, 3, 3], 0.1, DType::F32));
    let same = Conv::default().padding(1);
    Box::new(move || {
        let [hidden @ .., last] = &weights;
        scope!(<image> { escape!(hidden.iter().fold(image, |x, weight| x.conv2d(weight, same).relu()).conv2d(last, same)) })
    })
}

fn matmul(dtype: DType) -> Call {
    let [a, b] = [(); 2].map(|()| random(&[4096, 4096], 1.0, dtype));
    Box::new(move || a.matmul(&b))
}

fn chain() -> Call {
    let (a, b) = (torch::randn([1 << 26]), torch::randn([1 << 26]));
    Box::new(move || scope!(<a, b> { escape!(((a * b + a).tanh() * 0.5 + b).relu() * a - 1.0) }))
}

fn sum() -> Call {
    let a = torch::randn([1 << 26]);
    Box::new(move || a.sum())
}

fn softmax() -> Call {
    let scores = torch::randn([8192, 4096]);
    Box::new(move || scores.softmax(1))
}
