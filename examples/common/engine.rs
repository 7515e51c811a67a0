//! A game's side of things: it owns the wgpu device, and submits once a frame.

use std::collections::VecDeque;
use std::process::ExitCode;

use torch::{Device, DeviceOptions, wgpu};

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The host runs at most this many frames ahead of the GPU, as a swap chain would have it.
const FRAMES_IN_FLIGHT: usize = 2;

pub(crate) struct Engine {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    /// The same device, for tensors.
    pub(crate) torch: Device,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
}

pub(crate) fn instance() -> wgpu::Instance {
    let descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    let flags = wgpu::InstanceFlags::VALIDATION_INDIRECT_CALL;
    wgpu::Instance::new(wgpu::InstanceDescriptor { flags, ..descriptor }.with_env())
}

pub(crate) fn adapter(
    instance: &wgpu::Instance,
    compatible_surface: Option<&wgpu::Surface>,
) -> Result<wgpu::Adapter> {
    let power_preference =
        wgpu::PowerPreference::from_env().unwrap_or(wgpu::PowerPreference::HighPerformance);
    let options =
        wgpu::RequestAdapterOptions { power_preference, compatible_surface, ..Default::default() };
    Ok(pollster::block_on(instance.request_adapter(&options))?)
}

impl Engine {
    pub(crate) fn new(adapter: &wgpu::Adapter) -> Result<Self> {
        let descriptor = Device::raise_descriptor(adapter, Default::default());
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
        if cfg!(test) {
            // Some drivers hang when one device is destroyed while another is at work.
            std::mem::forget((device.clone(), queue.clone()));
        }
        let options = DeviceOptions::default();
        let torch = Device::from_wgpu_with(device.clone(), queue.clone(), Some(adapter), options)?;
        println!("Running on {}", torch.name());
        Ok(Self { device, queue, torch, in_flight: VecDeque::new() })
    }

    pub(crate) fn headless() -> Result<Self> {
        Self::new(&adapter(&instance(), None)?)
    }

    /// Submits what `record` encodes.
    pub(crate) fn frame(
        &mut self,
        record: impl FnOnce(&Self, &mut wgpu::CommandEncoder) -> Result,
    ) -> Result {
        self.wait_until_in_flight(FRAMES_IN_FLIGHT - 1)?;
        let mut encoder = self.device.create_command_encoder(&Default::default());
        record(self, &mut encoder)?;
        self.in_flight.push_back(self.queue.submit([encoder.finish()]));
        Ok(())
    }

    /// Blocks until the GPU has at most this many frames left to do.
    pub(crate) fn wait_until_in_flight(&mut self, frames: usize) -> Result {
        while self.in_flight.len() > frames {
            let submission_index = self.in_flight.pop_front();
            self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None })?;
        }
        Ok(())
    }
}

pub(crate) fn exit_code(outcome: Result) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
