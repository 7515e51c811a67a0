//! Bind groups, cached by the ranges that they bind.

use std::hash::{Hash, Hasher};
use std::num::NonZeroU64;

use rustc_hash::{FxHashMap, FxHasher};
use smallvec::SmallVec;

use super::pipelines::{Pipeline, Signature};
use crate::gpu::Gpu;
use crate::memory::{Block, BufferId, Resource};
use crate::util::Cache;

const BIND_GROUPS: usize = 8192;

/// A range of a buffer, or else a `resource`.
#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    pub(super) buffer: &'a wgpu::Buffer,
    pub(super) id: BufferId,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    pub(super) resource: Option<&'a Resource>,
}

impl<'a> Page<'a> {
    /// The range that starts `at` bytes into a block.
    pub(super) fn of(block: &'a Block, at: u64, bytes: u64) -> Self {
        let (buffer, id, resource) = (block.buffer(), block.buffer_id(), block.resource());
        Self { buffer, id, offset: block.offset() + at, bytes, resource }
    }

    pub(super) fn whole(buffer: &'a wgpu::Buffer, id: BufferId) -> Self {
        Self { buffer, id, offset: 0, bytes: buffer.size(), resource: None }
    }

    fn binding(self) -> wgpu::BindingResource<'a> {
        let Self { buffer, offset, bytes, resource, .. } = self;
        let range = wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(bytes) };
        resource.map_or(wgpu::BindingResource::Buffer(range), Resource::binding)
    }
}

/// A bind group, with what it binds.
#[derive(Clone)]
struct Entry {
    group: wgpu::BindGroup,
    signature: Signature,
    args: Option<BufferId>,
    pages: SmallVec<[(BufferId, u64, u64); 6]>,
}

/// By a hash of what they bind, so that a warm dispatch builds no key.
pub(super) struct BindGroups {
    of_buffers: Cache<u64, Entry>,
    /// These last for one run, since they would keep the engine's textures alive.
    of_textures: FxHashMap<u64, Entry>,
}

impl BindGroups {
    pub(super) fn new() -> Self {
        Self { of_buffers: Cache::new(BIND_GROUPS), of_textures: FxHashMap::default() }
    }

    pub(super) fn end_run(&mut self) {
        self.of_textures.clear();
    }

    pub(super) fn get(
        &mut self,
        gpu: &Gpu,
        Pipeline { layout, signature, .. }: &Pipeline,
        pages: &[Page],
        args: Option<&(wgpu::Buffer, BufferId)>,
    ) -> &wgpu::BindGroup {
        let bound = pages.iter().map(|page| (page.id, page.offset, page.bytes));
        let (args_id, mut hash) = (args.map(|(_, id)| *id), FxHasher::default());
        (signature, args_id).hash(&mut hash);
        bound.clone().for_each(|page| page.hash(&mut hash));
        let make = || {
            let uniforms = signature.uniforms().iter().filter_map(|&(offset, bytes)| {
                args.map(|(buffer, id)| Page { offset, bytes, ..Page::whole(buffer, *id) })
            });
            let ranges = pages.iter().copied().chain(uniforms);
            let entry =
                |(binding, page)| wgpu::BindGroupEntry { binding, resource: Page::binding(page) };
            debug_assert!(disjoint(pages), "browsers refuse overlapping writable bindings");
            let entries: Vec<_> = (0..).zip(ranges).map(entry).collect();
            let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
            let group = gpu.device.create_bind_group(&descriptor);
            Entry { group, signature: *signature, args: args_id, pages: bound.clone().collect() }
        };
        let entry = match signature.has_textures() {
            true => self.of_textures.entry(hash.finish()).or_insert_with(make),
            false => self.of_buffers.get_or_insert_with(hash.finish(), make),
        };
        if (entry.signature, entry.args) != (*signature, args_id)
            || !bound.clone().eq(entry.pages.iter().copied())
        {
            *entry = make();
        }
        &entry.group
    }

    pub(super) fn forget(&mut self, buffers: &[BufferId]) {
        self.of_buffers.retain(|_, Entry { pages, args, .. }| {
            pages.iter().map(|(id, ..)| id).chain(args).all(|id| !buffers.contains(id))
        });
    }
}

fn disjoint(pages: &[Page]) -> bool {
    let apart = |a: &Page, b: &Page| {
        a.id != b.id || a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset
    };
    pages.iter().enumerate().all(|(at, a)| pages[..at].iter().all(|b| apart(a, b)))
}
