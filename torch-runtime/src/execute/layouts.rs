//! Bind group layouts. Kernels that bind the same kinds of things share one, and so share bind groups.

use std::num::NonZeroU64;
use std::sync::Mutex;

use rustc_hash::FxHashMap;
use torch_plan::{MAX_ARG_BYTES, Shader};
use torch_shaders::ArgSpace;

use crate::gpu::Gpu;
use crate::util::lock;

/// What decides a kernel's bind group layout.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    pages: u32,
    args: ArgSpace,
    /// Whether it is a user's, whose bindings have sizes of their own.
    custom: bool,
    /// A bit for each storage binding that is read-only.
    read_only: u16,
    /// Which of the [`Textures`] that have been met it has. 0 is none.
    textures: u32,
}

/// What a layout has to do with textures.
#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct Textures {
    /// The bindings that are no buffers, each with its number.
    pub(super) bindings: Vec<(u32, wgpu::BindingType)>,
    pub(super) is_for_a_render_pass: bool,
}

impl Signature {
    /// That of one of our own kernels.
    pub(super) fn own(pages: u32, args: ArgSpace) -> Self {
        Self { pages, args, custom: false, read_only: 0, textures: 0 }
    }

    pub(super) fn custom(shader: &Shader) -> Self {
        let own = Self::own(shader.bindings, ArgSpace::Uniform);
        Self { custom: true, read_only: shader.read_only, ..own }
    }

    pub(super) fn has_textures(self) -> bool {
        self.textures != 0
    }

    /// The start and size of each uniform binding, within one launch's arguments.
    pub(super) fn uniforms(self) -> &'static [(u64, u64)] {
        const LENGTHS: u64 = 4 * Shader::LENGTH_WORDS as u64;
        match self.args {
            ArgSpace::Immediate => &[],
            ArgSpace::Uniform if self.custom => &[(0, LENGTHS), (LENGTHS, MAX_ARG_BYTES - LENGTHS)],
            ArgSpace::Uniform => &[(0, MAX_ARG_BYTES)],
        }
    }
}

/// A layout, with the signature that stands for it.
type Layout = (Signature, wgpu::BindGroupLayout);

#[derive(Default)]
pub(super) struct Layouts(Mutex<FxHashMap<(Signature, Textures), Layout>>);

impl Layouts {
    pub(super) fn find(&self, gpu: &Gpu, signature: Signature, textures: Textures) -> Layout {
        let mut layouts = lock(&self.0);
        let number = if textures == Textures::default() { 0 } else { 1 + layouts.len() as u32 };
        let make = |(_, textures): &(Signature, Textures)| {
            let layout = bind_group_layout(gpu, signature, textures);
            (Signature { textures: number, ..signature }, layout)
        };
        layouts.entry((signature, textures)).or_insert_with_key(make).clone()
    }
}

/// Our own kernels bind every tensor read-write. wgpu tracks usage by whole buffers and refuses one that is
/// both read-only and writable in a dispatch; this way an arena or a slab can hold a kernel's
/// inputs and its outputs.
fn bind_group_layout(
    gpu: &Gpu,
    signature: Signature,
    textures: &Textures,
) -> wgpu::BindGroupLayout {
    let visibility = if textures.is_for_a_render_pass {
        wgpu::ShaderStages::FRAGMENT
    } else {
        wgpu::ShaderStages::COMPUTE
    };
    let entry = |binding, ty, has_dynamic_offset, min_bytes| wgpu::BindGroupLayoutEntry {
        binding,
        visibility,
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset,
            min_binding_size: NonZeroU64::new(min_bytes),
        },
        count: None,
    };
    let storage = |page: u32| wgpu::BufferBindingType::Storage {
        read_only: signature.read_only.unbounded_shr(page) & 1 != 0,
    };
    let (pages, least) = (signature.pages, if signature.custom { 0 } else { 16 });
    let mut entries: Vec<_> =
        (0..pages).map(|page| entry(page, storage(page), false, least)).collect();
    textures.bindings.iter().for_each(|&(number, ty)| entries[number as usize].ty = ty);
    for (binding, &(_, bytes)) in (pages..).zip(signature.uniforms()) {
        entries.push(entry(binding, wgpu::BufferBindingType::Uniform, true, bytes));
    }
    gpu.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

pub(super) fn pipeline_layout(
    gpu: &Gpu,
    layout: &wgpu::BindGroupLayout,
    immediate_size: u32,
) -> wgpu::PipelineLayout {
    gpu.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(layout)],
        immediate_size,
    })
}
