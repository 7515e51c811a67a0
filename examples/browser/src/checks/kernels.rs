//! Every op against PyTorch, and each kind of kernel at the sizes that choose it against plain loops.

use serde_json::Value;
use torch::prelude::*;
use torch::weights::{Loading, Storage};
use torch::{Quantization, Quantized};

use super::cases::{CASES, Op};
use super::fixtures::{dense, lines, tensor};
use super::reference::Dense;
use super::support::Rng;
use super::{Checks, Outcome, compare};

/// WGSL asks less of `sin`, `cos` and their inverses than the suite does of a native driver.
const TOLERANCE: f64 = 1e-3;
const HALF_TOLERANCE: f64 = 1e-2;

pub(super) async fn run(checks: &mut Checks) {
    let fixtures = lines(include_str!("../../../../tests/fixtures/ops.jsonl"));
    for (&(name, op), fixture) in CASES.iter().zip(&fixtures) {
        // WGSL lets a built-in function make anything of a NaN, and SwiftShader's `exp` gives infinity.
        if name == "exp_special" {
            continue;
        }
        checks.run(&format!("op {name}"), with_gradients(op, fixture)).await;
    }
    for (dtype, tolerance) in [(DType::F32, TOLERANCE), (DType::F16, HALF_TOLERANCE)] {
        for (name, shapes, op, reference) in SIZED {
            let check = async {
                let mut rng = Rng::new(1);
                let inputs: Vec<_> =
                    shapes.iter().map(|shape| Dense::random(shape, &mut rng)).collect();
                let tensors: Vec<_> =
                    inputs.iter().map(|input| input.upload().to_dtype(dtype)).collect();
                let output =
                    scope!({ escape!(op(&tensors.iter().map(|x| lift!(x)).collect::<Vec<_>>())) });
                compare(&output, &reference(&inputs), tolerance).await
            };
            checks.run(&format!("sized {name} {shapes:?} {dtype}"), check).await;
        }
    }
    for quantization in [Quantization::Int8, Quantization::Int4] {
        for sizes in [[1, 68], [40, 68], [1, 264], [5, 264]] {
            let name = format!("quantised {quantization:?} giving {sizes:?}");
            checks.run(&name, quantised(quantization, sizes)).await;
        }
    }
    let with_zero_points = async {
        let (codes, scales) = ([0x21, 0x43, 0x65, 0x87], torch::tensor(&[1.0f32, 0.5], [1, 2]));
        let weight = Quantized::affine([1, 8], Quantization::Int4, &codes, scales, &[1, 9])?;
        let sums = Dense { shape: vec![40, 1], data: vec![6.0 - 5.0; 40] };
        compare(&torch::ones([40, 8]).linear(&weight), &sums, 0.0).await?;
        compare(&torch::ones([1, 8]).linear(&weight), &sums.narrow(0, 0, 1), 0.0).await
    };
    checks.run("blocks with zero points", with_zero_points).await;
    let sampled = async {
        for (name, drawn, known) in super::draws::cases() {
            let data: Vec<_> = known.into_iter().map(|token| token as f64).collect();
            let known = Dense { shape: vec![data.len()], data };
            compare(&drawn, &known, 0.0).await.map_err(|why| format!("{name}: {why}"))?;
        }
        Ok(())
    };
    checks.run("the sampler of torch-llm", sampled).await;
    let positioned = async {
        let mut rng = Rng::new(4);
        let [q, k, v] = [1, 5, 5].map(|rows| Dense::random(&[1, 2, rows, 8], &mut rng));
        let [keys, values] = [&k, &v].map(|it| it.upload().pad(&[0, 0, 0, 200], 1e30));
        let options = Attention::causal_from(torch::tensor(&[4], [1]));
        let mixed = q.upload().scaled_dot_product_attention(keys, values, options);
        compare(&mixed, &plain_attention(&q, &k, &v), TOLERANCE).await
    };
    checks.run("attention at a position", positioned).await;
    for queries in [1, 40] {
        let windowed = async {
            let mut rng = Rng::new(5);
            let [q, k, v] =
                [queries, 90, 90].map(|rows| Dense::random(&[1, 2, rows, 16], &mut rng));
            let options = Attention::causal_from(90 - queries).window(7);
            let mixed = q.upload().scaled_dot_product_attention(k.upload(), v.upload(), options);
            let last = q.narrow(2, queries - 1, 1);
            let expected = plain_attention(&last, &k.narrow(2, 83, 7), &v.narrow(2, 83, 7));
            compare(&mixed.narrow(2, queries - 1, 1), &expected, TOLERANCE).await
        };
        checks.run(&format!("a model's window with {queries} queries"), windowed).await;
    }
    for (at, name) in [(12, "Q2_K"), (13, "Q3_K"), (14, "IQ4_XS")] {
        checks.run(&format!("a model's weight in {name}"), in_blocks(at, name)).await;
    }
    let random = async {
        let moments = scope!({
            let x = torch::randn([100_000]);
            escape!(torch::stack(&[x.mean(), x.square().mean(), torch::rand([100_000]).mean()], 0))
        });
        compare(&moments, &Dense { shape: vec![3], data: vec![0.0, 1.0, 0.5] }, 0.03).await
    };
    checks.run("random numbers", random).await;
    checks.run("a kernel whose count is on the GPU", indirect()).await;
    let singular = async {
        let matrices = torch::tensor(&[1.0f32, 2.0, 2.0, 4.0, 2.0, 0.0, 0.0, 4.0], [2, 2, 2]);
        let (solutions, info) = matrices.solve_ex(torch::ones([2]));
        let data = vec![f64::NAN, f64::NAN, 0.5, 0.25];
        compare(&solutions, &Dense { shape: vec![2, 2], data }, TOLERANCE).await?;
        compare(&info, &Dense { shape: vec![2], data: vec![2.0, 0.0] }, 0.0).await
    };
    checks.run("a singular matrix", singular).await;
}

/// A weight from a GGUF file, small and large, against the values that the `gguf` package gives it.
async fn in_blocks(at: usize, name: &str) -> Outcome {
    macro_rules! file {
        ($name:literal) => {
            ($name, &include_bytes!(concat!("../../../../tests/fixtures/files/", $name))[..])
        };
    }
    let parts = [file!("formats-00001-of-00002.gguf"), file!("formats-00002-of-00002.gguf")];
    let (file, (npy, bytes)) = (torch::gguf::Gguf::from_parts(parts)?, file!("formats.npy"));
    let values = torch::npy::from_bytes(npy, bytes)?.select(0, at).read::<f32>().await?;
    let own = Dense { shape: vec![3, 512], data: values.into_iter().map(f64::from).collect() };
    for [rows, copies] in [[1, 2], [1, 43], [20, 43]] {
        let x = Dense::random(&[rows, 512], &mut Rng::new(6));
        let weight = Loading::new(&file, &vec![name; copies], Storage::Float(DType::F32))?;
        let product = x.upload().linear(&weight.finish(&file)?);
        let expected = x.matmul(&own.transpose(0, 1)).take(1, &[0, 1, 2].repeat(copies));
        compare(&product, &expected, TOLERANCE).await?;
    }
    Ok(())
}

/// 100 live rows start two workgroups of 64.
async fn indirect() -> Outcome {
    let tally = torch::Kernel::new(
        "tally",
        "@group(0) @binding(0) var<storage, read_write> threads: atomic<u32>;
        @compute @workgroup_size(64)
        fn main() { atomicAdd(&threads, 1u); }",
    )?;
    let [threads] = scope!({
        let (_, count) = torch::arange(1000).remainder(10).eq(0).compact(1000);
        escape!(tally.on(count.scope()).output("threads", []).run_indirect(count, 1000))
    });
    compare(&threads, &Dense { shape: vec![], data: vec![128.0] }, 0.0).await
}

async fn with_gradients(op: Op, fixture: &Value) -> Outcome {
    let param = |input: Tensor| match input.dtype().is_floating_point() {
        true => Param::new(input),
        false => Param::buffer(input),
    };
    let inputs = fixture["inputs"].as_array().ok_or("no inputs")?;
    let params: Vec<_> = inputs.iter().map(tensor).map(param).collect();
    let output = scope!({
        let output = op(&params.iter().map(|param| lift!(param)).collect::<Vec<_>>());
        if output.requires_grad() {
            output.backward_with((torch::arange(output.numel()) % 5 - 1.5).reshape(output.shape()));
        }
        escape!(output)
    });
    compare(&output, &dense(&fixture["output"]).0, TOLERANCE).await?;
    for (at, param) in params.iter().enumerate() {
        let expected = &fixture["grads"][at];
        if !expected.is_null() && param.shape().numel() > 0 {
            compare(&param.grad().ok_or("no gradient")?, &dense(expected).0, TOLERANCE).await?;
        }
    }
    Ok(())
}

/// Each group's extreme is -1 and the rest are eighths, so the weights are exact in either size.
async fn quantised(quantization: Quantization, [rows, cols]: [usize; 2]) -> Outcome {
    let mut rng = Rng::new(2);
    let weight = Dense::from_fn(&[cols, 256], |at| match at[1] % 32 {
        0 => -1.0,
        _ => (rng.below(15) as f64 - 7.0) / 8.0,
    });
    let x = Dense::random(&[rows, 256], &mut Rng::new(3));
    let product = x.upload().linear(Quantized::new(&weight.upload(), quantization));
    compare(&product, &x.matmul(&weight.transpose(0, 1)), TOLERANCE).await
}

/// A name, the shapes of the inputs, the op, and what it should give.
type Sized = (&'static str, &'static [&'static [usize]], Op, fn(&[Dense]) -> Dense);

const fn product(shapes: &'static [&'static [usize]]) -> Sized {
    ("matmul", shapes, |x| x[0].matmul(x[1]).relu(), |x| x[0].matmul(&x[1]).map(|y| y.max(0.0)))
}

const fn linear(shapes: &'static [&'static [usize]]) -> Sized {
    ("linear", shapes, |x| x[0].linear(x[1]), |x| x[0].matmul(&x[1].transpose(0, 1)))
}

const fn gated(shapes: &'static [&'static [usize]]) -> Sized {
    let op: Op = |x| {
        let pairs =
            x[0].rms_norm(x[1].select(0, 0), 0.0).linear(x[1]).unflatten(1, [x[1].size(0) / 2, 2]);
        pairs.select(2, 0).relu() + pairs.select(2, 1).abs()
    };
    ("gated", shapes, op, |x| {
        let squares = x[0].map(|it| it * it / x[0].shape[1] as f64).sum(1);
        let normal = x[0]
            .zip(&squares, |it, mean| it / mean.sqrt())
            .zip(&x[1].narrow(0, 0, 1), |a, b| a * b);
        let product = normal.matmul(&x[1].transpose(0, 1));
        Dense::from_fn(&[x[0].shape[0], x[1].shape[0] / 2], |at| {
            product.get(&[at[0], 2 * at[1]]).max(0.0) + product.get(&[at[0], 2 * at[1] + 1]).abs()
        })
    })
}

const fn softmax(shapes: &'static [&'static [usize]]) -> Sized {
    ("softmax", shapes, |x| x[0].softmax(1) * 500, |x| x[0].softmax(1).map(|p| p * 500.0))
}

const fn sum(shapes: &'static [&'static [usize]]) -> Sized {
    ("sum", shapes, |x| x[0].sum_dim(0, true), |x| x[0].sum(0))
}

const fn conv(shapes: &'static [&'static [usize]]) -> Sized {
    let op: Op = |x| x[0].conv2d(x[1], Conv::default().groups(x[0].shape()[1] / x[1].shape()[1]));
    ("conv", shapes, op, |x| plain_conv(&x[0], &x[1]))
}

const fn attention(shapes: &'static [&'static [usize]]) -> Sized {
    let op: Op = |x| {
        let earlier = x[1].shape()[2] - x[0].shape()[2];
        x[0].scaled_dot_product_attention(x[1], x[2], Attention::causal_from(earlier))
    };
    ("attention", shapes, op, |x| plain_attention(&x[0], &x[1], &x[2]))
}

const SIZED: &[Sized] = &[
    ("map", &[&[300, 256], &[256]], |x| x[0] * x[1] + 1, |x| x[0].zip(&x[1], |a, b| a * b + 1.0)),
    ("map", &[&[70_001]], |x| x[0].tanh(), |x| x[0].map(f64::tanh)),
    ("transpose", &[&[320, 256]], |x| x[0].t() + 1, |x| x[0].transpose(0, 1).map(|a| a + 1.0)),
    ("transpose", &[&[301, 259]], |x| x[0].t(), |x| x[0].transpose(0, 1)),
    softmax(&[&[17, 4096]]),
    softmax(&[&[2, 40_001]]),
    softmax(&[&[700, 100]]),
    sum(&[&[70_001]]),
    sum(&[&[3000, 36]]),
    product(&[&[1, 768], &[768, 100]]),
    product(&[&[7, 4101], &[4101, 5]]),
    product(&[&[36, 20], &[20, 44]]),
    product(&[&[30, 65, 37], &[30, 37, 67]]),
    product(&[&[32, 132, 36], &[32, 36, 136]]),
    product(&[&[64, 2048], &[2048, 64]]),
    product(&[&[130, 2048], &[2048, 126]]),
    linear(&[&[1, 768], &[256, 768]]),
    linear(&[&[256, 64], &[256, 64]]),
    linear(&[&[5, 2056], &[36, 2056]]),
    gated(&[&[1, 64], &[24, 64]]),
    gated(&[&[5, 64], &[1032, 64]]),
    gated(&[&[37, 64], &[40, 64]]),
    (
        "products of one input",
        &[&[3, 256], &[260, 256], &[8, 256]],
        |x| x[0].linear(x[1]).narrow(1, 0, 8) + x[0].linear(x[2]).flip(1),
        |x| {
            let [a, b] = [1, 2].map(|at| x[0].matmul(&x[at].transpose(0, 1)));
            Dense::from_fn(&b.shape, |at| a.get(at) + b.get(&[at[0], 7 - at[1]]))
        },
    ),
    conv(&[&[1, 3, 66, 130], &[16, 3, 3, 3]]),
    conv(&[&[1, 32, 18, 18], &[64, 32, 3, 3]]),
    conv(&[&[1, 8, 98, 98], &[8, 1, 3, 3]]),
    conv(&[&[1, 6, 16, 20], &[6, 1, 5, 5]]),
    conv(&[&[1, 32, 9, 9], &[2, 32, 3, 3]]),
    conv(&[&[1, 2, 514, 514], &[8, 2, 3, 3]]),
    conv(&[&[1, 17, 82, 82], &[32, 17, 3, 3]]),
    (
        "padded conv",
        &[&[1, 16, 80, 80], &[32, 16, 3, 3]],
        |x| x[0].conv2d(x[1], Conv::default().padding(1)).narrow(2, 1, 78).narrow(3, 1, 78),
        |x| plain_conv(&x[0], &x[1]),
    ),
    attention(&[&[1, 2, 130, 64], &[1, 2, 130, 64], &[1, 2, 130, 64]]),
    attention(&[&[1, 4, 1, 64], &[1, 4, 300, 64], &[1, 4, 300, 64]]),
    attention(&[&[1, 2, 1, 16], &[1, 2, 1500, 16], &[1, 2, 1500, 16]]),
    ("sort", &[&[5001]], |x| x[0].sort(0, false).0, |x| sorted(&x[0])),
    ("topk", &[&[9000]], |x| x[0].topk(9, 0, false).0, |x| sorted(&x[0]).narrow(0, 0, 9)),
    ("cumsum", &[&[70_000]], |x| x[0].cumsum(0), |x| decaying_sums(&x[0], 1.0)),
    ("scan", &[&[9001]], |x| x[0].linear_scan(0.875, 0, false), |x| decaying_sums(&x[0], 0.875)),
    (
        "conv of parts",
        &[&[1, 2, 4, 4], &[1, 2, 8, 8], &[3, 4, 3, 3]],
        |x| torch::cat(&[x[0].upsample_nearest2d(8), x[1]], 1).conv2d(x[2], Conv::default()),
        |x| {
            let joined = Dense::from_fn(&[1, 4, 8, 8], |at| match at[1] {
                0 | 1 => x[0].get(&[0, at[1], at[2] / 2, at[3] / 2]),
                _ => x[1].get(&[0, at[1] - 2, at[2], at[3]]),
            });
            plain_conv(&joined, &x[2])
        },
    ),
];

fn sorted(x: &Dense) -> Dense {
    let mut sorted = x.clone();
    sorted.data.sort_by(f64::total_cmp);
    sorted
}

fn decaying_sums(x: &Dense, factor: f64) -> Dense {
    let mut sum = 0.0;
    Dense::from_fn(&x.shape, |at| {
        sum = factor * sum + x.get(at);
        sum
    })
}

fn plain_conv(x: &Dense, w: &Dense) -> Dense {
    let (outputs, inputs, side) = (w.shape[0], w.shape[1], w.shape[2]);
    let shape = [x.shape[0], outputs, x.shape[2] + 1 - side, x.shape[3] + 1 - side];
    let (height, width, taps) = (x.shape[2], x.shape[3], inputs * side * side);
    Dense::from_fn(&shape, |at| {
        let first = at[0] * x.shape[1] + at[1] / (outputs * inputs / x.shape[1]) * inputs;
        let term = |tap: usize| {
            let (channel, row, column) = (tap / side / side, tap / side % side, tap % side);
            let pixel = ((first + channel) * height + at[2] + row) * width + at[3] + column;
            x.data[pixel] * w.data[at[1] * taps + tap]
        };
        (0..taps).map(term).sum()
    })
}

/// The queries are the last of the keys' positions.
fn plain_attention(q: &Dense, k: &Dense, v: &Dense) -> Dense {
    let (scores, earlier) = (q.matmul(&k.transpose(2, 3)), k.shape[2] - q.shape[2]);
    let masked = Dense::from_fn(&scores.shape, |at| match at[3] <= at[2] + earlier {
        true => scores.get(at) / (q.shape[3] as f64).sqrt(),
        false => f64::NEG_INFINITY,
    });
    masked.softmax(3).matmul(v)
}
