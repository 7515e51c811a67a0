//! The network, and how it learns.

use torch::prelude::*;
use torch::{ShaderFn, ShaderFnOptions};

pub(crate) const LEVELS: usize = 16;
pub(crate) const LOG2_ROWS: u32 = 16;
pub(crate) const RESOLUTIONS: [usize; 2] = [8, 1024];

/// From a point of the unit square to its colour.
#[derive(Module)]
pub(crate) struct Net {
    pub(crate) grid: nn::HashGrid,
    pub(crate) layers: [nn::Linear; 3],
}

impl Forward for Net {
    fn forward<'s>(&self, uv: Temp<'s>) -> Temp<'s> {
        let [first, second, last] = &self.layers;
        last.forward(second.forward(first.forward(self.grid.forward(uv)).relu()).relu())
    }
}

pub(crate) struct Material {
    pub(crate) net: Net,
    adam: optim::Adam,
    /// `[height, width, 3]`.
    picture: Tensor,
}

impl Material {
    pub(crate) fn new(picture: Tensor) -> Self {
        let options = nn::HashGridOptions::default().levels(LEVELS).log2_rows(LOG2_ROWS);
        let grid =
            nn::HashGrid::with_options(2, options.resolutions(RESOLUTIONS[0], RESOLUTIONS[1]));
        let layers =
            [(grid.outputs(), 64), (64, 64), (64, 3)].map(|(from, to)| nn::Linear::new(from, to));
        let net = Net { grid, layers };
        // A row of the grid has tiny gradients, and in most steps none.
        let adam = optim::Adam::new(&net, 1e-2).betas(0.9, 0.99).eps(1e-15);
        let adam = adam
            .param_group(|name| name == "grid.weight", optim::ParamGroup::default().sparse(true));
        Self { net, adam, picture }
    }

    /// `fn material(uv: vec2f) -> vec3f`.
    pub(crate) fn shader(&self, half: bool) -> torch::Result<ShaderFn> {
        let examples = self.picture.device().with(|| torch::zeros([2, 2]));
        let options = ShaderFnOptions::default().half(half);
        torch::shader_fn_with("material", &[("uv", &examples)], options, |uv| {
            [self.net.forward(uv[0])]
        })
    }

    /// One step on `batch` random pixels.
    #[scoped(try)]
    #[profiled]
    pub(crate) fn learn(&mut self, batch: usize) -> torch::Result<()> {
        self.loss(lift!(self.picture), batch).backward();
        self.adam.step();
        self.adam.zero_grad();
        Ok(())
    }

    /// The mean squared error of `batch` random pixels. It waits for the GPU.
    pub(crate) fn error(&self, batch: usize) -> f32 {
        scope!({ escape!(self.loss(lift!(self.picture), batch).detach()) }).item()
    }

    fn loss<'s>(&self, picture: Temp<'s>, batch: usize) -> Temp<'s> {
        let [height, width] = [0, 1].map(|axis| picture.size(axis));
        let [y, x] = [height, width].map(|count| picture.scope().randint(0..count, [batch]));
        let uv = torch::stack(&[(x + 0.5) / width, (y + 0.5) / height], 1);
        let colors = (y * width + x).embedding(picture.flatten(0, 1));
        self.net.forward(uv).mse_loss(colors, Reduction::Mean)
    }
}
