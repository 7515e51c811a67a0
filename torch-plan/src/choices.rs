//! The kernels that timing has chosen, which take the place of the estimate's.

use std::collections::BTreeMap;
use std::fmt::Display;

/// Variants by name, for pieces of work by name. Names hold no white space.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    pub chosen: BTreeMap<String, String>,
    /// While variants are being timed, the rank of the variant that all other work is to try, for each [`Decision`].
    pub on_trial: Option<[usize; 2]>,
}

/// What a variant decides. They are timed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Decision {
    /// Whether a node gets a kernel of its own, or is spelt out in other nodes.
    Selection,
    /// The kernel of a step.
    Kernel,
}

/// Some work, and the variant that it tries.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Trial {
    pub decision: Decision,
    pub work: String,
    pub variant: String,
}

impl Choices {
    /// Picks a step's kernel from `ranked`, whose first is the best by estimate. A stored choice that is not in
    /// `ranked`, such as one from another release, is ignored.
    pub(crate) fn pick<T: Copy + Display>(
        &self,
        work: impl FnOnce() -> String,
        ranked: &[T],
    ) -> (T, Option<Trial>) {
        self.decide(Decision::Kernel, work, ranked)
    }

    pub(crate) fn decide<T: Copy + Display>(
        &self,
        decision: Decision,
        work: impl FnOnce() -> String,
        ranked: &[T],
    ) -> (T, Option<Trial>) {
        if ranked.len() == 1 || (self.chosen.is_empty() && self.on_trial.is_none()) {
            return (ranked[0], None);
        }
        let work = work();
        let chosen = self.chosen.get(&work);
        match (
            chosen.and_then(|name| ranked.iter().find(|variant| variant.to_string() == *name)),
            self.on_trial,
        ) {
            (Some(&variant), _) => (variant, None),
            (None, None) => (ranked[0], None),
            (None, Some(ranks)) => {
                let variant = ranked[ranks[decision as usize] % ranked.len()];
                (variant, Some(Trial { decision, work, variant: variant.to_string() }))
            }
        }
    }
}

/// The name of a piece of work, without the number of fused ops that the first release ended it with.
/// That number changes whenever an op is composed in another way.
pub fn without_op_count(work: &str) -> &str {
    let split = work.rsplit_once("-ops").filter(|(_, count)| count.parse::<u32>().is_ok());
    split.map_or(work, |(name, _)| name)
}
