//! What wgpu says of a texture, in the terms of our kernels.

use torch_shaders::{DType, TexelAccess, TexelFormat, Texels};
use wgpu::TextureViewDimension::{D2, D2Array};
use wgpu::{TextureAspect, TextureFormat, TextureSampleType};

use crate::error::{Error, Result};
use crate::memory::TextureUse;

macro_rules! conversions {
    ($($name:ident $channels:literal $encoding:ident($bits:literal),)*) => {
        fn texel_format(format: TextureFormat) -> Option<TexelFormat> {
            match format {
                $(TextureFormat::$name => Some(TexelFormat::$name),)*
                _ => None,
            }
        }

        pub(crate) fn texture_format(format: TexelFormat) -> TextureFormat {
            match format { $(TexelFormat::$name => TextureFormat::$name,)* }
        }
    };
}
torch_shaders::with_texel_formats!(conversions);

/// A rectangle of one mip level of one layer of a texture that we can work with.
pub(crate) struct Plane<'a> {
    pub(crate) texture: &'a wgpu::Texture,
    pub(crate) format: TexelFormat,
    pub(crate) mip_level: u32,
    pub(crate) layer: u32,
    /// The width and the height of the mip level.
    pub(crate) whole: [u32; 2],
    /// The rectangle's left and top, and its width and height.
    pub(crate) origin: [u32; 2],
    pub(crate) size: [u32; 2],
}

pub(crate) fn refuse_texture<T>(reason: String) -> Result<T> {
    Err(Error::Texture { reason })
}

impl<'a> Plane<'a> {
    /// With no `region`, the rectangle is the whole level.
    pub(crate) fn of(
        texture: &'a wgpu::Texture,
        [mip_level, layer]: [u32; 2],
        region: Option<[[u32; 2]; 2]>,
    ) -> Result<Self> {
        let (levels, layers) = (texture.mip_level_count(), texture.depth_or_array_layers());
        let Some(format) = texel_format(texture.format()) else {
            return refuse_texture(format!(
                "its format is {:?}, which is compressed, planar or of 64 bits; sample it in a `Kernel`",
                texture.format()
            ));
        };
        let dimension = texture.dimension();
        if dimension != wgpu::TextureDimension::D2 {
            return refuse_texture(format!("its dimension is {dimension:?}, and not D2"));
        }
        if texture.sample_count() > 1 {
            return refuse_texture("it is multisampled; use its resolve target".to_owned());
        }
        if mip_level >= levels {
            return refuse_texture(format!(
                "it has {levels} mip levels, and so no level {mip_level}"
            ));
        }
        if layer >= layers {
            return refuse_texture(format!("it has {layers} layers, and so no layer {layer}"));
        }
        let wgpu::Extent3d { width, height, .. } =
            texture.size().mip_level_size(mip_level, dimension);
        let whole = [width, height];
        let [origin, size] = region.unwrap_or([[0; 2], whole]);
        if (0..2)
            .any(|axis| size[axis] == 0 || origin[axis].saturating_add(size[axis]) > whole[axis])
        {
            return refuse_texture(format!(
                "the region of {size:?} at {origin:?} is empty, or not within its {whole:?} texels"
            ));
        }
        Ok(Self { texture, format, mip_level, layer, whole, origin, size })
    }

    pub(crate) fn usage(&self, is_written: bool) -> TextureUse {
        TextureUse {
            texture: self.texture.clone(),
            plane: Some([self.mip_level, self.layer]),
            is_written,
        }
    }

    pub(crate) fn view(&self, texels: Texels) -> wgpu::TextureView {
        self.texture.create_view(&wgpu::TextureViewDescriptor {
            dimension: Some(view_dimension(texels)),
            aspect: sampled_aspect(self.texture.format()),
            base_mip_level: self.mip_level,
            mip_level_count: Some(1),
            base_array_layer: self.layer,
            array_layer_count: Some(1),
            ..Default::default()
        })
    }
}

/// A shader sees the depth or the stencil, and never both.
pub(crate) fn sampled_aspect(format: TextureFormat) -> TextureAspect {
    if format.is_combined_depth_stencil_format() {
        TextureAspect::DepthOnly
    } else {
        TextureAspect::All
    }
}

fn view_dimension(texels: Texels) -> wgpu::TextureViewDimension {
    if texels.is_layered { D2Array } else { D2 }
}

/// `None` for an attachment.
pub(crate) fn binding_type(texels: Texels) -> Option<wgpu::BindingType> {
    let view_dimension = view_dimension(texels);
    match texels.access {
        TexelAccess::Load => {
            let sample_type = match texels.format.dtype() {
                DType::U32 => TextureSampleType::Uint,
                DType::I32 => TextureSampleType::Sint,
                _ => TextureSampleType::Float { filterable: false },
            };
            Some(wgpu::BindingType::Texture { sample_type, view_dimension, multisampled: false })
        }
        TexelAccess::Store => Some(wgpu::BindingType::StorageTexture {
            access: wgpu::StorageTextureAccess::WriteOnly,
            format: texture_format(texels.format),
            view_dimension,
        }),
        TexelAccess::Render => None,
    }
}
