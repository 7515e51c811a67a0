//! Times the generated function against those written by hand, with timestamps around a render pass.

use torch::{DType, Tensor, wgpu};

use crate::by_hand::ByHand;
use crate::engine::{Engine, Result};
use crate::material::Material;
use crate::{DRAW, draw, screen};

const SIZE: [u32; 2] = [1920, 1080];

/// Unless `only` is empty, it passes over each form whose description contains none of those texts.
pub(crate) fn report(
    engine: &mut Engine,
    material: &Material,
    frames: u32,
    only: &[String],
) -> Result {
    let is_wanted =
        |form: &ByHand| only.is_empty() || only.iter().any(|it| form.to_string().contains(it));
    if !engine.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
        return Err("this adapter has no timestamps".into());
    }
    for half in [false, true] {
        println!("{}×{}, weights as {}:", SIZE[0], SIZE[1], if half { "halves" } else { "floats" });
        let shader = material.shader(half)?;
        let generated =
            millis(engine, shader.wgsl(0, 0), &[shader.weights().export()?.binding()], frames)?;
        println!("{generated:9.3} ms  generated");
        for form in ByHand::all(half, engine.device.features()).filter(is_wanted) {
            let buffers = form.buffers(engine, &material.net);
            let time = millis(
                engine,
                form.wgsl(),
                &buffers.each_ref().map(|it| it.as_entire_binding()),
                frames,
            )?;
            println!(
                "{time:9.3} ms  {form}; the generated one takes {:.2} times as long",
                generated / time
            );
        }
    }
    Ok(())
}

/// The median time that the GPU takes to cover the screen with the `material` in `source`.
fn millis(
    engine: &mut Engine,
    source: String,
    resources: &[wgpu::BindingResource],
    frames: u32,
) -> Result<f64> {
    let pipeline = screen::pipeline(engine, &(source + DRAW), &[], screen::HEADLESS_FORMAT);
    let view = screen::render_target(engine, screen::HEADLESS_FORMAT, SIZE)
        .create_view(&Default::default());
    let query_set = engine.device.create_query_set(&wgpu::QuerySetDescriptor {
        label: None,
        ty: wgpu::QueryType::Timestamp,
        count: 2,
    });
    let resolved = engine.device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 16,
        usage: wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
        mapped_at_creation: false,
    });
    let words = engine.torch.with(|| Tensor::from_buffer(&resolved, 0, [4], DType::U32))?;
    let mut ticks = Vec::new();
    for _ in 0..frames.max(1) {
        engine.frame(|engine, encoder| {
            let target = wgpu::RenderPassColorAttachment {
                view: &view,
                depth_slice: None,
                resolve_target: None,
                ops: Default::default(),
            };
            let descriptor = wgpu::RenderPassDescriptor {
                color_attachments: &[Some(target)],
                timestamp_writes: Some(wgpu::RenderPassTimestampWrites {
                    query_set: &query_set,
                    beginning_of_pass_write_index: Some(0),
                    end_of_pass_write_index: Some(1),
                }),
                ..Default::default()
            };
            draw(engine, &mut encoder.begin_render_pass(&descriptor), &pipeline, resources);
            encoder.resolve_query_set(&query_set, 0..2, &resolved, 0);
            Ok(())
        })?;
        let words = words.try_to_vec::<u32>()?;
        let [start, end] = [0, 2].map(|at| u64::from(words[at]) | u64::from(words[at + 1]) << 32);
        ticks.push(end.checked_sub(start).ok_or("the GPU's clock ran backwards")?);
    }
    ticks.sort_unstable();
    Ok(ticks[ticks.len() / 2] as f64 * f64::from(engine.queue.get_timestamp_period()) / 1e6)
}
