//! What the host knows of one seat: its tokens, how many of them the cache has, and whose turn it is.

use std::sync::Arc;

use crate::guide::{Guess, Mask, Resident};
use crate::sampler::{self, Step};
use crate::turn::{Id, Turn};
use crate::{Error, Finish, Model, Result};

#[derive(Default)]
pub(crate) struct Seat {
    /// The conversation that has it, or had it last and may come back for its cache.
    pub(crate) owner: Option<Id>,
    /// Whether it is its owner's even while that is silent.
    pub(crate) is_kept: bool,
    /// The priority and the ticket of its last turn. The seat with the least is given away first.
    pub(crate) worth: (i32, u64),
    pub(crate) turn: Option<Turn>,
    /// The prompt, and what has been read back of the reply. They outlast a turn, for the next to reuse.
    pub(crate) tokens: Vec<u32>,
    /// The one that its cache was computed with.
    pub(crate) adapter: Option<usize>,
    /// The positions that the cache has, once the work so far has run. Steps run ahead of their reads, so this
    /// may be past the end of `tokens`.
    pub(crate) computed: usize,
    /// Whether a prefill has taken its first step through all but the last layer.
    pub(crate) has_begun: bool,
    /// Whether the GPU has the token that its last step drew, for the next to go on from.
    has_drawn: bool,
    /// Changes when a reply starts or ends, so that tokens which are still on their way are dropped.
    pub(crate) epoch: u64,
    pub(crate) masks: Resident,
}

/// What a step was sent with, for when its token arrives.
pub(crate) struct Sent {
    pub(crate) epoch: u64,
    guess: Option<Arc<Guess>>,
}

pub(crate) fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    // Whole blocks are compared many elements at a time.
    let blocks = a.chunks_exact(64).zip(b.chunks_exact(64)).take_while(|(a, b)| a == b).count();
    64 * blocks + a[64 * blocks..].iter().zip(&b[64 * blocks..]).take_while(|(a, b)| a == b).count()
}

impl Seat {
    /// The tokens whose keys and values the cache has, if they are of use with this adapter.
    pub(crate) fn cached(&self, adapter: Option<usize>) -> &[u32] {
        &self.tokens
            [..if adapter == self.adapter { self.computed.min(self.tokens.len()) } else { 0 }]
    }

    /// Its turn, unless that has ended.
    pub(crate) fn talking(&self) -> Option<&Turn> {
        self.turn.as_ref().filter(|turn| turn.is_talking())
    }

    /// The tokens that have to be in the cache before it can decode. The last one is its next step's.
    pub(crate) fn to_prefill(&self) -> &[u32] {
        let end = self.talking().map_or(0, |_| self.tokens.len() - 1);
        &self.tokens[self.computed.min(end)..end]
    }

    pub(crate) fn sit(&mut self, owner: Id, turn: Turn) {
        let tokens = [&turn.prompt[..], &turn.tokens].concat();
        self.computed = common_prefix(self.cached(turn.adapter), &tokens);
        (self.owner, self.tokens, self.adapter) = (Some(owner), tokens, turn.adapter);
        self.turn = Some(turn);
        self.go_back(self.computed);
    }

    /// Gives up its turn, and keeps the cache.
    pub(crate) fn stand(&mut self) -> Option<(Id, Turn)> {
        let turn = self.turn.take()?;
        self.worth = (turn.standing.priority, turn.standing.ticket);
        (self.computed, self.epoch) = (self.computed.min(self.tokens.len()), self.epoch + 1);
        Some((self.owner?, turn))
    }

    /// Stops counting on the cache from this position on.
    pub(crate) fn take_back(&mut self, position: usize) {
        (self.computed, self.has_begun, self.has_drawn) =
            (self.computed.min(position), false, false);
    }

    /// The same, and on the tokens that are on their way.
    pub(crate) fn go_back(&mut self, position: usize) {
        self.take_back(position.min(self.tokens.len().saturating_sub(1)));
        self.epoch += 1;
    }

    /// How many tokens the host has yet to read before it has that of the next step.
    fn ahead(&self) -> usize {
        self.computed + 1 - self.tokens.len()
    }

    /// Whether it can take a step of decoding now, with no more than `stake` wrong guesses to be expected before it.
    pub(crate) fn can_step(&self, context: usize, stake: f32) -> bool {
        self.talking().filter(|_| self.to_prefill().is_empty()).is_some_and(|turn| {
            let misses = turn.guide.as_ref().map_or(0.0, |guide| guide.misses_in(self.ahead()));
            let is_ready = self.ahead() == 0 || (self.has_drawn && misses <= stake);
            is_ready && self.computed < context && turn.has_room(self.computed)
        })
    }

    /// Counts its next step as taken. Masks that the GPU lacks are added to `uploads`, with their slots.
    pub(crate) fn step(&mut self, uploads: &mut Vec<(Mask, usize)>) -> (Step, Sent) {
        let (position, ahead) = (self.computed, self.ahead());
        let turn = self.turn.as_mut().expect("it can step");
        let (mut draw, guess) =
            (turn.draw(position), turn.guide.as_ref().map(|it| it.guess(ahead)));
        if let Some(guess) = &guess {
            draw.allowed = self.masks.name(&guess.otherwise, uploads);
            let cases = guess.cases.iter();
            draw.cases = cases.map(|it| (it.after, self.masks.name(&it.mask, uploads))).collect();
        }
        turn.standing.has_stepped = true;
        (self.computed, self.has_begun, self.has_drawn) = (position + 1, false, true);
        let token = self.tokens.get(position).copied();
        (Step { token, position, adapter: self.adapter, draw }, Sent { epoch: self.epoch, guess })
    }

    /// Whether a step's token is still wanted.
    pub(crate) fn awaits(&self, sent: &Sent) -> bool {
        sent.epoch == self.epoch && self.talking().is_some()
    }

    /// Takes in what a step that it awaits has `drawn`, and says whether its token counts. After an error, its reply
    /// has failed.
    pub(crate) fn accept(
        &mut self,
        sent: &Sent,
        drawn: &[i32],
        model: &Model,
        context: usize,
    ) -> Result<bool> {
        let turn = self.turn.as_mut().expect("it awaits the step");
        let Ok(token) = u32::try_from(drawn[0]) else {
            turn.end(Finish::Failed);
            self.go_back(0);
            return Err(Error::NotFinite { name: model.0.name.clone() });
        };
        let last = self.tokens.len() - 1;
        let is_listed = turn.lists_candidates();
        if let (Some(guide), Some(guess)) = (&mut turn.guide, &sent.guess) {
            let likeliest: Vec<_> = drawn.iter().filter_map(|&it| u32::try_from(it).ok()).collect();
            let before = sampler::context(&self.tokens);
            if !guide.confirms(guess, before, is_listed.then_some(&likeliest)) {
                self.go_back(last);
                return Ok(false);
            }
        }
        let known = turn.tokens.len();
        let latest = [&self.tokens[last.saturating_sub(1)..], &[token]].concat();
        let outcome = turn.accept(sampler::context(&latest), model, context);
        self.tokens.extend(&turn.tokens[known..]);
        outcome.map(|()| true)
    }
}
