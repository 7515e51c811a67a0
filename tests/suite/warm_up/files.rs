//! The file of the kernels that a device has used.

use std::path::Path;

use torch::prelude::*;
use torch::{Device, DeviceOptions, KernelFile, LateCompilePolicy, TextureOptions, wgpu};

use super::frames;
use crate::support::{assert_says, counted, open};

fn device() -> Device {
    open(DeviceOptions::default().fusion(true))
}

/// Three kernels.
fn level_one() {
    let x = torch::tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]);
    assert_eq!(x.matmul(&x).to_vec::<f32>(), [7.0, 10.0, 15.0, 22.0]);
    assert_eq!(x.sum().item::<f32>(), 10.0);
    assert_eq!((&x * 3.0).to_vec::<f32>(), [3.0, 6.0, 9.0, 12.0]);
}

/// Kernels that store to a texture, render to one, and read each.
fn level_two() {
    use wgpu::TextureUsages as Usage;
    for usage in [Usage::STORAGE_BINDING, Usage::RENDER_ATTACHMENT] {
        let texture =
            Device::current().unwrap().wgpu_device().create_texture(&wgpu::TextureDescriptor {
                label: None,
                size: wgpu::Extent3d { width: 2, height: 1, depth_or_array_layers: 1 },
                mip_level_count: 1,
                sample_count: 1,
                dimension: wgpu::TextureDimension::D2,
                format: wgpu::TextureFormat::R32Float,
                usage: usage | Usage::TEXTURE_BINDING,
                view_formats: &[],
            });
        let options = TextureOptions::new(torch::ImageLayout::Hwc, torch::ColorSpace::Linear);
        torch::tensor(&[5.0f32, 6.0], [1, 2, 1]).copy_to_texture(&texture, options).unwrap();
        assert_eq!(Tensor::from_texture(&texture, options).unwrap().to_vec::<f32>(), [5.0, 6.0]);
    }
}

fn saved_after(play: impl Fn()) -> Vec<u8> {
    let device = device();
    device.with(play);
    device.kernels_to_bytes().unwrap()
}

/// The number of kernels in a file that was taken, and whether its compiled code was.
#[track_caller]
fn loaded(file: Option<&KernelFile>) -> (usize, bool) {
    match file {
        Some(&KernelFile::Loaded { kernels, has_driver_cache, .. }) => (kernels, has_driver_cache),
        other => panic!("the file was passed over: {other:?}"),
    }
}

/// Replaces the first `old` in a file by `new`, and gives the file the checksum that it then needs.
fn edited(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    const BODY: usize = "torch-scope kernels\n".len() + 8;
    let at = bytes.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
    let mut bytes = bytes.to_vec();
    bytes[at..][..old.len()].copy_from_slice(new.as_bytes());
    let mut checksum = flate2::Crc::new();
    checksum.update(&bytes[BODY..]);
    bytes[BODY - 4..BODY].copy_from_slice(&checksum.sum().to_le_bytes());
    bytes
}

#[test]
fn each_start_adds_to_the_file_and_the_last_compiles_nothing_in_play() {
    let folder = tempfile::tempdir().unwrap();
    let (file, mut counts) = (folder.path().join("game.kernels"), Vec::new());
    for level in [level_one, level_two] {
        let device = device();
        let mut warm_up = device.load_kernels(&file);
        assert_eq!(warm_up.file() == Some(&KernelFile::Missing), counts.is_empty());
        warm_up.finish().unwrap();
        counts.push(device.with(|| counted(level)).pipelines_compiled as usize);
        device.save_kernels(&file).unwrap();
    }
    assert!(counts[0] == 3 && counts[1] >= 3, "{counts:?}");

    let (device, all) = (device(), counts[0] + counts[1]);
    let has_cache = device.wgpu_device().features().contains(wgpu::Features::PIPELINE_CACHE);
    let mut warm_up = device.load_kernels(&file);
    assert_eq!(loaded(warm_up.file()), (all, has_cache));
    assert_eq!(frames(&mut warm_up).last().unwrap().kernels_done, all);
    device.set_late_compile_policy(LateCompilePolicy::Forbid);
    device.with(|| (level_one(), level_two()));
    assert_eq!(device.counters().pipelines_compiled as usize, all);
}

#[test]
fn play_may_begin_while_the_file_is_compiled_and_no_kernel_is_compiled_twice() {
    let (bytes, device) = (saved_after(level_one), device());
    let mut warm_up = device.load_kernels_from_bytes(&bytes);
    device.with(level_one);
    warm_up.finish().unwrap();
    assert_eq!(device.counters().pipelines_compiled, 3);
}

#[test]
fn a_cancelled_warm_up_loses_none_of_the_list() {
    let (bytes, second) = (saved_after(level_one), device());
    drop(second.load_kernels_from_bytes(&bytes));
    let bytes = second.kernels_to_bytes().unwrap();
    assert_eq!(loaded(device().load_kernels_from_bytes(&bytes).file()).0, 3);
}

#[test]
fn a_file_that_is_cut_or_has_a_wrong_bit_is_passed_over() {
    let (bytes, device) = (saved_after(level_one), device());
    for at in (0..64).chain((64..bytes.len()).step_by(bytes.len() / 200)).chain([bytes.len() - 1]) {
        let mut changed = bytes.clone();
        changed[at] ^= 1 << (at % 8);
        for bad in [&changed[..], &bytes[..at]] {
            let mut warm_up = device.load_kernels_from_bytes(bad);
            let is_version = (20..24).contains(&at) && bad.len() == bytes.len();
            match warm_up.file().unwrap() {
                KernelFile::Stale { .. } if is_version => {}
                KernelFile::Damaged { .. } if !is_version => {}
                other => panic!("at byte {at}: {other:?}"),
            }
            assert_eq!(warm_up.finish().unwrap().kernels, 0);
        }
    }
    let folder = tempfile::tempdir().unwrap();
    assert!(matches!(device.load_kernels(&folder).file(), Some(KernelFile::Damaged { .. })));
    device.with(level_one);
}

#[test]
fn a_file_from_elsewhere_gives_only_what_is_safe() {
    let bytes = saved_after(level_one);
    let verdict =
        |device: Device, bytes: &[u8]| device.load_kernels_from_bytes(bytes).file().cloned();
    let release = env!("CARGO_PKG_VERSION");
    let of_another_release = edited(&bytes, release, &release.replace(char::is_numeric, "9"));
    assert_says(&verdict(device(), &of_another_release).unwrap().to_string(), &["stale", "9.9"]);
    let is_checked = std::env::var_os("TORCH_SCOPE_BOUNDS_CHECKS").is_some();
    let unlike = open(DeviceOptions::default().fusion(true).bounds_checks(!is_checked));
    assert_says(&verdict(unlike, &bytes).unwrap().to_string(), &["stale", "other features"]);

    // After an update of the driver, the list is still good, and is needed most.
    let name = device().name().to_owned();
    let of_another_driver = edited(&bytes, &name, &"?".repeat(name.len()));
    assert_eq!(loaded(verdict(device(), &of_another_driver).as_ref()), (3, false));
}

#[test]
fn a_kernel_that_is_not_the_librarys_own_never_runs() {
    let double = || {
        let x = torch::tensor(&[3.0f32, 5.0], [2]);
        assert_eq!((&x + &x).to_vec::<f32>(), [6.0, 10.0]);
    };
    let bytes = saved_after(double);
    // The first compiles and would give wrong sums, and the second does not compile.
    for (old, new, compiled) in [(" + v", " - v", 1), ("fn main", "fn maim", 0)] {
        let device = device();
        let mut warm_up = device.load_kernels_from_bytes(&edited(&bytes, old, new));
        assert_eq!(warm_up.finish().unwrap().kernels_done, 1);
        assert_eq!(device.counters().pipelines_compiled, compiled);
        device.with(double);
        assert_eq!(device.counters().late_compiles, 1);
    }
}

#[test]
fn a_save_that_fails_leaves_the_earlier_file_and_nothing_else() {
    let (folder, device) = (tempfile::tempdir().unwrap(), device());
    let [file, blocked] = ["game.kernels", "folder"].map(|name| folder.path().join(name));
    device.with(level_one);
    // Several writers at once each leave a whole file.
    std::thread::scope(|threads| {
        (0..4).for_each(|_| drop(threads.spawn(|| device.save_kernels(&file).unwrap())));
    });
    std::fs::create_dir(&blocked).unwrap();
    assert_says(&device.save_kernels(&blocked).unwrap_err().to_string(), &["folder"]);
    device.report_lost("by the test");
    assert_says(&device.save_kernels(&file).unwrap_err().to_string(), &["by the test"]);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 2);
    assert_eq!(loaded(self::device().load_kernels(&file).file()).0, 3);
}

/// It is of both levels, on a portable device. A file is read to its end before it is found stale.
#[test]
fn a_file_of_version_1_is_read() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/files/version1.kernels");
    let device = open(DeviceOptions::default().fusion(true).portable(true));
    let mut warm_up = device.load_kernels(file);
    match warm_up.file().unwrap() {
        KernelFile::Stale { reason, .. } => assert_says(reason, &["saved it"]),
        file => assert_eq!(loaded(Some(file)).0, 6),
    }
    warm_up.finish().unwrap();
    device.with(|| (level_one(), level_two()));
}
