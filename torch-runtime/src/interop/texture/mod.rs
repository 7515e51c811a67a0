//! Tensors to and from the engine's textures, with no copy through the CPU. The executor moves the
//! texels as they are, and `codec` converts them.

mod codec;
mod options;

use self::codec::Codec;
pub use self::options::{ColorSpace, ImageLayout, TextureOptions};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::execute::Plane;
use crate::scope::{Call, Value, rehearsal};
use crate::tensor::guard::Guard;
use crate::tensor::{Escape, Temp, Tensor, misuse};

impl Tensor {
    /// What a texture of the default device holds at this point of this thread's work, as `F32`:
    /// red, green, blue and alpha in that order whatever the format's, or the one channel of
    /// `R32Float`. Bytes become 0 to 1.
    ///
    /// Inside a scope, the conversion is fused with what follows. It never waits for the GPU.
    ///
    /// # Errors
    /// [`Error::Texture`], unless the texture is two-dimensional, has one sample, has the usage
    /// `COPY_SRC` or `TEXTURE_BINDING`, and is `Rgba8Unorm`, `Bgra8Unorm`, one of their sRGB forms,
    /// `Rgba16Float` or `R32Float`.
    #[track_caller]
    pub fn from_texture(texture: &wgpu::Texture, options: TextureOptions) -> Result<Self> {
        let (_call, device) = (Call::enter("from_texture"), Device::current()?);
        let codec = Codec { plane: Plane::of(texture, options.mip_level, options.layer)?, options };
        let (block, (dtype, shape)) =
            (device.executor().take_texels(&codec.plane)?, codec.texels());
        let texels = Self::of(Value::ready(device.clone(), shape, dtype, Ok(block)));
        let guard = Guard::for_op(device);
        guard.finish(codec.decode(guard.scope().lift(&texels)).escape())
    }

    /// Replaces a texture's contents with this image, in order with this thread's other work.
    ///
    /// The image has one channel (grey), three, or four (with alpha, which is otherwise 1), and may
    /// have a batch dimension of 1 in front. For a format of bytes it is clamped to 0 to 1 and
    /// rounded, and NaN becomes 0.
    ///
    /// It runs this thread's scope up to here, and does not wait for the GPU.
    ///
    /// # Errors
    /// [`Error::Texture`] if the texture has another size, has neither the usage `COPY_DST` nor
    /// `RENDER_ATTACHMENT`, or is of a kind that [`from_texture`](Self::from_texture) refuses.
    ///
    /// # Panics
    /// If this is not floats with the dimensions of an image.
    #[track_caller]
    pub fn copy_to_texture(&self, texture: &wgpu::Texture, options: TextureOptions) -> Result<()> {
        let (_call, guard) = (Call::enter("copy_to_texture"), Guard::for_op(self.device()));
        let outcome = guard.scope().lift(self).copy_to_texture(texture, options);
        outcome.and(guard.finish(()))
    }
}

impl Temp<'_> {
    /// As [`Tensor::copy_to_texture`], running the scope up to here.
    #[track_caller]
    pub fn copy_to_texture(self, texture: &wgpu::Texture, options: TextureOptions) -> Result<()> {
        let (_call, shape) = (Call::enter("copy_to_texture"), self.shape());
        if !self.dtype().is_floating_point() {
            misuse!("it takes floats, not {}; convert with `to_dtype`", self.dtype());
        }
        let image = match shape[..] {
            [_, _, _] => self,
            [1, _, _, _] => self.squeeze(0),
            _ => misuse!("an image has three dimensions, or a batch of one, and not {shape}"),
        };
        let image = match options.layout {
            ImageLayout::Chw => image.permute([1, 2, 0]),
            ImageLayout::Hwc => image,
        };
        let codec = Codec { plane: Plane::of(texture, options.mip_level, options.layer)?, options };
        let Plane { width, height, .. } = codec.plane;
        let (channels, spelled): (&[usize], _) = if codec.channels() == 1 {
            (&[1], "1 channel")
        } else {
            (&[1, 3, 4], "1, 3 or 4 channels")
        };
        if image.shape()[..2] != [height as usize, width as usize]
            || !channels.contains(&image.size(2))
        {
            return Err(Error::Texture {
                reason: format!(
                    "it is {height} high and {width} wide and takes {spelled}, which is not {shape} \
                     in the layout {:?}",
                    options.layout
                ),
            });
        }
        let texels =
            || Ok(Some(codec.encode(image).escape().0.block()?).filter(|_| rehearsal().is_none()));
        self.device().executor().put_texels(&codec.plane, texels)
    }
}
