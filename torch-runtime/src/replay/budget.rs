//! A scope's own memory budget.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashSet;

use crate::error::{Error, Result};
use crate::memory::Block;

/// The bytes that a scope's options allow it, and what becomes of a plan that needs more.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    /// It is refused.
    Budget(u64),
    /// Another is looked for.
    Fit(u64),
}

/// A limit on what a scope's runs need, together with what it has made before and still holds.
#[derive(Default)]
pub(crate) struct Budget {
    allowed: Option<Limit>,
    made: Vec<(Weak<Block>, u64)>,
}

impl Budget {
    pub(crate) fn new(allowed: Option<Limit>) -> Self {
        Self { allowed, made: Vec::new() }
    }

    /// What the scope has made before and still holds.
    fn held(&mut self) -> u64 {
        self.made.retain(|(block, _)| block.strong_count() > 0);
        self.made.iter().map(|(_, bytes)| bytes).sum()
    }

    /// What is left for the next run, if that is to be made to fit.
    pub(crate) fn room_to_fit(&mut self) -> Option<u64> {
        let Some(Limit::Fit(allowed)) = self.allowed else { return None };
        Some(allowed.saturating_sub(self.held()))
    }

    /// Checks that `bytes` more fit.
    pub(crate) fn admit(&mut self, bytes: u64) -> Result<()> {
        let Some(limit) = self.allowed else { return Ok(()) };
        let (needed, largest) = (self.held().saturating_add(bytes), Vec::new());
        match limit {
            Limit::Budget(allowed) if needed > allowed => {
                Err(Error::OverBudget { needed, allowed, largest })
            }
            Limit::Fit(allowed) if needed > allowed => {
                Err(Error::DoesNotFit { least: needed, allowed, largest })
            }
            _ => Ok(()),
        }
    }

    /// Counts those of `blocks` that were not there `before`, for as long as they live.
    pub(crate) fn charge<'a>(
        &mut self,
        blocks: impl Iterator<Item = &'a Arc<Block>>,
        before: &[Arc<Block>],
    ) {
        if self.allowed.is_some() {
            let old: FxHashSet<_> = before.iter().map(Arc::as_ptr).collect();
            let new = blocks.filter(|block| !old.contains(&Arc::as_ptr(block)));
            self.made.extend(new.map(|block| (Arc::downgrade(block), block.bytes())));
        }
    }
}
