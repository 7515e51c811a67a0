//! The rules: each changes a graph into one with the same results that is quicker or smaller.
//!
//! A rule is a file with a function `apply`. To add a rule, write its file and name it below. Rules run once each, in
//! that order, and none is needed for a graph to run.

use crate::graph::{Graph, Rewritten, Shaped};
use crate::ir::{Invocations, Trace};
use crate::{Target, select};

macro_rules! rules {
    ($($name:ident,)*) => {
        $(mod $name;)*
        const RULES: &[(&str, fn(&mut Graph))] = &[$((stringify!($name), $name::apply),)*];
    };
}

rules! {
    conv_padding,
    conv_parts,
    folded_norm,
    fused_mlp,
    all_pairs,
    short_axis,
    widened_reads,
    paired_results,
    shared_input,
}

/// A set of rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules(u32);

impl Rules {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self((1 << RULES.len()) - 1);

    pub fn names() -> impl Iterator<Item = &'static str> {
        RULES.iter().map(|&(name, _)| name)
    }

    /// The set without the rule of this name, or `None` if there is no such rule.
    pub fn without(self, name: &str) -> Option<Self> {
        Self::names().position(|known| known == name).map(|at| Self(self.0 & !(1 << at)))
    }
}

/// Applies the target's rules to a recorded trace, and then selects what the device has kernels for. `None` if the
/// trace is best run as it is.
pub fn rewrite(
    recorded: &Trace,
    shaped: &impl Shaped,
    invocations: &Invocations,
    target: &Target,
) -> Option<Rewritten> {
    let (mut graph, mut fired) = (Graph::new(recorded, shaped, target), Vec::new());
    let enabled = RULES.iter().enumerate().filter(|(at, _)| target.passes.rules.0 >> at & 1 != 0);
    for (_, &(name, apply)) in enabled {
        apply(&mut graph);
        fired.extend(Some((name, graph.settle())).filter(|&(_, changes)| changes > 0));
    }
    select::apply(&mut graph);
    (graph.settle() > 0 || !fired.is_empty()).then(|| graph.finish(fired, invocations))
}
