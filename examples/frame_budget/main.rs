//! Spreads GPT-2's twelve blocks on a prompt of 512 tokens, or a U-Net on a frame, over frames at
//! 60 Hz. The engine's own timestamps say how much GPU time each frame's slice took.
//!
//! Each frame first runs the whole model, in place of the rendering that keeps a game's GPU at its
//! clock. `--idle` leaves that out.
//!
//! `cargo run --release --example frame_budget -- [--frames N] [--millis BUDGET] [--tokens N | --unet HEIGHT] [--idle]`

mod models;

use std::error::Error;
use std::time::{Duration, Instant};

use lexopt::prelude::*;
use torch::{Device, wgpu};

const FRAME: Duration = Duration::from_micros(16_667);

/// The engine's side: its device, and a timer around whatever it lets into a frame.
struct Engine {
    device: wgpu::Device,
    queue: wgpu::Queue,
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
}

impl Engine {
    fn new(adapter: &wgpu::Adapter) -> Result<Self, Box<dyn Error>> {
        let own = wgpu::DeviceDescriptor {
            required_features: wgpu::Features::TIMESTAMP_QUERY,
            ..Default::default()
        };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&Device::raise_descriptor(adapter, own)))?;
        let queries = device.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2,
        });
        let resolved = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 16,
            usage: wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
            mapped_at_creation: false,
        });
        Ok(Self { device, queue, queries, resolved })
    }

    fn timestamp(&self, encoder: &mut wgpu::CommandEncoder, query: u32) {
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: None,
            end_of_pass_write_index: Some(query),
        });
        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
    }

    /// Submits one frame, and gives the milliseconds of GPU time that `work` added to it.
    fn frame<R>(
        &self,
        work: impl FnOnce(&mut wgpu::CommandEncoder) -> torch::Result<R>,
    ) -> Result<(R, f64), Box<dyn Error>> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        self.timestamp(&mut encoder, 0);
        let result = work(&mut encoder)?;
        self.timestamp(&mut encoder, 1);
        encoder.resolve_query_set(&self.queries, 0..2, &self.resolved, 0);
        self.queue.submit([encoder.finish()]);

        let (sender, receiver) = std::sync::mpsc::channel();
        let range = self.resolved.slice(..);
        wgpu::util::DownloadBuffer::read_buffer(&self.device, &self.queue, &range, move |bytes| {
            let _ = sender.send(bytes.map(|bytes| bytes.to_vec()));
        });
        self.device.poll(wgpu::PollType::wait_indefinitely())?;
        let bytes = receiver.recv()??;
        let tick = |at: usize| bytes[at..at + 8].try_into().map(u64::from_le_bytes);
        let ticks = tick(8)?.checked_sub(tick(0)?).ok_or("the GPU's clock ran backwards")?;
        Ok((result, ticks as f64 * f64::from(self.queue.get_timestamp_period()) / 1e6))
    }
}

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

    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    }))?;
    let engine = Engine::new(&adapter)?;
    let (shared, queue) = (engine.device.clone(), engine.queue.clone());
    let device = Device::from_wgpu_with(shared, queue, Some(&adapter), Default::default())?;
    device.set_default();

    let (name, model) = match unet {
        Some(height) => (format!("a U-Net at {height}p"), models::unet(height)),
        None => (format!("{tokens} tokens"), models::gpt2(tokens)),
    };
    let expected = model().to_pod_vec::<u32>();
    let unsliced = || engine.frame(|frame| Ok(device.record(frame, &model)));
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
    let percentile = |share: f64| slices[(share * slices.len() as f64).ceil() as usize - 1];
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
