//! A material whose fragment shader calls a network, which changes between frames.

use bevy::asset::uuid_handle;
use bevy::camera::RenderTarget;
use bevy::ecs::system::RunSystemOnce;
use bevy::prelude::*;
use bevy::render::render_resource::{AsBindGroup, TextureFormat};
use bevy::render::storage::ShaderBuffer;
use bevy::shader::ShaderRef;
use bevy::sprite_render::{MATERIAL_2D_BIND_GROUP_INDEX, Material2d, Material2dPlugin};
use bevy::window::ExitCondition;
use bevy::winit::WinitPlugin;
use torch::prelude::*;
use torch::{ColorSpace, ImageLayout, TextureOptions};
use torch_bevy::{GpuAssets, TorchPlugin};

const SIDE: usize = 16;
const SHADER: Handle<Shader> = uuid_handle!("6f1d3c52-9a47-4b0e-8c35-d27e41a9b6f8");
const FRAGMENT: &str = "
@fragment
fn fragment(@builtin(position) pixel: vec4f) -> @location(0) vec4f {
    return vec4(paint(pixel.xy / 16.0), 1.0);
}";

#[derive(Asset, AsBindGroup, Clone, TypePath)]
struct Paint {
    #[storage(0, read_only)]
    weights: Handle<ShaderBuffer>,
}

impl Material2d for Paint {
    fn fragment_shader() -> ShaderRef {
        SHADER.into()
    }
}

#[test]
fn a_material_draws_what_its_network_computes() -> Result {
    let window =
        WindowPlugin { primary_window: None, exit_condition: ExitCondition::DontExit, ..default() };
    let mut app = App::new();
    app.add_plugins(DefaultPlugins.set(window).disable::<WinitPlugin>());
    app.add_plugins((TorchPlugin, Material2dPlugin::<Paint>::default()));
    while app.plugins_state() == bevy::app::PluginsState::Adding {
        std::thread::yield_now();
    }
    app.finish();
    app.cleanup();

    let grid = nn::HashGridOptions::default().levels(4).log2_rows(7).resolutions(4, 50);
    let net = nn::Sequential::new()
        .then(nn::HashGrid::with_options(2, grid))
        .then(nn::Linear::new(8, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, 3))
        .then_fn(|x| x.sigmoid());
    let along = ((torch::arange(SIDE) + 0.5) / SIDE).expand([SIDE, SIDE]);
    let points = torch::stack(&[&along, &along.t()], 2).flatten(0, 1);
    let mut paint = torch::shader_fn("paint", &[("uv", &points)], |uv| [net.forward(uv[0])])?;

    let world = app.world_mut();
    let source = paint.wgsl(MATERIAL_2D_BIND_GROUP_INDEX as u32, 0) + FRAGMENT;
    world
        .resource_mut::<Assets<Shader>>()
        .insert(&SHADER, Shader::from_wgsl(source, "paint.wgsl"))?;
    let weights =
        world.add_asset::<ShaderBuffer>(ShaderBuffer::from(vec![0u32; paint.weights().numel()]));
    let material = world.add_asset::<Paint>(Paint { weights: weights.clone() });
    let square = world.add_asset::<Mesh>(Rectangle::from_length(SIDE as f32));
    let side = SIDE as u32;
    let screen =
        world.add_asset(Image::new_target_texture(side, side, TextureFormat::Rgba8UnormSrgb, None));
    world.spawn((Mesh2d(square), MeshMaterial2d(material)));
    world.spawn((Camera2d, RenderTarget::Image(screen.clone().into())));

    let (weights, screen) = (weights.id(), screen.id());
    for _ in 0..2 {
        net.parameters().iter().for_each(|it| it.assign(torch::rand(it.shape()) - 0.5));
        paint.update()?;
        let packed = paint.weights().clone();
        let write = move |mut assets: GpuAssets| assets.write_buffer(weights, packed.clone());
        app.world_mut().run_system_once(write).unwrap();

        let expected = scope!(<points> { escape!(net.forward(points).detach()) });
        let read = move |mut assets: GpuAssets| {
            assets
                .read_image(screen, TextureOptions::new(ImageLayout::Hwc, ColorSpace::Linear))
                .unwrap()
        };
        let is_shown = |_| {
            app.update();
            let shown: Option<Tensor> = app.world_mut().run_system_once(read).unwrap();
            // A step of the screen's bytes is at most 0.009.
            shown.is_some_and(|it| {
                (it.narrow(2, 0, 3).flatten(0, 1) - &expected).abs().max().item::<f32>() < 0.006
            })
        };
        assert!((0..2000).any(is_shown), "the screen never shows the network's colours");
    }
    Ok(())
}
