//! What a tensor goes back to if the work that writes it is dropped.
//!
//! A write in place needs nothing: its block still has the old contents. One into new memory keeps the
//! old block until its encoder or its job has been submitted.

use std::sync::{Arc, Mutex, Weak};

use super::{Block, Memory};
use crate::util::lock;

/// Something that holds memory only until the fate of some work is known.
pub(crate) trait Provisional: Send + Sync {
    /// Lets go of what is no longer needed. Tells whether it still waits for anything.
    fn review(&self) -> bool;
}

/// The blocks that a tensor has had, the latest last. There is at least one.
pub(crate) struct Versions(Mutex<Vec<Arc<Block>>>);

impl Versions {
    /// If no earlier block could ever be needed, this gives the one that stands.
    pub(crate) fn new(mut blocks: Vec<Arc<Block>>) -> Result<Arc<Self>, Arc<Block>> {
        blocks.dedup_by(|a, b| Arc::ptr_eq(a, b));
        // A block that would be lost along with the next is no use, so a loop of writes keeps two.
        if let [.., old, new] = &blocks[..] {
            let (old, new) = (old.makers(), new.makers());
            if new.iter().all(|maker| old.contains(maker)) {
                blocks.remove(blocks.len() - 2);
            }
        }
        prune(&mut blocks);
        match &blocks[..] {
            [only] => Err(only.clone()),
            _ => {
                let memory = blocks[0].memory().clone();
                let versions = Arc::new(Self(Mutex::new(blocks)));
                memory.review_later(Arc::downgrade(&versions) as _);
                Ok(versions)
            }
        }
    }

    /// Gives `f` the latest block that has not been lost, and those before it.
    pub(crate) fn with<R>(&self, f: impl FnOnce(&Arc<Block>, &[Arc<Block>]) -> R) -> R {
        let mut blocks = lock(&self.0);
        prune(&mut blocks);
        let (latest, earlier) = blocks.split_last().expect("one block is always kept");
        f(latest, earlier)
    }
}

/// Drops the blocks that are lost, and those before one that is sure to stand.
fn prune(blocks: &mut Vec<Arc<Block>>) {
    while blocks.len() > 1 && blocks[blocks.len() - 1].is_lost() {
        blocks.pop();
    }
    let stands = |block: &Arc<Block>| {
        let makers = block.makers();
        !block.is_lost() && makers.iter().all(|maker| maker.fate().is_some())
    };
    blocks.drain(..blocks.iter().rposition(stands).unwrap_or(0));
}

impl Provisional for Versions {
    fn review(&self) -> bool {
        self.with(|_, earlier| !earlier.is_empty())
    }
}

impl Memory {
    pub(crate) fn review_later(&self, provisional: Weak<dyn Provisional>) {
        lock(&self.provisional).push(provisional);
    }

    /// Frees what was kept for work whose fate is now known.
    pub(crate) fn review(&self) {
        let mut all = std::mem::take(&mut *lock(&self.provisional));
        all.retain(|it| it.upgrade().is_some_and(|it| it.review()));
        lock(&self.provisional).append(&mut all);
        self.unpark();
    }
}
