//! Life inside an engine that owns the wgpu device.

mod buffers;
mod device;
mod frames;
mod jobs;
mod textures;

use std::sync::{Arc, Mutex, OnceLock};

use torch::{Device, DeviceOptions, wgpu};

pub(crate) fn adapter() -> wgpu::Adapter {
    static INSTANCE: OnceLock<wgpu::Instance> = OnceLock::new();
    let instance = INSTANCE.get_or_init(|| {
        wgpu::Instance::new(wgpu::InstanceDescriptor {
            // Without this, an indirect draw on DX12 ignores its first vertex.
            flags: wgpu::InstanceFlags::VALIDATION_INDIRECT_CALL,
            ..wgpu::InstanceDescriptor::new_without_display_handle_from_env()
        })
    });
    pollster::block_on(instance.request_adapter(&Default::default())).unwrap()
}

/// An engine's side of things. Dropping it fails the test if its error handler has heard anything.
pub(crate) struct Host {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    errors: Arc<Mutex<Vec<String>>>,
    /// `None` once the device is lost.
    asked: Mutex<Option<Request>>,
}

type Request = (wgpu::Features, wgpu::Limits);

/// Devices are used again. Some drivers hang when one is destroyed while another is at work, and
/// refuse to open more than a few dozen.
static IDLE: Mutex<Vec<(Option<Request>, wgpu::Device, wgpu::Queue)>> = Mutex::new(Vec::new());

extern "C" fn destroy_idle() {
    std::thread::spawn(|| IDLE.lock().unwrap().clear()).join().unwrap();
}

impl Host {
    pub(crate) fn new(descriptor: &wgpu::DeviceDescriptor) -> Self {
        let asked = Some((descriptor.required_features, descriptor.required_limits.clone()));
        let idle = IDLE.lock().unwrap().extract_if(.., |(given, ..)| *given == asked).next();
        let (device, queue) = idle.map_or_else(
            || pollster::block_on(adapter().request_device(descriptor)).unwrap(),
            |(_, device, queue)| (device, queue),
        );
        let errors = Arc::new(Mutex::new(Vec::new()));
        let heard = Arc::clone(&errors);
        device.on_uncaptured_error(Arc::new(move |error| {
            heard.lock().unwrap().push(error.to_string());
        }));
        Self { device, queue, errors, asked: Mutex::new(asked) }
    }

    /// With WebGPU's default limits and no features.
    pub(crate) fn plain() -> Self {
        Self::new(&Default::default())
    }

    /// With all that the fast kernels use.
    pub(crate) fn raised() -> Self {
        Self::new(&Device::raise_descriptor(&adapter(), Default::default()))
    }

    /// Our device on the host's, where stale memory reads as NaN.
    pub(crate) fn share(&self) -> Device {
        let options = DeviceOptions::default().poison(true).fusion(true);
        Device::from_wgpu_with(self.device.clone(), self.queue.clone(), None, options).unwrap()
    }

    pub(crate) fn lose(&self) {
        self.asked.lock().unwrap().take();
        self.device.destroy();
    }

    pub(crate) fn take_errors(&self) -> Vec<String> {
        std::mem::take(&mut self.errors.lock().unwrap())
    }

    pub(crate) fn buffer(&self, words: &[f32], usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let contents: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let descriptor =
            wgpu::util::BufferInitDescriptor { label: None, contents: &contents, usage };
        wgpu::util::DeviceExt::create_buffer_init(&self.device, &descriptor)
    }

    pub(crate) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub(crate) fn submit(&self, encoder: wgpu::CommandEncoder) {
        self.queue.submit([encoder.finish()]);
    }

    pub(crate) fn wait(&self) {
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    }

    /// Reads part of a buffer with wgpu alone.
    pub(crate) fn download(&self, range: wgpu::BufferSlice) -> Vec<f32> {
        let (sender, receiver) = std::sync::mpsc::channel();
        wgpu::util::DownloadBuffer::read_buffer(&self.device, &self.queue, &range, move |bytes| {
            sender.send(bytes.unwrap().to_vec()).unwrap();
        });
        self.wait();
        let bytes = receiver.recv().unwrap();
        bytes.chunks(4).map(|word| f32::from_le_bytes(word.try_into().unwrap())).collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.wait();
        let errors = self.take_errors();
        let asked = self.asked.get_mut().unwrap().take();
        IDLE.lock().unwrap().push((asked, self.device.clone(), self.queue.clone()));
        crate::support::at_exit(destroy_idle);
        assert!(errors.is_empty() || std::thread::panicking(), "the host heard {errors:#?}");
    }
}
