//! All the GPU memory, and the time, of elementwise work from one 4K texture to another.

use torch::prelude::*;
use torch::wgpu::{self, TextureFormat, TextureUsages};
use torch::{ColorSpace, ImageLayout, TextureOptions};

use crate::{MIB, Result};

const PIXELS: TextureOptions = TextureOptions::new(ImageLayout::Chw, ColorSpace::Linear);
const CALLS: u32 = 50;

type Filter = fn(&wgpu::Texture, &wgpu::Texture) -> torch::Result<()>;

#[scoped(try)]
fn halve(scene: &wgpu::Texture, screen: &wgpu::Texture) -> torch::Result<()> {
    (lift!(Tensor::from_texture(scene, PIXELS)?) * 0.5).copy_to_texture(screen, PIXELS)
}

/// As in the manual.
#[scoped(try)]
fn tone_map(scene: &wgpu::Texture, screen: &wgpu::Texture) -> torch::Result<()> {
    let color = lift!(Tensor::from_texture(scene, PIXELS)?).narrow(0, 0, 3);
    let exposed = color * (0.18 / color.mean());
    (exposed / (exposed + 1.0)).copy_to_texture(screen, PIXELS)
}

pub(crate) fn report() -> Result<()> {
    let (stored, drawn) = (TextureUsages::STORAGE_BINDING, TextureUsages::RENDER_ATTACHMENT);
    // Each with what it makes of a scene of 4.5.
    let cases: [(&str, Filter, _, _, f32); 3] = [
        ("halve_4k_storage", halve, TextureFormat::Rgba16Float, stored, 2.25),
        ("halve_4k_attachment", halve, TextureFormat::Rgba16Float, drawn, 2.25),
        ("tone_map_4k", tone_map, TextureFormat::Bgra8UnormSrgb, drawn, 0.18 / 1.18),
    ];
    for (name, filter, format, usage, expected) in cases {
        let device = torch::Device::new()?;
        let texture = |format, usage| {
            device.wgpu_device().create_texture(&wgpu::TextureDescriptor {
                label: None,
                size: wgpu::Extent3d { width: 3840, height: 2160, depth_or_array_layers: 1 },
                mip_level_count: 1,
                sample_count: 1,
                dimension: wgpu::TextureDimension::D2,
                format,
                usage: usage | TextureUsages::TEXTURE_BINDING,
                view_formats: &[],
            })
        };
        let (scene, screen) = (texture(TextureFormat::Rgba16Float, drawn), texture(format, usage));
        device.with(|| -> Result<()> {
            scope!({ torch::full([3, 2160, 3840], 4.5).copy_to_texture(&scene, PIXELS) })?;
            filter(&scene, &screen)?;
            let (outcome, profile) =
                torch::profiler::profile(|| (0..CALLS).try_for_each(|_| filter(&scene, &screen)));
            outcome?;
            let seconds: f64 = profile
                .kernels
                .iter()
                .filter_map(|it| it.gpu.clone())
                .map(|it| (it.end - it.start).as_secs_f64())
                .sum();
            let stats = torch::memory_stats();
            let corner = Tensor::from_texture(&screen, PIXELS.region([3839, 2159], [1, 1]))?
                .to_vec::<f32>()[0];
            if (corner - expected).abs() > 2e-3 {
                return Err(format!("{name} gave {corner}, and not {expected}").into());
            }
            let (memory, micros) = (
                (stats.active_bytes + stats.pooled_bytes) as f64 / MIB,
                seconds * 1e6 / f64::from(CALLS),
            );
            println!("{name:<21} {memory:>7.2} MiB in all: {micros:.0} us of GPU time");
            Ok(())
        })?;
    }
    Ok(())
}
