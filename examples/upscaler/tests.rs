//! Frames in strips against the same frames whole, and what warm ones cost.

use super::*;

fn pixels(engine: &Engine, texture: &wgpu::Texture) -> Tensor {
    engine.torch.with(|| Tensor::from_texture(texture, PIXELS)).unwrap().narrow(0, 0, 3)
}

#[test]
fn frames_that_fit_are_the_same_and_warm_ones_make_nothing() {
    let mut engine = Engine::headless().unwrap();
    let limit = 200 << 10;
    let mut game = Upscaler::new(&engine, 150, limit).unwrap();
    game.frames_of_each_scale = 1;
    let made = |engine: &Engine| {
        (engine.torch.counters().pipelines_compiled, engine.torch.memory_stats().device_allocs)
    };
    screen::play_headless(&mut engine, &mut game, [189, 125], 4).unwrap();
    let warm = made(&engine);
    let shown = screen::play_headless(&mut engine, &mut game, [189, 125], 18).unwrap();
    assert_eq!(made(&engine), warm);
    let arenas = engine.torch.arenas();
    assert!(
        arenas.iter().any(|it| it.fit.as_ref().is_some_and(|it| it.whole_bytes > Some(2 * limit))),
        "{arenas}"
    );

    let (cut, shown) = (pixels(&engine, &game.pictures[1]), pixels(&engine, &shown));
    let distance = |a: &Tensor, b: &Tensor| (a - b).abs();
    assert!(
        distance(&shown, &cut.narrow(1, 0, 125).narrow(2, 0, 189).clamp(0.0, 1.0))
            .max()
            .item::<f32>()
            < 0.005
    );
    game.limit = u64::MAX;
    engine.torch.with(|| game.upscale()).unwrap();
    assert!(distance(&cut, &pixels(&engine, &game.pictures[1])).max().item::<f32>() < 0.004);

    // The network has learnt to come nearer to the scene than a plain enlargement of the frame does.
    let sharp = GBuffer::new(&engine, [4 * 192, 4 * 128]);
    let draw = |_: &Engine, encoder: &mut wgpu::CommandEncoder| {
        game.renderer.draw(encoder, &sharp, game.frame);
        Ok(())
    };
    engine.frame(draw).unwrap();
    let truth = pixels(&engine, &sharp.textures[0]).unsqueeze(0).avg_pool2d(Window::new(4));
    let [width, height] = game.gbuffer.filled.map(|it| it as usize);
    let frame = pixels(&engine, &game.gbuffer.textures[0]).narrow(1, 0, height).narrow(2, 0, width);
    let enlarged = frame.unsqueeze(0).upsample_bilinear2d([128, 192], false);
    let [ours, plain] = [&cut, &enlarged].map(|it| distance(it, &truth).mean().item::<f32>());
    assert!(ours < plain, "{ours} against {plain}");
}
