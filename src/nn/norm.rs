//! Normalisation layers. Each starts with a weight of 1 and a bias of 0.

use super::{Forward, LayerName, Mode, Module};
use crate::autograd::is_grad_enabled;
use crate::{Param, Shape, Temp, Tensor, no_grad, profile_span};

const EPS: f64 = 1e-5;
static ALL_BUT_CHANNELS: [usize; crate::MAX_RANK - 1] = [0, 2, 3, 4, 5, 6, 7];

#[track_caller]
fn filled(shape: impl Into<Shape>, value: f32) -> Param {
    Param::new(Tensor::full(shape, value))
}

/// [`Temp::layer_norm`] with parameters of its own.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct LayerNorm {
    /// In the shape of the dimensions that are normalised.
    pub weight: Param,
    /// In the same shape.
    pub bias: Param,
    /// Added to the variance. It starts at 1e-5.
    pub eps: f64,
    name: LayerName,
}

impl LayerNorm {
    /// Normalises the last dimensions, which have this shape.
    #[track_caller]
    pub fn new(shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        Self {
            weight: filled(shape, 1.0),
            bias: filled(shape, 0.0),
            eps: EPS,
            name: LayerName::new("LayerNorm"),
        }
    }
}

impl Forward for LayerNorm {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        x.layer_norm(&self.weight, &self.bias, self.eps)
    }
}

/// [`Temp::rms_norm`] with a parameter of its own.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct RmsNorm {
    /// In the shape of the dimensions that are normalised.
    pub weight: Param,
    /// Added to the mean square. It starts at `f32::EPSILON`.
    pub eps: f64,
    name: LayerName,
}

impl RmsNorm {
    /// Normalises the last dimensions, which have this shape.
    #[track_caller]
    pub fn new(shape: impl Into<Shape>) -> Self {
        Self {
            weight: filled(shape, 1.0),
            eps: f32::EPSILON.into(),
            name: LayerName::new("RmsNorm"),
        }
    }
}

impl Forward for RmsNorm {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        x.rms_norm(&self.weight, self.eps)
    }
}

/// [`Temp::group_norm`] with parameters of its own.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct GroupNorm {
    /// `[channels]`.
    pub weight: Param,
    /// `[channels]`.
    pub bias: Param,
    /// Added to the variance. It starts at 1e-5.
    pub eps: f64,
    groups: usize,
    name: LayerName,
}

impl GroupNorm {
    /// Normalises `channels` in `groups`.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> Self {
        Self {
            weight: filled([channels], 1.0),
            bias: filled([channels], 0.0),
            eps: EPS,
            groups,
            name: LayerName::new("GroupNorm"),
        }
    }
}

impl Forward for GroupNorm {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        x.group_norm(self.groups, &self.weight, &self.bias, self.eps)
    }
}

/// Batch normalisation of `[batch, channels, …]`: PyTorch's `BatchNorm1d`, `2d` and `3d`.
///
/// In training it uses the batch's statistics and updates its running ones; after
/// [`eval`](Module::eval) it uses those.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct BatchNorm {
    /// `[channels]`.
    pub weight: Param,
    /// `[channels]`.
    pub bias: Param,
    /// `[channels]`. Like the variance, it stays `F32` in a module of halves.
    pub running_mean: Param,
    /// `[channels]`.
    pub running_var: Param,
    /// How many batches it has been trained on.
    pub num_batches_tracked: Param,
    /// Added to the variance. It starts at 1e-5.
    pub eps: f64,
    /// The share that each batch has in the running statistics. It starts at 0.1.
    pub momentum: f64,
    mode: Mode,
    name: LayerName,
}

impl BatchNorm {
    /// Normalises `channels`.
    #[track_caller]
    pub fn new(channels: usize) -> Self {
        Self {
            weight: filled([channels], 1.0),
            bias: filled([channels], 0.0),
            running_mean: Param::buffer(Tensor::zeros([channels])).keep_dtype(),
            running_var: Param::buffer(Tensor::ones([channels])).keep_dtype(),
            num_batches_tracked: Param::buffer(Tensor::scalar(0)),
            eps: EPS,
            momentum: 0.1,
            mode: Mode::default(),
            name: LayerName::new("BatchNorm"),
        }
    }
}

impl Forward for BatchNorm {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        if !self.mode.is_training() {
            return x.batch_norm(
                &self.running_mean,
                &self.running_var,
                &self.weight,
                &self.bias,
                self.eps,
            );
        }
        let count = x.numel() / x.size(1).max(1);
        assert!(
            count > 1,
            "BatchNorm: training needs more than one value for each channel, and the shape is {}",
            x.shape()
        );
        // Halves are widened once for both uses, so that their gradient is rounded once.
        let wide = if x.dtype() == crate::DType::F16 { x.to_dtype(crate::DType::F32) } else { x };
        let [mean, variance] = statistics(wide, count);
        let y =
            wide.batch_norm(mean, variance, &self.weight, &self.bias, self.eps).to_dtype(x.dtype());
        no_grad(|| {
            let unbiased = variance * (count as f64 / (count - 1) as f64);
            for (running, now) in [(&self.running_mean, mean), (&self.running_var, unbiased)] {
                running.assign(x.scope().lift(running).lerp(now, self.momentum));
            }
            self.num_batches_tracked.assign(x.scope().lift(&self.num_batches_tracked) + 1);
        });
        y
    }
}

/// The mean and the variance of each channel's `count` values, as `F32`. Their gradients keep only `x`.
fn statistics(x: Temp<'_>, count: usize) -> [Temp<'_>; 2] {
    let (wide, others) = (x.to_dtype(crate::DType::F32), &ALL_BUT_CHANNELS[..x.dim() - 1]);
    let mean = wide
        .mean_dim(others, true)
        .detach()
        .with_backward([wide], move |grad, [x], _| [(grad / count).expand(x.shape())]);
    // Values less their mean add up to zero, so the mean gets nothing of the variance's gradient.
    let variance = wide.var_dim(others, false, true).detach().with_backward(
        [wide, mean.detach()],
        move |grad, [x, mean], _| {
            // A gradient of this gradient does pass through the mean.
            let centre = if is_grad_enabled() { x.mean_dim(others, true) } else { mean };
            [(x - centre) * (grad * 2 / count), mean.zeros_like()]
        },
    );
    [mean, variance].map(|it| it.flatten(0, -1))
}
