//! `texel_channels`: random elementwise work on an image, on its way into a texture.

use torch::prelude::*;
use torch::wgpu::{self, TextureUsages};
use torch::{ColorSpace, Device, DeviceOptions, GridPadding, ImageLayout, TextureOptions};

use super::{Trial, noise};
use crate::support::Rng;

/// One step, which keeps three channels and even sides.
fn step<'s>(rng: &mut Rng, x: Temp<'s>, earlier: Temp<'s>) -> Temp<'s> {
    let [_, height, width] = x.shape()[..] else { unreachable!() };
    match rng.below(11) {
        0 => (x * 1.5).sin(),
        1 => x.flip(rng.below(3)),
        2 => x - x.mean_dim(0, true) * x.max_dim(0, true),
        3 => torch::cat(&[x.narrow(0, 1, 2), x.narrow(0, 0, 1).cos()], 0),
        4 => x.transpose(1, 2) + 0.5,
        5 if earlier.shape() == x.shape() => x * earlier,
        6 => x - x.mean(),
        7 if height > 4 => x.narrow(1, 0, height - 2) - x.narrow(1, 2, height - 2),
        8 if height * width < 400 => {
            torch::cat(&[x, x.tanh(), -x, x * x], 0).unsqueeze(0).pixel_shuffle(2).squeeze(0)
        }
        9 => {
            let grid = x.narrow(0, 0, 2).permute([1, 2, 0]).unsqueeze(0).sin();
            earlier.unsqueeze(0).grid_sample(grid, GridPadding::Zeros, false).squeeze(0)
        }
        _ => x + x.rand_like(),
    }
}

#[test]
fn a_texture_gets_the_same_texels() {
    let trial = Trial::of("texel_channels", DeviceOptions::default());
    let fired = (0..24).filter(|&seed| {
        trial.compare(seed, 1e-4, |rng, data| {
            torch::manual_seed(seed);
            let image = noise(data, &[3, 2 + 2 * rng.below(5), 2 + 2 * rng.below(5)], DType::F32);
            let options = TextureOptions::new(ImageLayout::Chw, ColorSpace::Raw).flip(seed % 3 == 0);
            let usage = [TextureUsages::STORAGE_BINDING, TextureUsages::RENDER_ATTACHMENT][rng.below(2)];
            scope!(<image> {
                let last = (0..1 + rng.below(5)).fold([image; 2], |[x, earlier], _| [step(rng, x, earlier), x])[0];
                let texture = Device::current().unwrap().wgpu_device().create_texture(&wgpu::TextureDescriptor {
                    label: None,
                    size: wgpu::Extent3d { width: last.size(2) as u32, height: last.size(1) as u32, depth_or_array_layers: 1 },
                    mip_level_count: 1,
                    sample_count: 1,
                    dimension: wgpu::TextureDimension::D2,
                    format: wgpu::TextureFormat::Rgba32Float,
                    usage: usage | TextureUsages::TEXTURE_BINDING,
                    view_formats: &[],
                    #[cfg(feature = "wgpu-31")]
                    texture_binding_view_dimension: None,
                });
                last.copy_to_texture(&texture, options).unwrap();
                vec![Tensor::from_texture(&texture, options).unwrap()]
            })
        })
    });
    assert!(fired.count() >= 16);
}
