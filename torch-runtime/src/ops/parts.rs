//! Gives one type to the parts of a `cat`, a `stack` or an `einsum` that a scope's body lists with several.
//!
//! The macros write `[x, &y]` as `Parts::default().and(x.__part()).and(y.__part()).in_scope(scope)`. That has `Temp`s if any
//! part is a `Temp` or a `Param`, and otherwise the same `&Tensor`s as the array.

use std::marker::PhantomData;

use smallvec::SmallVec;

use crate::scope::Call;
use crate::tensor::operand::Arg;
use crate::tensor::{Param, Scope, Temp, Tensor};

/// Parts that are all `Tensor`s.
pub struct Owned;
/// Parts of which at least one is not.
pub struct Scoped;

/// The kind of some parts once one of the kind `Next` is added.
pub trait And<Next> {
    type Both;
}

impl<Next> And<Next> for Owned {
    type Both = Next;
}

impl<Next> And<Next> for Scoped {
    type Both = Self;
}

pub struct Part<'a, Kind>(Arg<'a>, PhantomData<Kind>);

/// The parts so far.
pub struct Parts<'a, Kind>(SmallVec<[Arg<'a>; 8]>, PhantomData<Kind>);

impl Default for Parts<'_, Owned> {
    fn default() -> Self {
        Self(SmallVec::new(), PhantomData)
    }
}

impl<'a, Kind> Parts<'a, Kind> {
    /// Adds a part.
    pub fn and<Next>(mut self, part: Part<'a, Next>) -> Parts<'a, Kind::Both>
    where
        Kind: And<Next>,
    {
        self.0.push(part.0);
        Parts(self.0, PhantomData)
    }
}

impl<'a> Parts<'a, Owned> {
    /// The tensors themselves.
    pub fn in_scope(self, _: Scope) -> SmallVec<[&'a Tensor; 8]> {
        let tensor = |part| if let Arg::Tensor(tensor) = part { Some(tensor) } else { None };
        self.0.into_iter().filter_map(tensor).collect()
    }
}

impl Parts<'_, Scoped> {
    /// Each part, lifted.
    #[track_caller]
    pub fn in_scope(self, scope: Scope<'_>) -> SmallVec<[Temp<'_>; 8]> {
        let _call = Call::enter("lift");
        let scope = scope.innermost(&self.0);
        self.0.into_iter().map(|part| scope.bring(part)).collect()
    }
}

impl<'s> Temp<'s> {
    #[doc(hidden)]
    pub fn __part(self) -> Part<'s, Scoped> {
        Part(Arg::Temp(self), PhantomData)
    }
}

impl Tensor {
    #[doc(hidden)]
    pub fn __part(&self) -> Part<'_, Owned> {
        Part(Arg::Tensor(self), PhantomData)
    }
}

impl Param {
    #[doc(hidden)]
    pub fn __part(&self) -> Part<'_, Scoped> {
        Part(Arg::Param(self), PhantomData)
    }
}
