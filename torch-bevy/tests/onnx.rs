//! A model as an asset. A process has one default device, so this is one test.

use std::fs;
use std::time::{Duration, Instant};

use bevy::asset::AssetLoadFailedEvent;
use bevy::prelude::*;
use bevy::render::error_handler::{RenderErrorHandler, RenderErrorPolicy};
use bevy::window::ExitCondition;
use bevy::winit::WinitPlugin;
use torch_bevy::{OnnxModel, OnnxPlugin, TorchPlugin};

#[track_caller]
fn until(app: &mut App, mut has_happened: impl FnMut(&mut App) -> bool) {
    let start = Instant::now();
    while !has_happened(app) {
        assert!(start.elapsed() < Duration::from_secs(120), "it does not happen");
        app.update();
    }
}

#[test]
fn a_model_follows_its_files_and_the_device() {
    let folder = tempfile::tempdir().unwrap();
    let [model, data] = ["gate.onnx", "gate.onnx.data"].map(|name| {
        let copy = folder.path().join("models").join(name);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        let fixtures = std::path::Path::new(file!()).with_file_name("../../tests/fixtures/files");
        fs::copy(fixtures.join(name), &copy).unwrap();
        copy
    });
    let window =
        WindowPlugin { primary_window: None, exit_condition: ExitCondition::DontExit, ..default() };
    let assets = AssetPlugin { file_path: folder.path().display().to_string(), ..default() };
    let mut app = App::new();
    app.add_plugins(DefaultPlugins.set(window).set(assets).disable::<WinitPlugin>());
    app.add_plugins((TorchPlugin, OnnxPlugin::default()));
    // Asked for before there is a device.
    let handle: Handle<OnnxModel> = app.world().resource::<AssetServer>().load("models/gate.onnx");
    while app.plugins_state() == bevy::app::PluginsState::Adding {
        std::thread::yield_now();
    }
    app.finish();
    app.cleanup();

    let answer = |app: &App| {
        let model = app.world().resource::<Assets<OnnxModel>>().get(&handle)?;
        torch::Device::current().unwrap().check().ok()?;
        model.run([("x", &torch::ones([1, 2]))]).ok()?["y"].try_to_vec::<f32>().ok()
    };
    until(&mut app, |app| answer(app).is_some());
    assert_eq!(answer(&app).unwrap(), [4.0, 0.0]);

    fs::write(data, [5f32, 6.0, 7.0, 8.0].map(f32::to_le_bytes).concat()).unwrap();
    until(&mut app, |app| answer(app).unwrap() == [12.0, 14.0]);

    app.insert_resource(RenderErrorHandler(|_, _, _| RenderErrorPolicy::Recover(default())));
    let lost = torch::Device::current().unwrap();
    lost.wgpu_device().destroy();
    until(&mut app, |app| {
        let _ = lost.wgpu_device().poll(torch::wgpu::PollType::Poll);
        torch::Device::current().unwrap() != lost && answer(app).is_some()
    });

    fs::write(model, "no model").unwrap();
    until(&mut app, |app| {
        let mut failures =
            app.world_mut().resource_mut::<Messages<AssetLoadFailedEvent<OnnxModel>>>();
        failures.drain().any(|failure| failure.error.to_string().contains("gate.onnx"))
    });
    assert_eq!(answer(&app).unwrap(), [12.0, 14.0]);
}
