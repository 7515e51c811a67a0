//! A chain of small layers, as a scope and as the same dispatches in plain wgpu.

use std::ops::Range;

use torch::prelude::*;
use torch::{Device, wgpu};

pub(crate) const SHAPE: [usize; 2] = [32, 32];
const BYTES: u64 = 4 * 32 * 32;

pub(crate) fn weights(layers: usize) -> Vec<[Tensor; 2]> {
    (0..layers).map(|_| [torch::eye(SHAPE[1]), torch::zeros([SHAPE[1]])]).collect()
}

/// One dispatch for each layer.
#[scoped]
pub(crate) fn forward(x: &Tensor, weights: &[[Tensor; 2]]) -> Tensor {
    escape!(weights.iter().fold(x, |x, [weight, bias]| (x.linear(weight) + bias).relu()))
}

/// What a hand-written engine would keep for those dispatches. Its kernel does next to nothing.
pub(crate) struct Raw {
    device: Device,
    pipeline: wgpu::ComputePipeline,
    bind_groups: Vec<wgpu::BindGroup>,
}

const KERNEL: &str = "
var<immediate> args: mat4x4f;
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> weight: array<f32>;
@group(0) @binding(2) var<storage, read_write> bias: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(1)
fn main() { y[0] = x[0] * weight[0] + bias[0] + args[0][0]; }";

impl Raw {
    /// The device needs `IMMEDIATES`, as every native one has.
    pub(crate) fn new(device: Device, layers: u64) -> Self {
        let gpu = device.wgpu_device();
        let module = gpu.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(KERNEL.into()),
        });
        let pipeline = gpu.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let [activations, weights] = [2, 2 * layers].map(|tensors| {
            gpu.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: tensors * BYTES,
                usage: wgpu::BufferUsages::STORAGE,
                mapped_at_creation: false,
            })
        });
        let bind_group = |layer: u64| {
            let tensors = [
                (0, &activations, layer % 2),
                (1, &weights, 2 * layer),
                (2, &weights, 2 * layer + 1),
                (3, &activations, 1 - layer % 2),
            ];
            let entries = tensors.map(|(binding, buffer, at)| {
                let range =
                    wgpu::BufferBinding { buffer, offset: at * BYTES, size: BYTES.try_into().ok() };
                wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
            });
            let layout = &pipeline.get_bind_group_layout(0);
            gpu.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries: &entries,
            })
        };
        Self { bind_groups: (0..layers).map(bind_group).collect(), pipeline, device }
    }

    /// Dispatches these layers, in one submit.
    pub(crate) fn submit(&self, layers: Range<usize>) {
        let mut encoder = self.device.wgpu_device().create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.pipeline);
        for bind_group in &self.bind_groups[layers] {
            pass.set_bind_group(0, bind_group, &[]);
            pass.set_immediates(0, &[0; 64]);
            pass.dispatch_workgroups(1, 1, 1);
        }
        drop(pass);
        self.device.wgpu_queue().submit([encoder.finish()]);
    }
}
