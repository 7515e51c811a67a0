//! Keeps tensor work off the queue while Bevy configures a window's surface.
//!
//! wgpu fails that call if another thread submits meanwhile, and Bevy quits at any error of wgpu's. It
//! configures in the render world, beside `Update`.

use bevy::ecs::schedule::ScheduleCleanupPolicy::RemoveSystemsOnly;
use bevy::ecs::system::{Adapt, IntoAdapterSystem, RunSystemError};
use bevy::prelude::*;
use bevy::render::view::{create_surfaces, need_surface_configuration, prepare_windows};
use bevy::render::{Render, RenderApp, RenderSystems};

use crate::device::shared;

/// Runs a system with submits paused.
///
/// It has to wrap Bevy's own. If one system paused and a later one resumed, tensor work in the render
/// world could hold every thread while it waited for the second.
struct Paused;

impl<S: System<In = ()>> Adapt<S> for Paused {
    type In = ();
    type Out = S::Out;

    fn adapt(
        &mut self,
        (): (),
        run: impl FnOnce(()) -> Result<S::Out, RunSystemError>,
    ) -> Result<S::Out, RunSystemError> {
        let device = shared().clone();
        let _pause = device.as_ref().map(torch::Device::pause_submits);
        run(())
    }
}

/// Replaces the two systems that configure. Others that are ordered around them stay so.
pub(crate) fn cleanup(app: &mut App) {
    let Some(render_app) = app.get_sub_app_mut(RenderApp) else { return };
    let removed = render_app.remove_systems_in_set(Render, create_surfaces, RemoveSystemsOnly);
    if matches!(removed, Ok(1)) {
        let paused = IntoAdapterSystem::new(Paused, create_surfaces);
        render_app
            .add_systems(Render, paused.run_if(need_surface_configuration).before(prepare_windows));
    }
    // This one configures when the window has changed again since the frame began.
    let removed = render_app.remove_systems_in_set(Render, prepare_windows, RemoveSystemsOnly);
    if matches!(removed, Ok(1)) {
        let paused = IntoAdapterSystem::new(Paused, prepare_windows);
        render_app.add_systems(Render, paused.in_set(RenderSystems::PrepareViews));
    }
}
