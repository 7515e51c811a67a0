//! Learning rates that change with the step.

use std::f64::consts::PI;

/// A learning rate for each step, as PyTorch's `lr_scheduler` gives it. It holds no count, so a run that is
/// resumed needs only its step.
///
/// ```
/// use torch::optim::LrSchedule;
///
/// let schedule = LrSchedule::linear_lr(0.1, 1.0, 100).then(100, LrSchedule::cosine_annealing_lr(900, 0.0));
/// assert_eq!(schedule.lr(0.5, 100), 0.5); // in a loop: optimizer.set_lr(schedule.lr(0.5, step))
/// assert!(schedule.lr(0.5, 1000) < 1e-12);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LrSchedule(Rule);

#[derive(Clone, Debug, PartialEq)]
enum Rule {
    Step { step_size: usize, gamma: f64 },
    Milestones { milestones: Vec<usize>, gamma: f64 },
    Linear { start: f64, end: f64, steps: usize },
    Cosine { steps: usize, least: f64 },
    Sequence { milestone: usize, parts: Box<[LrSchedule; 2]> },
}

impl LrSchedule {
    /// Multiplies the rate by `gamma` once in every `step_size` steps.
    ///
    /// # Panics
    /// If `step_size` is 0.
    #[track_caller]
    pub fn step_lr(step_size: usize, gamma: f64) -> Self {
        assert!(step_size > 0, "step_lr: `step_size` must be at least 1");
        Self(Rule::Step { step_size, gamma })
    }

    /// Multiplies it by `gamma` at each of these steps.
    pub fn multi_step_lr(milestones: impl Into<Vec<usize>>, gamma: f64) -> Self {
        Self(Rule::Milestones { milestones: milestones.into(), gamma })
    }

    /// Multiplies it by `gamma` at every step.
    pub fn exponential_lr(gamma: f64) -> Self {
        Self::step_lr(1, gamma)
    }

    /// Moves evenly from one multiple of it to another, and stays there.
    pub fn linear_lr(start_factor: f64, end_factor: f64, total_iters: usize) -> Self {
        Self(Rule::Linear { start: start_factor, end: end_factor, steps: total_iters })
    }

    /// Falls to the rate `eta_min` along half a cosine, in `t_max` steps. After that it rises again.
    ///
    /// # Panics
    /// If `t_max` is 0.
    #[track_caller]
    pub fn cosine_annealing_lr(t_max: usize, eta_min: f64) -> Self {
        assert!(t_max > 0, "cosine_annealing_lr: `t_max` must be at least 1");
        Self(Rule::Cosine { steps: t_max, least: eta_min })
    }

    /// Gives way to `next` at the step `milestone`, which is that one's step 0: PyTorch's `SequentialLR`.
    pub fn then(self, milestone: usize, next: Self) -> Self {
        Self(Rule::Sequence { milestone, parts: Box::new([self, next]) })
    }

    /// The rate at `step`, counted from 0, if the optimiser was made with the rate `base`.
    pub fn lr(&self, base: f64, step: usize) -> f64 {
        match self.0 {
            Rule::Step { step_size, gamma } => base * gamma.powf((step / step_size) as f64),
            Rule::Milestones { ref milestones, gamma } => {
                base * gamma.powf(milestones.iter().filter(|&&it| it <= step).count() as f64)
            }
            Rule::Linear { end, steps, .. } if step >= steps => base * end,
            Rule::Linear { start, end, steps } => {
                base * (start + (end - start) * step as f64 / steps as f64)
            }
            Rule::Cosine { steps, least } => {
                least + (base - least) * (1.0 + (PI * step as f64 / steps as f64).cos()) / 2.0
            }
            Rule::Sequence { milestone, ref parts } => match step.checked_sub(milestone) {
                Some(step) => parts[1].lr(base, step),
                None => parts[0].lr(base, step),
            },
        }
    }
}
