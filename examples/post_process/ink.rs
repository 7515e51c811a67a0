//! The net. Its weights are set by hand, so that it needs no download; a trained one would come from
//! a `Checkpoint`.

use torch::prelude::*;

/// How much red, green and blue count towards brightness.
pub(crate) const LUMA: [f32; 3] = [0.3, 0.6, 0.1];
/// Along one axis of Sobel's filter, and along the other.
const SLOPE: [f32; 3] = [-0.5, 0.0, 0.5];
const BLUR: [f32; 3] = [0.25, 0.5, 0.25];
/// A slope of brightness that is half inked, and how sharply the ink sets in around that.
pub(crate) const THRESHOLD: f32 = 0.04;
pub(crate) const SHARPNESS: f32 = 150.0;

#[derive(Module)]
pub(crate) struct Ink {
    /// How fast it gets brighter to the right, downwards, to the left and upwards.
    slopes: nn::Conv2d,
    /// Blurs their sum.
    paper: nn::Conv2d,
}

impl Ink {
    pub(crate) fn new() -> Self {
        let [slope, blur, luma] = [SLOPE, BLUR, LUMA].map(|line| torch::tensor(&line, [3]));
        let (right, down) = (blur.outer(&slope), slope.outer(&blur));
        let filters = torch::stack(&[&right, &down, &-&right, &-&down], 0).unsqueeze(1);

        let slopes = nn::Conv2d::new(3, 4, [3, 3], Conv::default()).no_bias();
        slopes.weight.assign(filters * luma.reshape([3, 1, 1]));
        let mut paper = nn::Conv2d::new(4, 1, [3, 3], Conv::default());
        paper.weight.assign((blur.outer(&blur) * -SHARPNESS).expand([1, 4, 3, 3]));
        paper.bias = Some(Param::new(torch::full([1], THRESHOLD * SHARPNESS)));
        Self { slopes, paper }
    }
}

impl Forward for Ink {
    fn forward<'s>(&self, colors: Temp<'s>) -> Temp<'s> {
        let slopes = self.slopes.forward(colors.pad_replicate(&[2; 4])).relu();
        colors * self.paper.forward(slopes).sigmoid()
    }
}
