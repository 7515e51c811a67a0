//! Random actions with their log-probabilities, as policy gradients need them. Each holds `Temp`s, so it
//! lives in its caller's scope, and works in `F32`. A parameter that makes no distribution, such as a NaN
//! from a policy that has diverged, raises a [fault](crate::Fault).
//!
//! ```
//! use torch::distributions::Categorical;
//! use torch::prelude::*;
//!
//! let (action, log_prob) = scope!({
//!     let allowed = torch::tensor(&[false, true, false], [3]);
//!     let policy = Categorical::from_logits(allowed.where_cond(torch::randn([3]), f32::NEG_INFINITY));
//!     let action = policy.sample();
//!     escape!((action, policy.log_prob(action)))
//! });
//! assert_eq!((action.item::<i32>(), log_prob.item::<f32>()), (1, 0.0));
//! ```

use std::f64::consts::TAU;

use crate::{DType, Operand, Reduction, Temp};

/// A choice among the positions of the last dimension.
///
/// A choice whose logit is minus infinity, or whose probability is 0, is masked: it is never drawn, and leaves
/// the entropy and every gradient finite. A row with every choice masked is no distribution, and raises a fault.
#[derive(Clone, Copy, Debug)]
pub struct Categorical<'s> {
    log_probs: Temp<'s>,
}

impl<'s> Categorical<'s> {
    /// From scores that need not be normalised.
    #[track_caller]
    pub fn from_logits(logits: Temp<'s>) -> Self {
        let logits = logits.to_dtype(DType::F32);
        let logits =
            logits.fault_where(!logits.lt(f32::INFINITY), logits, "a logit is NaN or infinity");
        let is_stuck = logits.eq(f32::NEG_INFINITY).all_dim(-1, true);
        let logits = logits.fault_where(is_stuck, logits, "every choice is masked, with the logit");
        Self { log_probs: logits.log_softmax(-1) }
    }

    /// From weights that need not add up to 1.
    #[track_caller]
    pub fn from_probs(probs: Temp<'s>) -> Self {
        let is_wrong = probs.lt(0) | !probs.isfinite();
        let probs = probs.fault_where(is_wrong, probs, "a weight is negative or not finite");
        let is_masked = probs.eq(0);
        let logits = is_masked.where_cond(1, probs.to_dtype(DType::F32)).log();
        Self::from_logits(is_masked.where_cond(f32::NEG_INFINITY, logits))
    }

    /// The logarithm of each choice's probability.
    pub fn logits(self) -> Temp<'s> {
        self.log_probs
    }

    /// Each choice's probability.
    #[track_caller]
    pub fn probs(self) -> Temp<'s> {
        self.log_probs.exp()
    }

    /// Draws a position for each row, as `I32`.
    #[track_caller]
    pub fn sample(self) -> Temp<'s> {
        self.probs().multinomial(1, true).squeeze(-1)
    }

    /// The likeliest position of each row.
    #[track_caller]
    pub fn mode(self) -> Temp<'s> {
        self.log_probs.argmax(-1, false)
    }

    /// The logarithm of the probability of these positions. One that does not exist has minus infinity.
    #[track_caller]
    pub fn log_prob(self, value: impl Operand<'s>) -> Temp<'s> {
        let (scope, count) = (self.log_probs.scope(), self.log_probs.size(-1));
        let value = scope.lift(value).to_dtype(DType::I32);
        let picked = scope.arange(count).eq(value.unsqueeze(-1)).where_cond(self.log_probs, 0);
        (value.ge(0) & value.lt(count)).where_cond(picked.sum_dim(-1, false), f32::NEG_INFINITY)
    }

    /// The entropy of each row, in nats.
    #[track_caller]
    pub fn entropy(self) -> Temp<'s> {
        let finite = self.log_probs.eq(f32::NEG_INFINITY).where_cond(0, self.log_probs);
        -(finite * self.probs()).sum_dim(-1, false)
    }
}

/// A bell curve for each element.
#[derive(Clone, Copy, Debug)]
pub struct Normal<'s> {
    loc: Temp<'s>,
    scale: Temp<'s>,
}

impl<'s> Normal<'s> {
    /// From the means and the standard deviations, which broadcast.
    #[track_caller]
    pub fn new(loc: Temp<'s>, scale: impl Operand<'s>) -> Self {
        let (loc, scale) = (loc.to_dtype(DType::F32), loc.scope().lift(scale).to_dtype(DType::F32));
        let loc = loc.fault_where(loc.isnan(), loc, "a mean is no number");
        let scale = scale.fault_where(!scale.gt(0), scale, "a standard deviation is not above 0");
        let shape = (loc + scale).shape();
        Self { loc: loc.expand(shape), scale: scale.expand(shape) }
    }

    /// The means.
    pub fn mean(self) -> Temp<'s> {
        self.loc
    }

    /// The standard deviations.
    pub fn stddev(self) -> Temp<'s> {
        self.scale
    }

    /// Draws a number for each element.
    #[track_caller]
    pub fn sample(self) -> Temp<'s> {
        self.rsample().detach()
    }

    /// The same, with gradients that flow to the means and the deviations.
    #[track_caller]
    pub fn rsample(self) -> Temp<'s> {
        self.loc + self.scale * self.loc.randn_like()
    }

    /// The logarithm of the density at these numbers.
    #[track_caller]
    pub fn log_prob(self, value: impl Operand<'s>) -> Temp<'s> {
        ((self.loc - value) / self.scale).square() * -0.5 - self.scale.log() - TAU.ln() / 2.0
    }

    /// The entropy of each element, in nats.
    #[track_caller]
    pub fn entropy(self) -> Temp<'s> {
        self.scale.log() + (1.0 + TAU.ln()) / 2.0
    }
}

/// A coin for each element.
#[derive(Clone, Copy, Debug)]
pub struct Bernoulli<'s> {
    logits: Temp<'s>,
    probs: Temp<'s>,
}

impl<'s> Bernoulli<'s> {
    /// From the logarithms of the odds of a 1. They may be infinite.
    #[track_caller]
    pub fn from_logits(logits: Temp<'s>) -> Self {
        let logits = logits.fault_where(logits.isnan(), logits, "a logit is no number");
        let logits = logits.to_dtype(DType::F32).clamp(f32::MIN, f32::MAX);
        Self { logits, probs: logits.sigmoid() }
    }

    /// From the probabilities of a 1. For their logarithms they are kept just inside 0 and 1, as in PyTorch.
    #[track_caller]
    pub fn from_probs(probs: Temp<'s>) -> Self {
        let probs = probs.to_dtype(DType::F32);
        let is_wrong = !(probs.ge(0) & probs.le(1));
        let probs = probs.fault_where(is_wrong, probs, "a probability is not from 0 to 1");
        let inside = probs.clamp(f32::EPSILON, 1.0 - f32::EPSILON);
        Self { logits: inside.log() - (-inside).log1p(), probs }
    }

    /// The logarithms of the odds of a 1.
    pub fn logits(self) -> Temp<'s> {
        self.logits
    }

    /// The probabilities of a 1.
    pub fn probs(self) -> Temp<'s> {
        self.probs
    }

    /// Draws 0 or 1 for each element, as `F32`.
    #[track_caller]
    pub fn sample(self) -> Temp<'s> {
        self.probs.rand_like().lt(self.probs).to_dtype(DType::F32)
    }

    /// The logarithm of the probability of these zeros and ones.
    #[track_caller]
    pub fn log_prob(self, value: impl Operand<'s>) -> Temp<'s> {
        let value = self.logits.scope().lift(value).to_dtype(DType::F32);
        let shape = (self.logits + value).shape();
        -self
            .logits
            .expand(shape)
            .binary_cross_entropy_with_logits(value.expand(shape), Reduction::None)
    }

    /// The entropy of each element, in nats.
    #[track_caller]
    pub fn entropy(self) -> Temp<'s> {
        self.logits.binary_cross_entropy_with_logits(self.probs, Reduction::None)
    }
}
