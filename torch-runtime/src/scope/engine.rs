//! Records work that reads or writes the engine's own textures and buffers.
//!
//! Such a write has no `Tensor` to wait for it, so it is an *effect* of its recording, which the next run does regardless.

use std::sync::Arc;

use torch_plan::prims::Map;
use torch_plan::{Layout, Prim};
use torch_shaders::{DType, MapOp};

use super::recording::{Recording, View};
use super::stack::{Handle, ScopeId, Stack, is_open};
use crate::error::Result;
use crate::memory::{Block, BoundTexture, Resource, TextureUse, Use};
use crate::replay::Sink;
use crate::shape::Shape;

impl Stack {
    /// Brings a texture or a sampler into `scope`, after whatever must come before that use of it.
    pub(crate) fn bring_resource(
        &mut self,
        scope: ScopeId,
        resource: Resource,
        dtype: DType,
        shape: Shape,
    ) -> Handle {
        resource.texture().inspect(|it| self.make_way_for(&it.usage));
        let recording = self.recording(scope);
        let executor = recording.device.executor();
        let block = Block::of_resource(&executor.memory, resource);
        if let (Sink::Queue, Some(encoder)) = (&recording.sink, executor.hold()) {
            // The engine's passes in that encoder may be what fills the texture, so no work may overtake it.
            block.hold(&encoder, Use::Write);
        }
        self.input(scope, Ok(Arc::new(block)), dtype, shape)
    }

    /// Runs the work that writes a texture, or that reads it if `next` is to write it.
    pub(crate) fn make_way_for(&mut self, next: &TextureUse) {
        for at in 0..self.recordings.len() {
            let recording = &self.recordings[at];
            let clashes =
                |&node: &u32| recording.texture(node).is_some_and(|it| it.usage.clashes_with(next));
            let clashing: Vec<_> =
                recording.lists.textures.iter().copied().filter(clashes).collect();
            if !clashing.is_empty() {
                self.finish_with(at, &clashing);
            }
        }
    }

    /// Runs a recording, so that nothing in it needs these textures any more.
    pub(super) fn finish_with(&mut self, at: usize, textures: &[u32]) {
        let (recording, mut copies) = (&mut self.recordings[at], Vec::new());
        for &texture in textures {
            let Some(bound) = recording.texture(texture) else { continue };
            let (node, is_an_operand) = (recording.node(texture), bound.texels.is_some());
            if bound.usage.is_written || !is_open(&self.scopes, node.holder) {
                continue;
            }
            // A `Temp` may yet ask for the old texels, or for what a user's kernel made of them.
            if is_an_operand {
                let (holder, site, view) = (node.holder, node.site.clone(), node.view);
                let View { dtype, layout, .. } = *recording.view(view);
                let copy = recording.push(
                    holder,
                    site,
                    Map(MapOp::Cast).into(),
                    dtype,
                    &layout.shape,
                    &[view],
                );
                copies.push([texture, recording.view(copy).node]);
                recording.lists.effects.push(recording.view(copy).node);
            } else {
                let later = (texture..).zip(&recording.lists.nodes[texture as usize..]);
                let after_the_kernel =
                    later.skip_while(|it| !matches!(it.1.prim, Prim::Custom(_))).skip(1);
                let results =
                    after_the_kernel.take_while(|it| matches!(it.1.prim, Prim::ResultOf(_)));
                recording.lists.effects.extend(results.map(|it| it.0));
            }
        }
        // A failure stays with the recording, and its own scope reports it.
        let has_run = self.flush(at, None).is_ok();
        let lists = &mut self.recordings[at].lists;
        lists.textures.retain(|node| !textures.contains(node));
        for [texture, copy] in copies.into_iter().filter(|_| has_run) {
            lists.nodes[texture as usize].stored = lists.nodes[copy as usize].stored.clone();
        }
    }

    /// Has the recording's next run compute a node.
    pub(crate) fn add_effect(&mut self, handle: Handle) {
        let recording = self.recording(handle.scope);
        recording.lists.effects.push(recording.view(handle.view).node);
    }

    /// Runs a recording now if the engine could see its effects before it ends: by a submit of its own, or a present.
    pub(crate) fn show_effects(&mut self, scope: ScopeId) -> Result<()> {
        let recording = self.recording(scope);
        let is_seen = matches!(recording.sink, Sink::Queue)
            && !recording.device.executor().gpu.is_recording();
        if is_seen { self.flush_scope(scope) } else { Ok(()) }
    }

    /// Runs the recording up to `values`, which it writes straight into the engine's `target` if it can. Gives the memory
    /// that has them.
    pub(crate) fn write_to_engine(
        &mut self,
        mut values: Handle,
        target: Block,
    ) -> Result<Arc<Block>> {
        let View { dtype, layout: Layout { shape, .. }, .. } = *self.view(values);
        let recording = self.recording(values.scope);
        let stored = recording.lists.nodes.iter().filter_map(|it| Some((it, it.stored.as_ref()?)));
        let mut overlapping = stored.filter(|(_, block)| block.overlaps(&target)).peekable();
        // The planner puts what reads the range before the write, provided that both have one input.
        let input = overlapping.peek().map(|it| it.1.clone());
        let is_the_same = overlapping.all(|(node, block)| {
            (block.offset(), node.dtype, node.numel as usize)
                == (target.offset(), dtype, shape.numel())
                && block.imported_bytes().is_some()
                && input.as_ref().is_some_and(|input| Arc::ptr_eq(block, input))
        });
        if is_the_same && matches!(recording.sink, Sink::Queue | Sink::DryRun(_)) {
            let input = input.unwrap_or_else(|| Arc::new(target));
            recording.lists.overwritten = Some(input.clone());
            let old = self.input(values.scope, Ok(input), dtype, shape);
            let memory = self.claim(old, false);
            values = self.write_into(memory, Layout::contiguous(shape), values);
        } else {
            values = self.copy(values);
        }
        let value = self.escape(values);
        self.flush_value(&value);
        value.outcome().expect("its recording has run")
    }
}

impl Recording {
    pub(super) fn texture(&self, node: u32) -> Option<&BoundTexture> {
        self.lists.nodes.get(node as usize)?.stored.as_ref()?.resource()?.texture()
    }

    /// Forgets the textures that a run has written, and those that nothing can reach any more.
    pub(super) fn sweep_textures(&mut self) {
        let mut textures = std::mem::take(&mut self.lists.textures);
        textures.retain(|&node| self.texture(node).is_some_and(|it| !it.usage.is_written));
        self.lists.textures = textures;
    }
}
