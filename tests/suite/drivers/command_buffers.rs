//! Metal's limit of 4,096 unsubmitted command buffers, which the layer enforces.

use torch::prelude::*;
use torch::profiler::profile;
use torch::wgpu::Features;
use torch::{Device, DeviceOptions, Error};

use super::{assert_failed, on_faulty_driver, on_own_and_shared, shared};
use crate::support::{assert_says, counted};

/// With a pass for each, these would make over 4,096.
const KERNELS: usize = 2100;

/// As on Metal, a timestamp needs a pass of its own.
fn like_metal() -> DeviceOptions {
    DeviceOptions::default().portable(true).fusion(false).metal_rules(true)
}

fn count_up(from: &Tensor) -> Tensor {
    (0..KERNELS).fold(from.clone(), |x, _| x + 1)
}

fn in_one_frame<R>(device: &Device, work: impl FnOnce() -> R) -> R {
    let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
    let result = device.record(&mut encoder, work);
    device.wgpu_queue().submit([encoder.finish()]);
    result
}

#[test]
fn the_layer_loses_the_device_at_the_limit() {
    on_faulty_driver(|| {
        let device = shared(Features::empty(), DeviceOptions::default());
        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        (0..KERNELS).for_each(|_| drop(encoder.begin_compute_pass(&Default::default())));
        device.wgpu_queue().submit([encoder.finish()]);
        assert_failed(device.check(), "lost");
    });
}

#[test]
fn a_profile_of_thousands_of_kernels_is_split_and_has_every_time() {
    on_faulty_driver(|| {
        for options in [like_metal(), like_metal().metal_rules(false)] {
            on_own_and_shared(options, |_| {
                let zero = torch::scalar(0);
                let (count, profile) = profile(|| scope!({ count_up(&zero) }));
                assert_eq!(count.item::<usize>(), KERNELS);
                assert_eq!(profile.kernels.iter().filter(|it| it.gpu.is_some()).count(), KERNELS);
            });
        }
    });
}

#[test]
fn thousands_of_ops_in_one_frame_share_a_pass_or_go_untimed() {
    on_faulty_driver(|| {
        on_own_and_shared(like_metal(), |device| {
            let zero = torch::scalar(0);
            let work = counted(|| {
                assert_eq!(in_one_frame(device, || count_up(&zero)).item::<usize>(), KERNELS);
            });
            assert_eq!(work.submits, 1, "only the read submits");

            let (count, profile) = profile(|| in_one_frame(device, || count_up(&zero)));
            assert_eq!((count.item::<usize>(), profile.kernels.len()), (KERNELS, KERNELS));
            assert_eq!(profile.kernels.iter().filter(|it| it.gpu.is_some()).count(), 1024);
        });
    });
}

#[test]
fn a_frame_that_cannot_share_passes_gets_an_error_before_the_limit() {
    on_faulty_driver(|| {
        on_own_and_shared(like_metal(), |device| {
            let (mut x, mut reads) = (torch::scalar(0), Vec::new());
            let error = in_one_frame(device, || {
                loop {
                    x = try_scope!(<x> { escape!(x + 1) })?;
                    reads.push(x.read::<usize>());
                    assert!(reads.len() < KERNELS);
                }
            });
            let Err::<(), _>(error @ Error::EncoderFull { .. }) = error else {
                panic!("{error:?}")
            };
            assert_says(&error.to_string(), &["Metal", "submit"]);
            assert_eq!(pollster::block_on(reads.swap_remove(999)).unwrap(), [1000]);
            assert_eq!(in_one_frame(device, || x.zeros_like()).item::<i32>(), 0);
        });
    });
}
