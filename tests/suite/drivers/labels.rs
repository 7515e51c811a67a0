//! The names that a GPU debugger sees, as the layer `labels.c` writes them down.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use torch::prelude::*;
use torch::profiler::profile;
use torch::{ColorSpace, Device, DeviceOptions, ImageLayout, TextureOptions, wgpu};

use super::{FAULTS, build_layer, under_layer};

/// Runs `test` under the layer, on a device that has labels and these options.
fn labelled(options: DeviceOptions, test: impl FnOnce(&Device)) {
    static LIBRARY: OnceLock<Vec<u8>> = OnceLock::new();
    let library = || LIBRARY.get_or_init(|| build_layer(include_str!("labels.c")));
    under_layer(library, || {
        let device = Device::with_options(options.fusion(true).labels(true)).unwrap();
        device.with(|| test(&device));
    });
}

#[derive(Default)]
struct Seen {
    /// For each dispatch or draw that has a marker, the groups around it.
    kernels: Vec<String>,
    markers: Vec<String>,
    groups: Vec<String>,
    buffers: Vec<String>,
}

fn seen_in<R>(work: impl FnOnce() -> R) -> Seen {
    let path = PathBuf::from(std::env::var_os(FAULTS).unwrap()).join("labels");
    torch::synchronize();
    std::fs::write(&path, "").unwrap();
    work();
    torch::synchronize();
    let (log, mut seen, mut open) =
        (std::fs::read_to_string(path).unwrap(), Seen::default(), vec![]);
    for line in log.lines() {
        match line.split_once(' ').unwrap() {
            ("begin", name) => {
                open.push(name);
                seen.groups.push(name.to_owned());
            }
            ("end", _) => drop(open.pop().expect("a group ends after it has begun")),
            ("marker", name) => seen.markers.push(name.to_owned()),
            ("buffer", name) => seen.buffers.push(name.to_owned()),
            _ if seen.kernels.len() < seen.markers.len() => seen.kernels.push(open.join(" / ")),
            _ => {}
        }
    }
    assert!(open.is_empty(), "{open:?} never end");
    seen
}

const LAYER_LINE: u32 = line!() + 4;
#[scoped]
#[profiled]
fn layer(x: &Tensor) -> Tensor {
    let hidden = x.matmul(x).relu();
    escape!(hidden)
}

#[scoped]
fn step(x: &Tensor) -> Tensor {
    let deep = layer(&layer(&escape!(x)));
    profile_span!("head");
    escape!(torch::labelled(&"node 7".into(), || lift!(deep).t().softmax(1)))
}

/// The kernels of `step`, inside these groups.
fn steps_inside(outer: &str) -> [String; 3] {
    ["layer / matmul+relu", "layer / matmul+relu", "head / node 7 / softmax"]
        .map(|inner| format!("{outer} / step / {inner}"))
}

#[test]
fn scopes_spans_and_kernels_are_groups_and_passes_and_buffers_have_names() {
    labelled(DeviceOptions::default(), |_| {
        let x = torch::eye(256);
        let seen = seen_in(|| {
            profile_span!("frame");
            step(&x)
        });
        assert_eq!(seen.kernels, steps_inside("torch-scope: step / frame"));
        let openings = |name: &str| seen.groups.iter().filter(|it| *it == name).count();
        assert_eq!(["frame", "step", "layer"].map(openings), [1, 1, 2]);
        assert_eq!(
            seen.markers[0],
            format!("{}:{LAYER_LINE} writes hidden: f32[256, 256]", file!())
        );
        for name in ["torch-scope arena #", "torch-scope tensor #"] {
            assert!(seen.buffers.iter().any(|it| it.starts_with(name)), "{:?}", seen.buffers);
        }
    });
}

#[test]
fn groups_go_on_across_the_passes_of_a_profile_which_sees_no_scopes() {
    // A portable device has a pass for each timestamp.
    labelled(DeviceOptions::default().portable(true), |_| {
        let x = torch::eye(16);
        let seen = seen_in(|| {
            let (_, profile) = profile(|| step(&x));
            let spans: Vec<_> = profile.spans.iter().map(|it| (&*it.name, it.parent)).collect();
            assert_eq!(spans, [("layer", None), ("layer", None), ("head", None)]);
        });
        assert_eq!(seen.kernels, steps_inside("torch-scope: step"));
    });
}

#[test]
fn work_in_an_engines_encoder_a_job_or_a_replay_has_names() {
    labelled(DeviceOptions::default(), |device| {
        let x = torch::eye(16);
        let recorded = seen_in(|| {
            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            encoder.push_debug_group("engine");
            device.record(&mut encoder, || [step(&x), step(&x)]);
            encoder.pop_debug_group();
            device.wgpu_queue().submit([encoder.finish()]);
        });
        let once = steps_inside("engine / torch-scope");
        assert_eq!(recorded.kernels, [once.clone(), once].concat());

        let mut job = torch::job(|| step(&x)).unwrap();
        let sliced = seen_in(|| while job.advance(Duration::ZERO).unwrap().is_none() {});
        assert_eq!(sliced.kernels, steps_inside("torch-scope"));

        let mut capture = torch::capture(&[("x", &x)], |inputs| [layer(&inputs[0])]).unwrap();
        let replayed = seen_in(|| {
            profile_span!("again");
            capture.replay(&[&x]).map(drop).unwrap()
        });
        assert_eq!(replayed.kernels, ["torch-scope / again / layer / matmul+relu"]);
    });
}

#[test]
fn a_render_pass_between_two_kernels_has_its_groups_in_its_label() {
    #[scoped]
    fn paint(x: &Tensor, target: &wgpu::Texture) -> Tensor {
        let product = x.matmul(x);
        product
            .unsqueeze(2)
            .copy_to_texture(target, TextureOptions::new(ImageLayout::Hwc, ColorSpace::Raw))
            .unwrap();
        escape!(product.matmul(x))
    }
    labelled(DeviceOptions::default(), |device| {
        let target = device.wgpu_device().create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: wgpu::Extent3d { width: 16, height: 16, depth_or_array_layers: 1 },
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: wgpu::TextureFormat::R8Unorm,
            usage: wgpu::TextureUsages::RENDER_ATTACHMENT,
            view_formats: &[],
        });
        let x = torch::eye(16);
        let seen = seen_in(|| {
            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            let _result = device.record(&mut encoder, || paint(&x, &target));
            device.wgpu_queue().submit([encoder.finish()]);
        });
        let product = "torch-scope / paint / matmul";
        assert_eq!(seen.kernels, [product, "torch-scope: paint > copy_to_texture", product]);
    });
}

#[test]
fn without_the_option_no_group_reaches_a_driver_that_would_take_them() {
    labelled(DeviceOptions::default(), |device| {
        let (shared, queue) = (device.wgpu_device().clone(), device.wgpu_queue().clone());
        let plain =
            Device::from_wgpu_with(shared, queue, None, DeviceOptions::default().labels(false));
        let seen = plain.unwrap().with(|| seen_in(|| step(&torch::eye(16))));
        assert!(!seen.buffers.is_empty());
        assert_eq!([seen.groups, seen.markers].concat(), [""; 0]);
    });
}
