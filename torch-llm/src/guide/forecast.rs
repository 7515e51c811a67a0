//! Guesses a step's mask from the three tokens before it, so that the step need not wait for the host to read them.
//!
//! After one reply to a schema, a guess is a table such as this, which the GPU looks the tokens up in:
//!
//! ```text
//! after `{"`                  only `say`
//! after `say`                 only `":`
//! after `action` `":` ` "`    the starts of the actions
//! otherwise                   what may go on with a string
//! ```

use std::sync::Arc;

use super::Mask;
use crate::sampler::{CASES, Context, MASKS};

#[derive(Clone)]
pub(crate) struct Guess {
    pub(crate) otherwise: Mask,
    /// A case with one token fits whatever came before that, and gives way to one with three. The case that was right
    /// last comes last.
    pub(crate) cases: Vec<Case>,
}

#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) after: Context,
    pub(crate) mask: Mask,
    /// What came before its last token when it was learnt.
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

    /// Takes in the true mask after `context`, and whether it `goes_on` as that of the step before did.
    pub(super) fn learn(&mut self, context: Context, mask: &Mask, goes_on: bool) {
        let guessed = self.guess.mask(context);
        // The few tokens that a wide mask lacks, as near a string's longest, are seldom among the likeliest.
        if !(guessed == mask || (mask.is_wide() && guessed.covers(mask))) {
            return self.correct(context, mask, goes_on);
        }
        self.miss_rate *= 1.0 - Self::WEIGHT;
        if let Some(at) = self.guess.case(context) {
            Arc::make_mut(&mut self.guess).cases[at..].rotate_left(1);
        }
    }

    /// Takes in a miss.
    pub(super) fn correct(&mut self, context: Context, mask: &Mask, goes_on: bool) {
        if self.guess.mask(context) == mask {
            return;
        }
        self.miss_rate += (1.0 - self.miss_rate) * Self::WEIGHT;
        let guess = Arc::make_mut(&mut self.guess);
        let case = |after| Case { after, mask: mask.clone(), before: context.0 };
        let fitting = guess.case(context);
        // The start of a string follows the pattern's own tokens, which are the same in each reply.
        let opens_string = mask.is_wide() && !goes_on;
        if fitting.is_some_and(|at| opens_string || guess.cases[at].after == context) {
            guess.cases.retain(|own| own.after != context);
            guess.cases.push(case(context));
            return guess.trim();
        }
        // A wrong case with one token is kept for the three that it was learnt from. So the case with one token ends up
        // as the one that many different tokens come before, such as the end of a string.
        let wrong = fitting.map(|at| guess.cases.remove(at));
        if let Some(wrong) = wrong.filter(|it| it.before.is_some() && it.before != context.0) {
            let after = (wrong.before, context.1);
            guess.cases.retain(|own| own.after != after);
            guess.cases.push(Case { after, ..wrong });
        }
        if mask.is_wide() || (goes_on && mask.count() > 1) {
            guess.otherwise = mask.clone();
            if mask.count() > self.widest.count() {
                self.widest = mask.clone();
            }
        } else {
            guess.cases.push(case((None, context.1)));
        }
        guess.trim();
    }
}
