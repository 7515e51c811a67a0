//! Gets windows' surfaces through a resize and a lost device.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bevy::ecs::schedule::ScheduleCleanupPolicy::RemoveSystemsOnly;
use bevy::ecs::system::IntoAdapterSystem;
use bevy::prelude::*;
use bevy::render::view::{self, create_surfaces, need_surface_configuration, prepare_windows};
use bevy::render::{Render, RenderApp, RenderStartup, RenderSystems};

use crate::pauses::{Paused, PausedAfterAFailure};

/// Drops a part of a lost device's window.
///
/// An image that was acquired when the device was lost cannot be given back, and wgpu then panics as
/// it drops the surface.
fn discard<T>(part: T) {
    match cfg!(panic = "abort") {
        true => std::mem::forget(part),
        false => drop(catch_unwind(AssertUnwindSafe(|| drop(part)))),
    }
}

/// Drops what is left of a lost device's windows, before Bevy's recovery does.
#[cfg(feature = "bevy-0-19")]
fn drop_lost(render_app: &mut SubApp) {
    use bevy::render::init_gpu_resource;
    use view::{ExtractedWindows, WindowSurfaces};
    let system = |world: &mut World| {
        discard(world.remove_resource::<ExtractedWindows>());
        discard(world.remove_resource::<WindowSurfaces>());
    };
    let first = system.before(init_gpu_resource::<ExtractedWindows>);
    render_app.add_systems(RenderStartup, first.before(init_gpu_resource::<WindowSurfaces>));
}

/// Drops what is left of a lost device's windows. Bevy then extracts them anew.
#[cfg(not(feature = "bevy-0-19"))]
fn drop_lost(render_app: &mut SubApp) {
    use view::{ExtractedWindow, SurfaceData};
    render_app.add_systems(RenderStartup, |world: &mut World| {
        let mut windows = world.query_filtered::<Entity, With<ExtractedWindow>>();
        for window in Vec::from_iter(windows.iter(world)) {
            discard(world.entity_mut(window).take::<ExtractedWindow>());
            discard(world.entity_mut(window).take::<SurfaceData>());
        }
    });
}

/// Replaces the two systems that configure. Others that are ordered around them stay so. That
/// initialises the schedule, so it is done just before the first frame is rendered.
fn pause_around_configuring(world: &mut World) {
    world.schedule_scope(Render, |world, schedule| {
        if let Ok(1) = schedule.remove_systems_in_set(create_surfaces, world, RemoveSystemsOnly) {
            let paused = IntoAdapterSystem::new(Paused, create_surfaces);
            schedule.add_systems(paused.run_if(need_surface_configuration).before(prepare_windows));
        }
        // This one waits for vsync in every frame, and configures only if the window has changed since the frame began.
        if let Ok(1) = schedule.remove_systems_in_set(prepare_windows, world, RemoveSystemsOnly) {
            let paused = IntoAdapterSystem::new(PausedAfterAFailure::default(), prepare_windows);
            schedule.add_systems(paused.in_set(RenderSystems::PrepareViews));
        }
    });
}

pub(crate) fn build(app: &mut App) {
    let Some(render_app) = app.get_sub_app_mut(RenderApp) else { return };
    drop_lost(render_app);
    render_app.add_systems(ExtractSchedule, pause_around_configuring.run_if(run_once));
}
