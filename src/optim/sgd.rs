//! Stochastic gradient descent.

use super::group::Groups;
use super::master::Masters;
use super::{Optimizer, ParamGroup, accessors, assign_if, learning, state_for, visit_state};
use crate::nn::Module;
use crate::{DType, Device, Param, Temp, lift, no_grad, profiled, scope};

/// Stochastic gradient descent, as PyTorch's `SGD`.
#[derive(Debug)]
#[must_use]
pub struct Sgd {
    params: Vec<(String, Param)>,
    device: Device,
    lr: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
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
            lr,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
            groups: Groups::default(),
            velocities: Vec::new(),
        }
    }

    /// Keeps this share of the last step's velocity.
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> Self {
        let velocities =
            if momentum == 0.0 { Vec::new() } else { state_for(&self.params, &self.device) };
        Self { momentum, velocities, ..self }
    }

    /// Uses Nesterov's form of momentum.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Adds this share of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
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
            no_grad(|| {
                for (at, (_, param)) in self.params.iter().enumerate() {
                    let Some(grad) = param.grad() else { continue };
                    let mut change = lift!(grad).to_dtype(DType::F32);
                    let weight = self.masters.weight(change.scope(), at, param);
                    let value = weight.value;
                    let (lr_scale, weight_decay) = self.groups.of(at, self.weight_decay);
                    if weight_decay != 0.0 {
                        change += value * weight_decay;
                    }
                    if let Some(state) = self.velocities.get(at) {
                        let velocity = lift!(state) * self.momentum + change;
                        assign_if(condition, state, velocity);
                        change = if self.nesterov {
                            change + velocity * self.momentum
                        } else {
                            velocity
                        };
                    }
                    weight.assign_if(condition, value - change * (self.lr * lr_scale));
                }
            });
        });
    }
}
