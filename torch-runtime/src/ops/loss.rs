//! Loss functions.

use torch_macros::tensor_ops;
use torch_plan::prims::Reason;
use torch_shaders::DType;

use crate::shape::ShapeEdits;
use crate::tensor::{Operand, Temp, Tensor, misuse};

/// A class that [`Temp::cross_entropy`] and [`Temp::nll_loss`] leave out: PyTorch's `ignore_index`.
const IGNORED: i32 = -100;

/// What a loss function does with the losses of its elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Nothing: it gives them all.
    None,
}

/// The options of [`Temp::cross_entropy`], which also takes a bare [`Reduction`]. By default it is the plain mean.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    weight: Option<Tensor>,
    label_smoothing: f64,
    reduction: Reduction,
}

impl CrossEntropy {
    /// How much each class counts, as `[classes]`. With classes as targets, a mean is weighted by it.
    pub fn weight(self, weight: &Tensor) -> Self {
        Self { weight: Some(weight.clone()), ..self }
    }

    /// The share of each target, from 0 to 1, that is spread evenly over all the classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// What is done with the samples' losses.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

impl From<Reduction> for CrossEntropy {
    fn from(reduction: Reduction) -> Self {
        Self::default().reduction(reduction)
    }
}

impl From<&Self> for CrossEntropy {
    fn from(options: &Self) -> Self {
        options.clone()
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The squared difference from `target`.
    pub fn mse_loss(self, target: impl Operand<'s>, reduction: Reduction) -> Self {
        self.reduced((self.widened() - self.target(target)).square(), reduction)
    }

    /// The absolute difference from `target`.
    pub fn l1_loss(self, target: impl Operand<'s>, reduction: Reduction) -> Self {
        self.reduced((self.widened() - self.target(target)).abs(), reduction)
    }

    /// Half the squared difference from `target` up to `delta`, and a straight line beyond.
    pub fn huber_loss(self, target: impl Operand<'s>, delta: f64, reduction: Reduction) -> Self {
        let distance = (self.widened() - self.target(target)).abs();
        let curved = distance.clamp_max(delta);
        self.reduced(curved * (distance - curved * 0.5), reduction)
    }

    /// The binary cross-entropy of these probabilities. Each logarithm is kept above -100.
    /// A probability that is not from 0 to 1 raises a [fault](crate::Fault).
    pub fn binary_cross_entropy(self, target: impl Operand<'s>, reduction: Reduction) -> Self {
        let (p, target) = (self.widened(), self.target(target));
        let p = p.fault_where(!(p.ge(0) & p.le(1)), p, "a probability is not from 0 to 1");
        let losses = (target - 1) * (-p).log1p().clamp_min(-100) - target * p.log().clamp_min(-100);
        let losses = losses.with_backward([p, target], |grad, [p, target], _| {
            [grad * (p - target) / (p * (1 - p)).clamp_min(1e-12), grad * ((-p).log1p() - p.log())]
        });
        self.reduced(losses, reduction)
    }

    /// The binary cross-entropy of the sigmoids of these scores.
    pub fn binary_cross_entropy_with_logits(
        self,
        target: impl Operand<'s>,
        reduction: Reduction,
    ) -> Self {
        let x = self.widened();
        self.reduced((1 - self.target(target)) * x - x.logsigmoid(), reduction)
    }

    /// The cross-entropy of these scores: `[classes]`, or `[batch, classes, …]`. `target` has either
    /// a class for each sample, where -100 leaves the sample out, or a probability for each score.
    ///
    /// `options` is a [`Reduction`], or a [`CrossEntropy`] with weights for the classes or label smoothing.
    pub fn cross_entropy(self, target: impl Operand<'s>, options: impl Into<CrossEntropy>) -> Self {
        let CrossEntropy { weight, label_smoothing: smoothing, reduction } = options.into();
        let (axis, target) = (usize::from(self.dim() > 1), self.scope().lift(target));
        if !(0.0..=1.0).contains(&smoothing) {
            misuse!("the label smoothing must be from 0 to 1, not {smoothing}");
        }
        let (classes, mut logs) = (self.at_least_1d().size(axis), self.widened().log_softmax(axis));
        if let Some(weight) = &weight {
            if weight.shape() != [classes] {
                misuse!(
                    "the weight has the shape {}, and there are {classes} classes",
                    weight.shape()
                );
            }
            logs *= self.scope().lift(weight).to_dtype(DType::F32).along(axis, self.dim());
        }
        let spread = smoothing / classes as f64;
        if target.dtype().is_floating_point() {
            let mut shares = self.target(target);
            if smoothing > 0.0 {
                shares = shares * (1.0 - smoothing) + spread;
            }
            return self.reduced(-(logs * shares).sum_dim(axis, false), reduction);
        }
        let (mut losses, is_counted) = logs.picked(target);
        if smoothing > 0.0 {
            let even = is_counted.where_cond(logs.sum_dim(axis, false), 0);
            losses = losses * (1.0 - smoothing) - even * spread;
        }
        if reduction != Reduction::Mean {
            return self.reduced(losses, reduction);
        }
        let total = losses.sum();
        let count = match &weight {
            // The class that is left out reads as 0.
            Some(weight) => {
                let weight = self.scope().lift(weight).to_dtype(DType::F32);
                weight.index_select_or_zero(0, target.reshape([target.numel()])).sum()
            }
            None => is_counted.sum(),
        };
        (total / count).to_dtype(self.dtype())
    }

    /// Like [`cross_entropy`](Self::cross_entropy) with classes, for the logarithms of probabilities.
    pub fn nll_loss(self, target: impl Operand<'s>, reduction: Reduction) -> Self {
        let (losses, is_counted) = self.picked(self.scope().lift(target));
        match reduction {
            Reduction::Mean => (losses.sum() / is_counted.sum()).to_dtype(self.dtype()),
            _ => self.reduced(losses, reduction),
        }
    }

    /// For each sample, minus the logarithm at its class as `F32`, and whether the sample counts.
    fn picked(self, target: Self) -> (Self, Self) {
        let classes = usize::from(self.dim() > 1);
        target.expect_indices();
        let mut samples = self.at_least_1d().shape();
        samples.remove(classes);
        if target.shape() != samples {
            misuse!(
                "scores of the shape {} need classes of the shape {samples}, not {}",
                self.shape(),
                target.shape()
            );
        }
        // Picking by comparison, not by a gather, keeps this in the softmax's kernel.
        let (target, size) = (target.to_dtype(DType::I32), self.size(classes));
        let counted = target.ne(IGNORED);
        let is_wrong = counted & target.to_dtype(DType::U32).ge(size);
        let target = target.checked(is_wrong, target, Reason::Index(size as u32));
        let is_picked = self.positions(classes).eq(target.unsqueeze(classes));
        (-is_picked.where_cond(self.widened(), 0).sum_dim(classes, false), counted)
    }

    /// Broadcasting a target is almost always a bug, so it is refused.
    fn target(self, target: impl Operand<'s>) -> Self {
        let target = self.scope().lift(target);
        if target.shape() != self.shape() && target.dim() > 0 {
            misuse!("the target's shape {} is not the input's, {}", target.shape(), self.shape());
        }
        target.to_dtype(DType::F32).expand(self.shape())
    }

    fn reduced(self, losses: Self, reduction: Reduction) -> Self {
        let loss = match reduction {
            Reduction::Mean => losses.mean(),
            Reduction::Sum => losses.sum(),
            Reduction::None => losses,
        };
        loss.to_dtype(self.dtype())
    }
}
