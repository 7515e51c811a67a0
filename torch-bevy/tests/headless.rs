//! The plugins in an app with no window. A process has one default device, so this is one test.

use bevy::asset::RenderAssetUsages;
use bevy::diagnostic::{DiagnosticPath, DiagnosticsStore};
use bevy::ecs::system::RunSystemOnce;
use bevy::prelude::*;
use bevy::render::error_handler::{RenderErrorHandler, RenderErrorPolicy};
use bevy::render::gpu_readback::{Readback, ReadbackComplete};
use bevy::render::render_resource::{Extent3d, TextureDimension, TextureFormat};
use bevy::render::storage::ShaderBuffer;
use bevy::window::ExitCondition;
use bevy::winit::WinitPlugin;
use torch::prelude::*;
use torch::{ColorSpace, ImageLayout, TextureOptions};
use torch_bevy::{GpuAssets, TorchDevice, TorchDiagnosticsPlugin, TorchPlugin};

const LINEAR: TextureOptions = TextureOptions::new(ImageLayout::Hwc, ColorSpace::Linear);

#[test]
fn in_an_app() {
    let window =
        WindowPlugin { primary_window: None, exit_condition: ExitCondition::DontExit, ..default() };
    let mut app = App::new();
    app.add_plugins(DefaultPlugins.set(window).disable::<WinitPlugin>());
    app.add_plugins((TorchPlugin, TorchDiagnosticsPlugin));
    while app.plugins_state() == bevy::app::PluginsState::Adding {
        std::thread::yield_now();
    }
    app.finish();
    app.cleanup();

    the_default_device_is_bevys(&app);
    a_buffer_is_read_and_written(&mut app);
    an_image_is_read_and_written(&mut app);
    a_write_to_an_asset_that_never_comes_is_let_go(&mut app);
    memory_and_spans_are_diagnostics(&mut app);
    a_recovered_device_is_followed(&mut app);
}

#[track_caller]
fn until<T>(app: &mut App, mut poll: impl FnMut(&mut App) -> Option<T>) -> T {
    let attempt = |_| {
        poll(app).or_else(|| {
            app.update();
            None
        })
    };
    (0..500).find_map(attempt).expect("it does not happen in 500 frames")
}

fn with_assets<T: 'static>(
    app: &mut App,
    mut f: impl FnMut(&mut GpuAssets) -> T + Send + Sync + 'static,
) -> T {
    app.world_mut().run_system_once(move |mut assets: GpuAssets| f(&mut assets)).unwrap()
}

/// An asset's bytes on the GPU, as Bevy alone reads them.
fn download(app: &mut App, readback: Readback) -> Vec<u8> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let send = move |event: On<ReadbackComplete>| drop(sender.send(event.data.clone()));
    let entity = app.world_mut().spawn(readback).observe(send).id();
    let bytes = until(app, |_| receiver.try_recv().ok());
    app.world_mut().despawn(entity);
    bytes
}

fn the_default_device_is_bevys(app: &App) {
    let device = torch::Device::current().unwrap();
    assert_eq!(device, **app.world().resource::<TorchDevice>());
}

fn a_buffer_is_read_and_written(app: &mut App) {
    let buffer = app.world_mut().add_asset(ShaderBuffer::from(vec![1.0f32, 2.0, 3.0, 4.0]));
    let id = buffer.id();
    let read = move |assets: &mut GpuAssets| assets.read_buffer(id, [2, 2], DType::F32).unwrap();
    let tensor = until(app, |app| with_assets(app, read));
    assert_eq!(tensor.to_vec::<f32>(), [1.0, 2.0, 3.0, 4.0]);

    let square = tensor.matmul(&tensor);
    let expected = [7.0f32, 10.0, 15.0, 22.0].map(f32::to_le_bytes).concat();
    with_assets(app, move |assets| assets.write_buffer(id, square.clone()));
    assert_eq!(download(app, Readback::buffer(buffer.clone())), expected);

    let too_long = with_assets(app, move |assets| assets.read_buffer(id, [5], DType::F32));
    assert!(too_long.unwrap_err().to_string().contains("it has 16 bytes"));
    with_assets(app, move |assets| assets.write_buffer(id, torch::ones([5])));
    assert_eq!(download(app, Readback::buffer(buffer)), expected);
}

fn an_image_is_read_and_written(app: &mut App) {
    let grey = |format| {
        let (size, usage) = (Extent3d::default(), RenderAssetUsages::RENDER_WORLD);
        Image::new(size, TextureDimension::D2, vec![128; 4], format, usage)
    };
    let viewed = Image {
        data: Some(vec![128; 4]),
        ..Image::new_target_texture(
            1,
            1,
            TextureFormat::Rgba8Unorm,
            Some(TextureFormat::Rgba8UnormSrgb),
        )
    };
    let cases = [
        (grey(TextureFormat::Rgba8Unorm), 0.5020),
        (grey(TextureFormat::Rgba8UnormSrgb), 0.2159),
        (viewed, 0.2159),
    ];
    for (image, expected) in cases {
        let image = app.world_mut().add_asset(image);
        let id = image.id();
        let read = move |assets: &mut GpuAssets| assets.read_image(id, LINEAR).unwrap();
        let red = until(app, |app| with_assets(app, read)).to_vec::<f32>()[0];
        assert!((red - expected).abs() < 1e-4, "{red} is not {expected}");
    }

    // Before it is on the GPU.
    let image = app.world_mut().add_asset(grey(TextureFormat::Bgra8UnormSrgb));
    let id = image.id();
    with_assets(app, move |assets| {
        assets.write_image(id, torch::zeros([1, 1, 3]), LINEAR);
        assets.write_image(id, torch::tensor(&[1.0f32, 0.2159, 0.0], [1, 1, 3]), LINEAR);
    });
    assert_eq!(download(app, Readback::texture(image))[..4], [0, 128, 255, 255]);
}

fn a_write_to_an_asset_that_never_comes_is_let_go(app: &mut App) {
    let tensors = || torch::memory_stats().num_tensors;
    until(app, |_| (tensors() == 0).then_some(()));
    let image = app.world().resource::<Assets<Image>>().reserve_handle();
    let id = image.id();
    with_assets(app, move |assets| assets.write_image(id, torch::ones([1, 1, 3]), LINEAR));
    (0..5).for_each(|_| app.update());
    assert_eq!(tensors(), 1);
    drop(image);
    until(app, |_| (tensors() == 0).then_some(()));
}

fn memory_and_spans_are_diagnostics(app: &mut App) {
    let value = |app: &App, path: DiagnosticPath| {
        Some(app.world().resource::<DiagnosticsStore>().get_measurement(&path)?.value)
    };
    let megabyte = torch::ones([512, 512]);
    let gpu = until(app, |app| {
        profile_span!("/a//b");
        let _sum = megabyte.sum();
        value(app, TorchDiagnosticsPlugin::span_gpu("/a//b"))
    });
    assert!(gpu > 0.0);
    assert_eq!(value(app, TorchDiagnosticsPlugin::ACTIVE), Some(1.0));
    assert_eq!(value(app, TorchDiagnosticsPlugin::TENSORS), Some(1.0));
}

fn a_recovered_device_is_followed(app: &mut App) {
    app.insert_resource(RenderErrorHandler(|_, _, _| RenderErrorPolicy::Recover(default())));
    let lost = torch::Device::current().unwrap();
    let old = torch::ones([2]);
    lost.wgpu_device().destroy();
    until(app, |app| {
        let _ = lost.wgpu_device().poll(torch::wgpu::PollType::Poll);
        (**app.world().resource::<TorchDevice>() != lost).then_some(())
    });
    assert!(matches!(old.try_to_vec::<f32>(), Err(torch::Error::Device { .. })));
    the_default_device_is_bevys(app);
    a_buffer_is_read_and_written(app);
}
