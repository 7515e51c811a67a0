//! Sends work to the GPU, and hands each token to its seat.
//!
//! Work is counted as done when it is sent, so that more can follow at once. It only writes positions that no seat
//! counted on before. So when any is lost, the seats go back to before all that is unconfirmed, and it is sent again.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use torch::{Job, Read, Tensor};

use crate::arithmetic::InF32;
use crate::batch::{Batch, Work};
use crate::caches::Caches;
use crate::sampler::DRAWN;
use crate::schedule::{Claim, Pace, Schedule};
use crate::table::Table;
use crate::turn::{Purpose, Turn};
use crate::{Conversation, Error, Finish, Message, Model, Reply, Result, Saved, Tool};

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
    /// How many conversations can reply at once. Each seat has a cache, and a step of decoding computes them all, idle or not.
    pub fn seats(self, seats: usize) -> Self {
        Self { seats, ..self }
    }

    /// The most tokens that the model sees of one conversation.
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
pub(crate) struct Shared {
    pub(crate) model: Model,
    pub(crate) limits: Limits,
    table: Mutex<Table>,
}

impl Shared {
    pub(crate) fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Runs the [`Conversation`]s with one model, in one batch.
pub struct Dialogue {
    shared: Arc<Shared>,
    batch: Batch,
    schedule: Schedule,
    job: Option<(Job<torch::Result<Tensor>>, Claim)>,
    /// The work that has been dispatched, and may yet turn out to be lost, oldest first. A read says that it has run.
    /// Work that went straight to the queue needs none, and is lost only with what came before it.
    unconfirmed: VecDeque<(Option<Read<i32>>, Claim)>,
    /// Whether work that was left half done may have made the caches unusable.
    is_damaged: bool,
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
        // The vocabulary is indexed meanwhile. A model with no tokenizer has none to index.
        let _ = model.grammars();
        let in_f32 = *model.0.in_f32();
        let batch = model.0.device.with(|| Batch::new(model, limits, in_f32))?;
        let table = Mutex::new(Table::new(seats));
        Ok(Self {
            shared: Arc::new(Shared { model: model.clone(), limits, table }),
            batch,
            schedule: Schedule::default(),
            job: None,
            unconfirmed: VecDeque::new(),
            is_damaged: false,
        })
    }

    /// The GPU memory of its caches and of its largest piece of work, beside the model's weights.
    pub fn gpu_bytes(&self) -> u64 {
        self.batch.bytes()
    }

    /// A conversation with this system prompt, unless that is empty. Control tokens in it are taken as such.
    /// There can be any number, since only a reply needs a seat.
    pub fn conversation(&self, system: &str) -> Result<Conversation> {
        let system = (!system.is_empty()).then(|| Message::system(system));
        Ok(Conversation::new(&self.shared, system.into_iter().collect()))
    }

    /// A conversation that goes on from where it was [saved](Conversation::save). Its first reply computes its messages again.
    ///
    /// # Errors
    /// [`Error::Request`] if the save is damaged, or names an adapter that the model lacks.
    pub fn restore(&self, saved: &Saved) -> Result<Conversation> {
        Conversation::restore(&self.shared, saved.clone())
    }

    /// Checks a reply for a conversation with these tools, and compiles the grammar that it is held to. That takes some
    /// milliseconds, which the first such reply would otherwise spend in a frame. A model keeps its 64 latest grammars.
    pub fn prepare(&self, reply: &Reply, tools: &[Tool]) -> Result<()> {
        Tool::check_all(tools)?;
        Turn::new(&self.shared.model, reply, Purpose::Answer(tools)).map(drop)
    }

    /// Whether any reply is unfinished.
    pub fn is_busy(&self) -> bool {
        self.shared.table().is_busy()
    }

    /// Hands out the tokens that have arrived, and dispatches about `budget` of GPU time, on the queue or inside
    /// [`Device::record`](torch::Device::record). Call it once a frame. It never waits for the GPU.
    ///
    /// Speakers get as many tokens as fit, with up to 32 on their way. What it has put in an encoder that is then
    /// dropped is done again.
    ///
    /// # Errors
    /// After [`Error::Torch`] for a lack of memory nothing is lost, and the next call tries again. After
    /// [`Error::NotFinite`] or [`Error::Request`] one reply has failed, and after a failure of the device all have.
    pub fn advance(&mut self, budget: Duration) -> Result<()> {
        self.advance_within(&mut budget.max(Duration::from_nanos(1)))
    }

    /// As [`advance`](Self::advance), but it takes the time that it dispatches out of `budget`, so that other work can
    /// have the rest. With none, it only hands out tokens.
    pub fn advance_within(&mut self, budget: &mut Duration) -> Result<()> {
        self.try_advance(budget).or_else(|error| self.recover(error))
    }

    fn try_advance(&mut self, budget: &mut Duration) -> Result<()> {
        self.collect()?;
        self.make_way();
        while !budget.is_zero() {
            if self.job.is_none() {
                self.start_job()?;
            }
            if !self.advance_job(budget)? {
                break;
            }
        }
        Ok(())
    }

    fn start_job(&mut self) -> Result<()> {
        let started = self.start(Pace::FRAMES, |batch, work| {
            let uploaded = batch.upload(work)?.then(|| batch.receipt()).transpose()?;
            Ok((uploaded.map(|it| it.read()), torch::job(|| batch.run_with_receipt(work))?))
        })?;
        if let Some(((uploaded, job), claim)) = started {
            self.unconfirmed.extend(uploaded.map(|read| (Some(read), Claim::default())));
            self.job = Some((job, claim));
        }
        Ok(())
    }

    /// Confirms the work whose reads have arrived.
    fn collect(&mut self) -> Result<()> {
        while let Some(result) = self
            .unconfirmed
            .front_mut()
            .and_then(|(read, _)| read.as_mut().map_or(Some(Ok(Vec::new())), Read::try_take))
        {
            self.confirm(&result?)?;
        }
        Ok(())
    }

    /// Gives up the job, if a higher priority is waiting for its first token.
    fn make_way(&mut self) {
        let mut table = self.shared.table();
        table.reseat();
        let outranked =
            self.job.take_if(|(_, claim)| self.schedule.interrupts(claim, &table.seats));
        if let Some((job, claim)) = outranked {
            job.abandon();
            self.schedule.give_up(claim, &mut table.seats);
        }
    }

    /// Says whether there was a job, and that was the last of it.
    fn advance_job(&mut self, budget: &mut Duration) -> Result<bool> {
        let Some((job, _)) = &mut self.job else { return Ok(false) };
        let outcome = job.advance_within(budget).and_then(Option::transpose);
        if let Some(result) = outcome.inspect_err(|error| self.is_damaged |= is_lost(error))? {
            let read = result.read();
            self.unconfirmed.extend(self.job.take().map(|(_, claim)| (Some(read), claim)));
        }
        Ok(self.job.is_none())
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
            self.collect()?;
            self.advance_job(&mut { Duration::MAX })?;
        }
        let send =
            |batch: &mut Batch, work: &Work| batch.upload(work).and_then(|_| batch.run(work));
        while let Some((tokens, claim)) = self.start(Pace::WAITING, send)? {
            if tokens.is_some() || !self.unconfirmed.is_empty() {
                self.unconfirmed.push_back((tokens.map(|it| it.read()), claim));
            }
        }
        let result = match self.unconfirmed.front_mut() {
            None => return Ok(true),
            Some((None, _)) => Vec::new(),
            Some((Some(read), _)) => {
                // A thread that sleeps can wake later than the next step ends. A software adapter needs the core.
                let (start, polls) = (Instant::now(), !self.shared.model.0.device.is_software());
                let attempt = || (polls && start.elapsed() < POLLING).then(|| read.try_take());
                let polled = std::iter::from_fn(attempt).flatten().next();
                polled.unwrap_or_else(|| pollster::block_on(read))?
            }
        };
        self.confirm(&result)
    }

    /// Passes the next piece of work to `send`, and counts it as done.
    fn start<R>(
        &mut self,
        pace: Pace,
        send: impl FnOnce(&mut Batch, &Work) -> torch::Result<R>,
    ) -> Result<Option<(R, Claim)>> {
        let Shared { model, limits, .. } = &*self.shared;
        model.0.check_whole()?;
        if self.is_damaged {
            self.shared.table().seats.iter_mut().for_each(|seat| seat.go_back(0));
            model.0.device.with(|| self.batch.clear())?;
            self.is_damaged = false;
        }
        let ahead = self.unconfirmed.iter().filter(|(_, claim)| !claim.steps.is_empty()).count();
        let mut table = self.shared.table();
        table.reseat();
        let Some((work, claim)) = self.schedule.next(&mut table.seats, *limits, pace, ahead) else {
            return Ok(None);
        };
        drop(table);
        match model.0.device.with(|| send(&mut self.batch, &work)) {
            Ok(sent) => Ok(Some((sent, claim))),
            Err(error) => {
                // The error undoes all that is unconfirmed.
                self.unconfirmed.push_back((None, claim));
                self.is_damaged |= is_lost(&error);
                Err(error.into())
            }
        }
    }

    /// Takes in what the oldest work has given, and says whether anyone has got a token.
    fn confirm(&mut self, drawn: &[i32]) -> Result<bool> {
        let (_, claim) = self.unconfirmed.front().expect("its read has ended");
        let shared = self.shared.clone();
        let mut table = shared.table();
        let mut due = (claim.steps.iter().zip(&table.seats).zip(drawn.chunks(DRAWN)))
            .filter(|((sent, seat), _)| sent.as_ref().is_some_and(|sent| seat.awaits(sent)));
        if let Some(wider) = self.batch.in_f32().wider().filter(|_| due.any(|it| it.1[0] < 0)) {
            drop(table);
            self.undo();
            self.rebuild(wider)?;
            let mut known = shared.model.0.in_f32();
            *known = wider.max(*known);
            return Ok(false);
        }
        let (_, claim) = self.unconfirmed.pop_front().expect("its read has ended");
        let mut outcome = Ok(false);
        for ((sent, seat), drawn) in
            claim.steps.iter().zip(&mut table.seats).zip(drawn.chunks(DRAWN))
        {
            if let Some(sent) = sent.as_ref().filter(|sent| seat.awaits(sent)) {
                let counts = seat.accept(sent, drawn, &shared.model, shared.limits.context);
                outcome = outcome.and_then(|any| Ok(counts? || any));
            }
        }
        outcome
    }

    /// Takes every seat back to before the work that is not confirmed.
    fn undo(&mut self) {
        let job = self.job.take().map(|(_, claim)| claim);
        let claims: Vec<_> =
            self.unconfirmed.drain(..).map(|(_, claim)| claim).chain(job).collect();
        let seats = &mut self.shared.table().seats;
        for (seat, position) in claims.into_iter().flat_map(|claim| claim.writes) {
            seats[seat].go_back(position);
        }
        self.schedule.forget_copies(seats);
    }

    /// Starts again with empty caches, which the seats fill from their tokens.
    fn rebuild(&mut self, in_f32: InF32) -> Result<()> {
        let Shared { model, limits, .. } = &*self.shared;
        self.batch = model.0.device.with(|| Batch::new(model, *limits, in_f32))?;
        self.shared.table().seats.iter_mut().for_each(|seat| seat.go_back(0));
        Ok(())
    }

    /// Leaves the dialogue able to go on after an error, and gives that back unless it was only a dropped frame's.
    fn recover(&mut self, error: Error) -> Result<()> {
        self.undo();
        match &error {
            Error::Torch(error) if is_lost(error) => return Ok(()),
            Error::Torch(torch::Error::Device { .. }) => {
                self.shared.table().end_all(Finish::Failed)
            }
            _ => {}
        }
        Err(error)
    }
}

/// Whether an error only says that earlier work has not run.
fn is_lost(error: &torch::Error) -> bool {
    matches!(error, torch::Error::Discarded { .. } | torch::Error::Cancelled { .. })
}

impl Drop for Dialogue {
    fn drop(&mut self) {
        let mut table = self.shared.table();
        table.is_closed = true;
        table.end_all(Finish::Cancelled);
    }
}

impl fmt::Debug for Dialogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialogue").field("limits", &self.shared.limits).finish_non_exhaustive()
    }
}
