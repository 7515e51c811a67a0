//! Times an ONNX model in halves, and compares its result with a reference. `benches/published_models.py` runs this.

#[path = "common/kernels.rs"]
mod kernels;
#[path = "common/trials.rs"]
mod trials;

use std::time::{Duration, Instant};

use lexopt::prelude::*;
use torch::prelude::*;
use torch::{Device, DeviceOptions, FastPath, wgpu};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
Usage: published [--device native|no-matrix-units|portable] [--saved FILE] [--tune] [--kernels | --plan] STEM

Runs STEM.onnx on STEM.in.npy, compares with STEM.out.npy, and prints a line of JSON.
  --saved     starts from the kernels in FILE if it is there, and saves them to it at the end
  --tune      tunes first, and prints the time of each variant
  --kernels   also prints the GPU time of each kernel
  --plan      prints the plan, and runs nothing";

const WARM_UP: Duration = Duration::from_millis(250);
const BATCHES: usize = 9;
/// A batch has as many calls as take this long, up to `MAX_CALLS`.
const BATCH: Duration = Duration::from_millis(20);
const MAX_CALLS: u32 = 50;

fn main() -> Result<()> {
    let start = Instant::now();
    let (mut device, mut stem, mut saved) = ("native".to_owned(), None, None);
    let (mut tunes, mut lists_kernels, mut only_plans) = (false, false, false);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("device") => device = parser.value()?.string()?,
            Long("saved") => saved = Some(parser.value()?),
            Long("tune") => tunes = true,
            Long("kernels") => lists_kernels = true,
            Long("plan") => only_plans = true,
            Value(path) => stem = Some(path.string()?),
            _ => return Err(format!("{}\n\n{USAGE}", argument.unexpected()).into()),
        }
    }
    let stem = stem.ok_or(USAGE)?;
    let device = open(&device)?;
    device.set_default();
    let open_seconds = start.elapsed().as_secs_f64();
    // The saved kernels compile while the model loads.
    let warm_up = saved.as_ref().map(|file| device.load_kernels(file));

    let x = torch::npy::load(format!("{stem}.in.npy"))?.to_dtype(DType::F16);
    let model = torch_onnx::Options::default().half(true).open(format!("{stem}.onnx"))?;
    let loaded_seconds = start.elapsed().as_secs_f64();
    let call = |x: &Tensor| model.run([("x", x)]).map(|outputs| outputs[0].clone());
    if only_plans {
        println!("{}", torch::dry_run(|| call(&x)).describe());
        return Ok(());
    }
    let result = call(&x)?.try_to_vec::<f32>()?;
    let cold_seconds = start.elapsed().as_secs_f64();
    let late_compiles = device.counters().late_compiles;
    let file = warm_up.and_then(|warm_up| Some(warm_up.file()?.to_string()));
    if tunes {
        trials::show();
        device.tune(|| call(&x))?;
    }
    let error = distance(&result, &torch::npy::load(format!("{stem}.out.npy"))?.try_to_vec()?);

    let micros = time(|| Ok(call(&x).map(drop)?))?;
    let before = torch::counters().dispatches;
    call(&x)?;
    let dispatches = torch::counters().dispatches - before;
    let mut capture = torch::capture(&[("x", &x)], |inputs| Vec::from_iter(call(&inputs[0])))?;
    let graph_micros = time(|| Ok(capture.replay(&[&x]).map(drop)?))?;
    if lists_kernels {
        kernels::list(|| drop(call(&x)));
    }
    if let Some(file) = &saved {
        device.save_kernels(file)?;
    }
    let figures = serde_json::json!({
        "micros": micros, "graph_micros": graph_micros, "dispatches": dispatches,
        "open_seconds": open_seconds, "loaded_seconds": loaded_seconds, "cold_seconds": cold_seconds,
        "late_compiles": late_compiles, "saved": file, "error": error,
    });
    println!("{figures}");
    Ok(())
}

/// `no-matrix-units` is what DX12, AMD, Intel and Apple give: subgroups, halves and 32 KiB of workgroup memory.
fn open(kind: &str) -> Result<Device> {
    let options = DeviceOptions::default();
    match kind {
        "native" => return Ok(Device::with_options(options)?),
        "portable" => return Ok(Device::with_options(options.portable(true))?),
        "no-matrix-units" => {}
        _ => return Err(format!("there is no device {kind:?}\n\n{USAGE}").into()),
    }
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    }))?;
    let mut descriptor = Device::raise_descriptor(&adapter, Default::default());
    let bytes = &mut descriptor.required_limits.max_compute_workgroup_storage_size;
    *bytes = (*bytes).min(32 << 10);
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
    let options = options.without(FastPath::MatrixUnits);
    Ok(Device::from_wgpu_with(device, queue, Some(&adapter), options)?)
}

/// The microseconds of a warm call: the median of batches that each end in a sync.
fn time(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut batch = |calls: u32| -> Result<Duration> {
        let began = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        torch::synchronize();
        Ok(began.elapsed() / calls)
    };
    batch(3)?;
    let (calls, start) =
        ((BATCH.div_duration_f64(batch(1)?) as u32).clamp(1, MAX_CALLS), Instant::now());
    while start.elapsed() < WARM_UP {
        batch(calls)?;
    }
    let mut times = (0..BATCHES).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[BATCHES / 2].as_secs_f64() * 1e6)
}

/// ‖result − expected‖ / ‖expected‖.
fn distance(result: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(result.len(), expected.len(), "the result has another size than the reference");
    let square = |value: f32| f64::from(value).powi(2);
    let apart: f64 = result.iter().zip(expected).map(|(a, b)| square(a - b)).sum();
    (apart / expected.iter().copied().map(square).sum::<f64>()).sqrt()
}
