//! Carries one kind of asset between the worlds: writes go to the render world, and the GPU's handles
//! come back.

use bevy::platform::collections::HashMap;
use bevy::prelude::*;
use bevy::render::render_asset::{RenderAsset, RenderAssets};
use bevy::render::renderer::{RenderContext, RenderDevice, RenderGraph, RenderGraphSystems};
use bevy::render::{MainWorld, RenderApp};

use crate::RecordTensors;

/// An asset on the GPU that tensors can be made from and written to.
pub(crate) trait Shared: RenderAsset {
    /// What the main world needs to read it.
    type Handle: Send + Sync;
    type Write: Send + Sync;

    fn handle(&self) -> Self::Handle;
    fn write(&self, write: Self::Write) -> torch::Result<()>;
}

type Id<A> = AssetId<<A as RenderAsset>::SourceAsset>;

/// The main world's side.
#[derive(Resource)]
pub(crate) struct Exchange<A: Shared> {
    /// The assets that have been asked for, as the render world last had them.
    watched: HashMap<Id<A>, Option<A::Handle>>,
    writes: HashMap<Id<A>, A::Write>,
    /// Those whose last handle was dropped in this frame.
    unused: Vec<Id<A>>,
}

/// The render world's side: the latest write to each asset, until that is on the GPU.
#[derive(Resource)]
struct Waiting<A: Shared>(HashMap<Id<A>, A::Write>);

impl<A: Shared> Exchange<A> {
    pub(crate) fn build(app: &mut App) {
        let (watched, writes, unused) = default();
        app.insert_resource(Self { watched, writes, unused });
        let Some(render_app) = app.get_sub_app_mut(RenderApp) else { return };
        render_app
            .insert_resource(Waiting::<A>(default()))
            .add_systems(ExtractSchedule, swap::<A>)
            .add_systems(RenderGraph, write::<A>.in_set(RenderGraphSystems::Begin));
        app.add_systems(Last, note_unused::<A>);
    }

    pub(crate) fn watch(&mut self, id: Id<A>) -> Option<&A::Handle> {
        self.watched.entry(id).or_default().as_ref()
    }

    pub(crate) fn write(&mut self, id: Id<A>, write: A::Write) {
        self.writes.insert(id, write);
    }
}

fn note_unused<A: Shared>(
    mut events: MessageReader<AssetEvent<A::SourceAsset>>,
    mut exchange: ResMut<Exchange<A>>,
) {
    exchange.unused.extend(events.read().filter_map(|event| match *event {
        AssetEvent::Unused { id } => Some(id),
        _ => None,
    }));
}

fn swap<A: Shared>(
    mut main: ResMut<MainWorld>,
    mut waiting: ResMut<Waiting<A>>,
    assets: Res<RenderAssets<A>>,
    device: Res<RenderDevice>,
) {
    let Exchange { watched, writes, unused } = main.resource_mut::<Exchange<A>>().into_inner();
    waiting.0.extend(writes.drain());
    for id in unused.drain(..) {
        waiting.0.remove(&id);
        watched.remove(&id);
    }
    for (&id, handle) in watched {
        // In the frame that Bevy recovers in, its assets are still those of the lost device.
        *handle = assets.get(id).filter(|_| !device.is_changed()).map(A::handle);
    }
}

fn write<A: Shared>(
    mut waiting: ResMut<Waiting<A>>,
    assets: Res<RenderAssets<A>>,
    mut context: RenderContext,
) {
    for (id, write) in waiting.0.extract_if(|&id, _| assets.get(id).is_some()) {
        let written = context.record_tensors(|| assets.get(id).map(|asset| asset.write(write)));
        if let Some(Err(error)) = written {
            error!("a tensor was not written to {id}: {error}");
        }
    }
}
