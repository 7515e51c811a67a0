//! Finds the batch size below which one CPU core runs an MLP sooner than the GPU can take the inputs,
//! run it and give the results back.
//!
//! `cargo run --release --example crossover`

use std::hint::black_box;
use std::time::{Duration, Instant};

use torch::prelude::*;

const MODELS: [&[usize]; 3] = [&[32, 64, 64, 8], &[64, 256, 256, 256, 16], &[784, 1024, 1024, 10]];
const BATCHES: [usize; 15] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512];
/// How long each figure is measured for.
const SAMPLING: Duration = Duration::from_millis(100);

/// The outputs that the CPU sums at once, in vector registers.
const PANEL: usize = 32;

/// A layer whose weights are packed for the CPU: for each panel of outputs, its biases and then its
/// weights for each input.
struct Packed {
    inputs: usize,
    outputs: usize,
    panels: Vec<[f32; PANEL]>,
}

impl Packed {
    fn new([weight, bias]: &[Tensor; 2]) -> Self {
        let (outputs, inputs) = (weight.shape()[0], weight.shape()[1]);
        let (weight, bias) = (weight.to_vec::<f32>(), bias.to_vec::<f32>());
        let mut panels = vec![[0.0; PANEL]; outputs.div_ceil(PANEL) * (1 + inputs)];
        for (output, (row, bias)) in weight.chunks(inputs).zip(&bias).enumerate() {
            let panel = &mut panels[output / PANEL * (1 + inputs)..];
            for (lanes, &value) in panel.iter_mut().zip([bias].into_iter().chain(row)) {
                lanes[output % PANEL] = value;
            }
        }
        Self { inputs, outputs, panels }
    }

    /// A panel stays in the cache for the whole batch. Results below `floor` are raised to it.
    fn forward(&self, x: &[f32], floor: f32, y: &mut Vec<f32>) {
        y.resize(x.len() / self.inputs * self.outputs, 0.0);
        for (first, panel) in (0..).step_by(PANEL).zip(self.panels.chunks(1 + self.inputs)) {
            for (x, y) in x.chunks(self.inputs).zip(y.chunks_mut(self.outputs)) {
                let sums = weighted_sums(panel, x);
                y[first..].iter_mut().zip(sums).for_each(|(y, sum)| *y = sum.max(floor));
            }
        }
    }
}

#[inline(never)]
fn weighted_sums(panel: &[[f32; PANEL]], x: &[f32]) -> [f32; PANEL] {
    let mut sums = panel[0];
    for (weights, x) in panel[1..].iter().zip(x) {
        sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight * x);
    }
    sums
}

/// It leaves the result in `x`, and allocates nothing once the two vectors have grown.
fn on_cpu(layers: &[Packed], input: &[f32], [x, y]: &mut [Vec<f32>; 2]) {
    for (at, layer) in layers.iter().enumerate() {
        let floor = if at + 1 < layers.len() { 0.0 } else { f32::NEG_INFINITY };
        layer.forward(if at == 0 { input } else { x }, floor, y);
        std::mem::swap(x, y);
    }
}

#[scoped]
fn on_gpu(layers: &[[Tensor; 2]], input: &[f32], batch: usize) -> Tensor {
    let mut x = torch::tensor(input, [batch, input.len() / batch]);
    for (at, [weight, bias]) in layers.iter().enumerate() {
        x = if at == 0 { x } else { x.relu() }.linear(weight) + bias;
    }
    escape!(x)
}

fn median_micros(mut call: impl FnMut()) -> f64 {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < SAMPLING {
        let before = Instant::now();
        call();
        times.push(before.elapsed());
    }
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("{} against one CPU core", torch::Device::current()?.name());
    for sizes in MODELS {
        let layer = |pair: &[usize]| {
            [
                torch::randn([pair[1], pair[0]]) * (pair[0] as f32).powf(-0.5),
                torch::randn([pair[1]]),
            ]
        };
        let layers: Vec<_> = sizes.windows(2).map(layer).collect();
        let packed: Vec<_> = layers.iter().map(Packed::new).collect();
        let flops: usize = sizes.windows(2).map(|pair| 2 * pair[0] * pair[1]).sum();
        println!("\nMLP {sizes:?}\nBatch     CPU us  GFLOP/s     GPU us");

        let (mut buffers, mut crossover) = <([Vec<f32>; 2], Option<usize>)>::default();
        for batch in BATCHES {
            let input = torch::randn([batch, sizes[0]]).to_vec::<f32>();
            let round_trip = || on_gpu(&layers, &input, batch).to_vec::<f32>();
            on_cpu(&packed, &input, &mut buffers);
            if !round_trip().iter().zip(&buffers[0]).all(|(gpu, cpu)| (gpu - cpu).abs() < 1e-3) {
                return Err(format!("the two disagree at a batch of {batch}").into());
            }
            let cpu = median_micros(|| on_cpu(&packed, black_box(&input), black_box(&mut buffers)));
            let gpu = median_micros(|| drop(black_box(round_trip())));
            let rate = (flops * batch) as f64 / cpu / 1e3;
            println!("{batch:>5} {cpu:>10.1} {rate:>8.1} {gpu:>10.1}");
            crossover = crossover.or(Some(batch)).filter(|_| gpu < cpu);
        }
        match crossover {
            Some(batch) => println!("The GPU is faster from a batch of {batch} on"),
            None => println!("The CPU is faster at the largest batch"),
        }
    }
    Ok(())
}
