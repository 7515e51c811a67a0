//! Random programs of layers in each dtype, with their gradients, against the plain interpreter.
//!
//! Any list of instructions is a program, so a failing one shrinks. `PROPTEST_CASES` sets how many run.

use proptest::prelude::*;
use torch::prelude::*;
use torch::{DeviceOptions, Scope, f16};

use crate::fixtures::values;
use crate::reference::{Dense, with};
use crate::support::{Rng, assert_within, open, seeded};

/// The interpreter also runs with every input moved this far each way, which gives a slope.
const NUDGE: f64 = 1e-7;

#[derive(Clone, Copy, Debug)]
enum Op {
    Add,
    Multiply,
    Squash,
    Transpose,
    Narrow,
    Total,
    Largest,
    Cat,
    Scatter,
    ScatterAdd,
    Sort,
    Convolve,
    MaxPool,
    MeanPool,
    Attend,
}

#[derive(Clone, Copy, Debug)]
struct Instruction {
    op: Op,
    /// How far back its first operand is.
    back: usize,
    axis: usize,
    seed: u8,
}

/// A value of three dimensions, and what the interpreter has for it: as it is, and nudged each way.
#[derive(Clone)]
struct Value<'s> {
    real: Temp<'s>,
    models: [Dense; 3],
}

struct Program<'s> {
    scope: Scope<'s>,
    dtype: DType,
    rng: Rng,
    values: Vec<Value<'s>>,
    /// Each input, and the direction that it is nudged in.
    inputs: Vec<(Param, Dense)>,
}

impl<'s> Program<'s> {
    fn input(&mut self, shape: &[usize]) -> Value<'s> {
        let (dtype, rng) = (self.dtype, &mut self.rng);
        let model = Dense::from_fn(shape, |_| match dtype {
            DType::I32 => rng.below(19) as f64 - 9.0,
            DType::F16 => rng.unit(),
            // With this many bits no two are equal, which would leave a maximum with no slope.
            _ => rng.unit() + rng.unit() / 4096.0,
        });
        let direction = Dense::random(shape, rng);
        let tensor = model.upload().to_dtype(dtype);
        let param = if dtype == DType::I32 { Param::buffer(tensor) } else { Param::new(tensor) };
        let nudge = if dtype == DType::F32 { NUDGE } else { 0.0 };
        let models =
            [0.0, nudge, -nudge].map(|step| model.zip(&direction, |x, way| x + step * way));
        let real = self.scope.lift(&param);
        self.inputs.push((param, direction));
        Value { real, models }
    }

    /// An earlier value of this shape, or else a new input.
    fn operand(&mut self, shape: &[usize]) -> Value<'s> {
        let earlier = self.values.iter().rev().skip(1).find(|it| it.models[0].shape == shape);
        earlier.cloned().unwrap_or_else(|| self.input(shape))
    }

    /// One op, whose result is rounded as its dtype has it.
    fn result(&self, real: Temp<'s>, model: impl Fn(usize) -> Dense) -> Value<'s> {
        let round = |x| if self.dtype == DType::F16 { f16::from_f64(x).into() } else { x };
        Value { real, models: [0, 1, 2].map(|at| model(at).map(round)) }
    }

    /// Keeps integers from overflowing, and floats near 1.
    fn squashed(&self, x: &Value<'s>) -> Value<'s> {
        match self.dtype {
            DType::I32 => {
                self.result(x.real % 97 - 48, |at| x.models[at].map(|x| x.rem_euclid(97.0) - 48.0))
            }
            _ => self.result(x.real.tanh(), |at| x.models[at].map(f64::tanh)),
        }
    }

    fn step(&mut self, Instruction { op, back, axis, seed }: Instruction) -> Value<'s> {
        self.rng = Rng::new(seed.into());
        let x = self.values[self.values.len().saturating_sub(1 + back)].clone();
        let (real, models, shape) = (x.real, &x.models, &x.models[0].shape);
        let (size, is_float) = (shape[axis], self.dtype != DType::I32);
        match op {
            Op::Add | Op::Multiply => {
                let y =
                    self.operand(&if seed % 2 == 0 { shape.clone() } else { with(shape, axis, 1) });
                let (real, f): (_, fn(f64, f64) -> f64) = match op {
                    Op::Add => (real + y.real, |a, b| a + b),
                    _ => (real * y.real, |a, b| a * b),
                };
                self.squashed(&self.result(real, |at| models[at].zip(&y.models[at], f)))
            }
            Op::Transpose => {
                self.result(real.transpose(axis, 2), |at| models[at].transpose(axis, 2))
            }
            Op::Narrow => {
                let (len, start) = (size.div_ceil(2), self.rng.below(size / 2 + 1));
                self.result(real.narrow(axis, start, len), |at| models[at].narrow(axis, start, len))
            }
            Op::Total => {
                self.squashed(&self.result(real.sum_dim(axis, true), |at| models[at].sum(axis)))
            }
            Op::Largest => {
                self.result(real.max_dim(axis, true), |at| models[at].reduce(axis, f64::max))
            }
            Op::Cat if size <= 8 => {
                let y = self.operand(shape);
                let twice: Vec<_> = (0..2 * size).map(|at| at % size).collect();
                let joined =
                    |at: usize| models[at].take(axis, &twice).put(axis, size, &y.models[at]);
                self.result(torch::cat(&[real, y.real], axis), joined)
            }
            Op::Scatter | Op::ScatterAdd => {
                let (adds, y, first) =
                    (matches!(op, Op::ScatterAdd), self.operand(shape), self.rng.below(size));
                // Only sums may meet.
                let count = if adds { size } else { size.div_ceil(2) };
                let picks: Vec<_> = (0..count)
                    .map(|at| if adds { self.rng.below(size) } else { (first + at) % size })
                    .collect();
                let index = self
                    .scope
                    .tensor(&picks, with(&[1; 3], axis, count))
                    .expand(with(shape, axis, count));
                let real = if adds {
                    real.scatter_add(axis, index, y.real)
                } else {
                    real.scatter(axis, index, y.real)
                };
                self.squashed(&self.result(real, |at| {
                    picks.iter().enumerate().fold(models[at].clone(), |whole, (from, &to)| {
                        let (old, new) =
                            (whole.narrow(axis, to, 1), y.models[at].narrow(axis, from, 1));
                        whole.put(
                            axis,
                            to,
                            &old.zip(&new, |old, new| if adds { old + new } else { new }),
                        )
                    })
                }))
            }
            Op::Sort => self.result(real.sort(axis, false).0, |at| {
                Dense::from_fn(shape, |place| {
                    let mut line: Vec<_> =
                        (0..size).map(|k| models[at].get(&with(place, axis, k))).collect();
                    line.sort_by(f64::total_cmp);
                    line[place[axis]]
                })
            }),
            Op::Convolve if is_float => {
                let (weight, stride) =
                    (self.input(&[2 + axis, shape[0], 3, 3]), 1 + self.rng.below(2));
                let real = real.conv2d(weight.real, Conv::default().padding(1).stride(stride));
                self.squashed(&self.result(real, |at| {
                    Dense::from_fn(&real.shape(), |place| {
                        let products = (0..shape[0]).flat_map(|channel| {
                            let weight = &weight.models[at];
                            let taps = window(&models[at], [channel, place[1], place[2]], stride);
                            taps.map(move |([row, col], x)| {
                                x * weight.get(&[place[0], channel, row, col])
                            })
                        });
                        products.sum()
                    })
                }))
            }
            Op::MaxPool | Op::MeanPool if is_float => {
                let (is_max, options) =
                    (matches!(op, Op::MaxPool), Window::new(3).stride(2).padding(1));
                let real = if is_max { real.max_pool2d(options) } else { real.avg_pool2d(options) };
                self.result(real, |at| {
                    Dense::from_fn(&real.shape(), |place| {
                        let taps =
                            window(&models[at], [place[0], place[1], place[2]], 2).map(|(_, x)| x);
                        if is_max {
                            taps.reduce(f64::max).unwrap()
                        } else {
                            taps.sum::<f64>() / 9.0
                        }
                    })
                })
            }
            Op::Attend if is_float => {
                let (keys, is_causal) = (self.operand(shape), seed % 2 == 0);
                let options = if is_causal { Attention::causal() } else { Attention::default() };
                self.result(real.scaled_dot_product_attention(keys.real, real, options), |at| {
                    let scores = models[at].matmul(&keys.models[at].transpose(1, 2));
                    let seen = Dense::from_fn(&scores.shape, |place| {
                        match is_causal && place[2] > place[1] {
                            true => f64::NEG_INFINITY,
                            false => scores.get(place) / (shape[2] as f64).sqrt(),
                        }
                    });
                    seen.softmax(2).matmul(&models[at])
                })
            }
            _ => self.squashed(&x),
        }
    }
}

/// The pixels of a 3×3 window with a padding of 1 that lie inside the image, each with its place.
fn window(
    image: &Dense,
    [channel, row, col]: [usize; 3],
    stride: usize,
) -> impl Iterator<Item = ([usize; 2], f64)> {
    (0..9).filter_map(move |tap| {
        let inside = |at: usize, tap: usize, size| {
            (at * stride + tap).checked_sub(1).filter(|&at| at < size)
        };
        let place =
            [channel, inside(row, tap / 3, image.shape[1])?, inside(col, tap % 3, image.shape[2])?];
        Some(([tap / 3, tap % 3], image.get(&place)))
    })
}

/// Checks a program against the interpreter, and gives its inputs' gradients.
fn run(dtype: DType, shape: [usize; 3], instructions: &[Instruction]) -> Vec<f64> {
    let (results, inputs) = scope!({
        let scope = torch::scalar(0).scope();
        let mut program =
            Program { scope, dtype, rng: Rng::new(0), values: Vec::new(), inputs: Vec::new() };
        let first = program.input(&shape);
        program.values.push(first);
        for &instruction in instructions {
            let value = program.step(instruction);
            program.values.push(value);
        }
        // The others are left to be fused.
        let kept: Vec<_> = program.values.iter().rev().step_by(3).collect();
        if dtype != DType::I32 {
            kept.iter().map(|it| it.real.square().sum()).reduce(|a, b| a + b).unwrap().backward();
        }
        let results = kept.iter().map(|it| (it.real.detach().escape(), it.models.clone()));
        (results.collect::<Vec<_>>(), program.inputs)
    });
    let error = match dtype {
        DType::F32 => 1e-4,
        DType::F16 => 6e-3,
        _ => 0.0,
    };
    for (real, [model, ..]) in &results {
        assert_eq!((real.dtype(), &real.shape()[..]), (dtype, &model.shape[..]));
        assert_within("a value", &values(real), &model.data, error);
    }
    let grads = inputs.iter().filter_map(|(param, way)| Some((values(&param.grad()?), &way.data)));
    let (grads, ways): (Vec<_>, Vec<f64>) =
        grads.flat_map(|(grad, way)| grad.into_iter().zip(way.clone())).unzip();
    if dtype == DType::F32 {
        let loss =
            |at: usize| results.iter().flat_map(|(_, it)| &it[at].data).map(|x| x * x).sum::<f64>();
        let slope = grads.iter().zip(ways).map(|(grad, way)| grad * way).sum();
        assert_within("the slope", &[slope], &[(loss(1) - loss(2)) / (2.0 * NUDGE)], 1e-3);
    }
    grads
}

fn program() -> impl Strategy<Value = ([usize; 3], Vec<Instruction>)> {
    use Op::*;
    #[rustfmt::skip]
    let op = proptest::sample::select(&[
        Squash, Add, Multiply, Transpose, Narrow, Total, Largest, Cat, Scatter, ScatterAdd, Sort, Convolve, MaxPool,
        MeanPool, Attend,
    ][..]);
    let instruction = (op, 0..2usize, 0..3usize, any::<u8>());
    let instruction =
        instruction.prop_map(|(op, back, axis, seed)| Instruction { op, back, axis, seed });
    ([1..4usize, 1..9usize, 1..9usize], proptest::collection::vec(instruction, 1..10))
}

#[test]
fn floats_and_their_gradients() {
    let device = open(DeviceOptions::default());
    proptest!(seeded(20), |((shape, instructions) in program())| {
        device.with(|| run(DType::F32, shape, &instructions));
    });
}

/// Rounding leaves halves with no slope, so their gradients are compared with those of unfused kernels.
#[test]
fn halves_fused_and_not() {
    let devices = [true, false].map(|fusion| open(DeviceOptions::default().fusion(fusion)));
    proptest!(seeded(12), |((shape, instructions) in program())| {
        let [fused, apart] = devices.each_ref().map(|it| it.with(|| run(DType::F16, shape, &instructions)));
        assert_within("a gradient", &fused, &apart, 6e-3);
    });
}

#[test]
fn integers() {
    let device = open(DeviceOptions::default());
    proptest!(seeded(12), |((shape, instructions) in program())| {
        device.with(|| run(DType::I32, shape, &instructions));
    });
}
