//! Stochastic gradient descent.

use super::group::Groups;
use super::master::Masters;
use super::{
    Optimizer, ParamGroup, accessors, assign_if, learning, learning_rate, state_for, visit_state,
};
use crate::nn::Module;
use crate::{DType, Device, Param, Setting, Temp, lift, no_grad, profiled, scope};

/// Stochastic gradient descent, as PyTorch's `SGD`.
#[derive(Debug)]
#[must_use]
pub struct Sgd {
    params: Vec<(String, Param)>,
    device: Device,
    lr: Setting,
    momentum: Setting,
    nesterov: Setting,
    groups: Groups,
    masters: Masters,
    /// Empty without momentum.
    velocities: Vec<Param>,
}

impl Sgd {
    /// Plain descent on `model`'s parameters.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized), lr: f64) -> Self {
        let (params, device) = learning(model);
        Self {
            masters: Masters::new(&params),
            params,
            device,
            lr: learning_rate(lr),
            momentum: Setting::new("SGD's `momentum`", 0.0),
            nesterov: Setting::new("SGD's `nesterov`", 0.0),
            groups: Groups::new(),
            velocities: Vec::new(),
        }
    }

    /// Keeps this share of the last step's velocity.
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Self {
        if momentum == 0.0 {
            self.velocities.clear();
        } else if self.velocities.is_empty() {
            self.velocities = state_for(&self.params, &self.device);
        }
        self.momentum.set(momentum);
        self
    }

    /// Uses Nesterov's form of momentum.
    pub fn nesterov(self, nesterov: bool) -> Self {
        self.nesterov.set(nesterov.into());
        self
    }

    /// Adds this share of each parameter to its gradient.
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

impl Module for Sgd {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        visit_state(path, &self.params, "momentum_buffer", &self.velocities, visitor);
        self.masters.visit(path, &self.params, visitor);
    }
}

impl Optimizer for Sgd {
    accessors!();
}

impl Sgd {
    #[profiled(name = "Sgd::step", crate = crate)]
    fn update(&mut self, condition: Option<Temp<'_>>) {
        scope!(device = self.device, crate = crate, {
            let (momentum, is_nesterov) = (self.momentum.get(), self.nesterov.get() == 1.0);
            no_grad(|| {
                for (at, (_, param)) in self.params.iter().enumerate() {
                    let Some(grad) = param.grad() else { continue };
                    let mut change = lift!(grad).to_dtype(DType::F32);
                    let weight = self.masters.weight(change.scope(), at, param);
                    let value = weight.value;
                    let condition = self.groups.updated(at, change, condition);
                    let (lr_scale, weight_decay) = self.groups.of(at);
                    if weight_decay != 0.0 {
                        change += value * weight_decay;
                    }
                    if let Some(state) = self.velocities.get(at) {
                        let velocity = lift!(state) * momentum + change;
                        assign_if(condition, state, velocity);
                        change = if is_nesterov { change + velocity * momentum } else { velocity };
                    }
                    let lr = self.lr.lift(change.scope(), move |lr| lr * lr_scale);
                    weight.assign_if(condition, value - change * lr);
                }
            });
        });
    }
}
