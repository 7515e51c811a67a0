//! `F32` weights beside parameters that are halves, in which steps too small to move a half add up.

use std::sync::OnceLock;

use super::assign_if;
use crate::nn::module::child;
use crate::{DType, Param, Scope, Temp, Tensor, no_grad};

/// The name of a parameter's `F32` weight in an optimiser's state, after the parameter's own.
pub(crate) const MASTER_WEIGHT: &str = "master_weight";

/// One for each of an optimiser's parameters, made when that is first seen to be `F16`.
#[derive(Debug)]
pub(super) struct Masters(Vec<OnceLock<Param>>);

/// A parameter during a step.
pub(super) struct Weight<'a, 's> {
    param: &'a Param,
    master: Option<&'a Param>,
    /// As `F32`.
    pub(super) value: Temp<'s>,
}

impl Masters {
    pub(super) fn new(params: &[(String, Param)]) -> Self {
        let masters = Self(vec![OnceLock::new(); params.len()]);
        // Those that are known to be needed take their memory now, and not in the first step.
        masters.visit("", params, &mut |_, _| {});
        masters
    }

    fn of(&self, at: usize, param: &Param) -> Option<&Param> {
        // An upload, unlike an op, holds even if the scope, job or capture around it never runs.
        let zeros = || Tensor::from_slice(&vec![0f32; param.shape().numel()], param.shape());
        let new = || Param::buffer(no_grad(|| param.tensor()).device().with(zeros)).keep_dtype();
        (param.dtype() == DType::F16).then(|| self.0[at].get_or_init(new))
    }

    /// The parameter at position `at`. An element of its master counts only while it rounds to the parameter's, so
    /// whatever else writes the parameter wins, and a new master needs no contents.
    #[track_caller]
    pub(super) fn weight<'a, 's>(
        &'a self,
        scope: Scope<'s>,
        at: usize,
        param: &'a Param,
    ) -> Weight<'a, 's> {
        let (own, master) = (scope.lift(param), self.of(at, param));
        let value = match master {
            Some(master) => {
                let exact = scope.lift(master);
                exact.to_dtype(DType::F16).eq(own).where_cond(exact, own.to_dtype(DType::F32))
            }
            None => own,
        };
        Weight { param, master, value }
    }

    pub(super) fn visit(
        &self,
        path: &str,
        params: &[(String, Param)],
        visitor: &mut dyn FnMut(&str, &Param),
    ) {
        for (at, (name, param)) in params.iter().enumerate() {
            if let Some(master) = self.of(at, param) {
                visitor(&child(&child(path, name), MASTER_WEIGHT), master);
            }
        }
    }
}

impl<'s> Weight<'_, 's> {
    /// Writes `new`, unless there is a condition that does not hold.
    #[track_caller]
    pub(super) fn assign_if(&self, condition: Option<Temp<'s>>, new: Temp<'s>) {
        if let Some(master) = self.master {
            assign_if(condition, master, new);
        }
        assign_if(condition, self.param, new);
    }
}
