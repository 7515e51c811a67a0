//! Times the benchmark workloads through the public API, and checks each result.
//!
//! `cargo run --release --example bench -- [--json] [--profile] [NAME…]`

mod workloads;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use torch::profiler::FrameProfiler;
use torch::{Device, DeviceOptions};

use crate::workloads::{WORKLOADS, Workload};

/// A GPU that has idled while kernels compiled needs this long to raise its clock.
const WARM_UP: Duration = Duration::from_millis(500);
const BATCHES: usize = 15;

fn main() -> ExitCode {
    let (flags, names): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    let known: Vec<_> = WORKLOADS.iter().map(|workload| workload.name).collect();
    let mut unknown = flags
        .iter()
        .filter(|flag| !["--json", "--profile"].contains(&flag.as_str()))
        .chain(names.iter().filter(|name| !known.contains(&name.as_str())));
    if let Some(argument) = unknown.next() {
        eprintln!(
            "error: unknown argument {argument}\nUsage: bench [--json] [--profile] [NAME…]\nNames: {}",
            known.join(" ")
        );
        return ExitCode::FAILURE;
    }
    let chosen = WORKLOADS
        .iter()
        .filter(|workload| names.is_empty() || names.iter().any(|name| name == workload.name));
    let has = |flag: &str| flags.iter().any(|given| given == flag);
    match run(chosen, has("--json"), has("--profile")) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run<'a>(
    workloads: impl Iterator<Item = &'a Workload>,
    json: bool,
    profile: bool,
) -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::current()?;
    let plain = Device::with_options(DeviceOptions::default().portable(true).fusion(false))?;
    eprintln!("{}", device.name());
    for workload in workloads {
        let Workload { name, calls_per_batch, flops, tolerance, prepare } = *workload;
        let start = Instant::now();
        torch::manual_seed(0);
        let mut call = prepare();
        let result = call().to_vec::<f32>();
        let cold = start.elapsed();

        // Unfused portable kernels give the expected result, and the tests hold those to PyTorch.
        let expected = plain.with(|| {
            torch::manual_seed(0);
            prepare()().to_vec::<f32>()
        });
        plain.empty_cache();
        let error = relative_error(&result, &expected);
        if error.is_nan() || error > tolerance {
            return Err(format!("{name} is wrong: its relative error is {error:.1e}").into());
        }

        let mut batch = |calls: usize| {
            let start = Instant::now();
            (0..calls).for_each(|_| drop(call()));
            torch::synchronize();
            start.elapsed().as_secs_f64() * 1e6 / calls as f64
        };
        let warming = Instant::now();
        while warming.elapsed() < WARM_UP {
            batch(calls_per_batch);
        }
        let buffers = torch::memory_stats().device_allocs;
        let micros = median((0..BATCHES).map(|_| batch(calls_per_batch)).collect());
        if torch::memory_stats().device_allocs != buffers {
            return Err(format!("{name} goes on creating buffers").into());
        }
        if json {
            println!("{}", serde_json::json!({ "name": name, "micros": micros }));
        } else {
            let rate = flops
                .map(|flops| format!("{:.1} TFLOP/s", flops / micros / 1e6))
                .unwrap_or_default();
            println!(
                "{name:<12} {micros:>9.1} us {rate:>14}   first result in {:.2} s, error {error:.0e}",
                cold.as_secs_f64()
            );
        }
        if profile {
            // The first profile makes its buffers.
            torch::profiler::profile(|| batch(calls_per_batch));
            let (wall, profile) = torch::profiler::profile(|| batch(calls_per_batch));
            let kernels =
                profile.gpu_time().unwrap_or_default().as_secs_f64() * 1e6 / calls_per_batch as f64;
            eprintln!(
                "{}\nKernels add up to {kernels:.1} us a call, of {wall:.1} us",
                profile.key_averages()
            );
            // Alternating the two keeps a drifting clock out of their ratio.
            let ratios = (0..BATCHES).map(|_| {
                let (plain, mut frames) = (batch(32), FrameProfiler::start());
                let followed = batch(32);
                frames.end_frame();
                followed / plain
            });
            eprintln!("Frame mode adds {:.1}%\n", 100.0 * (median(ratios.collect()) - 1.0));
        }
        drop(call);
        torch::empty_cache();
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    };
    norm(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied())
}
