//! Shares Bevy's device and its frame's encoder.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bevy::prelude::*;
use bevy::render::renderer::{RenderAdapter, RenderContext, RenderDevice, RenderQueue};
use bevy::render::{MainWorld, RenderApp, RenderPlugin};
use torch::{Device, DeviceOptions, wgpu};

/// Bevy's GPU, which is also the default device.
///
/// It changes when Bevy recovers from the loss of its device. The old one's tensors give
/// [`Error::Device`](torch::Error::Device), so make yours again then.
#[derive(Resource, Clone, Debug, Deref)]
pub struct TorchDevice(Device);

/// The same, for code that reaches no resource of ours.
pub(crate) fn shared() -> MutexGuard<'static, Option<Device>> {
    static SHARED: Mutex<Option<Device>> = Mutex::new(None);
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tensor work between the passes of the render graph.
pub trait RecordTensors: sealed::Context {
    /// Puts the GPU work that `f` does into this system's encoder, as [`Device::record`] does.
    fn record_tensors<R>(&mut self, f: impl FnOnce() -> R) -> R;
}

mod sealed {
    pub trait Context {}
    impl Context for super::RenderContext<'_, '_> {}
}

impl RecordTensors for RenderContext<'_, '_> {
    #[track_caller]
    fn record_tensors<R>(&mut self, f: impl FnOnce() -> R) -> R {
        let device = shared().clone().expect("tensors need `TorchPlugin`");
        device.record(self.command_encoder(), f)
    }
}

/// That the renderer was there when the plugin was added.
#[derive(Resource)]
struct Renders;

pub(crate) fn build(app: &mut App) {
    if app.is_plugin_added::<RenderPlugin>() {
        app.insert_resource(Renders);
    }
    if let Some(render_app) = app.get_sub_app_mut(RenderApp) {
        render_app.add_systems(ExtractSchedule, follow_recovery);
    }
}

pub(crate) fn finish(app: &mut App) {
    assert!(
        app.world_mut().remove_resource::<Renders>().is_some()
            || !app.is_plugin_added::<RenderPlugin>(),
        "add `TorchPlugin` after `DefaultPlugins`, whose renderer it needs"
    );
    share(app.world_mut());
}

/// Bevy replaces a lost device just before extraction, when neither world is running. Comparing
/// devices would not tell: wgpu takes those of two instances for equal.
fn follow_recovery(mut main: ResMut<MainWorld>, device: Res<RenderDevice>, mut ran: Local<bool>) {
    if std::mem::replace(&mut *ran, true) && device.is_changed() {
        main.resource::<TorchDevice>().report_lost("Bevy has replaced it");
        share(&mut main);
    }
}

fn share(world: &mut World) {
    let Some(own) = world.get_resource::<RenderDevice>().map(RenderDevice::wgpu_device) else {
        return;
    };
    let queue: &wgpu::Queue = world.resource::<RenderQueue>();
    let adapter: &wgpu::Adapter = world.resource::<RenderAdapter>();
    let device =
        Device::from_wgpu_with(own.clone(), queue.clone(), Some(adapter), DeviceOptions::default())
            .unwrap_or_else(|error| panic!("Bevy's device cannot run tensors: {error}"));
    device.set_default();
    *shared() = Some(device.clone());
    world.insert_resource(TorchDevice(device));
}
