//! Textures that kernels read and write where they lie.

use torch_plan::prims::Draw;
use torch_shaders::{Curve, DType, TexelAccess, Texels};

use super::TextureOptions;
use crate::gpu::Plane;
use crate::memory::{BoundTexture, Resource};
use crate::scope::with_stack;
use crate::tensor::{Scope, Temp};

/// Brings the whole of a plane's mip level into `scope`, as `[height, width, channels]`.
fn bring<'s>(scope: Scope<'s>, plane: &Plane, texels: Texels, dtype: DType) -> Temp<'s> {
    let [width, height] = plane.whole.map(|it| it as usize);
    let usage = plane.usage(texels.access != TexelAccess::Load);
    let resource =
        Resource::Texture(BoundTexture { usage, view: plane.view(texels), texels: Some(texels) });
    let shape = [height, width, plane.format.channels()];
    Temp::new(with_stack(|stack| stack.bring_resource(scope.id, resource, dtype, shape.into())))
}

fn texels(plane: &Plane, options: TextureOptions, access: TexelAccess) -> Texels {
    let curve = options.differing_srgb(plane).map(|is_stored_in_srgb| {
        if is_stored_in_srgb == (access == TexelAccess::Load) {
            Curve::ToLinear
        } else {
            Curve::ToSrgb
        }
    });
    let is_layered = plane.texture.depth_or_array_layers() > 1 && access != TexelAccess::Render;
    Texels { format: plane.format, access, curve, is_layered }
}

/// The plane's rectangle, as `[height, width, channels]`.
pub(super) fn load<'s>(scope: Scope<'s>, plane: &Plane, options: TextureOptions) -> Temp<'s> {
    let dtype = match (plane.format.dtype(), options.dtype) {
        (DType::F32, Some(DType::F16)) => DType::F16,
        (own, _) => own,
    };
    let ([left, top], [width, height]) =
        (plane.origin.map(|it| it as usize), plane.size.map(|it| it as usize));
    let whole = bring(scope, plane, texels(plane, options, TexelAccess::Load), dtype);
    whole.narrow(0, top, height).narrow(1, left, width)
}

/// Has the image's recording write it to the plane's rectangle. The image is `[height, width, channels]`.
pub(super) fn draw(image: Temp, plane: &Plane, options: TextureOptions, access: TexelAccess) {
    let (scope, dtype, texels) =
        (image.scope(), plane.format.dtype(), texels(plane, options, access));
    let image = match (image.dtype(), dtype) {
        (DType::I32, DType::U32) => image.clamp_min(0).to_dtype(dtype),
        (DType::U32, DType::I32) => image.clamp_max(i32::MAX).to_dtype(dtype),
        (_, DType::F32) => image,
        _ => image.to_dtype(dtype),
    };
    let (given, shape) = (image.size(2), [image.size(0), image.size(1)]);
    let channel = |at: usize| match at {
        0..3 if given == 1 => image.select(2, 0),
        _ if at < given => image.select(2, at as isize),
        _ => scope.ones(shape).to_dtype(dtype),
    };
    let operands =
        [bring(scope, plane, texels, dtype), channel(0), channel(1), channel(2), channel(3)];
    let drawn = scope.record(
        Draw { texels, origin: plane.origin, size: plane.size, is_flipped: options.flip },
        dtype,
        shape.into(),
        &operands,
    );
    with_stack(|stack| stack.add_effect(drawn.handle));
}
