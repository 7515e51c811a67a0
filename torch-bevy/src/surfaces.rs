//! Gets windows' surfaces through a resize and a lost device.
//!
//! wgpu fails to configure one if another thread submits meanwhile, and Bevy quits at any error of
//! wgpu's. It configures in the render world, beside `Update`, so tensor work is paused then.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bevy::ecs::schedule::ScheduleCleanupPolicy::RemoveSystemsOnly;
use bevy::ecs::system::{Adapt, IntoAdapterSystem, RunSystemError};
use bevy::prelude::*;
use bevy::render::view::{
    ExtractedWindows, WindowSurfaces, create_surfaces, need_surface_configuration, prepare_windows,
};
use bevy::render::{Render, RenderApp, RenderStartup, RenderSystems, init_gpu_resource};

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

/// Drops what is left of a lost device's windows, before Bevy's recovery does.
///
/// An image that was acquired when the device was lost cannot be given back, and wgpu then panics as
/// it drops the surface.
fn drop_lost(world: &mut World) {
    let windows = world.remove_resource::<ExtractedWindows>();
    let surfaces = world.remove_resource::<WindowSurfaces>();
    if cfg!(panic = "abort") {
        return std::mem::forget((windows, surfaces));
    }
    let _ = catch_unwind(AssertUnwindSafe(|| drop(windows)));
    let _ = catch_unwind(AssertUnwindSafe(|| drop(surfaces)));
}

/// Replaces the two systems that configure. Others that are ordered around them stay so. That
/// initialises the schedule, so it is done just before the first frame is rendered.
fn pause_around_configuring(world: &mut World) {
    world.schedule_scope(Render, |world, schedule| {
        if let Ok(1) = schedule.remove_systems_in_set(create_surfaces, world, RemoveSystemsOnly) {
            let paused = IntoAdapterSystem::new(Paused, create_surfaces);
            schedule.add_systems(paused.run_if(need_surface_configuration).before(prepare_windows));
        }
        // This one configures when the window has changed again since the frame began.
        if let Ok(1) = schedule.remove_systems_in_set(prepare_windows, world, RemoveSystemsOnly) {
            let paused = IntoAdapterSystem::new(Paused, prepare_windows);
            schedule.add_systems(paused.in_set(RenderSystems::PrepareViews));
        }
    });
}

pub(crate) fn build(app: &mut App) {
    let Some(render_app) = app.get_sub_app_mut(RenderApp) else { return };
    let first = drop_lost.before(init_gpu_resource::<ExtractedWindows>);
    render_app
        .add_systems(RenderStartup, first.before(init_gpu_resource::<WindowSurfaces>))
        .add_systems(ExtractSchedule, pause_around_configuring.run_if(run_once));
}
