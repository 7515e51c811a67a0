//! Loss scaling, which keeps small gradients from vanishing in halves.

use super::Optimizer;
use crate::nn::Module;
use crate::nn::module::child;
use crate::{DType, Device, Param, Temp, Tensor, escape, lift, profiled, scoped};

/// PyTorch's `GradScaler`. A step whose gradients are not finite is skipped and halves the scale, and after
/// many good steps the scale doubles. All that is decided on the GPU, so nothing is read back.
///
/// ```
/// use torch::prelude::*;
///
/// let model = nn::Linear::new(4, 2);
/// let (mut adam, mut scaler) = (optim::Adam::new(&model, 1e-3), optim::GradScaler::new());
/// scope!({
///     let loss = torch::autocast(true, || model.forward(torch::randn([8, 4])).mse_loss(0, Reduction::Mean));
///     scaler.scale(loss).backward();
///     scaler.unscale(&adam); // needed only before something else looks at the gradients
///     optim::clip_grad_norm(&model, 1.0);
///     scaler.step(&mut adam);
///     scaler.update();
///     adam.zero_grad();
/// });
/// ```
///
/// As a [`Module`] it shows its state, for a checkpoint.
#[derive(Debug)]
#[must_use]
pub struct GradScaler {
    device: Device,
    scale: Param,
    /// The good steps since the scale last changed.
    growth_tracker: Param,
    growth_factor: f64,
    backoff_factor: f64,
    growth_interval: usize,
    /// The optimisers that have been unscaled since the last update, each by its first parameter, with
    /// whether its gradients were finite.
    checks: Vec<(Param, Tensor)>,
}

impl Default for GradScaler {
    #[track_caller]
    fn default() -> Self {
        Self::new()
    }
}

impl GradScaler {
    /// One on the default device, whose scale starts at 65,536 and doubles after 2,000 good steps.
    #[track_caller]
    pub fn new() -> Self {
        let scale = Tensor::scalar(65536.0);
        Self {
            device: scale.device(),
            scale: Param::buffer(scale),
            growth_tracker: Param::buffer(Tensor::scalar(0)),
            growth_factor: 2.0,
            backoff_factor: 0.5,
            growth_interval: 2000,
            checks: Vec::new(),
        }
    }

    /// The first scale.
    #[track_caller]
    pub fn init_scale(self, scale: f64) -> Self {
        self.scale.assign(scale);
        self
    }

    /// What the scale is multiplied by after enough good steps.
    pub fn growth_factor(self, growth_factor: f64) -> Self {
        Self { growth_factor, ..self }
    }

    /// What it is multiplied by after a bad one.
    pub fn backoff_factor(self, backoff_factor: f64) -> Self {
        Self { backoff_factor, ..self }
    }

    /// How many good steps in a row are enough.
    pub fn growth_interval(self, growth_interval: usize) -> Self {
        Self { growth_interval, ..self }
    }

    /// The scale now.
    pub fn get_scale(&self) -> Tensor {
        self.scale.tensor()
    }

    /// The loss to call `backward` on.
    #[track_caller]
    pub fn scale<'s>(&self, loss: Temp<'s>) -> Temp<'s> {
        loss.to_dtype(DType::F32) * &self.scale
    }

    /// Divides the optimiser's gradients by the scale, once between two updates.
    ///
    /// # Panics
    /// If a gradient is `F16`, where that would make the small ones vanish after all.
    #[track_caller]
    pub fn unscale(&mut self, optimizer: &(impl Optimizer + ?Sized)) {
        self.are_finite(optimizer);
    }

    /// Unscales if that is still to do, and steps the optimiser. If a gradient was not finite, its parameters
    /// and its state stay as they were.
    #[profiled(name = "GradScaler::step", crate = crate)]
    #[scoped(device = self.device, crate = crate)]
    pub fn step(&mut self, optimizer: &mut (impl Optimizer + ?Sized)) {
        optimizer.step_if(lift!(self.are_finite(optimizer)));
    }

    /// Changes the scale by how the steps since the last update went.
    #[profiled(name = "GradScaler::update", crate = crate)]
    #[scoped(device = self.device, crate = crate)]
    pub fn update(&mut self) {
        let checks = self.checks.drain(..).map(|(_, is_good)| lift!(is_good));
        let Some(is_good) = checks.reduce(|all, one| all & one) else { return };
        let (scale, streak) =
            (lift!(self.scale), is_good.where_cond(lift!(self.growth_tracker) + 1, 0));
        let (is_due, grown) = (streak.ge(self.growth_interval), scale * self.growth_factor);
        let raised = (is_due & grown.isfinite()).where_cond(grown, scale);
        self.scale.assign(is_good.where_cond(raised, scale * self.backoff_factor));
        self.growth_tracker.assign(is_due.where_cond(0, streak));
    }

    /// Unscales the optimiser's gradients if that is still to do, and gives whether they were finite.
    #[track_caller]
    #[scoped(device = self.device, crate = crate)]
    fn are_finite(&mut self, optimizer: &(impl Optimizer + ?Sized)) -> Tensor {
        let Some((_, first)) = optimizer.params().first() else {
            return escape!(crate::scalar(true));
        };
        if let Some((_, is_good)) = self.checks.iter().find(|(known, _)| known == first) {
            return is_good.clone();
        }
        let halves = optimizer
            .params()
            .iter()
            .find(|(_, it)| it.dtype() == DType::F16 && it.requires_grad());
        if let Some((name, _)) = halves {
            panic!(
                "the parameter {name:?} is f16; keep it f32 with `float()`, and use `torch::autocast`"
            );
        }
        let (inverse, mut is_good) = (lift!(self.scale).reciprocal(), crate::scalar(true));
        for (_, param) in optimizer.params() {
            let Some(grad) = param.grad() else { continue };
            let unscaled = lift!(grad) * inverse;
            is_good &= unscaled.isfinite().all();
            super::clip::replace(param, grad, unscaled);
        }
        let is_good = escape!(is_good);
        self.checks.push((first.clone(), is_good.clone()));
        is_good
    }
}

impl Module for GradScaler {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        visitor(&child(path, "scale"), &self.scale);
        visitor(&child(path, "growth_tracker"), &self.growth_tracker);
    }
}
