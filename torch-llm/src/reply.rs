//! What a reply may be, and how it ended.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::guide::Pattern;
use crate::sampler::{BIASES, Draw};
use crate::{Error, Result};

/// How a reply is drawn, what it is held to, and where it stops.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reply {
    /// Each of these is the model's own until it is set.
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    penalty: Option<(f32, usize)>,
    biases: BTreeMap<u32, f32>,
    pub(crate) banned: Vec<u32>,
    pub(crate) seed: Option<u64>,
    pub(crate) max_tokens: usize,
    pub(crate) stops: Vec<String>,
    pub(crate) start: String,
    pub(crate) form: Form,
    pub(crate) ignores_end: bool,
}

/// What a reply is held to.
#[derive(Clone, Debug)]
pub(crate) enum Form {
    /// Words, or a call if the conversation has tools.
    Any,
    Words,
    Call,
    Choices(Vec<String>),
    Pattern(Pattern),
}

impl Default for Reply {
    /// Up to 256 tokens, drawn as the model's files say. If they say nothing, that is at a temperature of 0.7, with a
    /// `top_k` of 40, a `top_p` of 0.95 and a `min_p` of 0.05.
    fn default() -> Self {
        Self {
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            penalty: None,
            biases: BTreeMap::new(),
            banned: Vec::new(),
            seed: None,
            max_tokens: 256,
            stops: Vec::new(),
            start: String::new(),
            form: Form::Any,
            ignores_end: false,
        }
    }
}

impl Reply {
    /// The likeliest token each time, up to 256 of them. Given a temperature, it draws among all tokens.
    pub fn greedy() -> Self {
        Self::default().temperature(0.0).top_k(0).top_p(1.0).min_p(0.0).repetition_penalty(1.0, 0)
    }

    /// What the scores are divided by. At 0 the likeliest token always wins.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// How many of the likeliest tokens can be drawn, or 0 for all. A draw is quickest with 1 to 64.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self }
    }

    /// Of those, only the fewest that have this much of the probability between them.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p: Some(top_p), ..self }
    }

    /// Of those, only the ones with at least this share of the likeliest one's probability.
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p: Some(min_p), ..self }
    }

    /// Lowers the score of each of the last `window` tokens, the prompt's included, by this factor.
    pub fn repetition_penalty(self, penalty: f32, window: usize) -> Self {
        Self { penalty: Some((penalty, window)), ..self }
    }

    /// Adds this to the scores of some tokens, before the penalty. Up to 64 tokens can have a bias.
    /// [`Model::tokens_where`](crate::Model::tokens_where) finds tokens by their text.
    pub fn bias(mut self, tokens: impl IntoIterator<Item = u32>, amount: f32) -> Self {
        if amount == f32::NEG_INFINITY {
            return self.ban(tokens);
        }
        self.biases.extend(tokens.into_iter().map(|token| (token, amount)));
        self
    }

    /// Adds tokens that are never drawn. There can be any number.
    pub fn ban(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        self.banned.extend(tokens);
        self
    }

    /// The same seed and the same prompt draw the same random numbers, whoever else is talking. With none, each reply
    /// takes one from the device's generator, or from the [`Generator`](torch::Generator) that it is started under.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The most tokens that are drawn for it.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Adds a string that ends the reply, and is left out of its text. It may have special tokens, such as `<|im_start|>`.
    pub fn stop_at(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Gives the reply its first words, which the model goes on from. They are part of its text, and of what must fit
    /// a pattern. Leave a space at their end out, since a model's tokens start with their spaces.
    pub fn start_with(self, text: impl Into<String>) -> Self {
        Self { start: text.into(), ..self }
    }

    /// Holds it to one of some texts. It ends with [`Finish::Choice`].
    pub fn choices(self, choices: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { form: Form::Choices(choices.into_iter().map(Into::into).collect()), ..self }
    }

    /// Holds all of its text to a regular expression, in the syntax of the crate `regex`, where `\d` is an ASCII
    /// digit. It ends with [`Finish::Match`].
    pub fn regex(self, regex: impl Into<String>) -> Self {
        Self { form: Form::Pattern(Pattern::Regex(regex.into())), ..self }
    }

    /// Holds it to JSON that fits a schema, given as a `serde_json::Value` or as text. Keys come in the schema's order.
    /// It ends with [`Finish::Match`], unless it is cut short: give strings a `maxLength`, and arrays `maxItems`.
    pub fn json_schema(self, schema: impl Display) -> Self {
        Self { form: Form::Pattern(Pattern::Schema(schema.to_string())), ..self }
    }

    /// Holds it to a call of one of the conversation's [tools](crate::Conversation::set_tools).
    pub fn call_tool(self) -> Self {
        Self { form: Form::Call, ..self }
    }

    /// Takes all of it for words, though the conversation has tools.
    pub fn no_tool(self) -> Self {
        Self { form: Form::Words, ..self }
    }

    /// Goes on past the model's end tokens, unless it is held to something.
    pub fn ignore_end_tokens(self) -> Self {
        Self { ignores_end: true, ..self }
    }

    /// Its settings, with the model's `own` for those that it lacks.
    pub(crate) fn draw(&self, own: &Draw) -> Draw {
        let (penalty, window) = self.penalty.unwrap_or((own.penalty, own.window));
        let plain = Draw::plain(
            self.temperature.unwrap_or(own.temperature),
            self.top_k.unwrap_or(own.top_k),
            self.top_p.unwrap_or(own.top_p),
            self.min_p.unwrap_or(own.min_p),
        );
        Draw { penalty, window, biases: self.biases.clone().into_iter().collect(), ..plain }
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        /// A sum of scores and biases must stay finite.
        const MAX_BIAS: f32 = 1e9;
        let Draw { temperature, top_p, min_p, penalty, biases, .. } = self.draw(&Draw::GREEDY);
        let choices = if let Form::Choices(all) = &self.form { Some(all) } else { None };
        let mut tokens = self.biases.keys().chain(&self.banned);
        let reason = if !(temperature.is_finite() && temperature >= 0.0) {
            format!("a temperature of {temperature} is not 0 or more")
        } else if ![top_p, min_p].iter().all(|it| (0.0..=1.0).contains(it)) {
            format!("a top_p of {top_p} and a min_p of {min_p} are not both from 0 to 1")
        } else if !(penalty.is_finite() && penalty > 0.0) {
            format!("a repetition penalty of {penalty} is not above 0")
        } else if biases.len() > BIASES {
            format!("{} tokens have a bias, and the limit is {BIASES}", biases.len())
        } else if let Some((_, bias)) =
            biases.iter().find(|it| !(-MAX_BIAS..=MAX_BIAS).contains(&it.1))
        {
            format!("a bias of {bias} is not within {MAX_BIAS:e} of 0")
        } else if let Some(id) = tokens.find(|&&id| id as usize >= vocabulary) {
            format!("there is no token {id} in a vocabulary of {vocabulary}")
        } else if self.max_tokens == 0 {
            "a reply needs at least one token".to_owned()
        } else if self.stops.iter().chain(choices.into_iter().flatten()).any(String::is_empty) {
            "a choice or a string to stop at is empty".to_owned()
        } else if choices.is_some_and(Vec::is_empty) {
            "there are no choices to choose from".to_owned()
        } else if choices.is_some() && !self.start.is_empty() {
            "a reply cannot have both choices and a start; put the start in each choice".to_owned()
        } else {
            return Ok(());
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
    /// It is whole, and fits its [`Reply::regex`] or its [`Reply::json_schema`].
    Match,
    /// It has called a tool, as [`Conversation::tool_call`](crate::Conversation::tool_call) says.
    ToolCall,
}
