//! Spreads GPT-2's twelve blocks on a prompt of 512 tokens, or a U-Net on a frame, over frames at
//! 60 Hz. The engine's own timestamps say how much GPU time each frame's slice took.
//!
//! Each frame first runs the whole model, in place of the rendering that keeps a game's GPU at its
//! clock. `--idle` leaves that out.
//!
//! `cargo run --release --example frame_budget -- [--frames N] [--millis BUDGET] [--tokens N | --unet HEIGHT] [--idle]`

mod models;
#[path = "../common/timed.rs"]
mod timed;

use std::error::Error;
use std::time::{Duration, Instant};

use lexopt::prelude::*;

use self::timed::{Engine, FRAME};

fn main() -> Result<(), Box<dyn Error>> {
    let (mut frames, mut millis, mut tokens, mut unet) = (600usize, 1.0f64, 512usize, None);
    let (mut idle, mut parser) = (false, lexopt::Parser::from_env());
    while let Some(argument) = parser.next()? {
        match argument {
            Long("frames") => frames = parser.value()?.parse()?,
            Long("millis") => millis = parser.value()?.parse()?,
            Long("tokens") => tokens = parser.value()?.parse()?,
            Long("unet") => unet = Some(parser.value()?.parse()?),
            Long("idle") => idle = true,
            _ => return Err(argument.unexpected().into()),
        }
    }
    let budget = Duration::try_from_secs_f64(millis / 1e3)?;

    let (engine, device) = Engine::open()?;
    let (name, model) = match unet {
        Some(height) => (format!("a U-Net at {height}p"), models::unet(height)),
        None => (format!("{tokens} tokens"), models::gpt2(tokens)),
    };
    let expected = model().to_pod_vec::<u32>();
    let unsliced = || engine.frame(|frame| Ok::<_, torch::Error>(device.record(frame, &model)));
    let (_, before) = unsliced()?;

    let (mut slices, mut jobs) = (Vec::new(), Vec::new());
    while slices.len() < frames.max(1) {
        let (mut job, first) = (torch::job(&model)?, slices.len());
        let result = loop {
            let start = Instant::now();
            if !idle {
                unsliced()?;
            }
            let (result, time) =
                engine.frame(|frame| device.record(frame, || job.advance(budget)))?;
            slices.push(time);
            std::thread::sleep(FRAME.saturating_sub(start.elapsed()));
            if let Some(result) = result {
                break result;
            }
        };
        if result.to_pod_vec::<u32>() != expected {
            return Err("a job's result differs from that of one unsliced run".into());
        }
        jobs.push((slices[first..].iter().sum::<f64>(), slices.len() - first));
    }

    let (_, after) = unsliced()?;

    slices.sort_by(f64::total_cmp);
    let percentile = |share: f64| timed::percentile(&slices, share);
    let p99 = percentile(0.99);
    println!("{}, {name}", device.name());
    println!("Unsliced: {before:.2} ms before the first frame, and {after:.2} ms after the last");
    let last = jobs[jobs.len() - 1];
    let quickest = jobs.iter().fold(last, |best, &job| if job.0 < best.0 { job } else { best });
    println!("{} jobs gave the same bits", jobs.len());
    for (which, (time, frames)) in [("first", jobs[0]), ("quickest", quickest), ("last", last)] {
        println!("The {which} took {time:.2} ms over {frames} frames");
    }
    println!(
        "{} slices under a budget of {millis} ms: median {:.3} ms, p99 {p99:.3} ms, longest {:.3} ms",
        slices.len(),
        percentile(0.5),
        percentile(1.0)
    );
    println!("Overshoot at p99: {:+.1}%", 100.0 * (p99 / millis - 1.0));
    Ok(())
}
