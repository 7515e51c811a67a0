//! The rules: each changes a graph into one with the same results that is quicker or smaller.
//!
//! A rule is a file with a function `apply`. To add a rule, write its file and name it below, with the primitives that it
//! looks for. Rules run once each, in that order, and none is needed for a graph to run. A graph is cut to
//! [`fit`](crate::fit()) at the first semicolon, since the rules after it tie nodes to the memory of whole results. Selection
//! comes at the second, since the last rules need to know each node's kernel.

use crate::graph::{Graph, Rewritten, Shaped};
use crate::ir::{Invocations, Trace};
use crate::prims::{Kind, Kinds};
use crate::{Choices, Target, fit, select};

struct Rule {
    name: &'static str,
    /// A graph with none of these is passed over.
    needs: Kinds,
    apply: fn(&mut Graph),
}

macro_rules! rules {
    ($($early:ident if $($needed:ident)|+,)* ; $($middle:ident if $($wanted:ident)|+,)* ; $($late:tt)*) => {
        const BEFORE_FIT: usize = [$(stringify!($early)),*].len();
        const BEFORE_SELECTION: usize = BEFORE_FIT + [$(stringify!($middle)),*].len();
        rules!($($early if $($needed)|+,)* $($middle if $($wanted)|+,)* $($late)*);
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
    all_pairs if Reduce,
    short_axis if Cat,
    ;
    fused_training if Matmul,
    live_rows if WhereRows,
    texel_channels if Draw,
    pooled_layers if Reduce,
    indexed_reads if Pad | Cat,
    widened_reads if Map,
    permuted_results if Map,
    normed_heads if Standardise,
    paired_results if Matmul,
    shared_input if Matmul,
    parallel_convs if Conv,
    long_sums if Matmul,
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

    fn has(self, name: &str) -> bool {
        self.without(name).is_some_and(|rest| rest != self)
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
    let mut rewriting = Rewriting::start(recorded, shaped, target, choices);
    rewriting.go_on(target.passes.rules);
    let Rewriting { graph, fired, has_changed } = rewriting;
    has_changed.then(|| graph.finish(fired, invocations))
}

/// A graph on its way through the rules.
pub(crate) struct Rewriting<'a> {
    pub(crate) graph: Graph<'a>,
    /// The rules so far that changed something, each with how many nodes.
    fired: Vec<(&'static str, u32)>,
    has_changed: bool,
}

impl<'a> Rewriting<'a> {
    /// Goes as far as the point at which a graph can be cut.
    pub(crate) fn start(
        recorded: &'a Trace,
        shaped: &impl Shaped,
        target: &'a Target,
        choices: &'a Choices,
    ) -> Self {
        let graph = Graph::new(recorded, shaped, target, choices);
        let mut own = Self { graph, fired: Vec::new(), has_changed: false };
        if !recorded.geometry.stretches.is_empty() {
            fit::marked_stretches(&mut own.graph, &recorded.geometry.stretches, shaped);
            own.note("recompute");
        }
        own.apply(0..BEFORE_FIT, target.passes.rules);
        own
    }

    /// Takes `graph` the rest of the way, in place of its own.
    pub(crate) fn finish_as(
        &self,
        graph: Graph<'a>,
        is_cut: bool,
        invocations: &Invocations,
    ) -> Rewritten {
        // Strips are independent branches, and running them side by side would undo the cut.
        let rules = graph.target.passes.rules;
        let rules = rules.without("parallel_convs").filter(|_| is_cut).unwrap_or(rules);
        let mut own = Self { graph, fired: self.fired.clone(), has_changed: true };
        own.go_on(rules);
        own.graph.finish(own.fired, invocations)
    }

    fn go_on(&mut self, rules: Rules) {
        self.apply(BEFORE_FIT..BEFORE_SELECTION, rules);
        select::apply(&mut self.graph);
        self.has_changed |= self.graph.settle() > 0;
        self.apply(BEFORE_SELECTION..RULES.len(), rules);
    }

    fn apply(&mut self, range: std::ops::Range<usize>, rules: Rules) {
        for at in range.filter(|&at| rules.0 >> at & 1 != 0) {
            if self.graph.has_any(RULES[at].needs) {
                (RULES[at].apply)(&mut self.graph);
                self.note(RULES[at].name);
            }
        }
    }

    fn note(&mut self, name: &'static str) {
        if let changes @ 1.. = self.graph.settle() {
            self.fired.push((name, changes));
            self.has_changed = true;
        }
    }
}
