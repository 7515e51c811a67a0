//! The upscaler, written as if memory were free.

use torch::prelude::*;
use torch::{ColorSpace, GridPadding, ImageLayout, TextureOptions, wgpu};

pub(crate) const PIXELS: TextureOptions = TextureOptions::new(ImageLayout::Chw, ColorSpace::Linear);

#[derive(Module)]
pub(crate) struct Net {
    layers: Vec<nn::Conv2d>,
}

impl Net {
    pub(crate) fn new() -> Self {
        let conv = |[inputs, outputs]: [usize; 2]| {
            nn::Conv2d::new(inputs, outputs, [3, 3], Conv::default().padding(1))
        };
        Self { layers: Vec::from([[20, 16], [16, 16], [16, 16]].map(conv)) }
    }

    /// The next picture, as `[1, 3, height, width]`, from the last one and the part of the G-buffer that has been `filled`.
    pub(crate) fn forward<'s>(
        &self,
        scope: torch::Scope<'s>,
        gbuffer: &[wgpu::Texture; 5],
        filled: [u32; 2],
        history: &wgpu::Texture,
    ) -> torch::Result<Temp<'s>> {
        let options = PIXELS.dtype(self.layers[0].weight.dtype());
        let read = |texture, options, channels: usize| -> torch::Result<Temp<'s>> {
            Ok(scope
                .lift(Tensor::from_texture(texture, options)?)
                .narrow(0, 0, channels)
                .unsqueeze(0))
        };
        let ([color, normal, motion, reactive, depth], region) =
            (gbuffer, options.region([0, 0], filled));
        let [height, width] = [history.height(), history.width()].map(|it| it as usize);

        let motion = read(motion, region, 2)?
            .upsample_bilinear2d([height, width], false)
            .to_dtype(DType::F32);
        let [x, y] = [width, height]
            .map(|len| (scope.lift(torch::arange(len)) + 0.5) * (2.0 / len as f32) - 1.0);
        let grid =
            torch::stack(&[x - motion.select(1, 0), y.unsqueeze(1) - motion.select(1, 1)], 3);
        let before = read(history, options, 3)?.grid_sample(grid, GridPadding::Border, false);

        let color = read(color, region, 3)?;
        let features =
            [color, read(normal, region, 3)?, read(reactive, region, 1)?, read(depth, region, 1)?];
        let features = torch::cat(&features, 1).upsample_bilinear2d([height / 2, width / 2], false);
        let x = torch::cat(&[features, before.pixel_unshuffle(2)], 1);
        let x = self.layers[1].forward(self.layers[0].forward(x).relu()).relu();
        let x = self.layers[2].forward(x).pixel_shuffle(2);

        // A pixel takes the more of the new frame, the nearer that frame's jittered sample is to its centre.
        let jitter = read(normal, options.region([0, 0], [1, 1]), 3)?.to_dtype(DType::F32);
        let [dx, dy] = [(1, width), (2, height)].map(|(axis, len)| {
            let scale = filled[axis - 1] as f32 / len as f32;
            let edge = scope.lift(torch::arange(len)) * scale;
            (edge + scale / 2.0 - edge.floor() - jitter.select(1, axis).flatten(0, 2))
                .square()
                .to_dtype(x.dtype())
        });
        let kept = (x.narrow(1, 3, 1) + (dx + dy.unsqueeze(1)) * 16.0).sigmoid();
        let now = color.upsample_nearest2d([height, width]) + x.narrow(1, 0, 3) * 0.1;
        Ok(now.lerp(before, kept))
    }
}
