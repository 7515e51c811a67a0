//! Life on a driver that really fails: `faults.c` is a Vulkan layer over whichever one is installed.
//!
//! A layer is chosen as a process starts, so each test here runs again in a process of its own.

mod command_buffers;
mod labels;
mod losses;
mod miscompiles;
mod registers;

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use torch::{Device, DeviceOptions, Error, wgpu};

use crate::embedding::adapter;
use crate::support::assert_says;

/// The variable that names the folder which a layer and its test share.
const FAULTS: &str = "TORCH_SCOPE_FAULTS";

/// Runs `test` on a driver that takes [`Fault`]s.
fn on_faulty_driver(test: impl FnOnce()) {
    static LIBRARY: OnceLock<Vec<u8>> = OnceLock::new();
    under_layer(|| LIBRARY.get_or_init(|| build_layer(include_str!("faults.c"))), test);
}

/// Runs `test` under the layer that `library` gives.
fn under_layer(library: impl FnOnce() -> &'static Vec<u8>, test: impl FnOnce()) {
    if std::env::var_os(FAULTS).is_some() {
        return test();
    }
    let (name, folder) =
        (std::thread::current().name().unwrap().to_owned(), tempfile::tempdir().unwrap());
    for (file, text) in
        [("layer.json", include_bytes!("layer.json").as_slice()), ("layer.so", library())]
    {
        std::fs::write(folder.path().join(file), text).unwrap();
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &name])
        .envs([FAULTS, "VK_LAYER_PATH"].map(|variable| (variable, folder.path())))
        .envs([("VK_INSTANCE_LAYERS", "VK_LAYER_TORCH_scope"), ("WGPU_BACKEND", "vulkan")])
        .output()
        .unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && out.contains("1 passed"),
        "{}\n{out}\n{errors}",
        output.status
    );
}

/// The library of the layer that has this source.
fn build_layer(source: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    for (file, text) in [("layer.h", include_str!("layer.h")), ("layer.c", source)] {
        std::fs::write(folder.path().join(file), text).unwrap();
    }
    let flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-o", "layer.so", "layer.c"];
    assert!(Command::new("cc").args(flags).current_dir(&folder).status().unwrap().success());
    std::fs::read(folder.path().join("layer.so")).unwrap()
}

/// One of the faults in `faults.c`, which holds until this is dropped.
struct Fault(PathBuf);

impl Fault {
    fn new(name: &str, numbers: &[u32]) -> Self {
        let path = PathBuf::from(std::env::var_os(FAULTS).unwrap()).join(name);
        let text: Vec<_> = numbers.iter().map(u32::to_string).collect();
        std::fs::write(&path, text.join(" ")).unwrap();
        Self(path)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// An engine's device, with wgpu's own handler, which panics at any error.
fn shared(features: wgpu::Features, options: DeviceOptions) -> Device {
    let mut descriptor = Device::raise_descriptor(&adapter(), Default::default());
    descriptor.required_features &= features;
    let (device, queue) = pollster::block_on(adapter().request_device(&descriptor)).unwrap();
    // wgpu can panic as it drops a lost device, so it is never destroyed.
    std::mem::forget((device.clone(), queue.clone()));
    Device::from_wgpu_with(device, queue, Some(&adapter()), options).unwrap()
}

/// Runs `test` with a device of our own as the default, and then with an engine's.
fn on_own_and_shared(options: DeviceOptions, test: impl Fn(&Device)) {
    let own = || Device::with_options(options.clone()).unwrap();
    for open in [&own as &dyn Fn() -> Device, &|| shared(wgpu::Features::all(), options.clone())] {
        let device = open();
        device.with(|| test(&device));
    }
}

#[track_caller]
fn assert_failed<T: std::fmt::Debug>(outcome: torch::Result<T>, cause: &str) {
    match outcome {
        Err(error @ Error::Device { .. }) => assert_says(&error.to_string(), &[cause]),
        other => panic!("expected `Error::Device`, not {other:?}"),
    }
}

/// The panics, caught or not, during `work`. The process has no other test.
fn panics_in(work: impl FnOnce()) -> usize {
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    let (before, hook) = (PANICS.load(Relaxed), std::panic::take_hook());
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Relaxed);
        hook(panic);
    }));
    work();
    PANICS.load(Relaxed) - before
}
