//! Where in the program an op was recorded.

use std::panic::Location;
use std::sync::Arc;

use super::span::SpanNode;

/// Where a node was recorded. It is no part of a plan's key.
#[derive(Clone)]
pub(crate) struct Site {
    pub(crate) op: &'static str,
    pub(crate) location: &'static Location<'static>,
    /// The same for all the nodes of one call.
    pub(crate) call: u32,
    /// The innermost scope that the user wrote.
    pub(crate) scope: Option<&'static ScopeInfo>,
    pub(crate) label: Option<Arc<str>>,
    /// On a device that has labels, this may be a scope.
    pub(crate) span: Option<Arc<SpanNode>>,
    /// Whether the node is part of the gradient of the op at this site.
    pub(crate) backward: bool,
    /// Whether it was recorded inside [`allow_non_finite`](crate::allow_non_finite).
    pub(crate) allows_non_finite: bool,
}

/// A scope's place in the source. The macros write one `static` for each.
#[derive(Debug)]
pub struct ScopeInfo {
    /// The function's name, or `scope!`.
    pub name: &'static str,
    /// The file that it is in.
    pub file: &'static str,
    /// The line that it starts on.
    pub line: u32,
    /// Each `let` and `escape!` in its body.
    pub variables: &'static [Variable],
}

/// A name, the first and last (line, column) of the source that computes it, and its shape in the names
/// of its function's contracts, which is empty if it is not known.
#[derive(Debug)]
pub struct Variable(pub &'static str, pub (u32, u32), pub (u32, u32), pub &'static str);

impl ScopeInfo {
    /// The function's name, or for a block its line.
    pub(crate) fn title(&self) -> String {
        let Self { name, file, line, .. } = self;
        if name.ends_with('!') { format!("{name} at {file}:{line}") } else { (*name).to_owned() }
    }

    /// The name of the innermost variable whose source holds `location`.
    pub(crate) fn variable_at(&self, location: &Location) -> Option<&'static str> {
        self.innermost(location).map(|&Variable(name, ..)| name)
    }

    /// That variable's shape.
    pub(crate) fn shape_at(&self, location: &Location) -> Option<&'static str> {
        self.innermost(location).map(|&Variable(.., shape)| shape).filter(|shape| !shape.is_empty())
    }

    fn innermost(&self, location: &Location) -> Option<&Variable> {
        let at = (location.line(), location.column());
        let holding = self
            .variables
            .iter()
            .filter(|Variable(_, first, last, _)| (*first..=*last).contains(&at));
        holding.max_by_key(|Variable(_, first, ..)| *first).filter(|_| location.file() == self.file)
    }
}
