//! Water that tensor ops move. A second camera's picture stirs it, a sprite shows it, and a scope in
//! the render graph darkens the corners of the view.
//!
//! It goes on when the GPU is lost. With `--check FILE` it stops after a while, saves a screenshot there
//! as PPM, and checks that. With `--endure` it resizes its window many times, and loses its GPU.

mod check;
mod endure;

use bevy::camera::RenderTarget;
use bevy::camera::visibility::RenderLayers;
use bevy::core_pipeline::{Core2d, Core2dSystems};
use bevy::diagnostic::LogDiagnosticsPlugin;
use bevy::prelude::*;
use bevy::render::camera::ExtractedCamera;
use bevy::render::error_handler::{RenderErrorHandler, RenderErrorPolicy};
use bevy::render::render_resource::TextureFormat;
use bevy::render::renderer::{RenderContext, ViewQuery};
use bevy::render::view::ViewTarget;
use bevy::render::{GpuResourceAppExt, RenderApp};
use bevy::sprite_render::{ImageBindGroups, SpriteMeta, ViewKeyCache};
use bevy::window::{Window, WindowResolution};
use torch::prelude::*;
use torch::{ColorSpace, ImageLayout, TextureOptions};
use torch_bevy::{GpuAssets, RecordTensors, TorchDevice, TorchDiagnosticsPlugin, TorchPlugin};

/// The pond's side in cells, and a cell's in pixels.
const SIDE: u32 = 128;
const ZOOM: u32 = 4;
/// The second camera draws first.
const HIDDEN_ORDER: isize = -1;
const PIXELS: TextureOptions = TextureOptions::new(ImageLayout::Chw, ColorSpace::Linear);

#[derive(Resource)]
struct Pond {
    /// Both `[1, SIDE, SIDE]`.
    height: Tensor,
    speed: Tensor,
    /// What the second camera sees, and what the sprite shows.
    stirring: Handle<Image>,
    water: Handle<Image>,
    steps: u32,
}

#[derive(Component)]
struct Paddle;

#[derive(SystemSet, Clone, Debug, PartialEq, Eq, Hash)]
struct Simulation;

fn main() -> AppExit {
    let resolution =
        WindowResolution::new(SIDE * ZOOM, SIDE * ZOOM).with_scale_factor_override(1.0);
    let primary_window = Some(Window { title: "ripples".into(), resolution, ..default() });
    let mut app = App::new();
    app.add_plugins((
        DefaultPlugins
            // Even on two cores, `Update` then runs beside rendering as it does on a player's machine.
            .set(TaskPoolPlugin { task_pool_options: TaskPoolOptions::with_num_threads(8) })
            .set(WindowPlugin { primary_window, ..default() })
            .set(ImagePlugin::default_nearest()),
        TorchPlugin,
        TorchDiagnosticsPlugin,
        LogDiagnosticsPlugin::default(),
    ))
    // Other errors follow a loss, so it is the device that is asked.
    .insert_resource(RenderErrorHandler(|_, world, _| {
        if world.resource::<TorchDevice>().check().is_err() {
            return RenderErrorPolicy::Recover(default());
        }
        world.write_message(AppExit::error());
        RenderErrorPolicy::StopRendering
    }))
    .add_systems(Startup, set_up)
    .add_systems(PreUpdate, start_again.run_if(resource_changed::<TorchDevice>))
    .add_systems(Update, (row, ripple.map(unless_lost)).in_set(Simulation));
    app.sub_app_mut(RenderApp)
        // Bevy's sprites would go on using these from the lost device.
        .init_gpu_resource::<SpriteMeta>()
        .init_gpu_resource::<ImageBindGroups>()
        .init_gpu_resource::<ViewKeyCache>()
        .add_systems(Core2d, vignette.map(unless_lost).in_set(Core2dSystems::PostProcess));

    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => {}
        [option, file] if option == "--check" => check::add(&mut app, file.into()),
        [option] if option == "--endure" => endure::add(&mut app),
        _ => {
            eprintln!("Usage: ripples [--check FILE | --endure]");
            return AppExit::error();
        }
    }
    app.run()
}

/// Work fails from the loss of a device until Bevy has opened another. Other errors are bugs.
fn unless_lost(outcome: torch::Result<()>) {
    match outcome {
        Ok(()) | Err(torch::Error::Device { .. }) => {}
        Err(error) => panic!("{error}"),
    }
}

fn set_up(mut commands: Commands, mut images: ResMut<Assets<Image>>) {
    let [stirring, water] = [(); 2].map(|()| {
        images.add(Image::new_target_texture(SIDE, SIDE, TextureFormat::Rgba8UnormSrgb, None))
    });
    let hidden = RenderLayers::layer(1);
    commands.spawn((
        Camera2d,
        Camera { order: HIDDEN_ORDER, clear_color: Color::BLACK.into(), ..default() },
        RenderTarget::Image(stirring.clone().into()),
        hidden.clone(),
    ));
    commands.spawn((Paddle, Sprite::from_color(Color::WHITE, Vec2::splat(5.0)), hidden));

    commands.spawn(Camera2d);
    commands.spawn((
        Sprite::from_image(water.clone()),
        Transform::from_scale(Vec3::splat(ZOOM as f32)),
    ));
    let [height, speed] = still_water();
    commands.insert_resource(Pond { height, speed, stirring, water, steps: 0 });
}

fn still_water() -> [Tensor; 2] {
    [(); 2].map(|()| torch::zeros([1, SIDE as usize, SIDE as usize]))
}

/// The tensors went with the old device.
fn start_again(mut pond: ResMut<Pond>) {
    ([pond.height, pond.speed], pond.steps) = (still_water(), 0);
}

fn row(pond: Res<Pond>, mut paddle: Single<&mut Transform, With<Paddle>>) {
    paddle.translation = (Vec2::from_angle(pond.steps as f32 / 40.0) * 32.0).extend(0.0);
}

#[scoped(try)]
#[profiled]
fn ripple(mut pond: ResMut<Pond>, mut assets: GpuAssets) -> torch::Result<()> {
    let Some(seen) = assets.read_image(&pond.stirring, PIXELS)? else { return Ok(()) };
    let push = lift!(seen).narrow(0, 0, 1) * (pond.steps as f32 / 2.5).sin();

    let height = lift!(pond.height);
    let around = height.avg_pool2d(torch::Window::new(3).stride(1).padding(1));
    let speed = (lift!(pond.speed) + around - height + push * 0.15) * 0.99;
    pond.speed.assign(speed);
    pond.height.assign(height + speed);
    pond.steps += 1;

    let [deep, crest] =
        [[0.0f32, 0.02, 0.1], [0.2, 0.7, 1.0]].map(|color| torch::tensor(&color, [3, 1, 1]));
    let colors = deep.lerp(crest, ((height + speed) * 8.0).sigmoid());
    assets.write_image(&pond.water, escape!(colors), PIXELS);
    Ok(())
}

/// Runs in the render world, on the texture that the camera has just drawn.
fn vignette(
    view: ViewQuery<(&ViewTarget, &ExtractedCamera)>,
    mut context: RenderContext,
) -> torch::Result<()> {
    let (target, camera) = view.into_inner();
    if camera.order == HIDDEN_ORDER {
        return Ok(());
    }
    let texture = target.main_texture();
    context.record_tensors(|| {
        profile_span!("vignette");
        try_scope!({
            let colors = lift!(Tensor::from_texture(texture, PIXELS)?).narrow(0, 0, 3);
            let [y, x] = [colors.size(1), colors.size(2)]
                .map(|size| ((torch::arange(size) + 0.5) / size - 0.5).square());
            (colors * (1.0 - 1.8 * (y.unsqueeze(1) + x))).copy_to_texture(texture, PIXELS)
        })?
    })
}
