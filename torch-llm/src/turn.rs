//! One reply, from its prompt to its end. It outlasts any seat that it is given.

use crate::guide::{Guide, Pattern, Rule};
use crate::reply::Form;
use crate::said::Said;
use crate::sampler::{Context, DRAWN, Draw};
use crate::text::Opener;
use crate::{Error, Finish, Message, Model, Reply, Result, Tool, ToolCall};

/// Tells the conversations of a dialogue apart.
pub(crate) type Id = u64;

/// What a turn is for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    /// The next message of a chat with these tools.
    Answer(&'a [Tool]),
    /// More of the prompt's own text.
    Continue,
    /// Only to have the prompt in a cache.
    Prefill,
}

/// What decides whose work comes first.
#[derive(Clone, Copy, Default)]
pub(crate) struct Standing {
    pub(crate) priority: i32,
    /// Turns that start later have higher ones.
    pub(crate) ticket: u64,
    /// How often it has lost a seat to a later turn.
    pub(crate) overtaken: usize,
    /// The number of the last piece of work that it had a part in.
    pub(crate) served: u64,
    /// Whether the step for its first token has been sent.
    pub(crate) has_stepped: bool,
}

pub(crate) struct Turn {
    pub(crate) standing: Standing,
    pub(crate) adapter: Option<usize>,
    pub(crate) prompt: Vec<u32>,
    /// The reply so far, whose first `given` tokens were not drawn.
    pub(crate) tokens: Vec<u32>,
    given: usize,
    /// 0 for [`Purpose::Prefill`].
    max_tokens: usize,
    stops: Vec<String>,
    ignores_end: bool,
    draw: Draw,
    seed: Option<u64>,
    pub(crate) guide: Option<Guide>,
    /// How it ends if it comes to its own end, and is no choice and no call.
    ending: Finish,
    pub(crate) said: Said,
    call: Option<Call>,
    pub(crate) finish: Option<Finish>,
}

/// A tool call that a reply may make.
struct Call {
    /// `None` once it has begun.
    opener: Option<Opener>,
    text: Vec<u8>,
    whole: Option<ToolCall>,
}

impl Turn {
    /// A turn with no prompt yet.
    pub(crate) fn new(model: &Model, reply: &Reply, purpose: Purpose) -> Result<Self> {
        reply.check(model.vocabulary())?;
        if !reply.stops.is_empty() {
            model.text()?;
        }
        let tools = if let Purpose::Answer(tools) = purpose { tools } else { &[] };
        let must = matches!(reply.form, Form::Call);
        if must && tools.is_empty() {
            return Err(Error::request(
                "the reply must call a tool, and there is none; use `set_tools` and `say`",
            ));
        }
        let calls = (!tools.is_empty() && matches!(reply.form, Form::Any | Form::Call))
            .then(|| Pattern::Call { tools: tools.to_vec(), must });
        let (own, choices) = match &reply.form {
            Form::Pattern(pattern) => (Some(pattern), None),
            Form::Choices(choices) => (None, Some(choices)),
            Form::Any | Form::Words | Form::Call => (None, None),
        };
        // Otherwise a space at its start is the tokenizer's own, and no part of the text.
        let is_verbatim =
            own.is_some() || must || (matches!(purpose, Purpose::Continue) && choices.is_none());
        let start = start_tokens(model, &reply.start, is_verbatim)?;
        let (banned, pattern) = (&reply.banned, own.or(calls.as_ref()));
        let rule = match (pattern, choices) {
            (Some(pattern), _) => Some(Rule::grammar(model, banned, pattern, &start)?),
            (None, Some(choices)) => Some(Rule::choices(model, banned, choices)?),
            (None, None) => (!banned.is_empty()).then(|| Rule::free(model, banned)),
        };
        let guide = rule.map(Guide::new).transpose()?;
        let is_complete = matches!(guide, Some(None));
        let call = match calls {
            Some(_) => {
                let text = model.text()?;
                let opener = Some(text.call_format()?.opener(&text.tokenizer)).filter(|_| !must);
                Some(Call { opener, text: Vec::new(), whole: None })
            }
            None => None,
        };
        let mut turn = Self {
            standing: Standing::default(),
            adapter: None,
            prompt: Vec::new(),
            tokens: Vec::new(),
            given: start.len(),
            max_tokens: if matches!(purpose, Purpose::Prefill) { 0 } else { reply.max_tokens },
            stops: Vec::new(),
            ignores_end: reply.ignores_end && pattern.is_none() && choices.is_none(),
            draw: reply.draw(&model.0.sampling),
            seed: reply.seed,
            guide: guide.flatten(),
            ending: if own.is_some() { Finish::Match } else { Finish::EndToken },
            said: Said::new(is_verbatim),
            call,
            finish: None,
        };
        for token in start {
            turn.say(token, model);
        }
        turn.stops.clone_from(&reply.stops);
        if is_complete {
            turn.complete(model);
        }
        Ok(turn)
    }

    /// The longest prompt that leaves it its room.
    pub(crate) fn longest_prompt(&self, context: usize) -> usize {
        context.saturating_sub(self.given + self.max_tokens.min(context / 2))
    }

    /// Gives it its prompt, and then a seed if it needs one.
    pub(crate) fn after(mut self, prompt: Vec<u32>, model: &Model, context: usize) -> Result<Self> {
        model.check_ids(&prompt)?;
        let tokens = prompt.len() + self.given;
        if tokens > context {
            return Err(Error::ContextFull { tokens, context });
        }
        self.prompt = prompt;
        if self.seed.is_none() && self.draw.temperature > 0.0 {
            self.seed = Some(model.0.device.draw_seed());
        }
        Ok(self)
    }

    pub(crate) fn is_talking(&self) -> bool {
        self.finish.is_none()
    }

    pub(crate) fn is_prefill(&self) -> bool {
        self.max_tokens == 0
    }

    /// Whether it may draw a token after the one at this position.
    pub(crate) fn has_room(&self, position: usize) -> bool {
        position + 1 - self.prompt.len() - self.given < self.max_tokens
    }

    /// The settings for the token after the one at this position.
    pub(crate) fn draw(&self, position: usize) -> Draw {
        Draw { uniform: uniform(self.seed.unwrap_or(0), position), ..self.draw.clone() }
    }

    /// Whether the sampler lists all the tokens that have a part in one of its draws.
    pub(crate) fn lists_candidates(&self) -> bool {
        self.draw.temperature == 0.0 || (1..DRAWN).contains(&self.draw.top_k)
    }

    /// Takes in the last token of `context`, which was drawn for it. After an error it has failed.
    pub(crate) fn accept(&mut self, context: Context, model: &Model, limit: usize) -> Result<()> {
        if model.0.end_tokens.contains(&context.1) && !self.ignores_end {
            self.complete(model);
            return Ok(());
        }
        let has_stopped = self.say(context.1, model);
        let is_complete = self.guide.as_mut().map_or(Ok(false), |guide| guide.push(context));
        let length = self.prompt.len() + self.tokens.len();
        match is_complete.inspect_err(|_| self.end(Finish::Failed))? {
            // What is cut at a string to stop at may no longer fit its pattern.
            true if !has_stopped || self.ending != Finish::Match => self.complete(model),
            _ if has_stopped => self.end(Finish::Stop),
            _ if !self.has_room(length - 1) => self.end(Finish::Length),
            _ if length > limit => self.end(Finish::ContextFull),
            _ => {}
        }
        Ok(())
    }

    /// Adds a token to its text or to its call, and says whether that has come to a string to stop at.
    fn say(&mut self, token: u32, model: &Model) -> bool {
        self.tokens.push(token);
        let Ok(text) = &model.0.text else { return false };
        if let Some(call) = &mut self.call {
            let spelt = text.tokenizer.spelt(token);
            call.opener.take_if(|opener| match *opener {
                Opener::Control(id) => token == id,
                Opener::Character(first) => {
                    self.tokens.len() == 1 && spelt.starts_with(first.to_string().as_bytes())
                }
            });
            if call.opener.is_none() {
                call.text.extend(spelt);
                return false;
            }
        }
        self.said.push(&text.tokenizer, token, &self.stops)
    }

    fn complete(&mut self, model: &Model) {
        if let Some(call) = &mut self.call {
            let format = model.text().and_then(|text| text.call_format()).ok();
            call.whole = format.and_then(|it| it.parse(&String::from_utf8_lossy(&call.text)));
        }
        let choice = self.guide.as_ref().and_then(Guide::choice).map(Finish::Choice);
        let call = self.tool_call().map(|_| Finish::ToolCall);
        self.end(choice.or(call).unwrap_or(self.ending));
    }

    pub(crate) fn end(&mut self, finish: Finish) {
        (self.finish, self.guide) = (self.finish.or(Some(finish)), None);
    }

    /// The text that is new since the last call, less an end that may yet become a string to stop at.
    pub(crate) fn take_text(&mut self) -> String {
        self.said.take(if self.is_talking() { &self.stops } else { &[] })
    }

    pub(crate) fn tool_call(&self) -> Option<&ToolCall> {
        self.call.as_ref()?.whole.as_ref()
    }

    /// The reply as far as it has come, as later prompts have it.
    pub(crate) fn message(&self) -> Message {
        Message { tool_call: self.tool_call().cloned(), ..Message::assistant(self.said.message()) }
    }
}

/// The tokens of a reply's given start. If it `is_verbatim`, the tokenizer adds no space before them.
fn start_tokens(model: &Model, start: &str, is_verbatim: bool) -> Result<Vec<u32>> {
    if start.is_empty() {
        return Ok(Vec::new());
    }
    let tokenizer = &model.text()?.tokenizer;
    let verbatim = is_verbatim.then(|| tokenizer.encode_within(start)).flatten();
    let ids = verbatim.map_or_else(|| tokenizer.encode(start, false), Ok)?;
    model.check_ids(&ids).map(|()| ids)
}

/// A number from 0 up to 1 that depends only on these two, by SplitMix64.
fn uniform(seed: u64, position: usize) -> f32 {
    let mix = |x: u64| {
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    let bits =
        mix(mix(seed).wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    (bits >> 40) as f32 / (1 << 24) as f32
}
