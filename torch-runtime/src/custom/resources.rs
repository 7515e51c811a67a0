//! The textures and samplers of a user's kernel.

use wgpu::naga::valid::{Capabilities, FunctionInfo, ValidationFlags, Validator};
use wgpu::naga::{
    GlobalVariable, Handle, ImageClass, ImageDimension, Module, ScalarKind, StorageAccess,
    TypeInner, front,
};
use wgpu::{
    BindingType, SamplerBindingType, StorageTextureAccess, TextureSampleType, TextureUsages,
    TextureViewDimension,
};

use crate::gpu::{sampled_aspect, texture_format};
use crate::memory::{BoundTexture, Resource, TextureUse};
use torch_plan::Shader;

/// What a variable of the address space `handle` takes. `usage` is that of the entry point.
pub(super) fn binding_type(
    module: &Module,
    usage: &FunctionInfo,
    variable: Handle<GlobalVariable>,
) -> Result<BindingType, &'static str> {
    let type_of = |variable: Handle<GlobalVariable>| {
        &module.types[module.global_variables[variable].ty].inner
    };
    let mut pairs = usage.sampling_set.iter();
    let (dim, arrayed, class) = match *type_of(variable) {
        TypeInner::Image { dim, arrayed, class } => (dim, arrayed, class),
        TypeInner::Sampler { comparison: true } => {
            return Ok(BindingType::Sampler(SamplerBindingType::Comparison));
        }
        TypeInner::Sampler { .. } => {
            let is_filterable = |image| {
                matches!(
                    type_of(image),
                    TypeInner::Image {
                        class: ImageClass::Sampled { kind: ScalarKind::Float, .. },
                        ..
                    }
                )
            };
            return Ok(BindingType::Sampler(
                match pairs.all(|it| it.sampler != variable || is_filterable(it.image)) {
                    true => SamplerBindingType::Filtering,
                    false => SamplerBindingType::NonFiltering,
                },
            ));
        }
        _ => return Err("it is no single texture or sampler"),
    };
    let view_dimension = match (dim, arrayed) {
        (ImageDimension::D1, _) => TextureViewDimension::D1,
        (ImageDimension::D2, false) => TextureViewDimension::D2,
        (ImageDimension::D2, true) => TextureViewDimension::D2Array,
        (ImageDimension::D3, _) => TextureViewDimension::D3,
        (ImageDimension::Cube, false) => TextureViewDimension::Cube,
        (ImageDimension::Cube, true) => TextureViewDimension::CubeArray,
    };
    let (sample_type, multisampled) = match class {
        ImageClass::Sampled { kind: ScalarKind::Uint, multi } => (TextureSampleType::Uint, multi),
        ImageClass::Sampled { kind: ScalarKind::Sint, multi } => (TextureSampleType::Sint, multi),
        ImageClass::Sampled { multi, .. } => {
            (TextureSampleType::Float { filterable: pairs.any(|it| it.image == variable) }, multi)
        }
        ImageClass::Depth { multi } => (TextureSampleType::Depth, multi),
        ImageClass::Storage { format, access } => {
            let access = match [StorageAccess::ATOMIC, StorageAccess::LOAD, StorageAccess::STORE]
                .map(|it| access.contains(it))
            {
                [true, ..] => StorageTextureAccess::Atomic,
                [_, true, true] => StorageTextureAccess::ReadWrite,
                [_, true, false] => StorageTextureAccess::ReadOnly,
                _ => StorageTextureAccess::WriteOnly,
            };
            let format = torch_shaders::TexelFormat::named(&format!("{format:?}"))
                .map(texture_format)
                .ok_or("its format is of 64 bits")?;
            return Ok(BindingType::StorageTexture { access, format, view_dimension });
        }
        ImageClass::External => return Err("it is an external texture"),
    };
    Ok(BindingType::Texture { sample_type, view_dimension, multisampled })
}

/// The number and the type of each texture and sampler of a checked shader.
pub(crate) fn binding_types(shader: &Shader) -> Vec<(u32, BindingType)> {
    let module = front::wgsl::parse_str(&shader.source).expect("it has been checked");
    let validated = Validator::new(ValidationFlags::empty(), Capabilities::all()).validate(&module);
    let entry = module.entry_points.iter().position(|it| it.name == shader.entry_point);
    let (info, entry) = validated.ok().zip(entry).expect("it has been checked");
    let typed = |(handle, variable): (_, &GlobalVariable)| {
        let number = variable.binding.as_ref().filter(|it| it.group == 0)?.binding;
        Some((number, binding_type(&module, info.get_entry_point(entry), handle).ok()?))
    };
    module.global_variables.iter().filter_map(typed).collect()
}

/// A view of `texture` for a binding of this type, or what that binding needs.
pub(super) fn bind(
    texture: &wgpu::Texture,
    ty: BindingType,
    features: wgpu::Features,
) -> Result<Resource, String> {
    let (format, aspect) = (texture.format(), sampled_aspect(texture.format()));
    let (usage, dimension, is_multisampled, is_written) = match ty {
        BindingType::Texture { sample_type, view_dimension, multisampled } => {
            let suits = match (sample_type, format.sample_type(Some(aspect), Some(features))) {
                (
                    TextureSampleType::Float { filterable: false },
                    Some(TextureSampleType::Float { .. } | TextureSampleType::Depth),
                ) => true,
                (needed, own) => Some(needed) == own,
            };
            if !suits {
                return Err(format!(
                    "a format whose samples are {sample_type:?}, and not {format:?}"
                ));
            }
            (TextureUsages::TEXTURE_BINDING, view_dimension, multisampled, false)
        }
        BindingType::StorageTexture { format: needed, .. } if needed != format => {
            return Err(format!("the format {needed:?}, and not {format:?}"));
        }
        BindingType::StorageTexture { access, view_dimension, .. } => (
            TextureUsages::STORAGE_BINDING,
            view_dimension,
            false,
            access != StorageTextureAccess::ReadOnly,
        ),
        _ => return Err("a sampler".to_owned()),
    };
    let (size, is_storage) = (texture.size(), usage == TextureUsages::STORAGE_BINDING);
    let has_layers = match dimension {
        TextureViewDimension::D2 => size.depth_or_array_layers == 1,
        TextureViewDimension::Cube => size.depth_or_array_layers == 6 && size.width == size.height,
        TextureViewDimension::CubeArray => {
            size.depth_or_array_layers.is_multiple_of(6) && size.width == size.height
        }
        _ => true,
    };
    if !texture.usage().contains(usage) {
        return Err(format!(
            "the usage {}",
            if is_storage { "STORAGE_BINDING" } else { "TEXTURE_BINDING" }
        ));
    }
    if dimension.compatible_texture_dimension() != texture.dimension() || !has_layers {
        return Err(format!(
            "a {dimension:?} texture, and not a {:?} one of {size:?}",
            texture.dimension()
        ));
    }
    if is_multisampled != (texture.sample_count() > 1) {
        return Err(if is_multisampled { "several samples" } else { "one sample" }.to_owned());
    }
    let view = texture.create_view(&wgpu::TextureViewDescriptor {
        dimension: Some(dimension),
        aspect,
        mip_level_count: is_storage.then_some(1),
        ..Default::default()
    });
    let usage = TextureUse { texture: texture.clone(), plane: None, is_written };
    Ok(Resource::Texture(BoundTexture { usage, view, texels: None }))
}
