//! Gradient clipping.

use crate::nn::Module;
use crate::{DType, Param, Temp, Tensor, escape, lift, profiled, scope};

fn gradients(model: &(impl Module + ?Sized)) -> Vec<(Param, Tensor)> {
    model
        .parameters()
        .into_iter()
        .filter_map(|param| Some((param.clone(), param.grad()?)))
        .collect()
}

/// A write, so that a scope that fails leaves the gradient as it was.
pub(super) fn replace(param: &Param, mut grad: Tensor, values: Temp) {
    grad.assign(values);
    param.set_grad(Some(grad));
}

/// Scales `model`'s gradients down so that their joint Euclidean length is at most `max_norm`.
/// It gives the length that they had, which costs nothing unless it is kept.
#[profiled(crate = crate)]
pub fn clip_grad_norm(model: &(impl Module + ?Sized), max_norm: f64) -> Tensor {
    let gradients = gradients(model);
    let Some(device) = gradients.first().map(|(_, grad)| grad.device()) else {
        return Tensor::scalar(0.0);
    };
    scope!(device = device, crate = crate, {
        let squares =
            gradients.iter().map(|(_, grad)| lift!(grad).to_dtype(DType::F32).square().sum());
        let norm = squares.fold(crate::scalar(0.0), |sum, square| sum + square).sqrt();
        let scale = ((norm + 1e-6).reciprocal() * max_norm).clamp_max(1);
        for (param, grad) in gradients {
            let scaled = lift!(grad).to_dtype(DType::F32) * scale;
            replace(&param, grad, scaled);
        }
        escape!(norm)
    })
}

/// Limits each element of `model`'s gradients to the range from `-limit` to `limit`.
#[profiled(crate = crate)]
pub fn clip_grad_value(model: &(impl Module + ?Sized), limit: f64) {
    let gradients = gradients(model);
    let Some(device) = gradients.first().map(|(_, grad)| grad.device()) else { return };
    scope!(device = device, crate = crate, {
        for (param, grad) in gradients {
            let limited = lift!(grad).clamp(-limit, limit);
            replace(&param, grad, limited);
        }
    });
}
