//! Copies a texture's texels to and from a block, for a texture that no shader may use.

use std::sync::Arc;

use super::Executor;
use crate::error::Result;
use crate::gpu::Plane;
use crate::memory::{Block, Purpose};

impl Plane<'_> {
    fn texel_bytes(&self) -> u32 {
        self.texture.format().block_copy_size(None).expect("a format of colours has a size")
    }

    /// The texels from the start of one row to the next in a block. wgpu dictates it.
    pub(crate) fn pitch(&self) -> u32 {
        self.size[0].next_multiple_of(wgpu::COPY_BYTES_PER_ROW_ALIGNMENT / self.texel_bytes())
    }

    fn extent(&self) -> wgpu::Extent3d {
        wgpu::Extent3d { width: self.size[0], height: self.size[1], depth_or_array_layers: 1 }
    }

    fn in_texture(&self) -> wgpu::TexelCopyTextureInfo<'_> {
        wgpu::TexelCopyTextureInfo {
            mip_level: self.mip_level,
            origin: wgpu::Origin3d { x: self.origin[0], y: self.origin[1], z: self.layer },
            ..self.texture.as_image_copy()
        }
    }

    fn in_block<'b>(&self, block: &'b Block) -> wgpu::TexelCopyBufferInfo<'b> {
        let layout = wgpu::TexelCopyBufferLayout {
            offset: block.offset(),
            bytes_per_row: Some(self.pitch() * self.texel_bytes()),
            rows_per_image: None,
        };
        wgpu::TexelCopyBufferInfo { buffer: block.buffer(), layout }
    }
}

impl Executor {
    /// A new block with the plane's texels, in order with this thread's other work.
    pub(crate) fn take_texels(&self, plane: &Plane) -> Result<Arc<Block>> {
        let bytes = u64::from(plane.pitch() * plane.texel_bytes()) * u64::from(plane.size[1]);
        let block = self.reuse(bytes, Purpose::Tensor, self.hold().as_ref())?;
        self.record(&[], &[&block], |encoder| {
            encoder.copy_texture_to_buffer(
                plane.in_texture(),
                plane.in_block(&block),
                plane.extent(),
            );
        })?;
        Ok(Arc::new(block))
    }

    /// Replaces the plane's texels with those of a block.
    pub(crate) fn put_texels(&self, plane: &Plane, block: &Block) -> Result<()> {
        self.record(&[block], &[], |encoder| {
            encoder.copy_buffer_to_texture(
                plane.in_block(block),
                plane.in_texture(),
                plane.extent(),
            );
        })
    }
}
