//! Sharing the host's device.

use std::sync::mpsc;

use torch::prelude::*;
use torch::wgpu::{self, BufferUsages, DeviceDescriptor, Features, Limits};
use torch::{Device, Error};

use super::{Host, adapter};
use crate::support::{assert_close, assert_says, panic_of};

fn with_limits(required_limits: Limits) -> Host {
    Host::new(&DeviceDescriptor { required_limits, ..Default::default() })
}

#[test]
fn any_host_from_downlevel_limits_up_gives_the_same_results() {
    for host in [with_limits(Limits::downlevel_defaults()), Host::plain(), Host::raised()] {
        let device = Device::from_wgpu(host.device.clone(), host.queue.clone()).unwrap();
        let sums = scope!(device = &device, {
            let rows = torch::arange(40.0).unsqueeze(1).expand([40, 24]);
            let terms = (1..=6).map(|term| torch::tensor(&[term as f32; 8], [8]));
            let product = terms.fold(rows.matmul(torch::ones([24, 8])), |sum, term| sum + term);
            escape!((product * product.softmax(1)).sum_dim(1, false))
        });
        let expected: Vec<f64> = (0..40).map(|row| f64::from(24 * row + 21)).collect();
        assert_close("sums", &sums.to_vec::<f64>(), &expected, 1e-5);
    }
}

/// This tells the two apart only on a GPU that has matrix units.
#[test]
fn a_raised_device_has_every_fast_path_without_its_adapter() {
    let host = Host::raised();
    let (device, queue) = (&host.device, &host.queue);
    let without = Device::from_wgpu(device.clone(), queue.clone());
    let with =
        Device::from_wgpu_with(device.clone(), queue.clone(), Some(&adapter()), Default::default());
    assert_eq!(without.unwrap().fast_paths(), with.unwrap().fast_paths());
}

#[test]
fn the_host_keeps_its_handlers_and_outlives_us() {
    let host = Host::plain();
    let (on_loss, losses) = mpsc::channel();
    host.device.set_device_lost_callback(move |reason, _| on_loss.send(reason).unwrap());
    let device = host.share();
    device.with(|| {
        assert!(matches!(
            try_scope!({ escape!(torch::ones([65 << 20])) }),
            Err(Error::TooLarge { .. })
        ));
        // The host's own mistake goes to its handler, and does not stop us.
        host.buffer(&[], BufferUsages::MAP_READ | BufferUsages::STORAGE);
        assert_says(&host.take_errors().concat(), &["MAP"]);
        assert_eq!(torch::arange(4).sum().item::<i32>(), 6);
    });
    drop(device);
    host.submit(host.encoder());

    let buffer = host.buffer(&[1.0, 2.0], BufferUsages::COPY_SRC);
    assert_eq!(host.download(buffer.slice(..)), [1.0, 2.0]);
    host.lose();
    host.wait();
    assert_eq!(losses.try_recv(), Ok(wgpu::DeviceLostReason::Destroyed));
}

#[test]
fn losing_the_hosts_device_is_an_error() {
    let host = Host::plain();
    host.share().with(|| {
        let x = torch::arange(4);
        host.lose();
        let outcome = try_scope!(<x> { escape!(x + 1) }).and_then(|sum| sum.try_to_vec::<i32>());
        assert!(matches!(outcome, Err(Error::Device { .. })), "{outcome:?}");
        assert!(matches!(try_scope!(<x> { escape!(x + 1) }), Err(Error::Device { .. })));
    });
    host.take_errors();
}

#[test]
fn limits_that_no_kernel_fits_are_refused_by_name() {
    let host = with_limits(Limits::downlevel_webgl2_defaults());
    let error = Device::from_wgpu(host.device.clone(), host.queue.clone()).unwrap_err();
    assert_says(&error.to_string(), &["max_compute_invocations_per_workgroup", "is 0", "256"]);
}

#[test]
fn raising_a_descriptor_adds_what_the_adapter_has_and_lowers_nothing() {
    let adapter = adapter();
    let asked = DeviceDescriptor {
        label: Some("game"),
        required_features: Features::DEPTH_CLIP_CONTROL,
        required_limits: Limits { max_vertex_buffers: 9, ..Limits::downlevel_webgl2_defaults() },
        ..Default::default()
    };
    let raised = Device::raise_descriptor(&adapter, asked);
    assert_eq!((raised.label, raised.required_limits.max_vertex_buffers), (Some("game"), 9));
    assert!(raised.required_features.contains(Features::DEPTH_CLIP_CONTROL));
    assert!(raised.required_features.contains(adapter.features() & Features::TIMESTAMP_QUERY));
    let host = Host::new(&raised);
    assert_eq!(host.share().with(|| torch::arange(4).sum().item::<i32>()), 6);
}

#[test]
fn tensors_of_two_devices_do_not_mix_even_on_one_wgpu_device() {
    let host = Host::plain();
    let [a, b] = [host.share(), host.share()].map(|device| device.with(|| torch::ones([2])));
    assert_says(
        &panic_of(|| &a + &b),
        &[&format!("{:?}", a.device()), &format!("{:?}", b.device())],
    );
}

/// It changes the whole process, so it runs in one of its own.
#[test]
fn the_default_device_can_be_set_for_every_thread() {
    if std::env::var_os("ALONE_IN_PROCESS").is_none() {
        let name = "embedding::device::the_default_device_can_be_set_for_every_thread";
        let mut test = std::process::Command::new(std::env::current_exe().unwrap());
        let output = test.args(["--exact", name]).env("ALONE_IN_PROCESS", "1").output().unwrap();
        return assert_says(&String::from_utf8_lossy(&output.stdout), &["1 passed"]);
    }
    let host = Host::plain();
    for device in [host.share(), host.share()] {
        device.set_default();
        assert_eq!(std::thread::spawn(|| torch::ones([2]).device()).join().unwrap(), device);
    }
}
