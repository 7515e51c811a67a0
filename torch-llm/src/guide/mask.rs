//! A set of tokens, and the sets that a seat has on the GPU.

use std::sync::Arc;

use crate::sampler::{Allowed, MASKS, mask_words};

/// A bit for each token. Clones share them.
#[derive(Clone)]
pub(crate) struct Mask {
    /// Tells most masks apart without a look at their words.
    hash: u64,
    count: usize,
    /// Its token, if it has just one.
    only: Option<u32>,
    words: Arc<[u32]>,
}

impl Mask {
    /// The tokens of `words` that are in the vocabulary and not `banned`.
    pub(super) fn new(words: &[u32], vocabulary: usize, banned: &[u32]) -> Self {
        let mut own = words[..vocabulary.div_ceil(32)].to_vec();
        own[(vocabulary - 1) / 32] &= u32::MAX >> (31 - (vocabulary - 1) % 32);
        own.resize(mask_words(vocabulary), 0);
        banned.iter().for_each(|token| own[*token as usize / 32] &= !(1 << (token % 32)));
        let count = own.iter().map(|word| word.count_ones() as usize).sum();
        let hash = own.iter().fold(0, |hash: u64, &word| hash.rotate_left(5) ^ u64::from(word));
        let first = own.iter().position(|&word| word != 0).filter(|_| count == 1);
        let only = first.map(|at| 32 * at as u32 + own[at].trailing_zeros());
        Self { hash, count, only, words: own.into() }
    }

    pub(crate) fn words(&self) -> &[u32] {
        &self.words
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// Whether it has a good share of the vocabulary, as inside a string.
    pub(super) fn is_wide(&self) -> bool {
        self.count > 2 * self.words.len()
    }

    pub(super) fn has(&self, token: u32) -> bool {
        self.words.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        self.words.iter().zip(&*other.words).fold(0, |extra, (own, other)| extra | (other & !own))
            == 0
    }
}

impl PartialEq for Mask {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
            && (Arc::ptr_eq(&self.words, &other.words) || self.words == other.words)
    }
}

/// The masks in a seat's [`MASKS`] slots on the GPU, with their slots. The one that was used last comes last.
#[derive(Default)]
pub(crate) struct Resident(Vec<(Mask, usize)>);

impl Resident {
    /// What a step names a mask by. One that the GPU lacks is added to `uploads`, with its slot.
    pub(crate) fn name(&mut self, mask: &Mask, uploads: &mut Vec<(Mask, usize)>) -> Allowed {
        if let Some(token) = mask.only {
            return Allowed::Only(token);
        }
        let slot = match self.0.iter().position(|(own, _)| own == mask) {
            Some(at) => self.0.remove(at).1,
            None => {
                let slot = if self.0.len() < MASKS { self.0.len() } else { self.0.remove(0).1 };
                uploads.push((mask.clone(), slot));
                slot
            }
        };
        self.0.push((mask.clone(), slot));
        Allowed::Mask(slot)
    }
}
