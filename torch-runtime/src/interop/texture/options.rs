//! How a tensor stands for a texture.

use torch_shaders::DType;

use crate::error::Result;
use crate::gpu::{Plane, is_srgb};
use crate::tensor::Temp;

/// The order of an image's dimensions in a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ImageLayout {
    /// `[channels, height, width]`, as convolutions take it.
    Chw,
    /// `[height, width, channels]`, as image files and textures have it.
    Hwc,
}

/// What a tensor's colours mean. Alpha is never converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ColorSpace {
    /// Whatever the texture holds, with no conversion: the byte 128 is 128 / 255 in any format.
    Raw,
    /// Linear light, as a shader sees it: an sRGB texture's byte 128 is 0.2159.
    Linear,
    /// sRGB-encoded, as the photographs are that most networks were trained on.
    Srgb,
}

/// How [`Tensor::from_texture`](crate::Tensor::from_texture) and
/// [`copy_to_texture`](crate::Tensor::copy_to_texture) convert. With the same options, each undoes
/// the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct TextureOptions {
    pub(super) layout: ImageLayout,
    pub(super) dtype: Option<DType>,
    pub(super) flip: bool,
    color: ColorSpace,
    srgb_texels: Option<bool>,
    mip_level: u32,
    layer: u32,
    region: Option<[[u32; 2]; 2]>,
}

impl TextureOptions {
    /// For a tensor in this layout and colour space, whose first row is the texture's top one.
    pub const fn new(layout: ImageLayout, color: ColorSpace) -> Self {
        Self {
            layout,
            color,
            flip: false,
            srgb_texels: None,
            mip_level: 0,
            layer: 0,
            dtype: None,
            region: None,
        }
    }

    /// With `true`, the tensor's first row is the texture's bottom one.
    pub const fn flip(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// Says whether the texture holds sRGB-encoded colours, where its format does not: a browser's
    /// `Bgra8Unorm` canvas does, and so does any texture that is drawn to through an sRGB view.
    pub const fn srgb_texels(self, encoded: bool) -> Self {
        Self { srgb_texels: Some(encoded), ..self }
    }

    /// Picks a mip level other than 0.
    pub const fn mip_level(self, mip_level: u32) -> Self {
        Self { mip_level, ..self }
    }

    /// Picks an array layer, or a cube map's face, other than 0.
    pub const fn layer(self, layer: u32) -> Self {
        Self { layer, ..self }
    }

    /// Takes only a rectangle of the texture, as with dynamic resolution. `origin` is its left and top, and `size` its width
    /// and height. A write leaves the other texels as they are.
    pub const fn region(self, origin: [u32; 2], size: [u32; 2]) -> Self {
        Self { region: Some([origin, size]), ..self }
    }

    /// Reads the texture as another dtype, such as `F16` for a network of halves.
    pub const fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    pub(super) fn plane(self, texture: &wgpu::Texture) -> Result<Plane<'_>> {
        Plane::of(texture, [self.mip_level, self.layer], self.region)
    }

    /// Whether the plane's colours are sRGB-encoded, if the tensor's differ in that.
    pub(super) fn differing_srgb(self, plane: &Plane) -> Option<bool> {
        let stored = self.srgb_texels.unwrap_or(is_srgb(plane.texture.format()));
        let has_colors = self.color != ColorSpace::Raw && plane.format.dtype() == DType::F32;
        (has_colors && (self.color == ColorSpace::Srgb) != stored).then_some(stored)
    }

    pub(super) fn flipped(self, rows: Temp) -> Temp {
        if self.flip { rows.flip(0) } else { rows }
    }

    pub(super) fn converted(self, image: Temp) -> Temp {
        self.dtype.map_or(image, |dtype| image.to_dtype(dtype))
    }
}
