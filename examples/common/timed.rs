//! An engine that times, with its own timestamps, the GPU work that it lets into each frame.

use std::error::Error;
use std::time::Duration;

use torch::{Device, wgpu};

pub(crate) const FRAME: Duration = Duration::from_micros(16_667);

/// The engine's side: its device, and a timer around whatever it lets into a frame.
pub(crate) struct Engine {
    device: wgpu::Device,
    queue: wgpu::Queue,
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
}

impl Engine {
    /// Also makes its device the default one for tensors.
    pub(crate) fn open() -> Result<(Self, Device), Box<dyn Error>> {
        let instance =
            wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let adapter = pollster::block_on(instance.request_adapter(&wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        }))?;
        let engine = Self::new(&adapter)?;
        let (shared, queue) = (engine.device.clone(), engine.queue.clone());
        let device = Device::from_wgpu_with(shared, queue, Some(&adapter), Default::default())?;
        device.set_default();
        Ok((engine, device))
    }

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
    pub(crate) fn frame<R, E: Error + 'static>(
        &self,
        work: impl FnOnce(&mut wgpu::CommandEncoder) -> Result<R, E>,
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

/// The time that this share of the frames stay under. `times` is sorted.
pub(crate) fn percentile(times: &[f64], share: f64) -> f64 {
    times[(share * times.len() as f64).ceil() as usize - 1]
}
