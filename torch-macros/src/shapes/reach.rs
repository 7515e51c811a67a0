//! Whether every call of the function gets to a point of its body. A conflict is an error only there: elsewhere,
//! the program may skip the code for just the shapes that would conflict.

use syn::{Label, Lifetime};

#[derive(Default)]
pub(super) struct Reach {
    /// Whether the point is in a branch, a closure or a loop that may have no round.
    pub(super) is_conditional: bool,
    /// The exits before the point that lead past it.
    exits: Vec<Exit>,
}

#[derive(PartialEq)]
pub(super) enum Exit {
    /// `return`, `?`, or a macro that may hold one.
    Function,
    /// `break` or `continue`, with its label.
    Jump(Option<Lifetime>),
}

impl Reach {
    pub(super) fn is_certain(&self) -> bool {
        !self.is_conditional && self.exits.is_empty()
    }

    pub(super) fn exit(&mut self, exit: Exit) {
        self.exits.push(exit);
    }

    /// A mark to take at the start of a closure, a loop or a labelled block.
    pub(super) fn mark(&self) -> usize {
        self.exits.len()
    }

    /// No exit leaves a closure.
    pub(super) fn end_closure(&mut self, mark: usize) {
        self.exits.truncate(mark);
    }

    /// Drops the jumps that lead to the end of a loop or of a labelled block.
    pub(super) fn end_target(&mut self, mark: usize, label: Option<&Label>, is_loop: bool) {
        let leads_further = |exit: &Exit| match exit {
            Exit::Function => true,
            Exit::Jump(None) => !is_loop,
            Exit::Jump(Some(target)) => label.is_none_or(|it| it.name != *target),
        };
        let inner = self.exits.split_off(mark);
        self.exits.extend(inner.into_iter().filter(leads_further));
    }
}
