//! Settings for some of an optimiser's parameters.

use crate::{Param, Setting, Temp};

/// What differs for a group of parameters. Whatever is not set follows the optimiser.
///
/// ```
/// use torch::prelude::*;
///
/// let model = nn::Linear::new(4, 2);
/// let no_decay = optim::ParamGroup::default().weight_decay(0.0);
/// let adam = optim::Adam::adamw(&model, 1e-3).param_group(|name| name.ends_with("bias"), no_decay);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct ParamGroup {
    lr_scale: Option<f64>,
    weight_decay: Option<f64>,
    sparse: Option<bool>,
}

impl ParamGroup {
    /// Its learning rate as a multiple of the optimiser's, so that it follows a schedule too.
    pub fn lr_scale(self, lr_scale: f64) -> Self {
        Self { lr_scale: Some(lr_scale), ..self }
    }

    /// Its weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    /// Whether a step leaves alone each row whose gradient is all zeros, as are the rows of a grid or an embedding that
    /// the batch did not look up. Such a row keeps its values and its averages or momentum, and does not decay. A row runs
    /// along the last dimension.
    pub fn sparse(self, sparse: bool) -> Self {
        Self { sparse: Some(sparse), ..self }
    }
}

/// The settings that may differ between an optimiser's parameters.
#[derive(Debug)]
pub(super) struct Groups {
    /// Those of each parameter. It is empty until there is a group.
    each: Vec<ParamGroup>,
    /// How many groups there are, by which a replay learns of a new one.
    count: Setting,
    /// That of the parameters which have none of their own.
    pub(super) weight_decay: Setting,
}

impl Groups {
    pub(super) fn new() -> Self {
        Self {
            each: Vec::new(),
            count: Setting::new("an optimiser's list of parameter groups", 0.0),
            weight_decay: Setting::new("an optimiser's `weight_decay`", 0.0),
        }
    }

    #[track_caller]
    pub(super) fn add(
        &mut self,
        params: &[(String, Param)],
        is_member: impl Fn(&str) -> bool,
        group: ParamGroup,
    ) {
        let names: Vec<_> = params.iter().map(|(name, _)| name).collect();
        assert!(
            names.iter().any(|name| is_member(name)),
            "a parameter group has none of {names:?}"
        );
        self.count.set(self.count.peek() + 1.0);
        self.each.resize(params.len(), ParamGroup::default());
        for (own, _) in self.each.iter_mut().zip(names).filter(|(_, name)| is_member(name)) {
            own.lr_scale = group.lr_scale.or(own.lr_scale);
            own.weight_decay = group.weight_decay.or(own.weight_decay);
            own.sparse = group.sparse.or(own.sparse);
        }
    }

    /// Where the parameter `at` is to be updated, given its gradient and the step's own `condition`. `None` is everywhere.
    pub(super) fn updated<'s>(
        &self,
        at: usize,
        grad: Temp<'s>,
        condition: Option<Temp<'s>>,
    ) -> Option<Temp<'s>> {
        if self.count.get() == 0.0 || self.each[at].sparse != Some(true) {
            return condition;
        }
        let is_touched = grad.abs().sum_dim(-1, true).expand(grad.shape()).ne(0);
        Some(condition.map_or(is_touched, |condition| is_touched & condition))
    }

    /// The multiple of the learning rate that the parameter `at` has, and its weight decay.
    pub(super) fn of(&self, at: usize) -> (f64, f64) {
        let own = if self.count.get() > 0.0 { self.each[at] } else { ParamGroup::default() };
        (own.lr_scale.unwrap_or(1.0), own.weight_decay.unwrap_or_else(|| self.weight_decay.get()))
    }
}
