//! Keeps tensor work from upsetting the systems that configure a window's surface.
//!
//! wgpu fails to configure one if another thread submits meanwhile, and Bevy quits at any error of wgpu's. It configures
//! in the render world, beside `Update`.
//!
//! These wrap Bevy's own systems. If one system paused and a later one resumed, tensor work in the render world could
//! hold every thread while it waited for the second.

use bevy::ecs::system::{Adapt, RunSystemError};
use bevy::prelude::*;
use bevy::tasks::futures::now_or_never;
use torch::wgpu::ErrorFilter;

use crate::device::shared;

/// Runs a system with submits paused.
pub(crate) struct Paused;

fn paused<R>(run: impl FnOnce() -> R) -> R {
    let device = shared().clone();
    let _pause = device.as_ref().map(torch::Device::pause_submits);
    run()
}

impl<S: System<In = ()>> Adapt<S> for Paused {
    type In = ();
    type Out = S::Out;

    fn adapt(
        &mut self,
        (): (),
        run: impl FnOnce(()) -> Result<S::Out, RunSystemError>,
    ) -> Result<S::Out, RunSystemError> {
        paused(|| run(()))
    }
}

/// Lets submits go on beside a system that seldom configures. If that fails, the window misses one frame, and the next
/// has submits paused. An error with any other cause comes again then, and reaches Bevy.
#[derive(Default)]
pub(crate) struct PausedAfterAFailure {
    has_failed: bool,
}

impl PausedAfterAFailure {
    fn around<R>(&mut self, run: impl FnOnce() -> R) -> R {
        // A browser has no other thread.
        let device = shared().clone().filter(|_| !cfg!(target_family = "wasm"));
        let Some(device) = device else { return run() };
        if std::mem::take(&mut self.has_failed) {
            return paused(run);
        }
        let scope = device.wgpu_device().push_error_scope(ErrorFilter::Validation);
        let result = run();
        if let Some(error) = now_or_never(scope.pop()).flatten() {
            info!(
                "a window misses this frame, and is tried again with tensor work paused: {error}"
            );
            self.has_failed = true;
        }
        result
    }
}

impl<S: System<In = ()>> Adapt<S> for PausedAfterAFailure {
    type In = ();
    type Out = S::Out;

    fn adapt(
        &mut self,
        (): (),
        run: impl FnOnce(()) -> Result<S::Out, RunSystemError>,
    ) -> Result<S::Out, RunSystemError> {
        self.around(|| run(()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use torch::wgpu::SamplerDescriptor;

    use super::*;

    #[test]
    fn submits_are_paused_only_in_the_frame_after_a_failure() {
        let device = torch::Device::new().unwrap();
        *shared() = Some(device.clone());
        let x = device.with(|| torch::ones([4]));
        drop(x.exp());
        let mut system = PausedAfterAFailure::default();
        // Whether another thread's scope ends during a frame's wait.
        let mut lets_work_through = |fails: bool, patience| {
            std::thread::scope(|threads| {
                system.around(|| {
                    if fails {
                        let invalid = SamplerDescriptor { lod_min_clamp: -1.0, ..default() };
                        drop(device.wgpu_device().create_sampler(&invalid));
                    }
                    let (done, end) = std::sync::mpsc::channel();
                    let x = &x;
                    threads.spawn(move || drop(done.send(x.exp())));
                    end.recv_timeout(Duration::from_secs(patience)).is_ok()
                })
            })
        };
        let frames = [(false, 60), (true, 60), (false, 1), (false, 60)];
        let seen = frames.map(|(fails, patience)| lets_work_through(fails, patience));
        assert_eq!(seen, [true, true, false, true]);
        // The error has not reached the device's handler.
        device.check().unwrap();
    }
}
