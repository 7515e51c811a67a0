//! Layers with no parameters.

use std::fmt;

use super::{Forward, Mode, Module};
use crate::{Param, Temp};

/// [`Temp::dropout`] while the module is being trained.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct Dropout {
    /// The probability that each element is dropped.
    pub p: f64,
    mode: Mode,
}

impl Dropout {
    /// Drops each element with probability `p`.
    pub fn new(p: f64) -> Self {
        Self { p, mode: Mode::default() }
    }
}

impl Forward for Dropout {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        x.dropout(self.p, self.p != 0.0 && self.mode.is_training())
    }
}

/// Any function as a layer: `Func::new(|x| x.relu())`.
#[derive(Clone)]
pub struct Func<F>(F);

impl<F: for<'s> Fn(Temp<'s>) -> Temp<'s>> Func<F> {
    /// The layer that calls `function`.
    pub fn new(function: F) -> Self {
        Self(function)
    }
}

impl<F> Module for Func<F> {
    fn visit(&self, _: &str, _: &mut dyn FnMut(&str, &Param)) {}
}

impl<F: for<'s> Fn(Temp<'s>) -> Temp<'s>> Forward for Func<F> {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        self.0(x)
    }
}

impl<F> fmt::Debug for Func<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Func")
    }
}
