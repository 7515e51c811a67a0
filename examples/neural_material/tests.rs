//! The screen against the picture, and against the network as tensors.

use torch::prelude::*;
use torch::{ColorSpace, ImageLayout, TextureOptions};

use super::*;
use crate::by_hand::ByHand;

const SIDE: u32 = 24;

fn start() -> (Engine, NeuralMaterial, Tensor) {
    let engine = Engine::headless().unwrap();
    engine.torch.manual_seed(1);
    let picture = engine.torch.with(|| picture::upload(&picture::tiles(SIDE)));
    let settings = Settings { steps: 2, batch: 512, half: false };
    let game =
        NeuralMaterial::new(&engine, screen::HEADLESS_FORMAT, picture.clone(), settings).unwrap();
    (engine, game, picture)
}

/// `[height, width, 3]`, as the texture holds it.
fn pixels(engine: &Engine, texture: &wgpu::Texture) -> Tensor {
    let raw = TextureOptions::new(ImageLayout::Hwc, ColorSpace::Raw);
    engine.torch.with(|| Tensor::from_texture(texture, raw)).unwrap().narrow(2, 0, 3)
}

/// The screen shows what the network gives at the middle of each pixel, to within its 8 bits.
#[track_caller]
fn assert_shows(shown: &Tensor, material: &Material) {
    let side = SIDE as usize;
    let error = scope!(device = shown.device(), {
        let along = ((torch::arange(side) + 0.5) / side).expand([side, side]);
        let expected = material.net.forward(torch::stack(&[along, along.t()], 2)).detach();
        escape!((expected.clamp(0, 1) - shown).abs().max())
    });
    assert!(error.item::<f32>() < 1.0 / 255.0, "{error}");
}

fn drawn(engine: &mut Engine, source: &str, resources: &[wgpu::BindingResource]) -> Tensor {
    let pipeline = screen::pipeline(engine, source, &[], screen::HEADLESS_FORMAT);
    let target = screen::render_target(engine, screen::HEADLESS_FORMAT, [SIDE; 2]);
    let frame = engine.frame(|engine, encoder| {
        draw(engine, &mut screen::begin_pass(encoder, &target), &pipeline, resources);
        Ok(())
    });
    frame.unwrap();
    pixels(engine, &target)
}

#[test]
fn each_frame_draws_what_it_has_just_learnt_with_no_read() {
    let (mut engine, mut game, picture) = start();
    let early = screen::play_headless(&mut engine, &mut game, [SIDE; 2], 5).unwrap();
    let early = pixels(&engine, &early);
    assert_shows(&early, &game.material);

    let warm = engine.torch.counters();
    let late = screen::play_headless(&mut engine, &mut game, [SIDE; 2], 25).unwrap();
    let later = engine.torch.counters();
    assert_eq!((later.submits, later.pipelines_compiled), (warm.submits, warm.pipelines_compiled));
    let late = pixels(&engine, &late);
    assert_shows(&late, &game.material);
    let [before, after] =
        [early, late].map(|it| it.mse_loss(&picture, Reduction::Mean).item::<f32>());
    assert!(before > 1e-2 && after < 1e-3, "the error went from {before} to {after}");
}

/// Weights that make a picture in which every part of the network shows.
fn scramble(engine: &Engine, material: &Material) {
    let net = &material.net;
    engine.torch.with(|| net.grid.weight.assign(torch::randn(net.grid.weight.shape())));
    net.layers[2].bias.iter().for_each(|bias| bias.assign(0.5));
}

#[test]
fn the_functions_written_by_hand_draw_the_same_network() {
    let (mut engine, game, _) = start();
    scramble(&engine, &game.material);
    let features = engine.device.features();
    let halves = ByHand::all(true, features).skip(10).step_by(5);
    for form in ByHand::all(false, features).take(1).chain(halves) {
        let buffers = form.buffers(&engine, &game.material.net);
        let resources = buffers.each_ref().map(|it| it.as_entire_binding());
        assert_shows(&drawn(&mut engine, &(form.wgsl() + DRAW), &resources), &game.material);
    }
}

#[test]
fn a_vertex_shader_can_call_the_function() {
    let (mut engine, game, _) = start();
    scramble(&engine, &game.material);
    let shader = game.material.shader(true).unwrap();
    let source = shader.wgsl(0, 0)
        + "struct Corner { @builtin(position) position: vec4f, @location(0) color: vec3f }
        @vertex fn corner(@builtin(vertex_index) index: u32) -> Corner {
            let at = vec2f(vec2(index & 1u, index >> 1u)) * 4.0 - 1.0;
            return Corner(vec4(at, 0.0, 1.0), material(vec2(0.3, 0.7)));
        }
        @fragment fn shade(corner: Corner) -> @location(0) vec4f {
            return vec4(pow((corner.color + 0.055) / 1.055, vec3(2.4)), 1.0);
        }";
    let shown = drawn(&mut engine, &source, &[shader.weights().export().unwrap().binding()]);
    let error = scope!(device = engine.torch, {
        let expected = game.material.net.forward(torch::tensor(&[0.3f32, 0.7], [2])).detach();
        escape!((expected - &shown).abs().max())
    });
    assert!(error.item::<f32>() < 1.0 / 255.0, "{error}");
}
