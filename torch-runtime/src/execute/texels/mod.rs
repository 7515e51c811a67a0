//! Moves a texture's texels to and from a block, bit for bit: by a copy where the texture's usages
//! allow one, and otherwise by a pass.

mod passes;

use std::sync::Arc;

use wgpu::{TextureFormat, TextureUsages};

pub(super) use self::passes::TexelPipelines;
use super::Executor;
use crate::error::{Error, Result};
use crate::memory::{Block, Purpose};

/// How one texel lies in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Texel {
    Rgba8,
    Bgra8,
    Rgba16F,
    R32F,
}

impl Texel {
    fn of(format: TextureFormat) -> Option<Self> {
        match format.remove_srgb_suffix() {
            TextureFormat::Rgba8Unorm => Some(Self::Rgba8),
            TextureFormat::Bgra8Unorm => Some(Self::Bgra8),
            TextureFormat::Rgba16Float => Some(Self::Rgba16F),
            TextureFormat::R32Float => Some(Self::R32F),
            _ => None,
        }
    }

    fn bytes(self) -> u32 {
        if self == Self::Rgba16F { 8 } else { 4 }
    }
}

/// One mip level of one layer of a texture that we can work with.
pub(crate) struct Plane<'a> {
    pub(crate) texture: &'a wgpu::Texture,
    pub(crate) texel: Texel,
    pub(crate) width: u32,
    pub(crate) height: u32,
    mip_level: u32,
    layer: u32,
}

fn refuse<T>(reason: String) -> Result<T> {
    Err(Error::Texture { reason })
}

impl<'a> Plane<'a> {
    pub(crate) fn of(texture: &'a wgpu::Texture, mip_level: u32, layer: u32) -> Result<Self> {
        let (format, dimension) = (texture.format(), texture.dimension());
        let (levels, layers) = (texture.mip_level_count(), texture.depth_or_array_layers());
        let Some(texel) = Texel::of(format) else {
            return refuse(format!(
                "its format is {format:?}, and not Rgba8Unorm, Bgra8Unorm, their sRGB forms, \
                 Rgba16Float or R32Float"
            ));
        };
        if dimension != wgpu::TextureDimension::D2 {
            return refuse(format!("its dimension is {dimension:?}, and not D2"));
        }
        if texture.sample_count() > 1 {
            return refuse("it is multisampled; use its resolve target".to_owned());
        }
        if mip_level >= levels {
            return refuse(format!("it has {levels} mip levels, and so no level {mip_level}"));
        }
        if layer >= layers {
            return refuse(format!("it has {layers} layers, and so no layer {layer}"));
        }
        let wgpu::Extent3d { width, height, .. } =
            texture.size().mip_level_size(mip_level, dimension);
        Ok(Self { texture, texel, width, height, mip_level, layer })
    }

    /// The texels from the start of one row to the next in a block. wgpu dictates it.
    pub(crate) fn pitch(&self) -> u32 {
        self.width.next_multiple_of(wgpu::COPY_BYTES_PER_ROW_ALIGNMENT / self.texel.bytes())
    }

    fn bytes(&self) -> u64 {
        u64::from(self.pitch() * self.texel.bytes()) * u64::from(self.height)
    }

    fn extent(&self) -> wgpu::Extent3d {
        wgpu::Extent3d { width: self.width, height: self.height, depth_or_array_layers: 1 }
    }

    fn in_texture(&self) -> wgpu::TexelCopyTextureInfo<'a> {
        wgpu::TexelCopyTextureInfo {
            mip_level: self.mip_level,
            origin: wgpu::Origin3d { x: 0, y: 0, z: self.layer },
            ..self.texture.as_image_copy()
        }
    }

    fn in_block<'b>(&self, block: &'b Block) -> wgpu::TexelCopyBufferInfo<'b> {
        let layout = wgpu::TexelCopyBufferLayout {
            offset: block.offset(),
            bytes_per_row: Some(self.pitch() * self.texel.bytes()),
            rows_per_image: None,
        };
        wgpu::TexelCopyBufferInfo { buffer: block.buffer(), layout }
    }
}

impl Executor {
    /// A new block with the plane's texels, in order with this thread's other work.
    pub(crate) fn take_texels(&self, plane: &Plane) -> Result<Arc<Block>> {
        let copies = self.choose(plane, TextureUsages::COPY_SRC, TextureUsages::TEXTURE_BINDING)?;
        let pass = (!copies).then(|| self.passes.loader(&self.gpu, plane)).transpose()?;
        let block = self.reuse(plane.bytes(), Purpose::Tensor, self.hold().as_ref())?;
        self.record(&[], &[&block], |encoder| match pass {
            None => encoder.copy_texture_to_buffer(
                plane.in_texture(),
                plane.in_block(&block),
                plane.extent(),
            ),
            Some(pipeline) => passes::load(&self.gpu, encoder, &pipeline, plane, &block),
        })?;
        Ok(Arc::new(block))
    }

    /// Replaces the plane's texels with those of the block that `compute` gives, if it gives one. That is not called
    /// for a texture that cannot be written.
    pub(crate) fn put_texels(
        &self,
        plane: &Plane,
        compute: impl FnOnce() -> Result<Option<Arc<Block>>>,
    ) -> Result<()> {
        let copies =
            self.choose(plane, TextureUsages::COPY_DST, TextureUsages::RENDER_ATTACHMENT)?;
        let pass = (!copies).then(|| self.passes.drawer(&self.gpu, plane)).transpose()?;
        let Some(block) = compute()? else { return Ok(()) };
        self.record(&[&block], &[], |encoder| match pass {
            None => encoder.copy_buffer_to_texture(
                plane.in_block(&block),
                plane.in_texture(),
                plane.extent(),
            ),
            Some(pipeline) => passes::draw(&self.gpu, encoder, &pipeline, plane, &block),
        })
    }

    /// Whether the texels move by a copy. If not, they can by a pass.
    fn choose(&self, plane: &Plane, copy: TextureUsages, pass: TextureUsages) -> Result<bool> {
        self.gpu.check()?;
        let (usage, bytes, limit) =
            (plane.texture.usage(), plane.bytes(), self.target().page_bytes);
        let name = |usage: TextureUsages| usage.iter_names().next().map_or("", |(name, _)| name);
        if usage.contains(copy) {
            Ok(true)
        } else if !usage.contains(pass) {
            refuse(format!("it needs the usage {} or {}", name(copy), name(pass)))
        } else if bytes > limit.into() {
            refuse(format!(
                "it takes {bytes} bytes and this device binds at most {limit}, so it needs the \
                 usage {}",
                name(copy)
            ))
        } else {
            Ok(false)
        }
    }
}
