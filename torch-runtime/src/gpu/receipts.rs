//! Proof that submitted work ran.
//!
//! Metal reports a submit that its watchdog killed as done, and memory then holds whatever it held
//! before. So our work ends with a one-thread kernel that counts on the GPU, the host counts what it
//! has submitted, and each read brings the GPU's count back with its data.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use wgpu::BufferUsages;

const LABEL: Option<&str> = Some("torch-scope receipts");
const SOURCE: &str = "
@group(0) @binding(0) var<storage, read_write> count: u32;
@compute @workgroup_size(1) fn main() { count += 1u; }";

pub(crate) struct Receipts {
    count: wgpu::Buffer,
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    /// The receipts in all the encoders that are known to have been submitted. It wraps around.
    submitted: AtomicU32,
}

impl Receipts {
    /// The size of the count, and of the word after it, which a kernel with bounds checks sets if it
    /// reaches outside a binding.
    pub(crate) const BYTES: u64 = 8;

    pub(super) fn new(device: &wgpu::Device) -> Self {
        let count = device.create_buffer(&wgpu::BufferDescriptor {
            label: LABEL,
            // The least that a kernel binds.
            size: 16,
            usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC,
            mapped_at_creation: false,
        });
        let pipeline = super::fixed_pipeline(device, LABEL, SOURCE, None);
        let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: LABEL,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: count.as_entire_binding() }],
        });
        Self { count, pipeline, bind_group, submitted: AtomicU32::new(0) }
    }

    pub(crate) fn buffer(&self) -> &wgpu::Buffer {
        &self.count
    }

    /// Adds one to the GPU's count, after what the pass has so far.
    pub(crate) fn issue(&self, pass: &mut wgpu::ComputePass) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    pub(crate) fn copy_count(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        to: &wgpu::Buffer,
        at: u64,
    ) {
        encoder.copy_buffer_to_buffer(&self.count, 0, to, at, Self::BYTES);
    }

    /// Notes that an encoder with this many receipts has been submitted.
    pub(crate) fn add_submitted(&self, receipts: u32) {
        self.submitted.fetch_add(receipts, Relaxed);
    }

    /// The least that the GPU's count will be before any work that is submitted from now on.
    pub(crate) fn submitted(&self) -> u32 {
        self.submitted.load(Relaxed)
    }

    /// Whether one count comes before another, given that they wrap around.
    pub(crate) fn is_behind(count: u32, other: u32) -> bool {
        count.wrapping_sub(other).cast_signed() < 0
    }
}
