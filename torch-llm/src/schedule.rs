//! Chooses the next piece of work, and counts it as done.
//!
//! The highest priority goes first. Within one, steps of decoding take turns with chunks of prompts, and prompts go in
//! the order that they came in. After a run of pieces that have each left someone waiting, the one who has waited
//! longest gets a piece.

use std::cmp::Reverse;
use std::ops::Range;

use crate::Limits;
use crate::batch::Work;
use crate::sampler::MASKS;
use crate::seat::{Seat, Sent, common_prefix};
use crate::turn::Standing;

/// The length of that run, and its length while a higher priority has yet to get its first token.
const PATIENCE: usize = 7;
const UTMOST_PATIENCE: usize = 31;
/// Copying fewer tokens saves nothing, since a chunk is padded to this many.
const LEAST_COPY: usize = 16;

/// How far steps may run ahead of their reads.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub(crate) steps: usize,
    /// How many of a held reply's guesses on their way may be expected to be wrong.
    stake: f32,
}

impl Pace {
    /// A read takes a frame or two, in which the budget would go unused.
    pub(crate) const FRAMES: Self = Self { steps: 32, stake: 2.0 };
    /// A read takes a part of a step, and a wrong guess costs a whole one.
    pub(crate) const WAITING: Self = Self { steps: 2, stake: 1.0 / 6.0 };
}

/// What a piece of work has been counted as doing.
#[derive(Default)]
pub(crate) struct Claim {
    /// Each seat whose cache it writes, and the first position that it does.
    pub(crate) writes: Vec<(usize, usize)>,
    /// If it is a step of decoding, an entry for each seat.
    pub(crate) steps: Vec<Option<Sent>>,
    /// The highest priority that it serves.
    priority: i32,
    /// The schedule's, before it.
    debt: usize,
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// The number of the latest piece.
    clock: u64,
    /// How many pieces in a row have left someone waiting.
    debt: usize,
    has_just_decoded: bool,
    /// The seat that the last fetch was for, its epoch then, and the positions.
    to_store: Option<(usize, u64, Range<usize>)>,
}

/// A seat that has work to do.
#[derive(Clone, Copy)]
struct Want {
    seat: usize,
    standing: Standing,
    is_step: bool,
}

impl Schedule {
    /// Whether a piece that is under way should be given up, for a higher priority's first token.
    pub(crate) fn interrupts(&self, claim: &Claim, seats: &[Seat]) -> bool {
        let mut standings = seats.iter().filter_map(Seat::talking).map(|turn| turn.standing);
        claim.debt < UTMOST_PATIENCE
            && standings.any(|it| it.priority > claim.priority && !it.has_stepped)
    }

    /// Takes back the latest piece.
    pub(crate) fn give_up(&mut self, claim: Claim, seats: &mut [Seat]) {
        claim.writes.into_iter().for_each(|(seat, position)| seats[seat].take_back(position));
        self.debt = claim.debt + 1;
        self.forget_copies(seats);
    }

    /// Stops counting on what has been fetched or uploaded.
    pub(crate) fn forget_copies(&mut self, seats: &mut [Seat]) {
        seats.iter_mut().for_each(|seat| seat.masks = Default::default());
        self.to_store = None;
    }

    /// `ahead` steps are waiting for their reads.
    pub(crate) fn next(
        &mut self,
        seats: &mut [Seat],
        limits: Limits,
        pace: Pace,
        ahead: usize,
    ) -> Option<(Work, Claim)> {
        let want = |(at, seat): (usize, &Seat)| {
            let is_step = ahead < pace.steps && seat.can_step(limits.context, pace.stake);
            let standing =
                seat.talking().filter(|_| is_step || !seat.to_prefill().is_empty())?.standing;
            Some(Want { seat: at, standing, is_step })
        };
        let wants: Vec<_> = seats.iter().enumerate().filter_map(want).collect();
        let favourite = *wants.iter().min_by_key(|it| {
            let Standing { priority, has_stepped, ticket, .. } = it.standing;
            // A first token is one short step away.
            let is_due = it.is_step != self.has_just_decoded || (it.is_step && !has_stepped);
            (Reverse(priority), !is_due, ticket)
        })?;
        let outranks = wants.iter().any(|it| it.standing.priority < favourite.standing.priority);
        let is_urgent = outranks && !favourite.standing.has_stepped;
        let is_relief = self.debt >= if is_urgent { UTMOST_PATIENCE } else { PATIENCE };
        let storing = self.to_store.take().filter(|it| seats[it.0].epoch == it.1);
        let chosen =
            match wants.iter().find(|it| storing.as_ref().is_some_and(|own| own.0 == it.seat)) {
                Some(storer) => *storer,
                None if is_relief => {
                    *wants.iter().min_by_key(|it| (it.standing.served, it.standing.ticket))?
                }
                None => favourite,
            };

        // Others would need every layer, where a prefill has left only the last.
        let only_begun = is_urgent && !is_relief && seats[chosen.seat].has_begun;
        let joins =
            |it: &&Want| chosen.is_step && it.is_step && (!only_begun || seats[it.seat].has_begun);
        let served: Vec<_> =
            wants.iter().filter(|it| it.seat == chosen.seat || joins(it)).copied().collect();
        let priority = served.iter().map(|it| it.standing.priority).max()?;
        let mut claim = Claim { priority, debt: self.debt, ..Claim::default() };
        let work = match storing.filter(|it| it.0 == chosen.seat) {
            _ if chosen.is_step => decoding(seats, &served, &mut claim),
            Some((to, _, positions)) => {
                seats[to].computed = positions.end;
                claim.writes.push((to, positions.start));
                Work::Store { to, positions }
            }
            None => self.prompting(seats, chosen.seat, limits.chunk(), &mut claim),
        };

        (self.clock, self.has_just_decoded) = (self.clock + 1, chosen.is_step);
        self.debt = match work {
            // It is only half of a piece.
            Work::Fetch { .. } => self.debt,
            _ if is_relief || served.len() == wants.len() => 0,
            _ => self.debt + 1,
        };
        for want in served {
            seats[want.seat].turn.iter_mut().for_each(|turn| turn.standing.served = self.clock);
        }
        Some((work, claim))
    }

    /// The next chunk of a seat's prompt. What any seat has in its cache is copied, not computed.
    fn prompting(
        &mut self,
        seats: &mut [Seat],
        to: usize,
        chunk: usize,
        claim: &mut Claim,
    ) -> Work {
        let seat = &seats[to];
        let (start, left, adapter) = (seat.computed, seat.to_prefill().len(), seat.adapter);
        let count = left.min(chunk);
        let shared = seats
            .iter()
            .map(|other| common_prefix(other.cached(adapter), &seat.tokens[..start + count]));
        let longest = shared.enumerate().max_by_key(|&(_, end)| end);
        if let Some((from, end)) = longest.filter(|it| it.1 >= start + LEAST_COPY.min(count)) {
            self.to_store = Some((to, seat.epoch, start..end));
            return Work::Fetch { from, positions: start..end };
        }
        // Where the prompt's last token fits in too, its step has little left to do.
        let begins = left < chunk;
        let tokens = seat.tokens[start..][..count + usize::from(begins)].to_vec();
        (seats[to].computed, seats[to].has_begun) = (start + count, begins);
        claim.writes.push((to, start));
        Work::Prefill { seat: to, start, tokens, adapter }
    }
}

fn decoding(seats: &mut [Seat], served: &[Want], claim: &mut Claim) -> Work {
    let begun = served.iter().all(|want| seats[want.seat].has_begun);
    let (mut steps, mut masks) = (Vec::new(), Vec::new());
    for (at, seat) in seats.iter_mut().enumerate() {
        let mut uploads = Vec::new();
        let (step, sent) =
            served.iter().any(|it| it.seat == at).then(|| seat.step(&mut uploads)).unzip();
        masks.extend(uploads.into_iter().map(|(mask, slot)| (mask, at * MASKS + slot)));
        claim.writes.extend(step.as_ref().map(|step| (at, step.position)));
        claim.steps.push(sent);
        steps.push(step);
    }
    Work::Decode { steps, begun, masks }
}
