//! What a reply may be, and how it ended.

use crate::sampler::{CHOICES, Draw};
use crate::{Error, Result};

/// How a reply is drawn, and where it stops.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reply {
    pub(crate) draw: Draw,
    pub(crate) seed: u64,
    pub(crate) max_tokens: usize,
    pub(crate) stops: Vec<String>,
    pub(crate) choices: Option<Vec<String>>,
    pub(crate) ignores_end: bool,
}

impl Default for Reply {
    /// Up to 256 tokens, at a temperature of 0.7, with a `top_k` of 40, a `top_p` of 0.95 and a `min_p` of 0.05.
    fn default() -> Self {
        Self::greedy().temperature(0.7).top_k(40).top_p(0.95).min_p(0.05)
    }
}

impl Reply {
    /// The likeliest token each time, up to 256 of them. Given a temperature, it draws among all tokens.
    pub fn greedy() -> Self {
        let draw = Draw { top_k: 0, ..Draw::GREEDY };
        Self {
            draw,
            seed: 0,
            max_tokens: 256,
            stops: Vec::new(),
            choices: None,
            ignores_end: false,
        }
    }

    /// What the scores are divided by. At 0 the likeliest token always wins.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.draw.temperature = temperature;
        self
    }

    /// How many of the likeliest tokens can be drawn, or 0 for all. A draw is quickest with 1 to 64.
    pub fn top_k(mut self, top_k: usize) -> Self {
        self.draw.top_k = top_k;
        self
    }

    /// Of those, only the fewest that have this much of the probability between them.
    pub fn top_p(mut self, top_p: f32) -> Self {
        self.draw.top_p = top_p;
        self
    }

    /// Of those, only the ones with at least this share of the likeliest one's probability.
    pub fn min_p(mut self, min_p: f32) -> Self {
        self.draw.min_p = min_p;
        self
    }

    /// Lowers the score of each of the last `window` tokens, the prompt's included, by this factor.
    pub fn repetition_penalty(mut self, penalty: f32, window: usize) -> Self {
        (self.draw.penalty, self.draw.window) = (penalty, window);
        self
    }

    /// The same seed and the same prompt draw the same random numbers, whoever else is talking. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The most tokens that it may have.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Adds a string that ends the reply, and is left out of its text. It may have special tokens, such as `<|im_start|>`.
    pub fn stop_at(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Holds it to one of up to 64 texts. It ends with [`Finish::Choice`].
    pub fn choices(self, choices: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { choices: Some(choices.into_iter().map(Into::into).collect()), ..self }
    }

    /// Goes on past the model's end tokens.
    pub fn ignore_end_tokens(self) -> Self {
        Self { ignores_end: true, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Draw { temperature, top_p, min_p, penalty, .. } = self.draw;
        let reason = match &self.choices {
            _ if !(temperature.is_finite() && temperature >= 0.0) => {
                format!("a temperature of {temperature} is not 0 or more")
            }
            _ if ![top_p, min_p].iter().all(|it| (0.0..=1.0).contains(it)) => {
                format!("a top_p of {top_p} and a min_p of {min_p} are not both from 0 to 1")
            }
            _ if !(penalty.is_finite() && penalty > 0.0) => {
                format!("a repetition penalty of {penalty} is not above 0")
            }
            _ if self.max_tokens == 0 => "a reply needs at least one token".to_owned(),
            _ if self.stops.iter().chain(self.choices.iter().flatten()).any(String::is_empty) => {
                "a choice or a string to stop at is empty".to_owned()
            }
            Some(choices) if !(1..=CHOICES).contains(&choices.len()) => {
                format!("{} choices are outside the limit of 1 to {CHOICES}", choices.len())
            }
            _ => return Ok(()),
        };
        Err(Error::request(reason))
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    EndToken,
    /// It came to a string of [`Reply::stop_at`].
    Stop,
    /// It is the one at this position of [`Reply::choices`].
    Choice(usize),
    /// It has [`Reply::max_tokens`].
    Length,
    /// It has filled the context.
    ContextFull,
    /// It was cancelled.
    Cancelled,
    /// It cannot go on, for the reason that [`Dialogue::advance`](crate::Dialogue::advance) has given as an error.
    Failed,
}
