//! Keeps what runs have derived from weights and constants alone, for as long as those weights stay as they are.
//!
//! A result is kept the second time that it is asked for, so a weight that changes on every call has none. Work that
//! the device has never done before is kept at once, so that a model's memory is steady after its first call.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Block;

/// The most that is kept of what is made of constants alone, since no weight's end frees that.
const TABLE_BYTES: u64 = 16 << 20;
const MOST_ENTRIES: usize = 8192;
/// How many keys are remembered as having been asked for: this many, up to twice as many.
const SIGHTINGS: usize = 4096;

/// The memory of one derivation's results.
pub(crate) type Results = Arc<[Block]>;

/// What some results were made of: a recipe of two words, the version of each source, and the run-time values.
#[derive(Default)]
pub(crate) struct Key {
    words: Vec<u64>,
    sources: usize,
}

impl Key {
    pub(crate) const EMPTY: Self = Self { words: Vec::new(), sources: 0 };

    pub(crate) fn set(
        &mut self,
        recipe: [u64; 2],
        versions: impl Iterator<Item = u64>,
        values: impl Iterator<Item = u32>,
    ) {
        self.words.clear();
        self.words.extend(recipe.into_iter().chain(versions));
        self.sources = self.words.len() - recipe.len();
        self.words.extend(values.map(u64::from));
    }

    /// What stands for it among the sightings, and what stands for its recipe.
    fn marks(&self) -> [u64; 2] {
        [FxBuildHasher.hash_one(&self.words), self.words[0]]
    }
}

struct Entry {
    results: Results,
    versions: SmallVec<[u64; 4]>,
    last_use: u64,
}

#[derive(Default)]
pub(crate) struct Derived {
    entries: FxHashMap<Box<[u64]>, Entry>,
    /// The latest, and those before them.
    sightings: [FxHashSet<u64>; 2],
    /// Those of the run that is being looked at. They count from the next one on.
    new_sightings: Vec<u64>,
    clock: u64,
}

impl Derived {
    pub(crate) fn get(&mut self, key: &Key) -> Option<&Results> {
        self.clock += 1;
        let entry = self.entries.get_mut(&key.words[..])?;
        entry.last_use = self.clock;
        Some(&entry.results)
    }

    /// Notes a key that has no results, and says whether those are worth keeping.
    pub(crate) fn is_wanted(&mut self, key: &Key) -> bool {
        let [is_known, has_known_recipe] =
            key.marks().map(|mark| self.sightings.iter().any(|it| it.contains(&mark)));
        self.new_sightings.extend(key.marks());
        is_known || (!has_known_recipe && key.sources > 0)
    }

    pub(crate) fn end_run(&mut self) {
        if self.sightings[0].len() >= SIGHTINGS {
            self.sightings.swap(0, 1);
            self.sightings[0].clear();
        }
        self.sightings[0].extend(self.new_sightings.drain(..));
    }

    /// Gives what had to make room. Like all that this lets go of, it is to be dropped once the lock is released.
    #[must_use]
    pub(crate) fn insert(&mut self, key: &Key, results: Results) -> Vec<Results> {
        let entry =
            Entry { results, versions: key.words[2..][..key.sources].into(), last_use: self.clock };
        let mut gone =
            Vec::from_iter(self.entries.insert(key.words[..].into(), entry).map(|old| old.results));
        let is_table = |entry: &Entry| entry.versions.is_empty();
        let table_bytes = |this: &Self| {
            let tables = this.entries.values().filter(|it| is_table(it));
            tables.flat_map(|it| it.results.iter()).map(Block::bytes).sum::<u64>()
        };
        while self.entries.len() > MOST_ENTRIES
            || (key.sources == 0 && table_bytes(self) > TABLE_BYTES)
        {
            let candidates = self.entries.iter().filter(|(_, it)| key.sources > 0 || is_table(it));
            let Some(oldest) =
                candidates.min_by_key(|(_, it)| it.last_use).map(|(key, _)| key.clone())
            else {
                break;
            };
            gone.extend(self.entries.remove(&oldest).map(|it| it.results));
        }
        gone
    }

    /// Lets go of what was made of this version of a block.
    #[must_use]
    pub(super) fn forget(&mut self, version: u64) -> Vec<Results> {
        self.entries
            .extract_if(|_, it| it.versions.contains(&version))
            .map(|(_, it)| it.results)
            .collect()
    }

    #[must_use]
    pub(super) fn clear(&mut self) -> Vec<Results> {
        self.entries.drain().map(|(_, it)| it.results).collect()
    }
}
