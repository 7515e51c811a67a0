//! A network's own WGSL in each stage of a shader, and a network on the live rows, against the same as plain tensors.

use torch::prelude::*;
use torch::wgpu::{self, TextureFormat, TextureUsages};
use torch::{ColorSpace, Device, ImageLayout, Kernel, ShaderFn, ShaderFnOptions, TextureOptions};

use super::embedding::texture;
use super::reference::Dense;
use super::{Checks, Outcome, compare};

const SIDE: usize = 8;
const FORMAT: TextureFormat = TextureFormat::Rgba32Float;

/// Each pixel is a point of its own, so the vertex shader can compute it too.
const RENDER: &str = "
struct Point { @builtin(position) position: vec4f, @location(0) @interpolate(flat) value: vec3f }

fn point(index: u32, in_vertex: bool) -> Point {
    let uv = (vec2f(vec2(index % 8u, index / 8u)) + 0.5) / 8.0;
    var value = vec3(uv, 0.0);
    if in_vertex { value = net(uv); }
    return Point(vec4(2.0 * uv.x - 1.0, 1.0 - 2.0 * uv.y, 0.0, 1.0), value);
}

@vertex fn computes(@builtin(vertex_index) index: u32) -> Point { return point(index, true); }
@vertex fn places(@builtin(vertex_index) index: u32) -> Point { return point(index, false); }
@fragment fn shows(point: Point) -> @location(0) vec4f { return vec4(point.value, 1.0); }
@fragment fn shades(point: Point) -> @location(0) vec4f { return vec4(net(point.value.xy), 1.0); }";

const COMPUTE: &str = "
@group(0) @binding(1) var<storage> points: array<vec2f>;
@group(0) @binding(2) var<storage, read_write> values: array<vec4f>;
@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) at: u32) { values[at] = vec4(net(points[at]), 1.0); }";

#[derive(Clone, Copy, Debug)]
enum Stage {
    Vertex,
    Fragment,
    Compute,
}

/// `[SIDE * SIDE, 4]`, from a pipeline with these entry points.
fn drawn(shader: &ShaderFn, [vertex, fragment]: [&str; 2]) -> torch::Result<Tensor> {
    let device = Device::current()?;
    let (gpu, source) =
        (device.wgpu_device(), wgpu::ShaderSource::Wgsl((shader.wgsl(0, 0) + RENDER).into()));
    let module = &gpu.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let pipeline = gpu.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState {
            module,
            entry_point: Some(vertex),
            compilation_options: Default::default(),
            buffers: &[],
        },
        fragment: Some(wgpu::FragmentState {
            module,
            entry_point: Some(fragment),
            compilation_options: Default::default(),
            targets: &[Some(FORMAT.into())],
        }),
        primitive: wgpu::PrimitiveState {
            topology: wgpu::PrimitiveTopology::PointList,
            ..Default::default()
        },
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    });
    let weights = shader.weights().export()?;
    let group = gpu.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: weights.binding() }],
    });
    let usage = TextureUsages::RENDER_ATTACHMENT | TextureUsages::TEXTURE_BINDING;
    let target = texture(FORMAT, [SIDE as u32; 2], usage)?;
    let view = &target.create_view(&Default::default());
    let attachment = wgpu::RenderPassColorAttachment {
        view,
        depth_slice: None,
        resolve_target: None,
        ops: Default::default(),
    };
    let mut encoder = gpu.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
        color_attachments: &[Some(attachment)],
        ..Default::default()
    });
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(0, &group, &[]);
    pass.draw(0..(SIDE * SIDE) as u32, 0..1);
    drop(pass);
    device.wgpu_queue().submit([encoder.finish()]);
    let pixels =
        Tensor::from_texture(&target, TextureOptions::new(ImageLayout::Hwc, ColorSpace::Raw))?;
    Ok(pixels.flatten(0, 1))
}

async fn in_stage(stage: Stage, half: bool) -> Outcome {
    let grid = nn::HashGridOptions::default().levels(4).log2_rows(7).resolutions(4, 50);
    let net = nn::Sequential::new()
        .then(nn::HashGrid::with_options(2, grid))
        .then(nn::Linear::new(8, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, 3))
        .then_fn(|x| x.softmax(1));
    let along = ((torch::arange(SIDE) + 0.5) / SIDE).expand([SIDE, SIDE]);
    let points = torch::stack(&[&along, &along.t()], 2).flatten(0, 1);
    let options = ShaderFnOptions::default().half(half);
    let mut shader =
        torch::shader_fn_with("net", &[("uv", &points)], options, |uv| [net.forward(uv[0])])?;
    // Halves hold these weights exactly.
    net.parameters().iter().for_each(|it| it.assign(torch::randint(-32..32, it.shape()) / 64.0));
    shader.update()?;

    let values = match stage {
        Stage::Vertex => drawn(&shader, ["computes", "shows"])?,
        Stage::Fragment => drawn(&shader, ["places", "shades"])?,
        Stage::Compute => {
            let kernel = Kernel::new("net", &(shader.wgsl(0, 0) + COMPUTE))?;
            scope!(<points> {
                let call = kernel.on(points.scope()).input("net_weights", shader.weights()).input("points", points);
                let [values] = call.output("values", [SIDE * SIDE, 4]).run([SIDE * SIDE]);
                escape!(values)
            })
        }
    };
    let expected = scope!(<points> { escape!(net.forward(points).detach()) });
    let expected = Dense { shape: vec![SIDE * SIDE, 3], data: expected.read().await? };
    compare(&values.narrow(1, 0, 3), &expected, 1e-4).await
}

/// A browser runs its own validation on each indirect dispatch.
async fn live_rows() -> Outcome {
    let (layer, x) = (nn::Linear::new(6, 8), torch::rand([5000, 6]));
    let [chosen, expected] = scope!(<x> {
        let (alive, work) = (x.select(1, 0).lt(0.1), || layer.forward(x * 2).softmax(1).detach());
        escape!([alive.where_rows(work(), -1), alive.unsqueeze(1).where_cond(work(), -1)])
    });
    compare(&chosen, &Dense { shape: vec![5000, 8], data: expected.read().await? }, 1e-5).await
}

pub(super) async fn run(checks: &mut Checks) {
    for stage in [Stage::Vertex, Stage::Fragment, Stage::Compute] {
        for (half, weights) in [(false, "floats"), (true, "halves")] {
            checks
                .run(&format!("shader_fn in {stage:?}, with {weights}"), in_stage(stage, half))
                .await;
        }
    }
    checks.run("work on the live rows", live_rows()).await;
}
