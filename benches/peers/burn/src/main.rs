//! The workloads of `examples/bench` on Burn: Vulkan, with fusion and autotune.
//!
//! `burn-peer NAME…` prints a line of JSON for each.

mod workloads;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use burn::tensor::{DType, Device};

const WARM_UP: Duration = Duration::from_millis(500);
const BATCHES: usize = 15;

fn main() -> ExitCode {
    let start = Instant::now();
    let device = &Device::vulkan(Default::default());
    for name in std::env::args().skip(1) {
        let timer = Timer { name: &name, device, start };
        let dtype = if name.ends_with("_f16") { DType::F16 } else { DType::F32 };
        match name.trim_end_matches("_f16").trim_end_matches("_f32") {
            "policy" => timer.time(50, workloads::policy(device)),
            "particles" => timer.time(5, workloads::particles(device)),
            "train" => timer.time(20, workloads::train(device)),
            "decode" => timer.time(5, workloads::transformer(1, dtype, device)),
            "prefill" => timer.time(5, workloads::transformer(512, dtype, device)),
            "gram" => timer.time(20, workloads::gram(device)),
            "conv" => timer.time(10, workloads::conv(device)),
            "matmul" => timer.time(10, workloads::matmul(dtype, device)),
            "chain" => timer.time(10, workloads::chain(device)),
            "sum" => timer.time(20, workloads::sum(device)),
            "softmax" => timer.time(20, workloads::softmax(device)),
            "ragged" => timer.time_once(workloads::ragged(device)),
            _ => {
                eprintln!("error: unknown workload {name}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}

struct Timer<'a> {
    name: &'a str,
    device: &'a Device,
    /// The start of the process.
    start: Instant,
}

impl Timer<'_> {
    /// The microseconds of one of `calls` calls. Results are held until the sync, so that lazy
    /// fusion cannot skip them.
    fn batch<T>(&self, calls: usize, call: &mut impl FnMut() -> T) -> f64 {
        let start = Instant::now();
        let _held: Vec<T> = (0..calls).map(|_| call()).collect();
        self.device.sync().expect("the device works");
        start.elapsed().as_secs_f64() * 1e6 / calls as f64
    }

    fn time<T>(&self, calls: usize, mut call: impl FnMut() -> T) {
        self.batch(1, &mut call);
        let cold = self.start.elapsed().as_secs_f64();
        // The first batch may tune and compile again, which must not count as warming.
        self.batch(calls, &mut call);
        let warming = Instant::now();
        while warming.elapsed() < WARM_UP {
            self.batch(calls, &mut call);
        }
        let mut times: Vec<f64> = (0..BATCHES).map(|_| self.batch(calls, &mut call)).collect();
        times.sort_by(f64::total_cmp);
        let (name, micros) = (self.name, times[BATCHES / 2]);
        println!(r#"{{"name": "{name}", "micros": {micros}, "cold_seconds": {cold}}}"#);
    }

    fn time_once(&self, mut call: impl FnMut()) {
        let (name, micros) = (self.name, self.batch(1, &mut call));
        let usage = self.device.memory_pool_usage().expect("the device has a pool");
        let held = usage.bytes_reserved;
        println!(r#"{{"name": "{name}", "micros": {micros}, "held_bytes": {held}}}"#);
    }
}
