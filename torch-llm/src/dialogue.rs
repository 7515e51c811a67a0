//! Chooses the next piece of work, and hands each token to its seat.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use torch::{Job, Read, Tensor};

use crate::batch::{Batch, Work};
use crate::seat::{Seat, common_prefix};
use crate::{Conversation, Error, Model, Result};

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

/// For each seat, its epoch if it has a token in a step of decoding.
type Epochs = Vec<Option<u64>>;

/// Runs the [`Conversation`]s with one model, in one batch.
pub struct Dialogue {
    table: Arc<Table>,
    batch: Batch,
    job: Option<(Job<torch::Result<Option<Tensor>>>, Epochs)>,
    reads: VecDeque<(Read<i32>, Epochs)>,
    /// Prompts and steps of decoding take turns.
    has_just_decoded: bool,
    /// The seat that the last fetch was for, its epoch then, and the positions.
    to_store: Option<(usize, u64, Range<usize>)>,
}

impl Dialogue {
    /// Allocates the caches and compiles every kernel, which can take seconds. Nothing is compiled after that.
    pub fn new(model: &Model, limits: Limits) -> Result<Self> {
        let Limits { seats, context, prompt_chunk } = limits;
        let network = &model.0.network;
        let elements = [seats, context, 2 * network.config.kv_heads * network.head]
            .into_iter()
            .try_fold(1_usize, usize::checked_mul);
        if prompt_chunk == 0
            || !elements.is_some_and(|count| (1..=i32::MAX as usize).contains(&count))
        {
            return Err(Error::request(format!(
                "{limits:?} has a 0, or makes a cache of more than 2³¹ elements"
            )));
        }
        let batch = model.0.device.with(|| Batch::new(model, limits))?;
        let seats = Mutex::new((0..seats).map(|_| Seat::default()).collect());
        let table = Arc::new(Table { model: model.clone(), limits, seats });
        Ok(Self {
            table,
            batch,
            job: None,
            reads: VecDeque::new(),
            has_just_decoded: false,
            to_store: None,
        })
    }

    /// The GPU memory of its caches and of its largest piece of work, beside the model's weights.
    pub fn gpu_bytes(&self) -> u64 {
        self.batch.bytes()
    }

    /// Takes a seat, with this system prompt unless that is empty.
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
    /// One call finishes at most one step of decoding or one chunk of a prompt.
    pub fn advance(&mut self, budget: Duration) -> Result<()> {
        while let Some(tokens) = self.reads.front_mut().and_then(|(read, _)| read.try_take()) {
            self.deliver(tokens)?;
        }
        if self.job.is_none() {
            self.job = self.start(|batch, work| torch::job(|| batch.run(work)))?;
        }
        let Some((job, _)) = &mut self.job else { return Ok(()) };
        if let Some(outcome) = job.advance(budget)? {
            let (_, epochs) = self.job.take().expect("it is there");
            self.await_tokens(outcome, epochs)?;
        }
        Ok(())
    }

    /// Works with no budget, and blocks until there is another token or nothing is left to do. This is for
    /// programs with no frames. A browser cannot block, and calls [`advance`](Self::advance).
    pub fn wait(&mut self) -> Result<()> {
        while self.job.is_some() {
            self.advance(Duration::MAX)?;
        }
        while let Some((tokens, epochs)) = self.start(|batch, work| batch.run(work))? {
            self.await_tokens(Ok(tokens), epochs)?;
        }
        let Some((read, _)) = self.reads.front_mut() else { return Ok(()) };
        // A thread that sleeps can wake later than the next step ends. A software adapter needs the core.
        let (start, polls) = (Instant::now(), !self.table.model.0.device.is_software());
        let attempts =
            std::iter::from_fn(|| (polls && start.elapsed() < POLLING).then(|| read.try_take()));
        let polled = attempts.flatten().next();
        let tokens = polled.unwrap_or_else(|| pollster::block_on(read));
        self.deliver(tokens)
    }

    /// Passes the next piece of work to `send`, and if that takes it, counts it as done.
    fn start<R>(
        &mut self,
        send: impl FnOnce(&mut Batch, &Work) -> torch::Result<R>,
    ) -> Result<Option<(R, Epochs)>> {
        let mut seats = self.table.seats();
        let decoding = || self.decoding(&seats).filter(|_| self.reads.len() < MAX_AHEAD);
        let work = match self.has_just_decoded {
            true => self.prompting(&seats).or_else(decoding),
            false => decoding().or_else(|| self.prompting(&seats)),
        };
        let Some(work) = work else { return Ok(None) };
        let sent = self.table.model.0.device.with(|| send(&mut self.batch, &work))?;

        self.has_just_decoded = matches!(work, Work::Decode { .. });
        let mut epochs = Epochs::new();
        match work {
            Work::Prefill { seat, tokens, begins, .. } => {
                seats[seat].computed += tokens.len() - usize::from(begins);
                seats[seat].has_begun = begins;
            }
            Work::Fetch { to, positions, .. } => {
                self.to_store = Some((to, seats[to].epoch, positions))
            }
            Work::Store { to, positions } => {
                (seats[to].computed, self.to_store) = (positions.end, None)
            }
            Work::Decode { steps, .. } => {
                for (seat, step) in seats.iter_mut().zip(steps) {
                    seat.computed += usize::from(step.is_some());
                    seat.has_begun &= step.is_none();
                    epochs.push(step.map(|_| seat.epoch));
                }
            }
        }
        Ok(Some((sent, epochs)))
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

    fn await_tokens(
        &mut self,
        outcome: torch::Result<Option<Tensor>>,
        epochs: Epochs,
    ) -> Result<()> {
        let tokens = outcome.inspect_err(|_| self.forget_caches())?;
        self.reads.extend(tokens.map(|tokens| (tokens.read(), epochs)));
        Ok(())
    }

    /// Ends the oldest read.
    fn deliver(&mut self, tokens: torch::Result<Vec<i32>>) -> Result<()> {
        let (_, epochs) = self.reads.pop_front().expect("a read has ended");
        let tokens = tokens.inspect_err(|_| self.forget_caches())?;
        for ((seat, epoch), token) in self.table.seats().iter_mut().zip(epochs).zip(tokens) {
            if epoch == Some(seat.epoch) {
                seat.accept(token.cast_unsigned(), &self.table.model.0, self.table.limits.context)?;
            }
        }
        Ok(())
    }

    /// After work that was counted as done has failed, no cache can be trusted, and no reply can go on.
    fn forget_caches(&self) {
        for seat in self.table.seats().iter_mut() {
            seat.end(crate::Finish::Cancelled);
            seat.computed = 0;
        }
    }
}

impl Drop for Dialogue {
    fn drop(&mut self) {
        self.forget_caches();
    }
}

impl fmt::Debug for Dialogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialogue").field("limits", &self.table.limits).finish_non_exhaustive()
    }
}
