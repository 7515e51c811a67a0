//! A scope's own memory budget.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashSet;

use crate::error::{Error, Result};
use crate::memory::Block;

/// A limit on what a scope's runs need, together with what it has made before and still holds.
#[derive(Default)]
pub(crate) struct Budget {
    allowed: Option<u64>,
    made: Vec<(Weak<Block>, u64)>,
}

impl Budget {
    pub(crate) fn new(allowed: Option<u64>) -> Self {
        Self { allowed, made: Vec::new() }
    }

    /// Checks that `bytes` more fit.
    pub(crate) fn admit(&mut self, bytes: u64) -> Result<()> {
        let Some(allowed) = self.allowed else { return Ok(()) };
        self.made.retain(|(block, _)| block.strong_count() > 0);
        match self.made.iter().map(|(_, bytes)| bytes).sum::<u64>().saturating_add(bytes) {
            needed if needed > allowed => {
                Err(Error::OverBudget { needed, allowed, largest: Vec::new() })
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
