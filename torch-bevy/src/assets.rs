//! Images and storage buffers as tensors, for systems of the main world.

use bevy::ecs::system::SystemParam;
use bevy::prelude::*;
use bevy::render::storage::{GpuShaderBuffer, ShaderBuffer};
use bevy::render::texture::GpuImage;
use torch::{DType, Shape, Tensor, TextureOptions, wgpu};

use crate::exchange::{Exchange, Shared};

/// Reads and writes what assets hold on the GPU. Nothing goes through the CPU, so their `data` is
/// neither used nor changed, and nothing waits.
///
/// A read sees the last frame that Bevy has submitted. It gives `None` until the asset is on the GPU,
/// and in the first frame that asks for it.
///
/// A write is made at the start of this frame's rendering, in Bevy's own submit, or as soon after as
/// the asset is on the GPU. The last write to an asset wins. One that does not fit is logged as an
/// error, and changes nothing.
#[derive(SystemParam)]
pub struct GpuAssets<'w> {
    images: ResMut<'w, Exchange<GpuImage>>,
    buffers: ResMut<'w, Exchange<GpuShaderBuffer>>,
}

impl GpuAssets<'_> {
    /// An image or a camera's render target, as [`Tensor::from_texture`] gives it. One whose view is
    /// sRGB counts as sRGB.
    #[track_caller]
    pub fn read_image(
        &mut self,
        image: impl Into<AssetId<Image>>,
        options: TextureOptions,
    ) -> torch::Result<Option<Tensor>> {
        let Some(picture) = self.images.watch(image.into()) else { return Ok(None) };
        Tensor::from_texture(&picture.texture, picture.adjust(options)).map(Some)
    }

    /// Writes an image as [`Tensor::copy_to_texture`] does.
    pub fn write_image(
        &mut self,
        image: impl Into<AssetId<Image>>,
        tensor: Tensor,
        options: TextureOptions,
    ) {
        self.images.write(image.into(), (tensor, options));
    }

    /// A view of the start of a buffer, as [`Tensor::from_buffer`] gives it.
    #[track_caller]
    pub fn read_buffer(
        &mut self,
        buffer: impl Into<AssetId<ShaderBuffer>>,
        shape: impl Into<Shape>,
        dtype: DType,
    ) -> torch::Result<Option<Tensor>> {
        let Some(buffer) = self.buffers.watch(buffer.into()) else { return Ok(None) };
        Tensor::from_buffer(buffer, 0, shape, dtype).map(Some)
    }

    /// Writes the start of a buffer as [`Tensor::copy_to_buffer`] does.
    pub fn write_buffer(&mut self, buffer: impl Into<AssetId<ShaderBuffer>>, tensor: Tensor) {
        self.buffers.write(buffer.into(), tensor);
    }
}

pub(crate) fn build(app: &mut App) {
    Exchange::<GpuImage>::build(app);
    Exchange::<GpuShaderBuffer>::build(app);
}

pub(crate) struct Picture {
    texture: wgpu::Texture,
    view_format: Option<wgpu::TextureFormat>,
}

impl Picture {
    fn adjust(&self, options: TextureOptions) -> TextureOptions {
        let differing = self.view_format.filter(|&view| view != self.texture.format());
        differing.map_or(options, |view| options.srgb_texels(view.is_srgb()))
    }
}

impl Shared for GpuImage {
    type Handle = Picture;
    type Write = (Tensor, TextureOptions);

    fn handle(&self) -> Picture {
        let view_format = self.texture_view_descriptor.as_ref().and_then(|view| view.format);
        Picture { texture: (*self.texture).clone(), view_format }
    }

    fn write(&self, (tensor, options): Self::Write) -> torch::Result<()> {
        let picture = self.handle();
        tensor.copy_to_texture(&picture.texture, picture.adjust(options))
    }
}

impl Shared for GpuShaderBuffer {
    type Handle = wgpu::Buffer;
    type Write = Tensor;

    fn handle(&self) -> wgpu::Buffer {
        (*self.buffer).clone()
    }

    fn write(&self, tensor: Tensor) -> torch::Result<()> {
        tensor.copy_to_buffer(&self.buffer, 0)
    }
}
