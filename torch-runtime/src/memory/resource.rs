//! The engine's textures and samplers, which a run binds as it does a tensor.

use torch_shaders::Texels;

#[derive(Clone)]
pub(crate) enum Resource {
    Texture(BoundTexture),
    Sampler(wgpu::Sampler),
}

#[derive(Clone)]
pub(crate) struct BoundTexture {
    pub(crate) usage: TextureUse,
    pub(crate) view: wgpu::TextureView,
    /// How our own kernels use the texture. A user's kernel does as it likes.
    pub(crate) texels: Option<Texels>,
}

#[derive(Clone)]
pub(crate) struct TextureUse {
    pub(crate) texture: wgpu::Texture,
    /// The mip level and the layer, unless several may be used.
    pub(crate) plane: Option<[u32; 2]>,
    pub(crate) is_written: bool,
}

impl TextureUse {
    /// Whether one of the two writes what the other uses.
    pub(crate) fn clashes_with(&self, other: &Self) -> bool {
        (self.is_written || other.is_written)
            && self.texture == other.texture
            && self.plane.zip(other.plane).is_none_or(|(own, theirs)| own == theirs)
    }
}

impl Resource {
    pub(crate) fn binding(&self) -> wgpu::BindingResource<'_> {
        match self {
            Self::Texture(it) => wgpu::BindingResource::TextureView(&it.view),
            Self::Sampler(sampler) => wgpu::BindingResource::Sampler(sampler),
        }
    }

    pub(crate) fn texture(&self) -> Option<&BoundTexture> {
        if let Self::Texture(it) = self { Some(it) } else { None }
    }

    pub(crate) fn is_written(&self) -> bool {
        self.texture().is_some_and(|it| it.usage.is_written)
    }
}
