//! Adam and AdamW.

use super::group::Groups;
use super::master::Masters;
use super::{
    Optimizer, ParamGroup, accessors, assign_if, learning, learning_rate, state_for, visit_state,
};
use crate::nn::Module;
use crate::nn::module::child;
use crate::{DType, Device, Param, Setting, Temp, Tensor, lift, no_grad, profiled, scope};

/// PyTorch's `Adam`, or from [`Adam::adamw`] its `AdamW`.
#[derive(Debug)]
#[must_use]
pub struct Adam {
    params: Vec<(String, Param)>,
    device: Device,
    lr: Setting,
    betas: [Setting; 2],
    eps: Setting,
    groups: Groups,
    masters: Masters,
    decoupled: bool,
    averages: Vec<Param>,
    square_averages: Vec<Param>,
    /// How often each parameter was updated. It is on the GPU so that a failed scope undoes it too.
    steps: Param,
}

impl Adam {
    /// Adam on `model`'s parameters, with betas of 0.9 and 0.999, an `eps` of 1e-8 and no weight decay.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized), lr: f64) -> Self {
        let (params, device) = learning(model);
        Self {
            lr: learning_rate(lr),
            betas: [0.9, 0.999].map(|beta| Setting::new("one of Adam's `betas`", beta)),
            eps: Setting::new("Adam's `eps`", 1e-8),
            groups: Groups::new(),
            masters: Masters::new(&params),
            decoupled: false,
            averages: state_for(&params, &device),
            square_averages: state_for(&params, &device),
            steps: Param::buffer(device.with(|| Tensor::full([params.len()], 0))),
            params,
            device,
        }
    }

    /// AdamW: the same, with a weight decay of 0.01 that shrinks the parameters and not their gradients.
    #[track_caller]
    pub fn adamw(model: &(impl Module + ?Sized), lr: f64) -> Self {
        Self { decoupled: true, ..Self::new(model, lr) }.weight_decay(0.01)
    }

    /// How slowly the averages of the gradient and of its square change.
    ///
    /// # Panics
    /// Unless each is at least 0 and less than 1.
    #[track_caller]
    pub fn betas(self, first: f64, second: f64) -> Self {
        assert!(
            [first, second].iter().all(|beta| (0.0..1.0).contains(beta)),
            "betas must be from 0 up to 1, not {first} and {second}"
        );
        self.betas[0].set(first);
        self.betas[1].set(second);
        self
    }

    /// Added to each divisor.
    pub fn eps(self, eps: f64) -> Self {
        self.eps.set(eps);
        self
    }

    /// The strength of weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        self.groups.weight_decay.set(weight_decay);
        self
    }

    /// Gives the parameters whose names are chosen settings of their own. Of two groups, the later wins.
    ///
    /// # Panics
    /// If none is chosen.
    #[track_caller]
    pub fn param_group(mut self, is_member: impl Fn(&str) -> bool, group: ParamGroup) -> Self {
        self.groups.add(&self.params, is_member, group);
        self
    }
}

impl Module for Adam {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        visit_state(path, &self.params, "exp_avg", &self.averages, visitor);
        visit_state(path, &self.params, "exp_avg_sq", &self.square_averages, visitor);
        visitor(&child(path, "steps"), &self.steps);
        self.masters.visit(path, &self.params, visitor);
    }
}

impl Optimizer for Adam {
    accessors!();
}

impl Adam {
    #[profiled(name = "Adam::step", crate = crate)]
    fn update(&mut self, condition: Option<Temp<'_>>) {
        scope!(device = self.device, crate = crate, {
            let grads: Vec<_> = self.params.iter().map(|(_, param)| param.grad()).collect();
            let updated: Vec<_> = grads.iter().map(Option::is_some).collect();
            let steps = lift!(self.steps)
                + if updated.contains(&false) {
                    crate::tensor(&updated, [updated.len()])
                } else {
                    crate::scalar(true)
                };
            assign_if(condition, &self.steps, steps);
            let (betas, eps) = (self.betas.each_ref().map(Setting::get), self.eps.get());
            // A parameter that has never had a gradient would get infinite rates, which a search for NaNs reports.
            let steps = steps.clamp_min(1);
            // 1 - βᵗ, without the cancellation that would cost it half its digits.
            let correction = |beta: f64| -(steps * beta.max(f64::MIN_POSITIVE).ln()).expm1();
            let (rates, scales) = (
                correction(betas[0]).reciprocal() * self.lr.lift(steps.scope(), |lr| lr),
                correction(betas[1]).rsqrt(),
            );

            no_grad(|| {
                for (at, ((_, param), grad)) in self.params.iter().zip(grads).enumerate() {
                    let Some(grad) = grad else { continue };
                    let weight = self.masters.weight(steps.scope(), at, param);
                    let (mut value, mut grad) = (weight.value, lift!(grad).to_dtype(DType::F32));
                    let condition = self.groups.updated(at, grad, condition);
                    let (lr_scale, weight_decay) = self.groups.of(at);
                    match self.decoupled {
                        _ if weight_decay == 0.0 => {}
                        true => {
                            value *= self
                                .lr
                                .lift(steps.scope(), move |lr| 1.0 - lr * lr_scale * weight_decay)
                        }
                        false => grad += value * weight_decay,
                    }
                    let average = lift!(self.averages[at]).lerp(grad, 1.0 - betas[0]);
                    let square_average =
                        lift!(self.square_averages[at]).lerp(grad.square(), 1.0 - betas[1]);
                    assign_if(condition, &self.averages[at], average);
                    assign_if(condition, &self.square_averages[at], square_average);
                    let average = if lr_scale == 1.0 { average } else { average * lr_scale };
                    weight.assign_if(
                        condition,
                        value
                            - average * rates.select(0, at)
                                / (square_average.sqrt() * scales.select(0, at) + eps),
                    );
                }
            });
        });
    }
}
