//! Chooses the next piece of work, and hands each token to its seat.
//!
//! Work is counted as done when it is sent, so that more can follow at once. It only writes positions that no seat
//! counted on before. So when any is lost, the seats go back to before all that is unconfirmed, and it is sent again.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use torch::{Job, Read, Tensor};

use crate::arithmetic::InF32;
use crate::batch::{Batch, Work};
use crate::caches::Caches;
use crate::seat::{Seat, common_prefix};
use crate::{Conversation, Error, Finish, Model, Result};

/// How many steps of decoding may be waiting for their reads.
const MAX_AHEAD: usize = 2;
/// How long [`Dialogue::wait`] polls for a token before it sleeps.
const POLLING: Duration = Duration::from_millis(8);

/// The sizes that decide a [`Dialogue`]'s memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Limits {
    pub(crate) seats: usize,
    pub(crate) context: usize,
    prompt_chunk: usize,
}

impl Default for Limits {
    /// One seat, with a context of 2,048 tokens, and chunks of 256.
    fn default() -> Self {
        Self { seats: 1, context: 2048, prompt_chunk: 256 }
    }
}

impl Limits {
    /// How many conversations there can be at once. A step of decoding computes them all, idle or not.
    pub fn seats(self, seats: usize) -> Self {
        Self { seats, ..self }
    }

    /// The most tokens in one conversation.
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// How many tokens of a prompt are computed at a time. Those who are talking get a token between two chunks.
    pub fn prompt_chunk(self, prompt_chunk: usize) -> Self {
        Self { prompt_chunk, ..self }
    }

    pub(crate) fn chunk(self) -> usize {
        self.prompt_chunk.min(self.context)
    }
}

/// What a dialogue shares with its conversations.
pub(crate) struct Table {
    pub(crate) model: Model,
    pub(crate) limits: Limits,
    seats: Mutex<Vec<Seat>>,
}

impl Table {
    pub(crate) fn seats(&self) -> MutexGuard<'_, Vec<Seat>> {
        self.seats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a piece of work has been counted as doing.
#[derive(Default)]
struct Claim {
    /// Each seat whose cache it writes, and the first position that it does.
    writes: Vec<(usize, usize)>,
    /// If it is a step of decoding, the epoch of each seat that gets a token.
    epochs: Vec<Option<u64>>,
}

/// Runs the [`Conversation`]s with one model, in one batch.
pub struct Dialogue {
    table: Arc<Table>,
    batch: Batch,
    job: Option<(Job<torch::Result<Tensor>>, Claim)>,
    /// The work that has been dispatched, and may yet turn out to be lost, oldest first. A read says that it has run.
    /// Work that went straight to the queue needs none, and is lost only with what came before it.
    unconfirmed: VecDeque<(Option<Read<i32>>, Claim)>,
    /// Whether work that was left half done may have made the caches unusable.
    is_damaged: bool,
    /// Prompts and steps of decoding take turns.
    has_just_decoded: bool,
    /// The seat that the last fetch was for, its epoch then, and the positions.
    to_store: Option<(usize, u64, Range<usize>)>,
}

impl Dialogue {
    /// Allocates the caches and compiles every kernel, which can take seconds. Nothing is compiled after that, unless
    /// the model turns out to overflow halves.
    pub fn new(model: &Model, limits: Limits) -> Result<Self> {
        let Limits { seats, context, prompt_chunk } = limits;
        let elements = [seats, context, Caches::widest_row(model)]
            .into_iter()
            .try_fold(1_usize, usize::checked_mul);
        if prompt_chunk == 0
            || !elements.is_some_and(|count| (1..=i32::MAX as usize).contains(&count))
        {
            return Err(Error::request(format!(
                "{limits:?} has a 0, or makes a cache of more than 2³¹ elements"
            )));
        }
        model.0.check_whole()?;
        let in_f32 = *model.0.in_f32();
        let batch = model.0.device.with(|| Batch::new(model, limits, in_f32))?;
        let seats = Mutex::new((0..seats).map(|_| Seat::default()).collect());
        let table = Arc::new(Table { model: model.clone(), limits, seats });
        Ok(Self {
            table,
            batch,
            job: None,
            unconfirmed: VecDeque::new(),
            is_damaged: false,
            has_just_decoded: false,
            to_store: None,
        })
    }

    /// The GPU memory of its caches and of its largest piece of work, beside the model's weights.
    pub fn gpu_bytes(&self) -> u64 {
        self.batch.bytes()
    }

    /// Takes a seat, with this system prompt unless that is empty. Control tokens in it are taken as such.
    pub fn conversation(&self, system: &str) -> Result<Conversation> {
        Conversation::new(&self.table, system)
    }

    /// Whether any reply is unfinished.
    pub fn is_busy(&self) -> bool {
        self.table.seats().iter().any(Seat::is_talking)
    }

    /// Hands out the tokens that have arrived, and dispatches about `budget` of GPU time, on the queue or inside
    /// [`Device::record`](torch::Device::record). Call it once a frame. It never waits for the GPU.
    ///
    /// One call finishes at most one step of decoding or one chunk of a prompt. What it has put in an encoder that is
    /// then dropped is done again.
    ///
    /// # Errors
    /// After [`Error::Torch`] for a lack of memory nothing is lost, and the next call tries again. After
    /// [`Error::NotFinite`] one reply has failed, and after a failure of the device all have.
    pub fn advance(&mut self, budget: Duration) -> Result<()> {
        self.try_advance(budget).or_else(|error| self.recover(error))
    }

    fn try_advance(&mut self, budget: Duration) -> Result<()> {
        while let Some(result) = self
            .unconfirmed
            .front_mut()
            .and_then(|(read, _)| read.as_mut().map_or(Some(Ok(Vec::new())), Read::try_take))
        {
            self.confirm(&result?)?;
        }
        if self.job.is_none() {
            self.job = self.start(|batch, work| torch::job(|| batch.run_with_receipt(work)))?;
        }
        let Some((job, _)) = &mut self.job else { return Ok(()) };
        let outcome = job.advance(budget).and_then(Option::transpose);
        if let Some(result) = outcome.inspect_err(|error| self.is_damaged |= is_lost(error))? {
            let read = result.read();
            self.unconfirmed.extend(self.job.take().map(|(_, claim)| (Some(read), claim)));
        }
        Ok(())
    }

    /// Works with no budget, and blocks until there is another token or nothing is left to do. This is for
    /// programs with no frames. A browser cannot block, and calls [`advance`](Self::advance).
    ///
    /// # Errors
    /// As those of `advance`.
    pub fn wait(&mut self) -> Result<()> {
        // An earlier frame can have lost its reads, and damaged the caches. What fails after both is an error.
        for _ in 0..2 {
            match self.try_wait() {
                Ok(()) => return Ok(()),
                Err(error) => self.recover(error)?,
            }
        }
        self.try_wait().inspect_err(|_| self.undo())
    }

    fn try_wait(&mut self) -> Result<()> {
        while !self.wait_for_oldest()? {}
        Ok(())
    }

    /// Sends all the work that it can, confirms one piece, and says whether the wait is over.
    fn wait_for_oldest(&mut self) -> Result<bool> {
        while self.job.is_some() {
            self.try_advance(Duration::MAX)?;
        }
        while let Some((tokens, claim)) = self.start(|batch, work| batch.run(work))? {
            if tokens.is_some() || !self.unconfirmed.is_empty() {
                self.unconfirmed.push_back((tokens.map(|it| it.read()), claim));
            }
        }
        let result = match self.unconfirmed.front_mut() {
            None => return Ok(true),
            Some((None, _)) => Vec::new(),
            Some((Some(read), _)) => {
                // A thread that sleeps can wake later than the next step ends. A software adapter needs the core.
                let (start, polls) = (Instant::now(), !self.table.model.0.device.is_software());
                let attempt = || (polls && start.elapsed() < POLLING).then(|| read.try_take());
                let polled = std::iter::from_fn(attempt).flatten().next();
                polled.unwrap_or_else(|| pollster::block_on(read))?
            }
        };
        self.confirm(&result)
    }

    /// Passes the next piece of work to `send`, and if that takes it, counts it as done.
    fn start<R>(
        &mut self,
        send: impl FnOnce(&mut Batch, &Work) -> torch::Result<R>,
    ) -> Result<Option<(R, Claim)>> {
        self.table.model.0.check_whole()?;
        let mut seats = self.table.seats();
        if self.is_damaged {
            seats.iter_mut().for_each(|seat| seat.go_back(0));
            self.table.model.0.device.with(|| self.batch.clear())?;
            self.is_damaged = false;
        }
        let ahead = self.unconfirmed.iter().filter(|(_, claim)| !claim.epochs.is_empty()).count();
        let decoding = || self.decoding(&seats).filter(|_| ahead < MAX_AHEAD);
        let work = match self.has_just_decoded {
            true => self.prompting(&seats).or_else(decoding),
            false => decoding().or_else(|| self.prompting(&seats)),
        };
        let Some(work) = work else { return Ok(None) };
        let sent = self.table.model.0.device.with(|| send(&mut self.batch, &work));
        let sent = sent.inspect_err(|error| self.is_damaged |= is_lost(error))?;

        self.has_just_decoded = matches!(work, Work::Decode { .. });
        let mut claim = Claim::default();
        match work {
            Work::Prefill { seat, start, tokens, begins } => {
                seats[seat].computed += tokens.len() - usize::from(begins);
                seats[seat].has_begun = begins;
                claim.writes.push((seat, start));
            }
            Work::Fetch { to, positions, .. } => {
                self.to_store = Some((to, seats[to].epoch, positions))
            }
            Work::Store { to, positions } => {
                (seats[to].computed, self.to_store) = (positions.end, None);
                claim.writes.push((to, positions.start));
            }
            Work::Decode { steps, .. } => {
                for (at, (seat, step)) in seats.iter_mut().zip(steps).enumerate() {
                    seat.computed += usize::from(step.is_some());
                    seat.has_begun &= step.is_none();
                    claim.epochs.push(step.as_ref().map(|_| seat.epoch));
                    claim.writes.extend(step.map(|step| (at, step.position)));
                }
            }
        }
        Ok(Some((sent, claim)))
    }

    fn decoding(&self, seats: &[Seat]) -> Option<Work> {
        let steps: Vec<_> = seats
            .iter()
            .map(|seat| seat.step(&self.table.model.0, self.table.limits.context))
            .collect();
        let begun = seats.iter().zip(&steps).all(|(seat, step)| seat.has_begun || step.is_none());
        steps.iter().any(Option::is_some).then_some(Work::Decode { steps, begun })
    }

    /// The next chunk of the prompt that has least left. What any seat has in its cache is copied, not computed.
    fn prompting(&self, seats: &[Seat]) -> Option<Work> {
        /// Copying fewer saves nothing, since a chunk is padded to this many.
        const LEAST_COPY: usize = 16;
        if let Some((to, _, positions)) =
            self.to_store.clone().filter(|it| seats[it.0].epoch == it.1)
        {
            return Some(Work::Store { to, positions });
        }
        let waiting = seats.iter().enumerate().filter(|(_, seat)| !seat.to_prefill().is_empty());
        let (to, seat) = waiting.min_by_key(|(_, seat)| seat.to_prefill().len())?;
        let (start, left) = (seat.computed, seat.to_prefill());
        let next = &left[..left.len().min(self.table.limits.chunk())];
        let shared = seats
            .iter()
            .map(|other| common_prefix(other.cached(), &seat.tokens[..start + next.len()]));
        Some(match shared.enumerate().max_by_key(|&(_, end)| end) {
            Some((from, end)) if end >= start + LEAST_COPY.min(next.len()) => {
                Work::Fetch { from, to, positions: start..end }
            }
            _ => {
                // Where the prompt's last token fits in too, its step has little left to do.
                let begins = left.len() < self.table.limits.chunk();
                let tokens = seat.tokens[start..][..next.len() + usize::from(begins)].to_vec();
                Work::Prefill { seat: to, start, tokens, begins }
            }
        })
    }

    /// Takes in what the oldest work has given, and says whether it was a step that counts.
    fn confirm(&mut self, tokens: &[i32]) -> Result<bool> {
        let (_, Claim { epochs, .. }) = self.unconfirmed.front().expect("its read has ended");
        let (table, is_step) = (self.table.clone(), !epochs.is_empty());
        let mut seats = table.seats();
        let is_due = |&(at, _): &(usize, i32)| epochs.get(at) == Some(&Some(seats[at].epoch));
        let due: Vec<_> = tokens.iter().copied().enumerate().filter(is_due).collect();
        if let Some(wider) = self.batch.in_f32().wider().filter(|_| due.iter().any(|it| it.1 < 0)) {
            drop(seats);
            self.undo();
            self.rebuild(wider)?;
            let mut known = table.model.0.in_f32();
            *known = wider.max(*known);
            return Ok(false);
        }
        self.unconfirmed.pop_front();
        let mut outcome = Ok(is_step);
        for (at, token) in due {
            if let Ok(token) = u32::try_from(token) {
                seats[at].accept(token, &table.model.0, table.limits.context);
            } else {
                seats[at].end(Finish::Failed);
                seats[at].go_back(0);
                outcome = Err(Error::NotFinite { name: table.model.0.name.clone() });
            }
        }
        outcome
    }

    /// Takes every seat back to before the work that is not confirmed.
    fn undo(&mut self) {
        let job = self.job.take().map(|(_, claim)| claim);
        let claims: Vec<_> =
            self.unconfirmed.drain(..).map(|(_, claim)| claim).chain(job).collect();
        let mut seats = self.table.seats();
        for (seat, position) in claims.into_iter().flat_map(|claim| claim.writes) {
            seats[seat].go_back(position);
        }
        self.to_store = None;
    }

    /// Starts again with empty caches, which the seats fill from their tokens.
    fn rebuild(&mut self, in_f32: InF32) -> Result<()> {
        let Table { model, limits, .. } = &*self.table;
        self.batch = model.0.device.with(|| Batch::new(model, *limits, in_f32))?;
        self.table.seats().iter_mut().for_each(|seat| seat.go_back(0));
        Ok(())
    }

    /// Leaves the dialogue able to go on after an error, and gives that back unless it was only a dropped frame's.
    fn recover(&mut self, error: Error) -> Result<()> {
        self.undo();
        match &error {
            Error::Torch(error) if is_lost(error) => return Ok(()),
            Error::Torch(torch::Error::Device { .. }) => self.end_replies(Finish::Failed),
            _ => {}
        }
        Err(error)
    }

    fn end_replies(&self, finish: Finish) {
        self.table.seats().iter_mut().for_each(|seat| seat.end(finish));
    }
}

/// Whether an error only says that earlier work has not run.
fn is_lost(error: &torch::Error) -> bool {
    matches!(error, torch::Error::Discarded { .. } | torch::Error::Cancelled { .. })
}

impl Drop for Dialogue {
    fn drop(&mut self) {
        self.end_replies(Finish::Cancelled);
    }
}

impl fmt::Debug for Dialogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialogue").field("limits", &self.table.limits).finish_non_exhaustive()
    }
}
