//! Bind groups, cached by the ranges that they bind.

use std::num::NonZeroU64;

use smallvec::SmallVec;

use super::pipelines::{Pipeline, Signature};
use crate::gpu::Gpu;
use crate::memory::{Block, BufferId};
use crate::util::Cache;

const BIND_GROUPS: usize = 8192;

/// A range of a buffer.
#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    pub(super) buffer: &'a wgpu::Buffer,
    pub(super) id: BufferId,
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

impl<'a> Page<'a> {
    /// The range that starts `at` bytes into a block.
    pub(super) fn of(block: &'a Block, at: u64, bytes: u64) -> Self {
        Self { buffer: block.buffer(), id: block.buffer_id(), offset: block.offset() + at, bytes }
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    pages: SmallVec<[(BufferId, u64, u64); 8]>,
    signature: Signature,
    args: Option<BufferId>,
}

pub(super) struct BindGroups(Cache<Key, wgpu::BindGroup>);

impl BindGroups {
    pub(super) fn new() -> Self {
        Self(Cache::new(BIND_GROUPS))
    }

    pub(super) fn get(
        &mut self,
        gpu: &Gpu,
        Pipeline { layout, signature, .. }: &Pipeline,
        pages: &[Page],
        args: Option<&(wgpu::Buffer, BufferId)>,
    ) -> &wgpu::BindGroup {
        let key = Key {
            pages: pages.iter().map(|page| (page.id, page.offset, page.bytes)).collect(),
            signature: *signature,
            args: args.map(|(_, id)| *id),
        };
        self.0.get_or_insert_with(key, || {
            let ranges = pages.iter().map(|page| (page.buffer, page.offset, page.bytes));
            let uniforms = signature.uniforms().iter();
            let ranges =
                ranges.chain(uniforms.filter_map(|&(at, bytes)| Some((&args?.0, at, bytes))));
            let entry = |(binding, (buffer, offset, bytes))| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset,
                    size: NonZeroU64::new(bytes),
                }),
            };
            debug_assert!(disjoint(pages), "browsers refuse overlapping writable bindings");
            let entries: Vec<_> = (0..).zip(ranges).map(entry).collect();
            gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries: &entries,
            })
        })
    }

    pub(super) fn forget(&mut self, buffers: &[BufferId]) {
        self.0.retain(|key| {
            key.pages.iter().map(|(id, ..)| id).chain(&key.args).all(|id| !buffers.contains(id))
        });
    }
}

fn disjoint(pages: &[Page]) -> bool {
    let apart = |a: &Page, b: &Page| {
        a.id != b.id || a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset
    };
    pages.iter().enumerate().all(|(at, a)| pages[..at].iter().all(|b| apart(a, b)))
}
