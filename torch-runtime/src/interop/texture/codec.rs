//! Copied texels to numbers and back, as ordinary ops, which are therefore fused with their neighbours.

use torch_shaders::{DType, TexelFormat};

use super::{ImageLayout, TextureOptions};
use crate::error::Result;
use crate::gpu::{Plane, refuse_texture};
use crate::shape::Shape;
use crate::tensor::Temp;
use torch_plan::Layout;

/// One conversion, in either direction.
pub(super) struct Codec<'a> {
    pub(super) plane: Plane<'a>,
    texel: Texel,
    options: TextureOptions,
}

/// How one texel lies in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Texel {
    Rgba8,
    Bgra8,
    Rgba16F,
    R32F,
}

impl<'a> Codec<'a> {
    /// For a texture that has the usage `copy`. `lacking` are the usages with which it would need none.
    pub(super) fn new(
        plane: Plane<'a>,
        options: TextureOptions,
        copy: wgpu::TextureUsages,
        lacking: &str,
    ) -> Result<Self> {
        let texel = match plane.format {
            TexelFormat::Rgba8Unorm | TexelFormat::Rgba8UnormSrgb => Texel::Rgba8,
            TexelFormat::Bgra8Unorm | TexelFormat::Bgra8UnormSrgb => Texel::Bgra8,
            TexelFormat::Rgba16Float => Texel::Rgba16F,
            TexelFormat::R32Float => Texel::R32F,
            other => {
                return refuse_texture(format!(
                    "its format is {other:?}, so it needs the usage {lacking}"
                ));
            }
        };
        if !plane.texture.usage().contains(copy) {
            let name = copy.iter_names().next().map_or("", |(name, _)| name);
            return refuse_texture(format!("it needs the usage {name} or {lacking}"));
        }
        Ok(Self { plane, texel, options })
    }
    /// The tensor that a block of texels is: `[height, pitch, elements of a texel]`.
    pub(super) fn texels(&self) -> (DType, Shape) {
        let (dtype, elements) = match self.texel {
            Texel::Rgba8 | Texel::Bgra8 => (DType::U32, 1),
            Texel::Rgba16F => (DType::F16, 4),
            Texel::R32F => (DType::F32, 1),
        };
        (dtype, [self.plane.size[1] as usize, self.plane.pitch() as usize, elements].into())
    }

    /// The image, in the options' layout.
    pub(super) fn decode<'s>(&self, texels: Temp<'s>) -> Temp<'s> {
        let (scope, channels) = (texels.scope(), self.plane.format.channels());
        let texels = self.options.flipped(texels.narrow(1, 0, self.plane.size[0] as usize));
        let shape = [texels.size(0), texels.size(1), channels];
        // Arranged first, so that every op works in the order of the result.
        let [texels, channel] =
            [texels, scope.iota([channels].into())].map(|value| match self.options.layout {
                ImageLayout::Chw => value.expand(shape).permute([2, 0, 1]),
                ImageLayout::Hwc => value.expand(shape),
            });
        let byte = |position: Temp<'s>| ((texels >> (position * 8)) & 255) * (1.0 / 255.0);
        let values = match self.texel {
            Texel::Rgba8 => byte(channel),
            Texel::Bgra8 => byte((channel * 3 + 2) & 3),
            Texel::Rgba16F | Texel::R32F => texels.to_dtype(DType::F32),
        };
        self.options.differing_srgb(&self.plane).map_or(values, |stored| {
            let colors = if stored { to_linear(values) } else { to_srgb(values) };
            channel.eq(3).where_cond(values, colors)
        })
    }

    /// The texels of `[height, width, channels]`. The padding of their rows is left unwritten.
    pub(super) fn encode<'s>(&self, image: Temp<'s>) -> Temp<'s> {
        let (scope, given, convert) =
            (image.scope(), image.size(2), self.options.differing_srgb(&self.plane));
        let stored = |color: Temp<'s>| match convert {
            Some(true) => to_srgb(color.to_dtype(DType::F32)),
            Some(false) => to_linear(color.to_dtype(DType::F32)),
            None => color.to_dtype(DType::F32),
        };
        let texels = match self.texel {
            Texel::Rgba8 | Texel::Bgra8 => {
                let color = |at: usize| to_byte(stored(image.narrow(2, at.min(given - 1), 1)));
                let [low, high] = if self.texel == Texel::Bgra8 { [2, 0] } else { [0, 2] };
                let colors = color(low) | (color(1) << 8) | (color(high) << 16);
                match given {
                    4 => colors | (to_byte(image.narrow(2, 3, 1).to_dtype(DType::F32)) << 24),
                    _ => colors | 0xff00_0000u32,
                }
            }
            Texel::Rgba16F => {
                let shape = [image.size(0), image.size(1), 4];
                let channel = scope.iota([4].into()).expand(shape);
                let values = match given {
                    3 => image.gather_or_zero(2, channel),
                    _ => image.expand(shape),
                };
                let alpha = if given == 4 { values } else { scope.ones(shape) };
                channel.eq(3).where_cond(alpha, stored(values)).to_dtype(DType::F16)
            }
            Texel::R32F => stored(image),
        };
        let (dtype, shape) = self.texels();
        let region = Layout::contiguous(shape).narrow(1, 0, texels.size(1));
        scope.assemble(dtype, shape, std::iter::once((region, texels)))
    }
}

/// The nearest of 0 to 255. NaN gives 0.
fn to_byte(value: Temp) -> Temp {
    value.gt(0.0).where_cond(value.clamp_max(1.0) * 255.0 + 0.5, 0.0).to_dtype(DType::U32)
}

// The curves of IEC 61966-2-1.

fn to_linear(color: Temp) -> Temp {
    color.le(0.04045).where_cond(color / 12.92, ((color + 0.055) / 1.055).pow(2.4))
}

fn to_srgb(color: Temp) -> Temp {
    color.le(0.003_130_8).where_cond(color * 12.92, color.pow(1.0 / 2.4) * 1.055 - 0.055)
}
