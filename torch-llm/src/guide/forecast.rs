//! Guesses a step's mask from the two tokens before it, so that the step need not wait for the host to read them.
//!
//! After one reply to a schema, a guess is a table such as this, which the GPU looks the tokens up in:
//!
//! ```text
//! after `{"`             only `say`
//! after `say`            only `":`
//! after `action` `":`    the starts of the actions
//! otherwise              what may go on with a string
//! ```

use std::sync::Arc;

use super::Mask;
use crate::sampler::{CASES, MASKS};

/// The last token but one, if there is one, and the last.
pub(crate) type Context = (Option<u32>, u32);

#[derive(Clone)]
pub(crate) struct Guess {
    pub(crate) otherwise: Mask,
    /// A case with one token fits whatever came before that, and gives way to one with two. The case that was right
    /// last comes last.
    pub(crate) cases: Vec<Case>,
}

#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) after: Context,
    pub(crate) mask: Mask,
    /// The token that came before its last when it was learnt.
    before: Option<u32>,
}

impl Guess {
    pub(super) fn always(mask: Mask) -> Self {
        Self { otherwise: mask, cases: Vec::new() }
    }

    fn case(&self, context: Context) -> Option<usize> {
        let find = |wanted| self.cases.iter().position(|case| case.after == wanted);
        find(context).or_else(|| find((None, context.1)))
    }

    /// The mask that the GPU takes.
    pub(super) fn mask(&self, context: Context) -> &Mask {
        self.case(context).map_or(&self.otherwise, |at| &self.cases[at].mask)
    }

    /// Drops the cases that were right longest ago, until a step has room for the rest and a seat for their masks.
    fn trim(&mut self) {
        let mut masks = Vec::new();
        let fitting = self.cases.iter().rev().take(CASES).take_while(|Case { mask, .. }| {
            if mask.count() > 1 && !masks.contains(&mask) {
                masks.push(mask);
            }
            masks.len() < MASKS
        });
        let dropped = self.cases.len() - fitting.count();
        self.cases.drain(..dropped);
    }
}

#[derive(Clone)]
pub(super) struct Forecast {
    /// Steps on their way keep the one that they were sent with.
    pub(super) guess: Arc<Guess>,
    /// A running mean of how often it is wrong.
    pub(super) miss_rate: f32,
    /// The widest that `otherwise` has been, which the next reply starts with.
    widest: Mask,
}

impl Forecast {
    /// The weight of the latest guess in the rate of misses.
    const WEIGHT: f32 = 1.0 / 16.0;

    pub(super) fn new(first: &Mask) -> Self {
        let guess = Arc::new(Guess::always(first.clone()));
        Self { guess, miss_rate: 0.25, widest: first.clone() }
    }

    pub(super) fn for_next_reply(mut self) -> Self {
        Arc::make_mut(&mut self.guess).otherwise = self.widest.clone();
        self
    }

    /// Takes in the true mask after `context`, and whether it `repeats` that of the step before.
    pub(super) fn learn(&mut self, context: Context, mask: &Mask, repeats: bool) {
        let guessed = self.guess.mask(context);
        // The few tokens that a wide mask lacks, as near a string's longest, are seldom among the likeliest.
        if !(guessed == mask || (mask.is_wide() && guessed.covers(mask))) {
            return self.correct(context, mask, repeats);
        }
        self.miss_rate *= 1.0 - Self::WEIGHT;
        if let Some(at) = self.guess.case(context) {
            Arc::make_mut(&mut self.guess).cases[at..].rotate_left(1);
        }
    }

    /// Takes in a miss.
    pub(super) fn correct(&mut self, context: Context, mask: &Mask, repeats: bool) {
        if self.guess.mask(context) == mask {
            return;
        }
        self.miss_rate += (1.0 - self.miss_rate) * Self::WEIGHT;
        let guess = Arc::make_mut(&mut self.guess);
        let is_usual = mask.is_wide() || (repeats && mask.count() > 1);
        let case = |after| Case { after, mask: mask.clone(), before: context.0 };
        match guess.case(context).map(|at| (at, &guess.cases[at])) {
            // A token of the pattern's own has turned up inside a string, where any token can come before it.
            Some((at, wrong))
                if is_usual && wrong.after != context && wrong.before != context.0 =>
            {
                guess.cases[at].after.0 = wrong.before;
            }
            Some(_) => {
                guess.cases.retain(|own| own.after != context);
                guess.cases.push(case(context));
            }
            None if is_usual => {
                guess.otherwise = mask.clone();
                if mask.count() > self.widest.count() {
                    self.widest = mask.clone();
                }
            }
            None => guess.cases.push(case((None, context.1))),
        }
        guess.trim();
    }
}
