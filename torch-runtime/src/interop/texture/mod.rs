//! Tensors to and from the engine's textures, with no copy through the CPU. A texture that shaders may use is an
//! [operand](operands) of kernels. Any other is copied, and [`codec`] converts its texels.

mod codec;
mod operands;
mod options;

use torch_shaders::{DType, TexelAccess};
use wgpu::TextureUsages as Usages;

use self::codec::Codec;
pub use self::options::{ColorSpace, ImageLayout, TextureOptions};
use crate::device::Device;
use crate::error::Result;
use crate::gpu::{Plane, refuse_texture};
use crate::replay::Sink;
use crate::scope::{Call, Value, rehearsal, with_sink, with_stack};
use crate::tensor::guard::Guard;
use crate::tensor::{Escape, Scope, Temp, Tensor, misuse};

impl Tensor {
    /// The image in a texture of the default device: red, green, blue and alpha in that order, or as many of them as the
    /// format has, or the depth. A format of integers gives `U32` or `I32`, and any other `F32`, as a shader sees them.
    ///
    /// Inside a scope, [lift](crate::Scope::lift) the result and drop it. Kernels then read the texture where it lies, when the
    /// scope runs, and the image takes no memory. It never waits for the GPU.
    ///
    /// # Errors
    /// [`Error::Texture`](crate::Error::Texture), unless the texture is two-dimensional and uncompressed, has one sample, and
    /// has the usage `TEXTURE_BINDING`. Some formats can do with `COPY_SRC`.
    #[track_caller]
    pub fn from_texture(texture: &wgpu::Texture, options: TextureOptions) -> Result<Self> {
        let (_call, device, plane) =
            (Call::enter("from_texture"), Device::current()?, options.plane(texture)?);
        device.executor().gpu.check()?;
        if !texture.usage().contains(Usages::TEXTURE_BINDING) {
            let codec = Codec::new(plane, options, Usages::COPY_SRC, "TEXTURE_BINDING")?;
            with_stack(|stack| stack.make_way_for(&codec.plane.usage(false)));
            let (block, (dtype, shape)) =
                (device.executor().take_texels(&codec.plane)?, codec.texels());
            let texels = Self::of(Value::ready(device.clone(), shape, dtype, Ok(block)));
            let guard = Guard::for_op(device);
            return guard
                .finish(options.converted(codec.decode(guard.scope().lift(&texels))).escape());
        }
        let read = |guard: Guard| guard.finish(image(guard.scope(), &plane, options).escape());
        match with_stack(|stack| stack.sink.on(&device)) {
            // The engine draws on while a job runs.
            Sink::Job(_) => with_sink(Sink::Queue, || read(Guard::for_job(device))),
            _ => read(Guard::for_op(device)),
        }
    }

    /// Replaces a texture's contents with this image, in order with this thread's other work.
    ///
    /// The image has the format's channels, and may have a batch dimension of 1 in front. One channel is grey, and a missing
    /// alpha is 1. Values are clamped to what the format holds and rounded, and NaN becomes 0 in a normalised format.
    ///
    /// Inside [`Device::record`], a job or a capture, the write is part of the scope, and runs with it. Anywhere else it runs
    /// this thread's scope up to here. It does not wait for the GPU.
    ///
    /// # Errors
    /// [`Error::Texture`](crate::Error::Texture) if the texture has another size, holds depth, is of a kind that
    /// [`from_texture`](Self::from_texture) refuses, or has neither the usage `STORAGE_BINDING` nor `RENDER_ATTACHMENT`. Some
    /// formats can do with `COPY_DST`.
    ///
    /// # Panics
    /// If this does not have the dimensions of an image, or is floats for a format of integers or the other way round.
    #[track_caller]
    pub fn copy_to_texture(&self, texture: &wgpu::Texture, options: TextureOptions) -> Result<()> {
        let (_call, guard) = (Call::enter("copy_to_texture"), Guard::for_op(self.device()));
        let outcome = guard.scope().lift(self).copy_to_texture(texture, options);
        outcome.and(guard.finish(()))
    }
}

/// A plane as the options describe it.
fn image<'s>(scope: Scope<'s>, plane: &Plane, options: TextureOptions) -> Temp<'s> {
    let rows = options.flipped(operands::load(scope, plane, options));
    options.converted(match options.layout {
        ImageLayout::Chw => rows.permute([2, 0, 1]),
        ImageLayout::Hwc => rows,
    })
}

impl Temp<'_> {
    /// As [`Tensor::copy_to_texture`]. The kernel that writes the texels also does the elementwise work before them.
    #[track_caller]
    pub fn copy_to_texture(self, texture: &wgpu::Texture, options: TextureOptions) -> Result<()> {
        let (_call, device, plane) =
            (Call::enter("copy_to_texture"), self.device(), options.plane(texture)?);
        let image = self.detach().as_texels_of(&plane, options.layout)?;
        device.executor().gpu.check()?;
        let access = if texture.usage().contains(Usages::STORAGE_BINDING) {
            TexelAccess::Store
        } else if texture.usage().contains(Usages::RENDER_ATTACHMENT) {
            TexelAccess::Render
        } else {
            let codec = Codec::new(
                plane,
                options,
                Usages::COPY_DST,
                "STORAGE_BINDING or RENDER_ATTACHMENT",
            )?;
            let texels = codec.encode(options.flipped(image)).escape().0.block()?;
            with_stack(|stack| stack.make_way_for(&codec.plane.usage(true)));
            return if rehearsal().is_some() {
                Ok(())
            } else {
                device.executor().put_texels(&codec.plane, &texels)
            };
        };
        operands::draw(image, &plane, options, access);
        with_stack(|stack| stack.show_effects(image.scope().id))
    }

    /// The image as `[height, width, channels]`, if it suits the plane.
    #[track_caller]
    fn as_texels_of(self, plane: &Plane, layout: ImageLayout) -> Result<Self> {
        let (shape, format) = (self.shape(), plane.format);
        if plane.texture.format().is_depth_stencil_format() {
            return refuse_texture(format!(
                "its format is {format:?}, and depth or a stencil can only be read"
            ));
        }
        if self.dtype().is_floating_point() != (format.dtype() == DType::F32) {
            let wanted = if format.dtype() == DType::F32 { "floats" } else { "integers" };
            misuse!("{format:?} takes {wanted}, not {}; convert with `to_dtype`", self.dtype());
        }
        let image = match shape[..] {
            [_, _, _] => self,
            [1, _, _, _] => self.squeeze(0),
            _ => misuse!("an image has three dimensions, or a batch of one, and not {shape}"),
        };
        let image = match layout {
            ImageLayout::Chw => image.permute([1, 2, 0]),
            ImageLayout::Hwc => image,
        };
        let (channels, spelled): (&[usize], _) = match format.channels() {
            1 => (&[1], "1 channel"),
            2 => (&[2], "2 channels"),
            3 => (&[1, 3], "1 or 3 channels"),
            _ => (&[1, 3, 4], "1, 3 or 4 channels"),
        };
        let [width, height] = plane.size;
        if image.shape()[..2] != [height as usize, width as usize]
            || !channels.contains(&image.size(2))
        {
            return refuse_texture(format!(
                "it is {height} high and {width} wide and takes {spelled}, which is not {shape} in the layout {layout:?}"
            ));
        }
        Ok(image)
    }
}
