//! Times the benchmark workloads through the public API, and checks each result.

mod compared;
mod ragged;
mod shapes;
mod workload;

use std::process::ExitCode;
use std::time::Instant;

use serde_json::json;
use torch::profiler::FrameProfiler;

use crate::compared::COMPARED;
use crate::shapes::SHAPES;
use crate::workload::{BATCHES, First, Prepared, Size, Workload, median};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
Usage: bench [OPTIONS] [NAME…]

  --json       print a line of JSON for each workload
  --all        with no NAME, run more than those that the peers have
  --no-tune    leave out `Device::tune`, so that an estimate chooses the kernels
  --profile    show each workload's kernels, and what profiling costs
  --off-sizes  show the throughput at sizes 10% off, as a share of that at the stated ones";

const MIB: f64 = (1 << 20) as f64;

#[derive(Default)]
struct Arguments {
    json: bool,
    no_tune: bool,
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

fn parse_arguments() -> Result<Arguments> {
    let names = |workloads: &'static [Workload]| workloads.iter().map(|workload| workload.name);
    let known: Vec<_> = names(COMPARED).chain([ragged::NAME]).chain(names(SHAPES)).collect();
    let (mut arguments, mut by_default) = (Arguments::default(), &known[..=COMPARED.len()]);
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--json" => arguments.json = true,
            "--all" => by_default = &known,
            "--no-tune" => arguments.no_tune = true,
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
    if arguments.names.is_empty() {
        arguments.names = by_default.iter().map(|&name| name.to_owned()).collect();
    }
    Ok(arguments)
}

/// The first workload's cold time counts from the start of the process.
fn run(arguments: &Arguments, mut start: Instant) -> Result<()> {
    eprintln!("{}", torch::Device::current()?.name());
    for name in &arguments.names {
        match COMPARED.iter().chain(SHAPES).find(|workload| workload.name == name) {
            Some(workload) => measure(workload, arguments, start)?,
            None => match ragged::run()? {
                (micros, held) if arguments.json => {
                    println!("{}", json!({ "name": name, "micros": micros, "held_bytes": held }));
                }
                (micros, held) => {
                    println!(
                        "{name:<15} {micros:>9.0} us for all, holding {:.1} MiB",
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
    let (mut prepared, First { result_at, error, peak_bytes, dispatches, untuned_micros }) =
        workload.checked(Size::STATED, !arguments.no_tune)?;
    let (name, micros) = (workload.name, workload.time(&mut prepared)?);
    let (rate, cold) = (prepared.rate(micros), (result_at - start).as_secs_f64());
    let untuned = untuned_micros.unwrap_or(micros);
    if arguments.json {
        let figures = json!({ "name": name, "micros": micros, "untuned_micros": untuned, "cold_seconds": cold });
        println!("{figures}");
    } else {
        println!(
            "{name:<15} {micros:>9.1} us {rate:>7.2} {:<7} {untuned:>7.1} us untuned {dispatches:>3} dispatches {:>6.1} MiB, cold {cold:.2} s, error {error:.0e}",
            prepared.unit,
            peak_bytes as f64 / MIB,
        );
    }
    if arguments.profile {
        profile(&mut prepared, workload.calls_per_batch);
    }
    drop(prepared);
    for (label, size) in Size::OFF.into_iter().filter(|_| arguments.off_sizes) {
        let (mut prepared, _) = workload.checked(size, !arguments.no_tune)?;
        let micros = workload.time(&mut prepared)?;
        eprintln!("  {label:<13} {micros:>9.1} us {:>6.0}%", 100.0 * prepared.rate(micros) / rate);
    }
    Ok(())
}

fn profile(prepared: &mut Prepared, calls: usize) {
    // The first profile makes its buffers.
    torch::profiler::profile(|| prepared.batch(calls));
    let (wall, profile) = torch::profiler::profile(|| prepared.batch(calls));
    let kernels = profile.gpu_time().unwrap_or_default().as_secs_f64() * 1e6 / calls as f64;
    eprintln!(
        "{}\nKernels add up to {kernels:.1} us a call, of {wall:.1} us",
        profile.key_averages()
    );
    // Alternating the two keeps a drifting clock out of their ratio.
    let ratios = (0..BATCHES).map(|_| {
        let (plain, mut frames) = (prepared.batch(32), FrameProfiler::start());
        let followed = prepared.batch(32);
        frames.end_frame();
        followed / plain
    });
    eprintln!("Frame mode adds {:.1}%\n", 100.0 * (median(ratios.collect()) - 1.0));
}
