//! A renderer's work as it is first written, with no thought for memory.

use torch::GridPadding;
use torch::prelude::*;

use crate::workload::{Prepared, Size, Workload};

pub(crate) const FRAMES: &[Workload] = &[
    Workload::new("upscale_taa", 4, upscale).half().fitting(32),
    Workload::new("shade_pixels", 4, shade),
    Workload::new("train_deep", 2, |size| learn(size, 1)).fitting(150),
    Workload::new("train_deep_8_parts", 2, |size| learn(size, 8)),
    Workload::new("nearest_8", 2, nearest).fitting(32),
];

fn conv([inputs, outputs]: [usize; 2]) -> nn::Conv2d {
    nn::Conv2d::new(inputs, outputs, [3, 3], Conv::default().padding(1))
}

/// Doubles a frame. The G-buffer has colour, normals, depth, a mask and motion, and the history is the last result.
fn upscale(size: Size) -> Prepared {
    let net = Vec::from([[20, 16], [16, 32], [48, 16], [16, 16]].map(conv));
    net.half();
    let [h, w] = [1080, 1920].map(|it| size.of(it).next_multiple_of(2));
    let gbuffer = (torch::rand([1, 10, h, w]) * 0.01).to_dtype(DType::F16);
    let history = torch::rand([1, 3, 2 * h, 2 * w]).to_dtype(DType::F16);
    Prepared::elements(history.numel(), move || {
        scope!(<gbuffer, history> {
            let motion = gbuffer.narrow(1, 8, 2).upsample_nearest2d([2 * h, 2 * w]).to_dtype(DType::F32);
            let [x, y] = [w, h].map(|len| (torch::arange(2 * len) + 0.5) / len as f32 - 1.0);
            let grid = torch::stack(&[motion.select(1, 0) + x, motion.select(1, 1) + y.unsqueeze(1)], 3);
            let before = history.grid_sample(grid, GridPadding::Border, false);

            let a = net[0].forward(torch::cat(&[gbuffer.narrow(1, 0, 8), before.pixel_unshuffle(2)], 1)).relu();
            let b = net[1].forward(a.avg_pool2d(Window::new(2))).relu();
            let c = net[2].forward(torch::cat(&[a, b.upsample_nearest2d([h, w])], 1)).relu();
            let out = net[3].forward(c).pixel_shuffle(2);
            let now = gbuffer.narrow(1, 0, 3).upsample_nearest2d([2 * h, 2 * w]) + out.narrow(1, 0, 3);
            escape!(now.lerp(before, out.narrow(1, 3, 1).sigmoid()))
        })
    })
}

fn shade(size: Size) -> Prepared {
    let layers =
        [[16, 64], [64, 64], [64, 4]].map(|[inputs, outputs]| nn::Linear::new(inputs, outputs));
    let pixels = torch::randn([size.of(1920) * size.of(1080), 16]);
    Prepared::elements(
        pixels.size(0),
        move || scope!(<pixels> { escape!(layers[2].forward(layers[1].forward(layers[0].forward(pixels).relu()).relu())) }),
    )
}

/// The gradients of 16 layers, over a batch in so many `parts`.
fn learn(size: Size, parts: usize) -> Prepared {
    let (net, batch) =
        (Vec::from([[32, 32]; 16].map(conv)), torch::randn([8, 32, size.of(128), size.of(128)]));
    Prepared::elements(batch.numel(), move || {
        net.parameters().iter().for_each(|it| it.set_grad(None));
        scope!(<batch> {
            for x in batch.chunk(parts, 0) {
                net.iter().fold(x, |x, layer| layer.forward(x).relu()).square().mean().backward();
            }
        });
        net.parameters()[net.parameters().len() - 2].grad().expect("it has a gradient")
    })
}

fn nearest(size: Size) -> Prepared {
    let points = torch::randn([size.of(16384), 3]);
    Prepared::elements(points.size(0), move || {
        scope!(<points> {
            let distances = (points.unsqueeze(1) - points.unsqueeze(0)).square().sum_dim(2, false);
            escape!(distances.topk(8, 1, false).1)
        })
    })
}
