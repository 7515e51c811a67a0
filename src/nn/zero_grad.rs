//! `zero_grad` for networks.
//!
//! An optimiser is a [`Module`] too, whose `Param`s are its own state. If every module had this method, a call on an
//! optimiser would find it first, and clear the wrong gradients.

use super::{Forward, Module};
use crate::Param;

/// Clears gradients without an optimiser. Any network with [`Forward`] has it, and so does a list of parameters, such
/// as any module's [`parameters`](Module::parameters).
pub trait ZeroGrad {
    /// Leaves each parameter with no gradient.
    fn zero_grad(&self);
}

impl ZeroGrad for [Param] {
    fn zero_grad(&self) {
        self.iter().for_each(|param| param.set_grad(None));
    }
}

impl<M: sealed::Network + ?Sized> ZeroGrad for M {
    fn zero_grad(&self) {
        self.parameters().zero_grad();
    }
}

mod sealed {
    use super::{Forward, Module};

    // The compiler shows this line, with its comment, to whoever calls `zero_grad` on another module.
    pub trait Network: Module {} // With no `Forward`, write: net.parameters().zero_grad()

    #[diagnostic::do_not_recommend]
    impl<M: Forward + ?Sized> Network for M {}
}
