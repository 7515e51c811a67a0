//! What the host knows of one seat: its tokens, how many of them the cache has, and the reply so far.

use crate::model::Loaded;
use crate::said::Said;
use crate::sampler::{Draw, Step};
use crate::{Finish, Reply};

#[derive(Default)]
pub(crate) struct Seat {
    pub(crate) is_taken: bool,
    /// The prompt, and what has been read back of the reply. They outlast a conversation, for the next to reuse.
    pub(crate) tokens: Vec<u32>,
    /// The positions that the cache has, once the work so far has run. Steps run ahead of their reads, so this
    /// may be past the end of `tokens`.
    pub(crate) computed: usize,
    /// Whether a prefill has taken its first step through all but the last layer.
    pub(crate) has_begun: bool,
    /// Changes when a reply starts or ends, so that tokens which are still on their way are dropped.
    pub(crate) epoch: u64,
    pub(crate) turn: Option<Turn>,
}

/// One reply.
pub(crate) struct Turn {
    reply: Reply,
    /// The tokens of each choice.
    choices: Vec<Vec<u32>>,
    prompt: usize,
    pub(crate) said: Said,
    pub(crate) finish: Option<Finish>,
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Seat {
    /// The tokens whose keys and values the cache has.
    pub(crate) fn cached(&self) -> &[u32] {
        &self.tokens[..self.computed.min(self.tokens.len())]
    }

    pub(crate) fn said(&self) -> &[u32] {
        self.turn.as_ref().map_or(&[], |turn| &self.tokens[turn.prompt..])
    }

    pub(crate) fn is_talking(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.finish.is_none())
    }

    /// The tokens that have to be in the cache before it can decode. The last one is its next step's.
    pub(crate) fn to_prefill(&self) -> &[u32] {
        let end = if self.is_talking() { self.tokens.len() - 1 } else { 0 };
        &self.tokens[self.computed.min(end)..end]
    }

    pub(crate) fn start(
        &mut self,
        prompt: Vec<u32>,
        reply: &Reply,
        choices: Vec<Vec<u32>>,
        said: Said,
    ) {
        self.computed = common_prefix(self.cached(), &prompt);
        self.turn =
            Some(Turn { reply: reply.clone(), choices, prompt: prompt.len(), said, finish: None });
        self.tokens = prompt;
        self.go_back(self.computed);
    }

    /// Stops counting on the cache from this position on, and on the tokens that are on their way.
    pub(crate) fn go_back(&mut self, position: usize) {
        self.computed = self.computed.min(position).min(self.tokens.len().saturating_sub(1));
        (self.epoch, self.has_begun) = (self.epoch + 1, false);
    }

    pub(crate) fn end(&mut self, finish: Finish) {
        if let Some(turn) = self.turn.as_mut().filter(|turn| turn.finish.is_none()) {
            turn.finish = Some(finish);
            (self.computed, self.epoch) = (self.computed.min(self.tokens.len()), self.epoch + 1);
        }
    }

    /// Its next step of decoding, if it can take one now.
    pub(crate) fn step(&self, model: &Loaded, context: usize) -> Option<Step> {
        let turn =
            self.turn.as_ref().filter(|_| self.is_talking() && self.to_prefill().is_empty())?;
        let (position, token) = (self.computed, self.tokens.get(self.computed).copied());
        // What a choice allows depends on the token before.
        let is_ready = token.is_some() || turn.choices.is_empty();
        let has_room = position < context && position + 1 - turn.prompt < turn.reply.max_tokens;
        (is_ready && has_room).then(|| {
            let (said, end) = (self.said(), model.end_tokens.first());
            let next =
                turn.choices.iter().filter_map(|choice| choice.strip_prefix(said)?.first().or(end));
            let mut allowed: Vec<_> = next.copied().collect();
            allowed.sort_unstable();
            allowed.dedup();
            Step {
                token,
                position,
                draw: Draw {
                    uniform: uniform(turn.reply.seed, position),
                    allowed,
                    ..turn.reply.draw
                },
            }
        })
    }

    /// Takes in the next token of its reply.
    pub(crate) fn accept(&mut self, token: u32, model: &Loaded, context: usize) {
        let Some(turn) = &mut self.turn else { return };
        let is_end = model.end_tokens.contains(&token)
            && !(turn.reply.ignores_end && turn.choices.is_empty());
        let mut has_stopped = false;
        if !is_end {
            self.tokens.push(token);
            if let Ok(text) = &model.text {
                has_stopped = turn.said.push(&text.tokenizer, token, &turn.reply.stops);
            }
        }
        let said = &self.tokens[turn.prompt..];
        let may_go_on =
            !is_end && turn.choices.iter().any(|it| it.len() > said.len() && it.starts_with(said));
        let finish = match turn.choices.iter().position(|it| it == said).filter(|_| !may_go_on) {
            Some(choice) => Finish::Choice(choice),
            _ if is_end => Finish::EndToken,
            _ if has_stopped => Finish::Stop,
            _ if said.len() >= turn.reply.max_tokens => Finish::Length,
            _ if self.tokens.len() > context => Finish::ContextFull,
            _ => return,
        };
        self.end(finish);
    }
}

impl Turn {
    /// The text that is new since the last call, less an end that may yet become a string to stop at.
    pub(crate) fn take_text(&mut self) -> String {
        self.said.take(if self.finish.is_none() { &self.reply.stops } else { &[] })
    }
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
