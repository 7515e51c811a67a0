//! Loss scaling, which keeps small gradients from vanishing in halves.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::Optimizer;
use crate::nn::Module;
use crate::nn::module::child;
use crate::{DType, Device, Param, Setting, Temp, Tensor, escape, lift, profiled, scoped};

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
/// Each gradient is unscaled once, even if a batch is given up, an update is left out or a scope fails.
/// As a [`Module`] it shows its state, for a checkpoint.
#[derive(Debug)]
#[must_use]
pub struct GradScaler {
    device: Device,
    scale: Param,
    /// The good steps since the scale last changed.
    growth_tracker: Param,
    growth_factor: Setting,
    backoff_factor: Setting,
    growth_interval: Setting,
    /// The worst that has been seen since the last update: [`UNCHECKED`], [`FINITE`] or [`OVERFLOWED`].
    outcome: Param,
    marks: Arc<Marks>,
}

const UNCHECKED: i32 = 0;
const FINITE: i32 = 1;
const OVERFLOWED: i32 = 2;

/// Says which gradients are unscaled. Each parameter that has been seen has a mark: a buffer that has a gradient
/// while the parameter's is unscaled, which says whether that was finite. Kept as gradients, marks are undone with a
/// failed scope and followed by a replay, just as the gradients that they describe.
#[derive(Debug)]
struct Marks {
    /// The value of every mark, which nothing reads.
    blank: Tensor,
    known: Mutex<Known>,
}

#[derive(Debug, Default)]
struct Known {
    /// Each parameter with its mark, in the order that they were seen.
    all: Vec<[Param; 2]>,
    positions: HashMap<Param, usize>,
}

impl Marks {
    fn of(&self, param: &Param) -> Param {
        let Known { all, positions } =
            &mut *self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let at = *positions.entry(param.clone()).or_insert_with(|| {
            all.push([param.clone(), Param::buffer(self.blank.clone())]);
            all.len() - 1
        });
        all[at][1].clone()
    }

    fn all(&self) -> Vec<[Param; 2]> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner).all.clone()
    }

    /// Scales what is left of the unscaled gradients again, so that scaled ones can be added to them.
    fn rescale(&self, scale: Temp) {
        for [param, mark] in self.all() {
            let Some(was_finite) = mark.grad() else { continue };
            mark.set_grad(None);
            let Some(grad) = param.grad() else { continue };
            // Clipping may have hidden an overflow since.
            let scaled = scale.scope().lift(was_finite).where_cond(scale, f32::NAN) * &grad;
            super::clip::replace(&param, grad, scaled);
        }
    }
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
            scale: Param::buffer(scale).keep_dtype(),
            growth_tracker: Param::buffer(Tensor::scalar(0)),
            growth_factor: Setting::new("the scaler's `growth_factor`", 2.0),
            backoff_factor: Setting::new("the scaler's `backoff_factor`", 0.5),
            growth_interval: Setting::new("the scaler's `growth_interval`", 2000.0),
            outcome: Param::buffer(Tensor::scalar(UNCHECKED)),
            marks: Arc::new(Marks { blank: Tensor::scalar(true), known: Mutex::default() }),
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
        self.growth_factor.set(growth_factor);
        self
    }

    /// What it is multiplied by after a bad one.
    pub fn backoff_factor(self, backoff_factor: f64) -> Self {
        self.backoff_factor.set(backoff_factor);
        self
    }

    /// How many good steps in a row are enough.
    pub fn growth_interval(self, growth_interval: usize) -> Self {
        self.growth_interval.set(growth_interval as f64);
        self
    }

    /// The scale now.
    pub fn get_scale(&self) -> Tensor {
        self.scale.tensor()
    }

    /// The loss to call `backward` on.
    #[track_caller]
    pub fn scale<'s>(&self, loss: Temp<'s>) -> Temp<'s> {
        let (loss, scale) = (loss.to_dtype(DType::F32), loss.scope().lift(&self.scale));
        let marks = self.marks.clone();
        (loss * scale).detach().with_backward([loss, scale], move |grad, [_, scale], _| {
            marks.rescale(scale);
            [grad * scale, scale]
        })
    }

    /// Divides the optimiser's gradients by the scale, unless that has been done.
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
        let (scale, outcome) = (lift!(self.scale), lift!(self.outcome));
        let (is_good, is_bad) = (outcome.eq(FINITE), outcome.eq(OVERFLOWED));
        let streak = is_bad.where_cond(0, lift!(self.growth_tracker) + is_good);
        let (is_due, grown) =
            (is_good & streak.ge(self.growth_interval.get()), scale * self.growth_factor.get());
        let raised = (is_due & grown.isfinite()).where_cond(grown, scale);
        self.scale.assign(is_bad.where_cond(scale * self.backoff_factor.get(), raised));
        self.growth_tracker.assign(is_due.where_cond(0, streak));
        self.outcome.assign(UNCHECKED);
        self.marks.all().iter().for_each(|[_, mark]| mark.set_grad(None));
    }

    /// Unscales the optimiser's gradients if that is still to do, and gives whether they were finite.
    #[track_caller]
    #[scoped(device = self.device, crate = crate)]
    fn are_finite(&mut self, optimizer: &(impl Optimizer + ?Sized)) -> Tensor {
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
            let mark = self.marks.of(param);
            if let Some(was_finite) = mark.grad() {
                is_good &= lift!(was_finite);
                continue;
            }
            let unscaled = lift!(grad) * inverse;
            let is_finite = unscaled.isfinite().all();
            is_good &= is_finite;
            super::clip::replace(param, grad, unscaled);
            mark.set_grad(Some(escape!(is_finite)));
        }
        self.outcome.assign(is_good.where_cond(lift!(self.outcome).maximum(FINITE), OVERFLOWED));
        escape!(is_good)
    }
}

impl Module for GradScaler {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        visitor(&child(path, "scale"), &self.scale);
        visitor(&child(path, "growth_tracker"), &self.growth_tracker);
    }
}
