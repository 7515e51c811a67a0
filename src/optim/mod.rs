//! Optimisers, schedules, gradient clipping and loss scaling. None of them reads anything back from the GPU.
//!
//! Called inside the scope that ran `backward()`, they join it, so a whole training step is one plan.
//! With `zero_grad()` after `step()`, the gradients never leave its arena.
//!
//! Their state is `F32`, and for each parameter that is `F16` they keep an `F32` weight too.

mod adam;
mod clip;
mod group;
mod master;
mod scaler;
mod schedule;
mod sgd;

pub use adam::Adam;
pub use clip::{clip_grad_norm, clip_grad_value};
pub use group::ParamGroup;
#[cfg(feature = "files")]
pub(crate) use master::MASTER_WEIGHT;
pub use scaler::GradScaler;
pub use schedule::LrSchedule;
pub use sgd::Sgd;

use crate::nn::Module;
use crate::{Device, Param, Setting, Temp, Tensor};

/// Updates parameters from their gradients. As a [`Module`], it shows its own state, which is how a
/// checkpoint saves that.
///
/// ```
/// use torch::prelude::*;
///
/// let weight = Param::new(torch::scalar(1.0));
/// let mut sgd = optim::Sgd::new(&weight, 0.25);
/// scope!({
///     lift!(weight).square().backward();
///     sgd.step();
///     sgd.zero_grad();
/// });
/// assert_eq!(weight.tensor().item::<f32>(), 0.5);
/// ```
pub trait Optimizer: Module {
    /// Updates each parameter that has a gradient.
    fn step(&mut self);

    /// Steps if `condition`, one truth value on the GPU, holds. Otherwise its parameters and its state stay as they are.
    ///
    /// By default it steps and then chooses between the old values and the new, which takes a copy of each.
    fn step_if(&mut self, condition: Temp<'_>) {
        let mut state: Vec<_> = self.params().iter().map(|(_, param)| param.clone()).collect();
        self.visit("", &mut |_, param| state.push(param.clone()));
        crate::no_grad(|| {
            let before: Vec<_> = state.iter().map(|param| condition.scope().lift(param)).collect();
            self.step();
            for (param, before) in state.iter().zip(before) {
                param.assign(condition.where_cond(param, before));
            }
        });
    }

    /// The parameters that it updates, by name.
    fn params(&self) -> &[(String, Param)];

    /// The learning rate.
    fn lr(&self) -> f64;

    /// Sets the learning rate. It is an argument of the kernels, so a schedule builds nothing, and a capture's
    /// replays follow it. An optimiser of your own gets that by keeping its rate in a [`Setting`].
    fn set_lr(&mut self, lr: f64);

    /// Clears the parameters' gradients.
    fn zero_grad(&mut self) {
        self.params().iter().for_each(|(_, param)| param.set_grad(None));
    }
}

fn learning_rate(lr: f64) -> Setting {
    Setting::new("the learning rate that `lr()` gave", lr)
}

/// The parameters of a model, and the device that they are on.
#[track_caller]
fn learning(model: &(impl Module + ?Sized)) -> (Vec<(String, Param)>, Device) {
    let params = model.named_parameters();
    let Some((_, first)) = params.first() else {
        panic!("an optimiser needs a module that has parameters")
    };
    let device = first.tensor().device();
    (params, device)
}

/// Writes `new`, unless there is a condition that does not hold.
#[track_caller]
fn assign_if<'s>(condition: Option<Temp<'s>>, param: &Param, new: Temp<'s>) {
    match condition {
        Some(condition) => param.assign(condition.where_cond(new, param)),
        None => param.assign(new),
    }
}

/// State for each parameter, starting at zero. It is `F32` whatever the parameter's dtype.
#[track_caller]
fn state_for(params: &[(String, Param)], device: &Device) -> Vec<Param> {
    device.with(|| {
        params
            .iter()
            .map(|(_, param)| Param::buffer(Tensor::zeros(param.shape())).keep_dtype())
            .collect()
    })
}

/// Shows one kind of state as `{path}.{parameter}.{kind}`.
fn visit_state(
    path: &str,
    params: &[(String, Param)],
    kind: &str,
    state: &[Param],
    visitor: &mut dyn FnMut(&str, &Param),
) {
    use crate::nn::module::child;
    params
        .iter()
        .zip(state)
        .for_each(|((name, _), state)| visitor(&child(&child(path, name), kind), state));
}

/// The methods that are the same for each optimiser, given its own `update`.
macro_rules! accessors {
    () => {
        fn step(&mut self) {
            self.update(None);
        }

        fn step_if(&mut self, condition: Temp<'_>) {
            self.update(Some(condition));
        }

        fn params(&self) -> &[(String, Param)] {
            &self.params
        }

        fn lr(&self) -> f64 {
            self.lr.get()
        }

        fn set_lr(&mut self, lr: f64) {
            self.lr.set(lr);
        }
    };
}
use accessors;
