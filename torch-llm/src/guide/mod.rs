//! Holds a reply to what it may say, by a mask for each token that the sampler applies before anything else.
//!
//! A mask depends on the token before it, which the host reads a frame or two late. So steps run ahead on a guess at
//! their masks. When a step's token arrives, the true mask says whether it would have drawn the same. If not, the
//! step is made again, and so a reply never depends on a guess.

mod forecast;
mod grammar;
mod mask;

use std::sync::{Arc, PoisonError};

use llguidance::Matcher;

use self::forecast::Forecast;
pub(crate) use self::forecast::Guess;
use self::grammar::Grammar;
pub(crate) use self::grammar::{Grammars, Pattern};
pub(crate) use self::mask::{Mask, Resident};
use crate::sampler::Context;
use crate::{Error, Model, Result};

pub(crate) struct Rule {
    kind: Kind,
    banned: Vec<u32>,
    vocabulary: usize,
}

enum Kind {
    /// Any token that is not banned.
    Free,
    /// What is left of each choice that the reply may still become, with its position among all.
    Choices {
        left: Vec<(usize, Vec<u32>)>,
        end: Option<u32>,
    },
    Grammar {
        matcher: Box<Matcher>,
        grammar: Arc<Grammar>,
        all: Arc<Grammars>,
    },
}

impl Rule {
    pub(crate) fn free(model: &Model, banned: &[u32]) -> Self {
        Self { kind: Kind::Free, banned: banned.to_vec(), vocabulary: model.vocabulary() }
    }

    pub(crate) fn choices(model: &Model, banned: &[u32], choices: &[String]) -> Result<Self> {
        let encode = |choice: &String| {
            let ids = model.text()?.tokenizer.encode(choice, false)?;
            model.check_ids(&ids).map(|()| ids)
        };
        let all: Vec<_> = choices.iter().map(encode).collect::<Result<_>>()?;
        let is_allowed = |(_, ids): &(usize, Vec<u32>)| !ids.iter().any(|id| banned.contains(id));
        let left = all.into_iter().enumerate().filter(is_allowed).collect();
        let kind = Kind::Choices { left, end: model.0.end_tokens.first().copied() };
        Ok(Self { kind, ..Self::free(model, banned) })
    }

    /// A grammar, after the tokens of a reply's given `start`.
    pub(crate) fn grammar(
        model: &Model,
        banned: &[u32],
        pattern: &Pattern,
        start: &[u32],
    ) -> Result<Self> {
        let all = model.grammars()?.clone();
        let grammar = all.get(pattern, model.text()?)?;
        let mut matcher = Box::new(grammar.start());
        if matcher.try_consume_tokens(start).ok() != Some(start.len()) {
            return Err(Error::request("the reply's start does not fit what the reply is held to"));
        }
        Ok(Self { kind: Kind::Grammar { matcher, grammar, all }, ..Self::free(model, banned) })
    }

    fn push(&mut self, token: u32) {
        match &mut self.kind {
            Kind::Free => {}
            Kind::Choices { left, .. } => {
                left.retain_mut(|(_, ids)| ids.first() == Some(&token) && ids.remove(0) == token)
            }
            // A failure stays in the matcher, for the next mask to give.
            Kind::Grammar { matcher, .. } => drop(matcher.consume_token(token)),
        }
    }

    /// The tokens that may come next, or `None` if the reply is complete.
    fn mask(&mut self) -> Result<Option<Mask>> {
        let mask = |words: &[u32]| Mask::new(words, self.vocabulary, &self.banned);
        let words = self.vocabulary.div_ceil(32);
        let (mask, is_whole) = match &mut self.kind {
            Kind::Free => (mask(&vec![u32::MAX; words]), false),
            Kind::Choices { left, end } => {
                let mut words = vec![0; words];
                if left.iter().any(|(_, ids)| !ids.is_empty()) {
                    let next = left.iter().filter_map(|(_, ids)| ids.first().or(end.as_ref()));
                    next.for_each(|token| words[*token as usize / 32] |= 1 << (token % 32));
                }
                (mask(&words), left.iter().any(|(_, ids)| ids.is_empty()))
            }
            Kind::Grammar { matcher, .. } if matcher.is_stopped() && !matcher.is_error() => {
                return Ok(None);
            }
            Kind::Grammar { matcher, grammar, all } => {
                let allowed = matcher.compute_mask().map_err(|error| {
                    all.discard(grammar);
                    let reason = error.to_string();
                    let reason = reason.lines().next().unwrap_or_default();
                    Error::request(format!("a reply cannot be held to its grammar: {reason}"))
                })?;
                (mask(allowed.as_slice()), matcher.is_accepting().unwrap_or(false))
            }
        };
        match mask.count() {
            0 if is_whole => Ok(None),
            0 => Err(Error::request("every token that the reply could go on with is banned")),
            _ => Ok(Some(mask)),
        }
    }
}

/// One reply's way through its rule.
pub(crate) struct Guide {
    rule: Rule,
    /// For the token after the last that the host has.
    mask: Mask,
    /// Whether that is the mask of the token before too, or both are inside a string.
    goes_on: bool,
    forecast: Forecast,
}

impl Guide {
    /// `None` if the reply is complete before any token is drawn.
    pub(crate) fn new(mut rule: Rule) -> Result<Option<Self>> {
        let Some(mask) = rule.mask()? else { return Ok(None) };
        let learnt = match &rule.kind {
            Kind::Grammar { grammar, .. } => {
                grammar.forecast.lock().unwrap_or_else(PoisonError::into_inner).clone()
            }
            _ => None,
        };
        let forecast = learnt.map_or_else(|| Forecast::new(&mask), Forecast::for_next_reply);
        Ok(Some(Self { rule, mask, goes_on: false, forecast }))
    }

    /// The masks for a step that is `ahead` of the last token that the host has by so many.
    pub(crate) fn guess(&self, ahead: usize) -> Arc<Guess> {
        match ahead {
            0 => Arc::new(Guess::always(self.mask.clone())),
            _ => self.forecast.guess.clone(),
        }
    }

    /// How many of the next so many guesses can be expected to be wrong.
    pub(crate) fn misses_in(&self, steps: usize) -> f32 {
        if matches!(self.rule.kind, Kind::Free) {
            0.0
        } else {
            steps as f32 * self.forecast.miss_rate
        }
    }

    /// Whether a step that was sent with this guess has drawn what the true mask would have. `likeliest` has all the
    /// tokens that had a part in the draw, if the sampler lists them.
    pub(crate) fn confirms(
        &mut self,
        guess: &Guess,
        context: Context,
        likeliest: Option<&[u32]>,
    ) -> bool {
        let (used, mask) = (guess.mask(context), &self.mask);
        let are_allowed = |tokens: &[u32]| tokens.iter().all(|&token| mask.has(token));
        let is_same = used == mask || (likeliest.is_some_and(are_allowed) && used.covers(mask));
        if !is_same {
            self.forecast.correct(context, mask, self.goes_on);
        }
        is_same
    }

    /// Takes in the last token of `context`, and says whether that completes the reply.
    pub(crate) fn push(&mut self, context: Context) -> Result<bool> {
        if matches!(self.rule.kind, Kind::Free) {
            return Ok(false);
        }
        self.rule.push(context.1);
        let Some(mask) = self.rule.mask()? else { return Ok(true) };
        self.goes_on = mask == self.mask || (mask.is_wide() && self.mask.is_wide());
        self.forecast.learn(context, &mask, self.goes_on);
        self.mask = mask;
        Ok(false)
    }

    /// The choice that the reply is so far.
    pub(crate) fn choice(&self) -> Option<usize> {
        let Kind::Choices { left, .. } = &self.rule.kind else { return None };
        left.iter().find(|(_, ids)| ids.is_empty()).map(|(at, _)| *at)
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        if let Kind::Grammar { grammar, .. } = &self.rule.kind {
            let mut learnt = grammar.forecast.lock().unwrap_or_else(PoisonError::into_inner);
            *learnt = Some(self.forecast.clone());
        }
    }
}

impl Model {
    pub(crate) fn grammars(&self) -> Result<&Arc<Grammars>> {
        let text = self.text()?;
        Ok(text.grammars.get_or_init(|| Grammars::new(text, self.vocabulary(), &self.0.end_tokens)))
    }

    /// The tokens whose text passes a test, for [`Reply::ban`](crate::Reply::ban) or
    /// [`Reply::bias`](crate::Reply::bias). A part of a character is U+FFFD. It looks at every token, so call it while loading.
    pub fn tokens_where(&self, mut test: impl FnMut(&str) -> bool) -> Result<Vec<u32>> {
        let tokenizer = &self.text()?.tokenizer;
        let passes =
            |&id: &u32| tokenizer.piece(id).is_some_and(|it| test(&String::from_utf8_lossy(&it)));
        Ok((0..self.vocabulary() as u32).filter(passes).collect())
    }
}
