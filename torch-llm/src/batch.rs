//! What the GPU keeps for all the seats, and the work on that.
//!
//! Each seat has `context` rows of every cache. Positions are tensors, and -1 marks a row that is idle, so the
//! work has the same shapes whoever is talking.

use std::ops::Range;
use std::sync::Arc;

use torch::prelude::*;
use torch::{Capture, Result};

use crate::arithmetic::InF32;
use crate::caches::{Caches, write_rows, zeros};
use crate::guide::Mask;
use crate::model::Loaded;
use crate::sampler::{MASKS, Sampler, Step, mask_words};
use crate::{Limits, Model};

pub(crate) enum Work {
    /// Fills a seat's cache from `start` on. Its last token may be that of the reply's first step, which it then begins.
    Prefill { seat: usize, start: usize, tokens: Vec<u32>, adapter: Option<usize> },
    /// Copies a part of one seat's cache aside, for another seat. Work that read and wrote the same cache
    /// could not do so in place.
    Fetch { from: usize, positions: Range<usize> },
    /// Writes what was last fetched.
    Store { to: usize, positions: Range<usize> },
    /// One token for each seat that has a step. Where a prefill has `begun` each of those, only the last layer is left.
    /// The steps need the `masks` to be uploaded first, each to its slot among those of all seats.
    Decode { steps: Vec<Option<Step>>, begun: bool, masks: Vec<(Mask, usize)> },
}

/// The forms of a step of decoding.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// Every position is under [`NEAR`], and the rest of the context is left out.
    Near,
    Far,
    /// The last layer alone.
    Begun,
}

/// Attention splits a long context among workgroups and joins the parts, which does not pay for fewer keys than this.
const NEAR: usize = 512;

pub(crate) struct Batch {
    state: State,
    /// One for each [`Pass`], and if the model has adapters, the same again with those.
    captures: Vec<[Capture; 3]>,
    fetched: Vec<Tensor>,
    bytes: u64,
}

struct State {
    model: Arc<Loaded>,
    limits: Limits,
    in_f32: InF32,
    sampler: Sampler,
    caches: Caches,
    /// The token of each of the caches' rows, and then each seat's masks. The sampler has no binding to spare for those.
    history: Param,
    /// The token that each seat drew last.
    drawn: Param,
    /// What the last layer takes for the last token of each seat's latest prefill.
    begun: Param,
}

impl State {
    fn buffers(&self) -> impl Iterator<Item = &Param> {
        self.caches.buffers().chain([&self.history])
    }

    /// Prompts are padded to one of a few lengths, whose kernels are all compiled at the start.
    fn chunks(&self) -> impl Iterator<Item = usize> {
        let longest = self.limits.chunk();
        [16, 64].into_iter().filter(move |&it| it < longest).chain([longest])
    }

    /// The first few layers are a scope of their own, which the GPU works on while the others are recorded.
    #[profiled]
    fn prefill(
        &self,
        seat: usize,
        start: usize,
        tokens: &[u32],
        adapter: Option<usize>,
    ) -> Result<()> {
        let (network, positions) = (&self.model.network, start..start + tokens.len());
        let (early, last) = (network.config.layers / 8, network.config.layers - 1);
        let count = self.chunks().find(|&it| it >= tokens.len()).expect("it is at most a chunk");
        let padded: Vec<_> =
            tokens.iter().map(|&it| it as i32).chain(std::iter::repeat(0)).take(count).collect();
        let x = try_scope!({
            let tokens = torch::tensor(&padded, [count]);
            let forward =
                self.caches.chunk(tokens.scope(), seat, &positions, count).adapted(adapter);
            write_rows(&self.history, forward.rows(), tokens);
            escape!(forward.through(0..early, forward.embedded(tokens)))
        })?;
        try_scope!({
            let x = lift!(x);
            let forward = self.caches.chunk(x.scope(), seat, &positions, count).adapted(adapter);
            let x = forward.through(early..last, x);
            self.begun.assign_at(0, seat, x.select(0, positions.len() - 1));
            // Only its cache is kept, so the rest of this layer is never run.
            let _ = forward.through(last..last + 1, x);
        })
    }

    #[scoped(try)]
    fn fetch(&self, seat: usize, positions: &Range<usize>) -> Result<Vec<Tensor>> {
        let rows =
            self.caches.rows(lift!(self.drawn).scope(), seat, positions, self.limits.chunk());
        Ok(escape!(
            self.buffers()
                .map(|buffer| lift!(buffer).index_select_or_zero(0, rows))
                .collect::<Vec<_>>()
        ))
    }

    #[scoped(try)]
    fn store(&self, seat: usize, positions: &Range<usize>, fetched: &[Tensor]) -> Result<()> {
        let rows =
            self.caches.rows(lift!(self.drawn).scope(), seat, positions, self.limits.chunk());
        self.buffers().zip(fetched).for_each(|(buffer, own)| write_rows(buffer, rows, lift!(own)));
        Ok(())
    }

    #[profiled]
    #[scoped(try)]
    fn upload_mask(&self, words: &[u32], slot: usize) -> Result<()> {
        let first = self.limits.seats * self.limits.context + slot * words.len();
        let words: Vec<_> = words.iter().map(|&word| word as i32).collect();
        let words = torch::tensor(&words, [words.len()]);
        write_rows(&self.history, torch::arange(words.size(0)) + first, words);
        Ok(())
    }

    /// `steps` has each seat's [`Step::words`].
    #[profiled]
    #[scoped]
    fn decode(
        &self,
        #[shape(seats, Step::WORDS)] steps: &Tensor,
        pass: Pass,
        adapts: bool,
    ) -> Tensor {
        let (network, context) = (&self.model.network, self.limits.context);
        let (given, positions) = (steps.select(1, 0), steps.select(1, 1));
        let tokens = given.ge(0).where_cond(given, &self.drawn);
        let seen = if pass == Pass::Near { context.min(NEAR) } else { context };
        let mut forward = self.caches.step(positions, seen);
        if adapts {
            forward = forward.adapted_each(steps.select(1, Step::ADAPTER));
        }
        let hidden = match network.config.layers {
            all if pass == Pass::Begun => forward.through(all - 1..all, lift!(self.begun)),
            all => {
                write_rows(&self.history, forward.rows(), tokens);
                forward.through(0..all, forward.embedded(tokens))
            }
        };
        let (history, logits) = (lift!(self.history), forward.logits(hidden));
        let [drawn, next] = self.sampler.sample(logits, history, lift!(steps), lift!(self.drawn));
        self.drawn.assign(drawn);
        escape!(next)
    }
}

impl Batch {
    /// Allocates on the default device, and compiles every kernel.
    pub(crate) fn new(model: &Model, limits: Limits, in_f32: InF32) -> Result<Self> {
        let (network, seats, rows) =
            (&model.0.network, limits.seats, limits.seats * limits.context);
        let mask = vec![0; mask_words(network.vocabulary)];
        let masks = seats * MASKS * mask.len();
        let state = State {
            model: model.0.clone(),
            limits,
            in_f32,
            sampler: Sampler::new()?,
            caches: Caches::new(model, seats, limits.context, in_f32)?,
            history: Param::buffer(zeros(&[rows + masks], DType::I32)?),
            drawn: Param::buffer(zeros(&[seats], DType::I32)?),
            begun: Param::buffer(zeros(&[seats, network.width], DType::F32)?),
        };

        let steps = zeros(&[seats, Step::WORDS], DType::I32)?;
        let (mut captures, mut working) = (Vec::new(), 0);
        // All of a model's adapters share their kernels.
        for adapter in [None, Some(0)].into_iter().take(1 + model.adapters().len()) {
            let capture = |pass| {
                torch::capture(&[("steps", &steps)], |it| {
                    [state.decode(&it[0], pass, adapter.is_some())]
                })
            };
            let passes = [capture(Pass::Near)?, capture(Pass::Far)?, capture(Pass::Begun)?];
            working = passes.iter().map(Capture::arena_bytes).fold(working, u64::max);
            captures.push(passes);
            for count in state.chunks() {
                let prefill = torch::dry_run(|| state.prefill(0, 0, &vec![0; count], adapter));
                prefill.compile()?;
                working = working.max(prefill.arena_bytes() + (4 * count * network.width) as u64);
            }
        }
        state.store(0, &(0..0), &state.fetch(0, &(0..0))?)?;
        state.upload_mask(&mask, 0)?;

        let kept: usize = state.buffers().map(|it| it.shape().numel() * it.dtype().size()).sum();
        let fetched = (kept - 4 * masks) / rows * limits.chunk();
        let bytes = (kept + fetched + 4 * seats * network.width) as u64 + working;
        Ok(Self { state, captures, fetched: Vec::new(), bytes })
    }

    /// Overwrites all that it keeps, which makes it usable again after work that was left half done.
    pub(crate) fn clear(&self) -> Result<()> {
        let State { drawn, begun, .. } = &self.state;
        for buffer in self.state.buffers().chain([drawn, begun]) {
            let new = zeros(&buffer.shape(), buffer.dtype())?;
            try_scope!({ buffer.assign(&new) })?;
        }
        Ok(())
    }

    pub(crate) fn in_f32(&self) -> InF32 {
        self.state.in_f32
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// A tensor whose read says that the work before it has run.
    pub(crate) fn receipt(&self) -> Result<Tensor> {
        zeros(&[self.state.limits.seats], DType::I32)
    }

    /// Sends the masks that some work needs, and says whether there were any. This must be no part of the work's job,
    /// which could not write one tensor in place twice.
    pub(crate) fn upload(&self, work: &Work) -> Result<bool> {
        let Work::Decode { masks, .. } = work else { return Ok(false) };
        masks.iter().try_for_each(|(mask, slot)| self.state.upload_mask(mask.words(), *slot))?;
        Ok(!masks.is_empty())
    }

    /// As [`Self::run`], but any work gives a tensor, whose read says that it has run.
    pub(crate) fn run_with_receipt(&mut self, work: &Work) -> Result<Tensor> {
        self.run(work)?.map_or_else(|| self.receipt(), Ok)
    }

    /// Sends the work to the queue, or to the job around this call. A step of decoding gives its tokens.
    pub(crate) fn run(&mut self, work: &Work) -> Result<Option<Tensor>> {
        let (steps, pass) = match work {
            Work::Prefill { seat, start, tokens, adapter } => {
                return self.state.prefill(*seat, *start, tokens, *adapter).map(|()| None);
            }
            Work::Fetch { from, positions, .. } => {
                self.fetched.clear();
                self.fetched = self.state.fetch(*from, positions)?;
                return Ok(None);
            }
            Work::Store { to, positions } => {
                self.state.store(*to, positions, &self.fetched)?;
                self.fetched.clear();
                return Ok(None);
            }
            Work::Decode { steps, begun, .. } => {
                let is_near = steps.iter().flatten().all(|step| step.position < NEAR);
                let whole = if is_near { Pass::Near } else { Pass::Far };
                (steps, if *begun { Pass::Begun } else { whole })
            }
        };
        let adapts = steps.iter().flatten().any(|step| step.adapter.is_some());
        let words = steps.iter().flat_map(|step| Step::words(step.as_ref()));
        let bytes: Vec<_> = words.flat_map(u32::to_le_bytes).collect();
        let steps = Tensor::from_le_bytes::<i32>(&bytes, [steps.len(), Step::WORDS])?;
        Ok(self.captures[usize::from(adapts)][pass as usize].replay(&[&steps])?.first().cloned())
    }
}
