//! Random programs, run fused and replayed on poisoned memory, against the plain interpreter.
//!
//! `TORCH_SCOPE_PROGRAMS=FIRST..END` chooses the seeds. A program that fails is cut to its shortest
//! beginning that does.

use std::panic::catch_unwind;

use torch::prelude::*;
use torch::{DeviceOptions, Scope};

use crate::reference::{Dense, broadcast, with};
use crate::support::{Rng, assert_within, counted, open};

const TOLERANCE: f64 = 2e-3;
const STEPS: usize = 30;
const MAX_ELEMENTS: usize = 150_000;

/// A value in both worlds, and a bound on its size that does not depend on the data.
#[derive(Clone)]
struct Pair<T> {
    real: T,
    model: Dense,
    bound: f64,
}

/// `choices` decides the program and `data` its inputs, so one program can be replayed on new data.
struct Program {
    choices: Rng,
    data: Rng,
    sizes: &'static [usize],
    tensors: Vec<Pair<Tensor>>,
    name: String,
    steps: usize,
}

impl Program {
    fn run(seed: u64, data_seed: u64) {
        let passes = |steps| catch_unwind(|| Self::run_steps(seed, data_seed, steps)).is_ok();
        if !passes(STEPS) {
            let shortest = (0..STEPS).find(|&steps| !passes(steps)).unwrap_or(STEPS);
            panic!("program {seed} fails in its first {shortest} steps");
        }
    }

    fn run_steps(seed: u64, data_seed: u64, steps: usize) {
        // One program in eight is large enough for the kernels that take quads.
        let sizes: &[usize] =
            if seed % 8 == 7 { &[1, 4, 20, 33, 256, 260] } else { &[1, 2, 3, 4, 4, 5, 8, 19] };
        let name = format!("program {seed}");
        let mut program = Self {
            choices: Rng::new(seed),
            data: Rng::new(data_seed),
            sizes,
            tensors: Vec::new(),
            name,
            steps,
        };
        for _ in 0..2 {
            let shape = program.shape();
            let model = Dense::random(&shape, &mut program.data);
            program.tensors.push(Pair { real: model.upload(), model, bound: 1.0 });
        }
        scope!({ program.body(torch::scalar(0).scope(), Vec::new(), 0) });
        for Pair { real, model, .. } in &program.tensors {
            assert_eq!(real.shape(), model.shape, "{}", program.name);
            assert_within(&program.name, &real.to_vec(), &model.data, TOLERANCE);
        }
    }

    fn shape(&mut self) -> Vec<usize> {
        let shape: Vec<_> =
            (0..1 + self.choices.below(3)).map(|_| *self.choices.pick(self.sizes)).collect();
        if shape.iter().product::<usize>() > MAX_ELEMENTS { self.shape() } else { shape }
    }

    fn input<'s>(&mut self, scope: Scope<'s>, shape: &[usize]) -> Pair<Temp<'s>> {
        let model = Dense::random(shape, &mut self.data);
        Pair { real: scope.tensor(&model.data, shape), model, bound: 1.0 }
    }

    /// One of the latest values that `fits`, or else a new input of the shape `otherwise`.
    fn find<'s>(
        &mut self,
        scope: Scope<'s>,
        values: &[Pair<Temp<'s>>],
        fits: impl Fn(&[usize]) -> bool,
        otherwise: &[usize],
    ) -> Pair<Temp<'s>> {
        let fitting: Vec<_> =
            values.iter().rev().filter(|value| fits(&value.model.shape)).take(4).collect();
        if fitting.is_empty() || self.choices.below(6) == 0 {
            self.input(scope, otherwise)
        } else {
            (*self.choices.pick(&fitting)).clone()
        }
    }

    fn body<'s>(&mut self, scope: Scope<'s>, mut values: Vec<Pair<Temp<'s>>>, depth: u32) {
        for _ in 0..if depth == 0 { self.steps } else { 8 } {
            let shape = self.shape();
            let x = self.find(scope, &values, |_| true, &shape);
            let at = self.choices.below(self.tensors.len());
            match self.choices.below(24) {
                0 | 1 => self.tensors.push(Pair {
                    real: x.real.escape(),
                    model: x.model,
                    bound: x.bound,
                }),
                2 | 3 => {
                    let Pair { real, model, bound } = &self.tensors[at];
                    values.push(Pair {
                        real: scope.lift(real),
                        model: model.clone(),
                        bound: *bound,
                    });
                }
                4 if self.tensors.len() > 2 => drop(self.tensors.remove(at)),
                4 => self.tensors.push(self.tensors[at].clone()),
                5..=7 => self.assign(scope, &values, at),
                8 => assert_within(&self.name, &x.real.to_vec(), &x.model.data, TOLERANCE),
                9 if depth < 2 && self.choices.below(3) == 0 => {
                    try_scope!({ self.body(torch::scalar(0).scope(), values.clone(), depth + 1) })
                        .unwrap()
                }
                9 if depth < 2 => {
                    scope!({ self.body(torch::scalar(0).scope(), values.clone(), depth + 1) })
                }
                _ => {
                    let value = self.op(scope, &values, x);
                    // Small values keep rounding errors small.
                    values.push(match value.bound > 16.0 {
                        true => Pair {
                            real: value.real / value.bound,
                            model: value.model.map(|x| x / value.bound),
                            bound: 1.0,
                        },
                        false => value,
                    });
                }
            }
        }
        self.tensors.extend(values.pop().map(|Pair { real, model, bound }| Pair {
            real: real.escape(),
            model,
            bound,
        }));
    }

    fn assign<'s>(&mut self, scope: Scope<'s>, values: &[Pair<Temp<'s>>], at: usize) {
        let shape = self.tensors[at].model.shape.clone();
        let axis = self.choices.below(shape.len());
        let len = if self.choices.below(2) == 0 {
            shape[axis]
        } else {
            1 + self.choices.below(shape[axis])
        };
        let (start, region) = (self.choices.below(shape[axis] - len + 1), with(&shape, axis, len));
        let mut new = self.find(scope, values, |shape| shape == region, &region);
        if self.choices.below(4) == 0 {
            // A range of a product, which its kernel can write.
            let (count, before) = (new.model.data.len(), self.choices.below(6));
            let rows = *self.choices.pick(&[1, 3, 20]);
            let cols = (before + count + self.choices.below(6)).div_ceil(rows);
            let (a, b) = (self.input(scope, &[rows, 4]), self.input(scope, &[4, cols]));
            let (real, model) = (a.real.matmul(b.real), a.model.matmul(&b.model));
            new = Pair {
                real: real.reshape([rows * cols]).narrow(0, before, count).reshape(&region),
                model: model.reshape(&[rows * cols]).narrow(0, before, count).reshape(&region),
                bound: 4.0,
            };
        }
        let target = &mut self.tensors[at];
        if self.choices.below(2) == 0 {
            let from = self.choices.below(shape[axis] - len + 1);
            new.real = (new.real + scope.lift(&target.real).narrow(axis, from, len)) * 0.5;
            new.model = new.model.zip(&target.model.narrow(axis, from, len), |a, b| (a + b) * 0.5);
        }
        target.real.assign_at(axis, start, new.real);
        (target.model, target.bound) =
            (target.model.put(axis, start, &new.model), target.bound.max(new.bound));
    }

    fn op<'s>(
        &mut self,
        scope: Scope<'s>,
        values: &[Pair<Temp<'s>>],
        Pair { real, model, bound }: Pair<Temp<'s>>,
    ) -> Pair<Temp<'s>> {
        let shape = model.shape.clone();
        let (axis, other_axis) = (self.choices.below(shape.len()), self.choices.below(shape.len()));
        let (size, new_size) = (shape[axis], *self.choices.pick(self.sizes));
        let small = |shape: &[usize]| shape.iter().product::<usize>() <= MAX_ELEMENTS;
        let (real, model, bound) = match self.choices.below(22) {
            choice @ 20..=21 => {
                let last = shape.len() - 1;
                let gain = self.input(scope, &shape[last..]);
                let mean = |of: &Dense| of.sum(last).map(|sum| sum / shape[last] as f64);
                let (real, centred, bias) = match choice {
                    20 => (real.rms_norm(gain.real, 0.5), model, 0.0),
                    _ => (
                        real.layer_norm(gain.real, gain.real, 0.5),
                        model.zip(&mean(&model), |x, mean| x - mean),
                        1.0,
                    ),
                };
                let normal =
                    centred.zip(&mean(&centred.map(|x| x * x)), |x, v| x / (v + 0.5).sqrt());
                (real, normal.zip(&gain.model, |x, gain| (x + bias) * gain), 3.0 * bound + 1.0)
            }
            0 => (real.tanh(), model.map(f64::tanh), 1.0),
            1 => (real.relu(), model.map(|x| x.max(0.0)), bound),
            2 => {
                let gain = self.data.unit();
                (1.0 - real * gain, model.map(|x| 1.0 - x * gain), bound + 1.0)
            }
            choice @ 3..=8 => {
                let y = self.find(
                    scope,
                    values,
                    |other| broadcast(&shape, other).is_some_and(|both| small(&both)),
                    &with(&shape, axis, 1),
                );
                match choice {
                    3 | 4 => (real + y.real, model.zip(&y.model, |a, b| a + b), bound + y.bound),
                    5 | 6 => (y.real * real, model.zip(&y.model, |a, b| a * b), bound * y.bound),
                    7 => (real.maximum(y.real), model.zip(&y.model, f64::max), bound.max(y.bound)),
                    _ => {
                        let mask = self.input(scope, &with(&shape, other_axis, 1));
                        let both = broadcast(&shape, &y.model.shape).unwrap();
                        let chosen = Dense::from_fn(&both, |at| {
                            if mask.model.get(at) > 0.0 { model.get(at) } else { y.model.get(at) }
                        });
                        (mask.real.gt(0).where_cond(real, y.real), chosen, bound.max(y.bound))
                    }
                }
            }
            9 => (real.transpose(axis, other_axis), model.transpose(axis, other_axis), bound),
            10 => {
                let len = 1 + self.choices.below(size);
                let start = self.choices.below(size - len + 1);
                (real.narrow(axis, start, len), model.narrow(axis, start, len), bound)
            }
            11 if size == 1 && small(&with(&shape, axis, new_size)) => (
                real.expand(with(&shape, axis, new_size)),
                model.expand(&with(&shape, axis, new_size)),
                bound,
            ),
            11 | 12 => {
                let regrouped = [size, model.data.len() / size];
                (real.reshape(regrouped), model.reshape(&regrouped), bound)
            }
            13 => (real.sum_dim(axis, true), model.sum(axis), bound * size as f64),
            14 => (real.max_dim(axis, true), model.reduce(axis, f64::max), bound),
            15 => (
                real - real.mean_dim(axis, true),
                model.zip(&model.sum(axis), |x, sum| x - sum / size as f64),
                2.0 * bound,
            ),
            16 => (real.softmax(axis), model.softmax(axis), 1.0),
            17 => {
                let picks: Vec<usize> =
                    (0..size.min(new_size)).map(|_| self.data.below(size)).collect();
                let indices: Vec<i32> = picks.iter().map(|&pick| pick as i32).collect();
                (
                    real.index_select(axis, scope.tensor(&indices, [indices.len()])),
                    model.take(axis, &picks),
                    bound,
                )
            }
            _ => {
                let [batch @ .., m, k] = &shape[..] else {
                    return Pair {
                        real: real.unsqueeze(0),
                        model: model.reshape(&[1, size]),
                        bound,
                    };
                };
                let fits = |other: &[usize]| match other {
                    [outer @ .., rows, n] if rows == k => broadcast(batch, outer)
                        .is_some_and(|both| small(&[&both[..], &[*m, *n]].concat())),
                    _ => false,
                };
                let n = if fits(&[*k, new_size]) && small(&[*k, new_size]) { new_size } else { 1 };
                let y = self.find(scope, values, fits, &[*k, n]);
                (real.matmul(y.real), model.matmul(&y.model), bound * y.bound * *k as f64)
            }
        };
        Pair { real, model, bound }
    }
}

/// Each of the four tests takes every fourth seed, rotated so that each meets large programs.
fn run_share(share: u64, options: DeviceOptions) {
    let seeds = std::env::var("TORCH_SCOPE_PROGRAMS").unwrap_or_else(|_| "0..64".to_owned());
    let (first, end) = seeds.split_once("..").expect("TORCH_SCOPE_PROGRAMS is FIRST..END");
    open(options).with(|| {
        for seed in (first.parse::<u64>().unwrap()..end.parse().unwrap())
            .filter(|seed| (seed + seed / 8) % 4 == share)
        {
            Program::run(seed, 1);
            let replay = counted(|| Program::run(seed, 2));
            assert_eq!((replay.plans_built, replay.pipelines_compiled), (0, 0), "program {seed}");
            let stats = torch::memory_stats();
            assert_eq!((stats.active_bytes, stats.num_tensors), (0, 0), "program {seed} leaks");
        }
    });
}

#[test]
fn with_fast_paths() {
    run_share(0, DeviceOptions::default());
}

#[test]
fn with_portable_kernels() {
    run_share(1, DeviceOptions::default().portable(true));
}

#[test]
fn without_fusion() {
    run_share(2, DeviceOptions::default().fusion(false));
}

#[test]
fn with_tensors_past_the_binding_limit() {
    run_share(3, DeviceOptions::default().portable(false).binding_limit(160 << 10));
}
