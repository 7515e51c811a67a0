//! Times the planning of long scopes, to show that it grows no faster than they do.
//!
//! Each figure is the least of three dry runs on a new device, so it has recording and planning, and
//! no compiling and no GPU time.

use std::time::Instant;

use torch::Device;
use torch::prelude::*;

/// Makes the inputs of a scope of about this many ops, and gives a call of it.
type Program = fn(usize) -> Box<dyn FnOnce()>;

fn simulation(ops: usize) -> Box<dyn FnOnce()> {
    let [p, v] = [(); 2].map(|()| torch::zeros([256, 4]));
    Box::new(move || {
        scope!(<mut p, mut v> {
            for _ in 0..ops / 15 {
                let d = p - p.mean_dim(0, true);
                let r = (d * d).sum_dim(1, true) + 0.1;
                v = v * 0.99 - d / (r * r.sqrt()) * 0.01;
                p += v * 0.01;
            }
            escape!((p, v))
        });
    })
}

fn lstm_with_backward(ops: usize) -> Box<dyn FnOnce()> {
    let (cell, inputs) = (nn::LstmCell::new(16, 16), torch::zeros([ops / 50, 8, 16]));
    Box::new(move || {
        scope!(<inputs> {
            let mut state = (torch::zeros([8, 16]), torch::zeros([8, 16]));
            for step in 0..inputs.size(0) {
                state = cell.forward(inputs.select(0, step), state);
            }
            state.0.sum().backward();
        })
    })
}

fn adam_with_clipping(ops: usize) -> Box<dyn FnOnce()> {
    let weight = torch::ones([16]);
    let params: Vec<_> = (0..ops / 25).map(|_| Param::new(&weight + 1)).collect();
    params.iter().for_each(|param| param.set_grad(Some(&weight + 2)));
    let mut adam = optim::Adam::new(&params, 0.01);
    Box::new(move || {
        scope!({
            optim::clip_grad_norm(&params, 1.0);
            adam.step();
        })
    })
}

/// A network whose activations must be cut to an eighth, or whose gradients must be computed from a quarter of them.
fn fitted<const LEARNS: bool>(ops: usize) -> Box<dyn FnOnce()> {
    let (layer, x) = (nn::Linear::new(128, 128), torch::zeros([4096, 128]));
    let (layers, bytes) = (ops / if LEARNS { 16 } else { 5 }, 4 * x.numel());
    Box::new(move || {
        scope!(fit = if LEARNS { layers * bytes / 4 + 8 * bytes } else { bytes / 4 }, <x> {
            let loss = (0..layers).fold(x, |x, _| layer.forward(x).tanh() + x).mean();
            if LEARNS {
                loss.backward();
            }
            escape!(loss)
        });
    })
}

fn millis(program: Program, ops: usize) -> torch::Result<f64> {
    Device::new()?.with(|| {
        let call = program(ops);
        torch::synchronize();
        let start = Instant::now();
        drop(torch::dry_run(call));
        Ok(start.elapsed().as_secs_f64() * 1e3)
    })
}

fn main() -> torch::Result<()> {
    let programs: [(&str, Program); 5] = [
        ("simulation", simulation),
        ("LSTM with backward", lstm_with_backward),
        ("Adam with clipping", adam_with_clipping),
        ("fit, forwards", fitted::<false>),
        ("fit, with backward", fitted::<true>),
    ];
    for (name, program) in programs {
        let mut last = None;
        for ops in [1_000, 10_000, 100_000] {
            let time = (0..3)
                .try_fold(f64::MAX, |least, _| millis(program, ops).map(|it| it.min(least)))?;
            let growth = last.replace(time).map(|last| format!("{:5.1} times", time / last));
            println!("{name:<20} {ops:>7} ops {time:>9.1} ms {}", growth.unwrap_or_default());
        }
    }
    Ok(())
}
