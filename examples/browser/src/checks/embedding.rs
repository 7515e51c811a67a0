//! The calls that work differently in a browser.

use std::time::Duration;

use torch::prelude::*;
use torch::safetensors::SafeTensors;
use torch::wgpu::{self, TextureFormat, TextureUsages};
use torch::{ColorSpace, Device, Error, ImageLayout, Kernel, TextureOptions};

use super::reference::Dense;
use super::support::Rng;
use super::{Checks, Outcome, compare};

#[path = "../../../upscaler/net.rs"]
mod upscaler;

const DOUBLE: &str = "
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) at: u32) { x[at] *= 2.0; }";

fn expect<T: PartialEq + std::fmt::Debug>(actual: T, expected: T) -> Outcome {
    (actual == expected).then_some(()).ok_or(format!("{actual:?} is not {expected:?}").into())
}

fn doubled(kernel: &Kernel) -> Tensor {
    scope!({
        let x = torch::arange(4.0);
        let [x] = kernel.on(x.scope()).update("x", x).run([4]);
        escape!(x)
    })
}

pub(super) fn texture(
    format: TextureFormat,
    [width, height]: [u32; 2],
    usage: TextureUsages,
) -> torch::Result<wgpu::Texture> {
    Ok(Device::current()?.wgpu_device().create_texture(&wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format,
        usage,
        view_formats: &[],
    }))
}

/// The network of the example `upscaler`, in strips against whole, on a G-buffer of which a part is filled.
async fn upscaled() -> Outcome {
    use TextureFormat::{Depth32Float, R8Unorm, Rg16Float, Rgb10a2Unorm, Rgba16Float};
    let (device, net) = (Device::current()?, upscaler::Net::new());
    net.half();
    let drawn = |format| {
        texture(format, [48, 32], TextureUsages::TEXTURE_BINDING | TextureUsages::RENDER_ATTACHMENT)
    };
    let gbuffer = [
        drawn(Rgba16Float)?,
        drawn(Rgb10a2Unorm)?,
        drawn(Rg16Float)?,
        drawn(R8Unorm)?,
        drawn(Depth32Float)?,
    ];
    let stored = || {
        texture(
            Rgba16Float,
            [96, 64],
            TextureUsages::TEXTURE_BINDING | TextureUsages::STORAGE_BINDING,
        )
    };
    let (history, target) = (stored()?, stored()?);
    for texture in gbuffer[..4].iter().chain([&history]) {
        let shape = [
            texture.format().components().into(),
            texture.height() as usize,
            texture.width() as usize,
        ];
        (torch::rand(shape) * 0.5).copy_to_texture(texture, upscaler::PIXELS)?;
    }
    let frame = |limit: u64| -> torch::Result<Tensor> {
        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        device.record(&mut encoder, || {
            try_scope!(fit = limit, {
                net.forward(torch::zeros([]).scope(), &gbuffer, [41, 27], &history)?
                    .copy_to_texture(&target, upscaler::PIXELS)
            })
        })??;
        device.wgpu_queue().submit([encoder.finish()]);
        Tensor::from_texture(&target, upscaler::PIXELS)
    };
    let (whole, cut) = (frame(u64::MAX)?, frame(80 << 10)?);
    let (distance, mean) = ((&cut - &whole).abs().max(), cut.narrow(0, 0, 3).mean());
    let numbers = [distance.read::<f32>().await?[0], mean.read::<f32>().await?[0]];
    expect(numbers[0] < 0.004 && (0.2..0.3).contains(&numbers[1]), true)?;
    let made = || (device.counters().pipelines_compiled, device.memory_stats().device_allocs);
    frame(80 << 10)?.read::<f32>().await?;
    let warm = made();
    frame(80 << 10)?;
    expect(made(), warm)
}

async fn round_trip(format: TextureFormat, usage: TextureUsages) -> Outcome {
    let texture = texture(format, [5, 3], usage)?;
    let pixels = Dense::random(&[format.components().into(), 3, 5], &mut Rng::new(4)).map(f64::abs);
    let options = TextureOptions::new(ImageLayout::Chw, ColorSpace::Linear);
    pixels.upload().copy_to_texture(&texture, options)?;
    compare(&Tensor::from_texture(&texture, options)?, &pixels, 5e-3).await
}

pub(super) async fn run(checks: &mut Checks) {
    let blocking = async {
        let x = torch::arange(3) + 1;
        expect(matches!(Device::new(), Err(Error::WouldBlock { .. })), true)?;
        expect(matches!(x.try_to_vec::<i32>(), Err(Error::WouldBlock { .. })), true)?;
        expect(torch::profiler::profile(|| &x + 1).1.kernels.len(), 1)?;
        expect(x.read::<i32>().await?, vec![1, 2, 3])
    };
    checks.run("what would block is an error", blocking).await;

    let job = async {
        let (device, w) = (Device::current()?, torch::eye(24) * 2);
        let mut job = torch::job(|| w.matmul(&w).matmul(&w).matmul(&w).sum())?;
        let sum = loop {
            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            let sum = device.record(&mut encoder, || job.advance(Duration::ZERO))?;
            device.wgpu_queue().submit([encoder.finish()]);
            if let Some(sum) = sum {
                break sum;
            }
        };
        expect(sum.read::<f32>().await?, vec![24.0 * 16.0])
    };
    checks.run("a job in the host's encoders", job).await;

    let frames = async {
        let device = Device::current()?;
        let encoder = || device.wgpu_device().create_command_encoder(&Default::default());
        let submit = |encoder: wgpu::CommandEncoder| device.wgpu_queue().submit([encoder.finish()]);
        let mut state = torch::ones([2]);
        device.record(&mut encoder(), || state.assign(5));
        expect(state.read::<f32>().await?, vec![1.0; 2])?;

        let [mut first, mut second] = [encoder(), encoder()];
        let source = device.record(&mut first, || &state + 1);
        let early = try_scope!(<source> { escape!(source * 2) });
        expect(matches!(early, Err(Error::NotSubmitted { .. })), true)?;
        let derived = device.record(&mut second, || &source * 2);
        submit(second);
        submit(first);
        expect((&source * 2).read::<f32>().await?, vec![4.0; 2])?;
        expect(matches!(derived.read::<f32>().await, Err(Error::OutOfOrder { .. })), true)?;

        // Frames that are submitted in order, long before the browser says so.
        for _ in 0..20 {
            let mut frame = encoder();
            state = device.record(&mut frame, || &state + 1);
            submit(frame);
        }
        expect(state.read::<f32>().await?, vec![21.0; 2])
    };
    checks.run("encoders that are dropped, late or out of order", frames).await;

    let weights = async {
        let header = br#"{"w":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}}"#;
        let bytes = [&(header.len() as u64).to_le_bytes()[..], header, &[1, 0, 0, 1]].concat();
        let w = SafeTensors::from_bytes("download", bytes)?.load("w")?;
        expect(w.read::<i32>().await?, vec![1, 256])
    };
    checks.run("weights from bytes", weights).await;

    use TextureFormat::{Bgra8UnormSrgb, R32Float, Rgba8Unorm, Rgba16Float};
    for format in [Rgba8Unorm, Bgra8UnormSrgb, Rgba16Float, R32Float] {
        for usage in [
            TextureUsages::COPY_SRC | TextureUsages::COPY_DST,
            TextureUsages::TEXTURE_BINDING | TextureUsages::RENDER_ATTACHMENT,
        ] {
            checks.run(&format!("texture {format:?} {usage:?}"), round_trip(format, usage)).await;
        }
    }

    let stored = TextureUsages::TEXTURE_BINDING | TextureUsages::STORAGE_BINDING;
    for format in [Rgba8Unorm, Rgba16Float, R32Float] {
        checks.run(&format!("storage texture {format:?}"), round_trip(format, stored)).await;
    }
    checks.run("an upscaler that fits", upscaled()).await;

    let custom = async {
        let kernel = Kernel::new("double", DOUBLE)?;
        expect(matches!(kernel.reload("fn"), Err(Error::Kernel { .. })), true)?;
        expect(doubled(&kernel).read::<f32>().await?, vec![0.0, 2.0, 4.0, 6.0])
    };
    checks.run("a custom kernel", custom).await;

    let with_barriers = async {
        let source = include_str!("../../../../tests/suite/segment_sums.wgsl");
        let (kernel, ends) = (Kernel::new("sums", source)?, torch::tensor(&[0u32, 2, 2, 8], [4]));
        let sums = scope!({
            let values = torch::arange(8.0);
            let call = kernel.on(values.scope()).input("ends", &ends).input("values", values);
            let [sums] = call.output_uninit("sums", [3]).run_workgroups([3]);
            escape!(sums * 1)
        });
        expect(sums.read::<f32>().await?, vec![1.0, 0.0, 27.0])
    };
    checks.run("a custom kernel whose barriers depend on an input", with_barriers).await;

    let self_test = async {
        let device = Device::current()?;
        expect(matches!(device.self_test(), Err(Error::WouldBlock { .. })), true)?;
        let report = device.self_test_async().await?;
        (report.passed() && report.turned_off().is_empty())
            .then_some(())
            .ok_or(report.to_string().into())
    };
    checks.run("the self-test", self_test).await;

    let refused = async {
        let divergent =
            DOUBLE.replace("x[at] *=", "if at > 1 { return; } workgroupBarrier(); x[at] *=");
        let outcome = doubled(&Kernel::new("divergent", &divergent)?).read::<f32>().await;
        expect(outcome.is_err_and(|error| error.to_string().contains("uniform control flow")), true)
    };
    checks.run("a kernel that only the browser refuses is an error", refused).await;
}
