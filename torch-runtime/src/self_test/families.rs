//! One small job for each family of kernel, with its result from the definition in `f64`.

use torch_shaders::DType::{self, F16, F32, I32};

use crate::autograd::{GradMode, grad};
use crate::error::Result;
use crate::ops::{Attention, BlockFormat, Conv, Quantization, Quantized, Recurrence, Window};
use crate::shape::Shape;
use crate::tensor::{Escape, Scope, Temp};

pub(super) struct Family {
    pub(super) name: &'static str,
    pub(super) record: for<'s> fn(Scope<'s>) -> Job<'s>,
}

type Job<'s> = Result<(Temp<'s>, Expected)>;

const fn family(name: &'static str, record: for<'s> fn(Scope<'s>) -> Job<'s>) -> Family {
    Family { name, record }
}

pub(super) const FAMILIES: &[Family] = &[
    family("elementwise", |scope| elementwise(scope, F32)),
    family("elementwise, f16", |scope| elementwise(scope, F16)),
    family("functions", functions),
    family("infinity and NaN", non_finite),
    family("integers", integers),
    family("random numbers", random),
    family("transpose", |scope| transpose(scope, [256, 256], F32)),
    family("transpose, odd f16", |scope| transpose(scope, [263, 257], F16)),
    family("gather and scatter", indexed),
    family("softmax", softmax),
    family("long sum", |scope| sums(scope, [3, 40_001], 1)),
    family("sums of columns", |scope| sums(scope, [700, 40], 0)),
    family("vector product", |scope| product(scope, [1, 768, 200], F32)),
    family("small product", |scope| product(scope, [37, 50, 43], F32)),
    family("split product", |scope| product(scope, [20, 4096, 24], F32)),
    family("large product", |scope| product(scope, large(scope), F32)),
    family("large product, f16", |scope| product(scope, large(scope), F16)),
    family("quantised product", |scope| quantized::<40>(scope, F32)),
    family("quantised product, large", |scope| quantized::<300>(scope, F32)),
    family("quantised product, f16", |scope| quantized::<300>(scope, F16)),
    family("normed product", normed_product),
    family("normed product, Q4_K", normed_blocks),
    family("narrow layers", |scope| layers(scope, F32)),
    family("narrow layers, f16", |scope| layers(scope, F16)),
    family("gradient of narrow layers", layers_gradient),
    family("convolution", |scope| convolution::<20>(scope, [3, 8], F32)),
    family("convolution, many channels", |scope| convolution::<20>(scope, [40, 48], F32)),
    family("convolution, Winograd", |scope| convolution::<80>(scope, [16, 32], F32)),
    family("convolution, large", |scope| convolution::<520>(scope, [3, 8], F32)),
    family("convolution, few pixels, f16", |scope| convolution::<32>(scope, [64, 32], F16)),
    family("convolution, f16", |scope| convolution::<64>(scope, [5, 32], F16)),
    family("convolution, large window", large_window),
    family("convolutions in a row, f16", convolutions_in_a_row),
    family("squeeze and excite", squeeze_and_excite),
    family("attention, many queries", |scope| attention(scope, [390, 400], F32)),
    family("attention, one query", |scope| attention(scope, [1, 90], F32)),
    family("attention", |scope| attention(scope, [70, 90], F32)),
    family("attention, f16", |scope| attention(scope, [70, 90], F16)),
    family("attention, many keys", |scope| attention(scope, [1, 1100], F32)),
    family("attention's gradient", |scope| attention_gradient::<16>(scope, F32)),
    family("attention's gradient, f16", |scope| attention_gradient::<32>(scope, F16)),
    family("pooling", pooling),
    family("resizing", resizing),
    family("sorting", sorting),
    family("running sum", running_sum),
    family("Fourier transform", fourier),
    family("recurrent layer", recurrent),
    family("inverse", inverse),
    family("Cholesky factor", cholesky),
    family("eigenvectors", eigenvectors),
    family("singular vectors", singular_vectors),
];

/// Sizes that get large tiles, unless that would take a software adapter seconds.
fn large(scope: Scope) -> [usize; 3] {
    if scope.device().is_software() { [420, 400, 408] } else { [2048, 1024, 2048] }
}

/// What a result should be: some of its elements, by position.
pub(super) struct Expected {
    elements: Vec<(usize, f64)>,
    /// Relative to an element, or to 1 if that is larger.
    tolerance: f64,
}

impl Expected {
    /// The elements of a result like `like`, each of which takes `cost` steps. Where all of them would
    /// take long, an even spread is worked out.
    fn new(like: Temp, cost: usize, element: impl Fn(usize) -> f64) -> Self {
        const STEPS: usize = 1 << 21;
        let spacing = (like.numel() * cost / STEPS) | 1;
        Self {
            elements: (0..like.numel()).step_by(spacing).map(|at| (at, element(at))).collect(),
            tolerance: if like.dtype() == F16 { 4e-3 } else { 2e-4 },
        }
    }

    /// What is wrong with `values`, if anything. Memory that no kernel wrote holds NaN.
    pub(super) fn fault_in(&self, values: &[f32]) -> Option<String> {
        let is_wrong = |&&(at, right): &&(usize, f64)| {
            let value = f64::from(values[at]);
            match right.is_finite() {
                true if value.is_nan() => true,
                true => (value - right).abs() > self.tolerance * right.abs().max(1.0),
                false => value != right && !(value.is_nan() && right.is_nan()),
            }
        };
        let mut wrong = self.elements.iter().filter(is_wrong);
        if let Some(&(at, right)) = wrong.next() {
            let (count, checked) = (1 + wrong.count(), self.elements.len());
            return Some(format!(
                "{count} of {checked} values were wrong; element {at} was {} and not {}",
                values[at], right as f32
            ));
        }
        let unwritten = values.iter().filter(|value| value.is_nan()).count();
        let is_sampled = self.elements.len() < values.len();
        (is_sampled && unwritten > 0).then(|| format!("{unwritten} values were NaN"))
    }
}

/// The element `at` of the input numbered `input`: from -1 to 1, and exact in half precision.
fn value(input: u32, at: usize) -> f64 {
    let mixed = (at as u32 ^ (input << 28)).wrapping_mul(0x9e37_79b9);
    f64::from((mixed ^ (mixed >> 15)).wrapping_mul(0x85eb_ca6b) >> 21) / 1024.0 - 1.0
}

fn input<'s>(scope: Scope<'s>, number: u32, shape: impl Into<Shape>, dtype: DType) -> Temp<'s> {
    let shape = shape.into();
    let values = (0..shape.numel()).map(|at| value(number, at));
    match dtype {
        F16 => scope.tensor(&values.map(half::f16::from_f64).collect::<Vec<_>>(), shape),
        _ => scope.tensor(&values.map(|value| value as f32).collect::<Vec<_>>(), shape),
    }
}

fn job<'s>(result: Temp<'s>, cost: usize, element: impl Fn(usize) -> f64) -> Job<'s> {
    Ok((result, Expected::new(result, cost, element)))
}

fn elementwise(scope: Scope, dtype: DType) -> Job {
    let (x, row) = (input(scope, 0, [300, 260], dtype), input(scope, 1, [260], dtype));
    job((x * row + 0.25).relu(), 1, |at| (value(0, at) * value(1, at % 260) + 0.25).max(0.0))
}

fn functions(scope: Scope) -> Job {
    let x = input(scope, 0, [1001], F32) * 8;
    let sum = x.tanh() + x.sin() + x.sigmoid() + x.abs().log1p() + x.abs().pow(0.3) + x.atan2(2);
    job(sum, 1, |at| {
        let x = 8.0 * value(0, at);
        let powers = x.abs().ln_1p() + x.abs().powf(0.3);
        x.tanh() + x.sin() + 1.0 / (1.0 + (-x).exp()) + powers + x.atan2(2.0)
    })
}

/// Compilers with fast maths assume that these never occur.
fn non_finite(scope: Scope) -> Job {
    let x = scope.tensor(&[0.0, -1.0, f32::INFINITY, f32::NAN], [4]);
    let masked = scope.tensor(&[f32::NEG_INFINITY, 3.0, f32::NEG_INFINITY], [3]);
    let parts = [x.log(), x.isnan().to_dtype(F32), x.relu(), masked.softmax(0), x.max_dim(0, true)];
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    let right = [-inf, nan, inf, nan, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, inf, nan, 0.0, 1.0, 0.0, nan];
    job(crate::cat(&parts, 0), 1, |at| right[at])
}

fn integers(scope: Scope) -> Job {
    let x = (input(scope, 0, [1001], F32) * 1024).to_dtype(I32);
    let mixed = x.floor_divide(7) + x.remainder(-5) + x.bitwise_left_shift(x & 7);
    job(mixed, 1, |at| {
        let x = (value(0, at) * 1024.0) as i32;
        f64::from(x.div_euclid(7) - (-x).rem_euclid(5) + (x << (x & 7)))
    })
}

/// The first two moments of each distribution, which lie within five standard errors.
fn random(scope: Scope) -> Job {
    scope.device().manual_seed(1);
    let (uniform, normal) = (scope.rand([1 << 16]), scope.randn([1 << 16]));
    let moments = [uniform, uniform.square(), normal, normal.square()].map(Temp::mean);
    let (result, expected) =
        job(crate::stack(&moments, 0), 1, |at| [0.5, 1.0 / 3.0, 0.0, 1.0][at])?;
    Ok((result, Expected { tolerance: 0.03, ..expected }))
}

fn transpose(scope: Scope, [rows, cols]: [usize; 2], dtype: DType) -> Job {
    let turned = input(scope, 0, [rows, cols], dtype).t() + 1;
    job(turned, 1, |at| value(0, at % rows * cols + at / rows) + 1.0)
}

fn indexed(scope: Scope) -> Job {
    const COUNT: usize = 20_000;
    let positions = scope.arange(COUNT);
    let picked = input(scope, 0, [COUNT], F32).gather(0, positions.flip(0));
    let sums = scope.zeros([COUNT / 2]).scatter_add(0, positions.floor_divide(2), picked);
    job(sums, 2, |at| value(0, COUNT - 1 - 2 * at) + value(0, COUNT - 2 - 2 * at))
}

fn softmax(scope: Scope) -> Job {
    const COLS: usize = 1000;
    let totals: Vec<f64> =
        (0..70).map(|row| (0..COLS).map(|col| value(0, row * COLS + col).exp()).sum()).collect();
    let scaled = input(scope, 0, [70, COLS], F32).softmax(1) * COLS;
    job(scaled, 1, |at| value(0, at).exp() / totals[at / COLS] * COLS as f64)
}

fn sums(scope: Scope, shape: [usize; 2], axis: usize) -> Job {
    let [along, across] = if axis == 0 { [shape[1], 1] } else { [1, shape[1]] };
    job(input(scope, 0, shape, F32).sum_dim(axis, false), shape[axis], |at| {
        (0..shape[axis]).map(|step| value(0, at * across + step * along)).sum()
    })
}

fn product(scope: Scope, [m, k, n]: [usize; 3], dtype: DType) -> Job {
    let [a, b, bias] = [(0, [m, k]), (1, [k, n]), (2, [1, n])];
    let [a, b, bias] = [a, b, bias].map(|(number, shape)| input(scope, number, shape, dtype));
    job(a.matmul(b) + bias, k, |at| {
        let terms = (0..k).map(|step| value(0, at / n * k + step) * value(1, step * n + at % n));
        terms.sum::<f64>() + value(2, at % n)
    })
}

fn quantized<const N: usize>(scope: Scope, dtype: DType) -> Job {
    const K: usize = 256;
    let code = |at: usize| ((value(1, at) + 1.0) * 8.0) as u32;
    let word = |at: usize| (0..8).map(|nibble| code(8 * at + nibble) << (4 * nibble)).sum::<u32>();
    let codes = scope.tensor(&(0..N * K / 8).map(word).collect::<Vec<_>>(), [N, K / 8]);
    // With few bits, each weight is exact as a half, which is how matrix units take it.
    let scales = (input(scope, 2, [N, K / 32], F16) * 64).floor() / 64;
    let weight = Quantized::from_parts(codes.escape(), scales.escape(), Quantization::Int4);
    let weight = weight.expect("the parts have the shapes of one weight");
    job(input(scope, 0, [3, K], dtype).linear(&weight), K, |at| {
        let weight =
            |at: usize| (f64::from(code(at)) - 8.0) * (value(2, at / 32) * 64.0).floor() / 64.0;
        (0..K).map(|step| value(0, at / N * K + step) * weight(at % N * K + step)).sum()
    })
}

/// The length of the vector in [`normed`].
const NORMED: usize = 512;

/// A vector that a product's kernel computes for itself, in a prologue, and its elements.
fn normed(scope: Scope<'_>) -> (Temp<'_>, Vec<f64>) {
    let vector = input(scope, 0, [1, NORMED], F32).rms_norm(input(scope, 1, [NORMED], F32), 1e-5);
    let mean = (0..NORMED).map(|at| value(0, at).powi(2)).sum::<f64>() / NORMED as f64;
    (vector, (0..NORMED).map(|at| value(0, at) * value(1, at) / (mean + 1e-5).sqrt()).collect())
}

fn normed_product(scope: Scope<'_>) -> Job<'_> {
    let (vector, elements) = normed(scope);
    job(vector.linear(input(scope, 2, [140, NORMED], F32)), NORMED, |row| {
        (0..NORMED).map(|step| elements[step] * value(2, row * NORMED + step)).sum()
    })
}

/// A block of Q4_K has a scale and an offset, six bits of each for its eight parts, and 256 nibbles.
fn normed_blocks(scope: Scope<'_>) -> Job<'_> {
    const ROWS: usize = 140;
    const BLOCK_BYTES: usize = 144;
    let (scale, offset) = (2f64.powi(-13), 2f64.powi(-10));
    let mut bytes: Vec<_> = (0..ROWS * NORMED / 256 * BLOCK_BYTES)
        .map(|at| ((value(2, at) + 1.0) * 128.0) as u8)
        .collect();
    let header = [scale, offset].map(|it| half::f16::from_f64(it).to_le_bytes());
    bytes.chunks_mut(BLOCK_BYTES).for_each(|it| it[..4].copy_from_slice(header.as_flattened()));
    let weight_at = |at: usize| {
        let (block, part) = (&bytes[at / 256 * BLOCK_BYTES..], at % 256 / 32);
        let [own_scale, own_offset] = [0, 1].map(|which| match part {
            0..4 => block[4 + 4 * which + part] & 63,
            _ => (block[8 + part] >> (4 * which)) & 15 | (block[4 * which + part] >> 6) << 4,
        });
        let code = (block[16 + part / 2 * 32 + at % 32] >> (part % 2 * 4)) & 15;
        scale * f64::from(own_scale) * f64::from(code) - offset * f64::from(own_offset)
    };
    let upload = || Quantized::from_bytes(BlockFormat::Q4K, [ROWS, NORMED], &bytes);
    let (weight, (vector, elements)) = (scope.device().with(upload)?, normed(scope));
    job(vector.linear(&weight), NORMED, |row| {
        (0..NORMED).map(|step| elements[step] * weight_at(row * NORMED + step)).sum()
    })
}

fn layers(scope: Scope, dtype: DType) -> Job {
    let [x, first, second] = [(0, [4100, 6]), (1, [20, 6]), (2, [3, 20])]
        .map(|(number, shape)| input(scope, number, shape, dtype));
    job(x.linear(first).relu().linear(second), 140, |at| {
        let hidden = |unit: usize| {
            (0..6).map(|k| value(0, at / 3 * 6 + k) * value(1, unit * 6 + k)).sum::<f64>()
        };
        let rounded = |sum: f64| if dtype == F16 { half::f16::from_f64(sum).to_f64() } else { sum };
        (0..20).map(|unit| rounded(hidden(unit)).max(0.0) * value(2, at % 3 * 20 + unit)).sum()
    })
}

/// That of half the mean square of two layers' results, in the first weight.
fn layers_gradient(scope: Scope) -> Job {
    const ROWS: usize = 4100;
    let _on = GradMode::set(true);
    let [x, first, second] = [(0, [ROWS, 6]), (1, [20, 6]), (2, [1, 20])]
        .map(|(number, shape)| input(scope, number, shape, F32));
    let first = first.with_grad();
    let [slope] = grad(x.linear(first).relu().linear(second).square().mean() * 0.5, [first]);
    let mut expected = [0.0; 20 * 6];
    for row in 0..ROWS {
        let term = |at: usize| value(0, row * 6 + at % 6) * value(1, at);
        let hidden: [f64; 20] = std::array::from_fn(|unit| (6 * unit..).take(6).map(term).sum());
        let result: f64 = (0..20).map(|unit| hidden[unit].max(0.0) * value(2, unit)).sum();
        for at in (0..20 * 6).filter(|at| hidden[at / 6] > 0.0) {
            expected[at] += result * value(2, at / 6) * value(0, row * 6 + at % 6) / ROWS as f64;
        }
    }
    job(slope, 1, |at| expected[at])
}

fn convolution<const SIDE: usize>(
    scope: Scope,
    [inputs, outputs]: [usize; 2],
    dtype: DType,
) -> Job {
    let image = input(scope, 0, [inputs, SIDE, SIDE], dtype);
    let weight = input(scope, 1, [outputs, inputs, 3, 3], dtype);
    job(image.conv2d(weight, Conv::default().padding(1)), 9 * inputs, |at| {
        let term = |tap: usize| {
            let y = (at / SIDE % SIDE + tap / 3 % 3).checked_sub(1).filter(|&y| y < SIDE)?;
            let x = (at % SIDE + tap % 3).checked_sub(1).filter(|&x| x < SIDE)?;
            let pixel = value(0, (tap / 9 * SIDE + y) * SIDE + x);
            Some(pixel * value(1, at / (SIDE * SIDE) * inputs * 9 + tap))
        };
        (0..9 * inputs).filter_map(term).sum()
    })
}

/// One row of 27 taps, with work on its input.
fn large_window(scope: Scope<'_>) -> Job<'_> {
    const LENGTH: usize = 1 << 15;
    let (signal, weight) =
        (input(scope, 0, [1, 2, LENGTH + 26], F32), input(scope, 1, [16, 2, 27], F32));
    job(signal.relu().conv1d(weight, Conv::default()), 54, |at| {
        let sample =
            |tap: usize| value(0, tap / 27 * (LENGTH + 26) + at % LENGTH + tap % 27).max(0.0);
        (0..54).map(|tap| sample(tap) * value(1, at / LENGTH * 54 + tap)).sum()
    })
}

/// On matrix units, the image between the two has its channels last. The first only repeats its one channel.
fn convolutions_in_a_row(scope: Scope<'_>) -> Job<'_> {
    const SIDE: usize = 50;
    let (image, ones) =
        (input(scope, 0, [1, SIDE, SIDE], F16), scope.ones([16, 1, 1, 1]).to_dtype(F16));
    let hidden = image.conv2d(ones, Conv::default()).relu();
    job(hidden.conv2d(input(scope, 1, [16, 16, 3, 3], F16), Conv::default()), 144, |at| {
        let (output, y, x) = (at / 48 / 48, at / 48 % 48, at % 48);
        let pixel = |tap: usize| value(0, (y + tap / 3 % 3) * SIDE + x + tap % 3).max(0.0);
        (0..144).map(|tap| pixel(tap) * value(1, output * 144 + tap)).sum()
    })
}

fn squeeze_and_excite(scope: Scope<'_>) -> Job<'_> {
    let (image, first, second) = (
        input(scope, 0, [1, 24, 100], F32),
        input(scope, 1, [6, 24], F32),
        input(scope, 2, [24, 6], F32),
    );
    let mean =
        |channel: usize| (0..100).map(|at| value(0, channel * 100 + at)).sum::<f64>() / 100.0;
    let hidden: [f64; 6] = std::array::from_fn(|unit| {
        (0..24).map(|it| mean(it) * value(1, unit * 24 + it)).sum::<f64>().max(0.0)
    });
    let gates = image.mean_dim(2, false).linear(first).relu().linear(second);
    job(image * gates.unsqueeze(2), 6, |at| {
        value(0, at) * (0..6).map(|unit| hidden[unit] * value(2, at / 100 * 6 + unit)).sum::<f64>()
    })
}

/// Two heads, in which the last query sees all but three of the keys.
fn attention(scope: Scope, [queries, keys]: [usize; 2], dtype: DType) -> Job {
    const SIZE: usize = 64;
    let query = input(scope, 0, [2, queries, SIZE], dtype);
    let [key, values] = [1, 2].map(|number| input(scope, number, [2, keys, SIZE], dtype));
    let before = keys - 3 - queries;
    let weights_of = |row: usize| -> Vec<f64> {
        let weight = |key: usize| {
            let key = row / queries * keys + key;
            let terms = (0..SIZE).map(|at| value(0, row * SIZE + at) * value(1, key * SIZE + at));
            (terms.sum::<f64>() / (SIZE as f64).sqrt()).exp()
        };
        (0..=before + row % queries).map(weight).collect()
    };
    let weights: Vec<_> = (0..2 * queries).map(weights_of).collect();
    let mixed = query.scaled_dot_product_attention(key, values, Attention::causal_from(before));
    job(mixed, keys, |at| {
        let (weights, first) = (&weights[at / SIZE], at / SIZE / queries * keys);
        let terms = (first..).zip(weights).map(|(key, it)| it * value(2, key * SIZE + at % SIZE));
        terms.sum::<f64>() / weights.iter().sum::<f64>()
    })
}

/// That of the sum of its results, in one input that is the queries, the keys and the values.
fn attention_gradient<const SIZE: usize>(scope: Scope<'_>, dtype: DType) -> Job<'_> {
    const LEN: usize = 40;
    let root = (SIZE as f64).sqrt();
    let _on = GradMode::set(true);
    let x = input(scope, 0, [LEN, SIZE], dtype).with_grad();
    let [slope] = grad(x.scaled_dot_product_attention(x, x, Attention::causal()).sum(), [x]);
    let mut expected = vec![0.0; LEN * SIZE];
    let row = |at: usize| (at * SIZE..).take(SIZE).map(|at| value(0, at));
    for query in 0..LEN {
        let score = |key| row(query).zip(row(key)).map(|(a, b)| a * b).sum::<f64>() / root;
        let total: f64 = (0..=query).map(|key| score(key).exp()).sum();
        let (weight, pull) = (|key| score(key).exp() / total, |key| row(key).sum::<f64>());
        let mean: f64 = (0..=query).map(|key| weight(key) * pull(key)).sum();
        for key in 0..=query {
            let (weight, of_score) = (weight(key), weight(key) * (pull(key) - mean) / root);
            for (at, (in_query, in_key)) in row(query).zip(row(key)).enumerate() {
                expected[query * SIZE + at] += of_score * in_key;
                expected[key * SIZE + at] += of_score * in_query + weight;
            }
        }
    }
    job(slope, 1, |at| expected[at])
}

fn pooling(scope: Scope<'_>) -> Job<'_> {
    job(input(scope, 0, [41, 41], F32).max_pool2d(Window::new(3).stride(2)), 9, |at| {
        let tap = |tap: usize| value(0, (at / 20 * 2 + tap / 3) * 41 + at % 20 * 2 + tap % 3);
        (0..9).map(tap).fold(f64::MIN, f64::max)
    })
}

/// Each new pixel is an old one, or halfway between two or four.
fn resizing(scope: Scope<'_>) -> Job<'_> {
    job(input(scope, 0, [21, 21], F32).upsample_bilinear2d(41, true), 4, |at| {
        let tap = |tap: usize| value(0, (at / 41 + tap / 2) / 2 * 21 + (at % 41 + tap % 2) / 2);
        (0..4).map(tap).sum::<f64>() / 4.0
    })
}

fn sorting(scope: Scope<'_>) -> Job<'_> {
    let mut order: Vec<_> = (0..4500).collect();
    order.sort_by(|&a, &b| value(0, a).total_cmp(&value(0, b)));
    job(input(scope, 0, [order.len()], F32).argsort(0, false), 1, |at| order[at] as f64)
}

fn running_sum(scope: Scope<'_>) -> Job<'_> {
    let mut sums: Vec<_> = (0..20_001).map(|at| value(0, at)).collect();
    (1..sums.len()).for_each(|at| sums[at] += sums[at - 1]);
    job(input(scope, 0, [sums.len()], F32).cumsum(0), 1, |at| sums[at])
}

fn fourier(scope: Scope<'_>) -> Job<'_> {
    const LENGTH: usize = 8 * 3 * 11;
    let bins = LENGTH / 2 + 1;
    job(input(scope, 0, [5, LENGTH], F32).rfft(1), LENGTH, |at| {
        let (line, bin) = (at / 2 / bins, at / 2 % bins);
        let term = |sample: usize| {
            let (sin, cos) =
                (-std::f64::consts::TAU * (sample * bin) as f64 / LENGTH as f64).sin_cos();
            value(0, line * LENGTH + sample) * [cos, sin][at % 2]
        };
        (0..LENGTH).map(term).sum()
    })
}

/// Three steps of `state = tanh(x + weight · state)`, for one sample.
fn recurrent(scope: Scope<'_>) -> Job<'_> {
    const HIDDEN: usize = 40;
    let layer = Recurrence::new(scope.eye(HIDDEN), input(scope, 1, [HIDDEN, HIDDEN], F32));
    let (_, last) = input(scope, 0, [3, 1, HIDDEN], F32).rnn_tanh(layer, scope.zeros([1, HIDDEN]));
    let expected = (0..3).fold([0.0; HIDDEN], |state, step| {
        std::array::from_fn(|unit| {
            let own: f64 = (0..HIDDEN).map(|k| value(1, unit * HIDDEN + k) * state[k]).sum();
            (value(0, step * HIDDEN + unit) + own).tanh()
        })
    });
    job(last, 1, |unit| expected[unit])
}

/// The number of small matrices in a batch.
const MATRICES: usize = 100;

/// Each inverse times its matrix.
fn inverse(scope: Scope<'_>) -> Job<'_> {
    let matrices = input(scope, 0, [MATRICES, 4, 4], F32) + scope.eye(4).flip(0) * 4;
    job(matrices.inv_ex().0.matmul(matrices), 1, |at| f64::from(at / 4 % 4 == at % 4))
}

/// The element `at` of the symmetric 3×3 matrices that have the lower triangles of input 0.
fn symmetric(at: usize) -> f64 {
    let (row, col) = (at / 3 % 3, at % 3);
    value(0, at / 9 * 9 + 3 * row.max(col) + row.min(col))
}

/// This and the next two multiply their factors together again.
fn cholesky(scope: Scope<'_>) -> Job<'_> {
    let (factors, _) = (input(scope, 0, [MATRICES, 3, 3], F32) + scope.eye(3) * 4).cholesky_ex();
    job(factors.matmul(factors.transpose(1, 2)), 1, |at| {
        symmetric(at) + 4.0 * f64::from(at / 3 % 3 == at % 3)
    })
}

fn eigenvectors(scope: Scope<'_>) -> Job<'_> {
    let (values, vectors) = input(scope, 0, [MATRICES, 3, 3], F32).eigh();
    job((vectors * values.unsqueeze(1)).matmul(vectors.transpose(1, 2)), 1, symmetric)
}

fn singular_vectors(scope: Scope<'_>) -> Job<'_> {
    let (u, values, vt) = input(scope, 0, [MATRICES, 3, 3], F32).svd();
    job((u * values.unsqueeze(1)).matmul(vt), 1, |at| value(0, at))
}
