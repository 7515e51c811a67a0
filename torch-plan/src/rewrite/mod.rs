//! The rules: each changes a graph into one with the same results that is quicker or smaller.
//!
//! A rule is a file with a function `apply`. To add a rule, write its file and name it below, with the primitives that it
//! looks for. Rules run once each, in that order, and none is needed for a graph to run. Those after the
//! semicolon come after selection, since they need to know each node's kernel.

use crate::graph::{Graph, Rewritten, Shaped};
use crate::ir::{Invocations, Trace};
use crate::prims::{Kind, Kinds};
use crate::{Choices, Target, select};

struct Rule {
    name: &'static str,
    /// A graph with none of these is passed over.
    needs: Kinds,
    apply: fn(&mut Graph),
}

macro_rules! rules {
    ($($early:ident if $($needed:ident)|+,)* ; $($late:tt)*) => {
        const BEFORE_SELECTION: usize = [$(stringify!($early)),*].len();
        rules!($($early if $($needed)|+,)* $($late)*);
    };
    ($($name:ident if $($kind:ident)|+,)*) => {
        $(mod $name;)*
        const RULES: &[Rule] = &[$(
            Rule { name: stringify!($name), needs: Kinds::of(&[$(Kind::$kind),+]), apply: $name::apply },
        )*];
    };
}

rules! {
    conv_padding if Pad,
    unseen_taps if Conv,
    conv_parts if Conv,
    folded_norm if Map,
    fused_mlp if Matmul,
    pooled_layers if Reduce,
    all_pairs if Reduce,
    short_axis if Cat,
    indexed_reads if Pad | Cat,
    widened_reads if Map,
    permuted_results if Map,
    paired_results if Matmul,
    shared_input if Matmul,
    parallel_convs if Conv,
    ;
    input_work if Conv | Matmul,
    channels_last if Conv,
}

/// A set of rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules(u32);

impl Rules {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self((1 << RULES.len()) - 1);

    pub fn names() -> impl Iterator<Item = &'static str> {
        RULES.iter().map(|rule| rule.name)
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
    choices: &Choices,
) -> Option<Rewritten> {
    let (mut graph, mut fired) = (Graph::new(recorded, shaped, target, choices), Vec::new());
    let mut has_selected = false;
    for (at, rule) in RULES.iter().enumerate() {
        if at == BEFORE_SELECTION {
            select::apply(&mut graph);
            has_selected = graph.settle() > 0;
        }
        if target.passes.rules.0 >> at & 1 != 0 && graph.has_any(rule.needs) {
            (rule.apply)(&mut graph);
            fired.extend(Some((rule.name, graph.settle())).filter(|&(_, changes)| changes > 0));
        }
    }
    (has_selected || !fired.is_empty()).then(|| graph.finish(fired, invocations))
}
