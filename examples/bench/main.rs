//! Times the benchmark workloads through the public API, and checks each result.

mod agents;
mod compared;
mod fit;
mod frames;
#[path = "../common/kernels.rs"]
mod kernels;
mod models;
mod ops;
mod ragged;
mod shapes;
mod textures;
mod training;
#[path = "../common/trials.rs"]
mod trials;
mod workload;

use std::process::ExitCode;
use std::time::Instant;

use serde_json::json;
use torch::profiler::FrameProfiler;

use crate::agents::AGENTS;
use crate::compared::COMPARED;
use crate::frames::FRAMES;
use crate::models::MODELS;
use crate::ops::OPS;
use crate::shapes::SHAPES;
use crate::training::TRAINING;
use crate::workload::{BATCHES, First, Prepared, Size, Workload, batch, median};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
Usage: bench [OPTIONS] [NAME…]

  --json       print a line of JSON for each workload
  --all        with no NAME, run more than those that the peers have
  --check      only check each result, at sizes that a software adapter can run
  --plan       only print each plan and its memory at the stated sizes, which needs no GPU
  --fit        print each arena, and what it costs to make the largest ones fit in less
  --textures   only print the memory and the time of work from one 4K texture to another
  --no-tune    leave out `Device::tune`, so that an estimate chooses the kernels
  --kernels    list each workload's kernels in order, and the variants that tuning tries
  --profile    show each workload's profile, and what profiling costs
  --off-sizes  show the throughput at sizes 10% off, as a share of that at the stated ones";

const MIB: f64 = (1 << 20) as f64;

#[derive(Default)]
struct Arguments {
    json: bool,
    check: bool,
    plan: bool,
    fit: bool,
    textures: bool,
    no_tune: bool,
    kernels: bool,
    profile: bool,
    off_sizes: bool,
    names: Vec<String>,
}

fn main() -> ExitCode {
    let start = Instant::now();
    match parse_arguments().and_then(|arguments| run(&arguments, start)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn workloads() -> impl Iterator<Item = &'static Workload> {
    [COMPARED, MODELS, TRAINING, OPS, SHAPES, FRAMES, AGENTS].into_iter().flatten()
}

fn parse_arguments() -> Result<Arguments> {
    let mut known: Vec<_> = workloads().map(|workload| workload.name).collect();
    let with_peers = known.len() - SHAPES.len() - FRAMES.len() - AGENTS.len();
    known.insert(with_peers, ragged::NAME);
    let (mut arguments, mut by_default) = (Arguments::default(), &known[..=with_peers]);
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--json" => arguments.json = true,
            "--check" => arguments.check = true,
            "--plan" => arguments.plan = true,
            "--fit" => arguments.fit = true,
            "--textures" => arguments.textures = true,
            "--all" => by_default = &known,
            "--no-tune" => arguments.no_tune = true,
            "--kernels" => arguments.kernels = true,
            "--profile" => arguments.profile = true,
            "--off-sizes" => arguments.off_sizes = true,
            name if known.contains(&name) => arguments.names.push(argument),
            _ => {
                let names = known.join(" ");
                return Err(
                    format!("unknown argument {argument}\n\n{USAGE}\n\nNames: {names}").into()
                );
            }
        }
    }
    if arguments.names.is_empty() && arguments.fit {
        let is_large =
            |it: &&Workload| it.arena_mib.is_some() || FRAMES.iter().any(|own| own.name == it.name);
        arguments.names = workloads().filter(is_large).map(|it| it.name.to_owned()).collect();
    } else if arguments.names.is_empty() {
        arguments.names = by_default.iter().map(|&name| name.to_owned()).collect();
    }
    Ok(arguments)
}

/// The first workload's cold time counts from the start of the process.
fn run(arguments: &Arguments, mut start: Instant) -> Result<()> {
    eprintln!("{}", torch::Device::current()?.name());
    if arguments.textures {
        return textures::report();
    }
    if arguments.kernels {
        trials::show();
    }
    for name in &arguments.names {
        match workloads().find(|workload| workload.name == name) {
            Some(workload) if arguments.fit => fit::report(workload, arguments)?,
            Some(workload) if arguments.check => {
                let (mut prepared, first) = workload.checked(Size::SMALL, false)?;
                let capture =
                    if workload.capture(&mut prepared).is_some() { "" } else { ", no capture" };
                println!("{name:<21} error {:.0e}{capture}", first.error);
            }
            Some(workload) if arguments.plan => {
                let Some(plan) = workload.plan() else {
                    println!("{name:<21} reads a value, so it must run to be planned");
                    continue;
                };
                let [arena, results] =
                    [plan.arena_bytes(), plan.escaped_bytes()].map(|bytes| bytes as f64 / MIB);
                eprintln!("{}", plan.describe());
                println!("{name:<21} {arena:>7.1} MiB of arena, {results:>6.1} MiB of results");
            }
            None if arguments.check || arguments.plan => {}
            Some(workload) => measure(workload, arguments, start)?,
            None => match ragged::run()? {
                (micros, held) if arguments.json => {
                    println!("{}", json!({ "name": name, "micros": micros, "held_bytes": held }));
                }
                (micros, held) => {
                    println!(
                        "{name:<21} {micros:>9.0} us for all, holding {:.1} MiB",
                        held as f64 / MIB
                    );
                }
            },
        }
        torch::empty_cache();
        start = Instant::now();
    }
    Ok(())
}

fn measure(workload: &Workload, arguments: &Arguments, start: Instant) -> Result<()> {
    let (mut prepared, First { result_at, error, untuned_micros }) =
        workload.checked(Size::STATED, !arguments.no_tune)?;
    let (name, plain) = (workload.name, workload.time(&mut prepared.call)?);
    let (dispatches, peak_bytes) = prepared.costs();
    if arguments.kernels {
        kernels::list(|| drop((prepared.call)()));
    }
    if arguments.profile {
        profile(&mut prepared, workload.calls_per_batch);
    }
    let captured = workload.time_captured(&mut prepared)?;
    let (micros, cold) = (plain.median, (result_at - start).as_secs_f64());
    let (rate, untuned) = (prepared.rate(micros), untuned_micros.unwrap_or(micros));
    if arguments.json {
        let mut figures = json!({
            "name": name, "micros": micros, "micros_range": plain.range, "untuned_micros": untuned,
            "peak_bytes": peak_bytes, "cold_seconds": cold,
        });
        if let Some(captured) = captured {
            figures["graph_micros"] = json!(captured.median);
            figures["graph_micros_range"] = json!(captured.range);
        }
        println!("{figures}");
    } else {
        println!(
            "{name:<21} {micros:>9.1} us {rate:>9.2} {:<7} {untuned:>7.1} untuned {:>7} captured {dispatches:>3} dispatches {:>6.1} MiB, cold {cold:.2} s, error {error:.0e}",
            prepared.unit,
            captured.map_or("not".to_owned(), |it| format!("{:.1}", it.median)),
            peak_bytes as f64 / MIB,
        );
    }
    drop(prepared);
    for (label, size) in Size::OFF.into_iter().filter(|_| arguments.off_sizes) {
        let (mut prepared, _) = workload.checked(size, !arguments.no_tune)?;
        let micros = workload.time(&mut prepared.call)?.median;
        eprintln!("  {label:<13} {micros:>9.1} us {:>6.0}%", 100.0 * prepared.rate(micros) / rate);
    }
    Ok(())
}

fn profile(prepared: &mut Prepared, calls: usize) {
    // The first profile makes its buffers.
    torch::profiler::profile(|| batch(&mut prepared.call, calls));
    let (wall, profile) = torch::profiler::profile(|| batch(&mut prepared.call, calls));
    let kernels = profile.gpu_time().unwrap_or_default().as_secs_f64() * 1e6 / calls as f64;
    eprintln!(
        "{}\nKernels add up to {kernels:.1} us a call, of {wall:.1} us",
        profile.key_averages()
    );
    let [unseen, seen] = [false, true].map(|looks| 100.0 * frame_mode_cost(prepared, looks));
    eprintln!(
        "Frame mode adds {unseen:.1}% while nothing looks, and {seen:.1}% while each frame is taken\n"
    );
}

/// The share that frame mode adds once it is past its first frames, where each call is a frame.
fn frame_mode_cost(prepared: &mut Prepared, looks: bool) -> f64 {
    /// While nothing looks, this many frames have two that are timed.
    const FRAMES: usize = 62;
    // Alternating the two keeps a drifting clock out of their ratio.
    let ratios = (0..BATCHES).map(|_| {
        let mut profiler = FrameProfiler::start();
        let mut frame = || {
            let result = (prepared.call)();
            profiler.end_frame();
            (result, looks.then(|| profiler.take_frames()))
        };
        batch(&mut frame, FRAMES);
        let followed = batch(&mut frame, FRAMES);
        drop(profiler);
        followed / batch(&mut prepared.call, FRAMES)
    });
    median(&mut ratios.collect::<Vec<_>>()) - 1.0
}
