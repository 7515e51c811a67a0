//! What the GPU keeps for all the seats, and the work on that.
//!
//! Each seat has `context` rows of every cache. Positions are tensors, and -1 marks a row that is idle, so the
//! work has the same shapes whoever is talking.

use std::ops::Range;
use std::sync::Arc;

use torch::prelude::*;
use torch::{Capture, Result};

use crate::arithmetic::{Arithmetic, InF32};
use crate::heads::Heads;
use crate::model::Loaded;
use crate::sampler::{Sampler, Step};
use crate::source::Config;
use crate::{Limits, Model};

pub(crate) enum Work {
    /// Fills a seat's cache from `start` on. If it `begins` the reply, its last token is that of the first step.
    Prefill { seat: usize, start: usize, tokens: Vec<u32>, begins: bool },
    /// Copies a part of one seat's cache aside, for another seat. Work that read and wrote the same cache
    /// could not do so in place.
    Fetch { from: usize, to: usize, positions: Range<usize> },
    /// Writes what was last fetched.
    Store { to: usize, positions: Range<usize> },
    /// One token for each seat that has a step. Where a prefill has `begun` each of those, only the last layer is left.
    Decode { steps: Vec<Option<Step>>, begun: bool },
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
    /// One for each [`Pass`].
    captures: [Capture; 3],
    fetched: Vec<Tensor>,
    bytes: u64,
}

struct State {
    model: Arc<Loaded>,
    limits: Limits,
    in_f32: InF32,
    sampler: Sampler,
    /// For each layer, `[seats * context, heads, size]` with the heads of keys and then those of values.
    caches: Vec<Param>,
    /// The token of each of those rows.
    history: Param,
    /// The token that each seat drew last.
    drawn: Param,
    /// What the last layer takes for the last token of each seat's latest prefill.
    begun: Param,
}

fn write_rows<'s>(to: &Param, rows: Temp<'s>, values: Temp<'s>) {
    to.assign(rows.scope().lift(to).index_copy_or_skip(0, rows, values));
}

fn zeros(shape: &[usize], dtype: DType) -> Result<Tensor> {
    try_scope!({ escape!(torch::scalar(0).to_dtype(dtype).expand(shape)) })
}

impl State {
    /// A tensor whose read says that the work before it has run.
    fn receipt(&self) -> Result<Tensor> {
        zeros(&[self.limits.seats], DType::I32)
    }

    fn buffers(&self) -> impl Iterator<Item = &Param> {
        self.caches.iter().chain([&self.history])
    }

    /// Prompts are padded to one of a few lengths, whose kernels are all compiled at the start.
    fn chunks(&self) -> impl Iterator<Item = usize> {
        let longest = self.limits.chunk();
        [16, 64].into_iter().filter(move |&it| it < longest).chain([longest])
    }

    /// The rows of a seat at these positions, and -1 for the rest of `count`.
    fn rows<'s>(
        &self,
        scope: torch::Scope<'s>,
        seat: usize,
        positions: &Range<usize>,
        count: usize,
    ) -> Temp<'s> {
        let at = scope.arange(count);
        at.lt(positions.len()).where_cond(at + (seat * self.limits.context + positions.start), -1)
    }

    /// For each head of the tokens in these `rows`, its place among those of a cache. A query has none.
    fn slots<'s>(&self, rows: Temp<'s>) -> Temp<'s> {
        let Config { heads, kv_heads, .. } = self.model.network.config;
        let shape = [rows.size(0), heads + 2 * kv_heads];
        let (rows, own) =
            (rows.unsqueeze(1).expand(shape), rows.scope().arange(shape[1]).expand(shape));
        (rows.ge(0) & own.ge(heads)).where_cond(rows * (2 * kv_heads) + own - heads, -1)
    }

    /// Writes a layer's keys and values, and gives all that it has as `[seats, heads, context, size]`.
    fn remember<'s>(&self, layer: usize, slots: Temp<'s>, new: &Heads<'s>) -> [Temp<'s>; 2] {
        let (cache, scope) = (&self.caches[layer], slots.scope());
        // Each product is written whole, which its own kernel can do.
        for (heads, product) in new.with_keys_or_values() {
            let slots =
                slots.narrow(1, heads.start, heads.len()).unsqueeze(2).expand(product.shape());
            let [all, slots, product] =
                [scope.lift(cache), slots, product].map(|it| it.flatten(0, 1));
            cache.assign(all.scatter_or_skip(0, slots, product).reshape(cache.shape()));
        }
        let all = scope.lift(cache).unflatten(0, [self.limits.seats, self.limits.context]);
        let heads = self.model.network.config.kv_heads;
        [0, heads].map(|first| all.narrow(2, first, heads).transpose(1, 2))
    }

    /// Takes a padded chunk, whose tokens are at a seat's `positions`, through some layers.
    fn through<'s>(
        &self,
        layers: Range<usize>,
        x: Temp<'s>,
        seat: usize,
        positions: &Range<usize>,
    ) -> Temp<'s> {
        let (network, scope, count) = (&self.model.network, x.scope(), x.size(0));
        let slots = self.slots(self.rows(scope, seat, positions, count));
        let causal = || Attention::causal_from(positions.start);
        network.trunk(
            x,
            layers,
            scope.arange(count) + positions.start,
            Arithmetic { in_f32: self.in_f32, blocks: DType::F16 },
            |layer, heads| {
                let all = self.remember(layer, slots, heads);
                let [keys, values] = all.map(|it| it.select(0, seat).narrow(1, 0, positions.end));
                let queries = heads.queries().transpose(0, 1);
                queries.scaled_dot_product_attention(keys, values, causal()).transpose(0, 1)
            },
        )
    }

    /// The first few layers are a scope of their own, which the GPU works on while the others are recorded.
    #[profiled]
    fn prefill(&self, seat: usize, start: usize, tokens: &[u32]) -> Result<()> {
        let (network, positions) = (&self.model.network, start..start + tokens.len());
        let (early, last) = (network.config.layers / 8, network.config.layers - 1);
        let count = self.chunks().find(|&it| it >= tokens.len()).expect("it is at most a chunk");
        let padded: Vec<_> =
            tokens.iter().map(|&it| it as i32).chain(std::iter::repeat(0)).take(count).collect();
        let x = try_scope!({
            let tokens = torch::tensor(&padded, [count]);
            write_rows(&self.history, self.rows(tokens.scope(), seat, &positions, count), tokens);
            escape!(self.through(0..early, network.embedded(tokens), seat, &positions))
        })?;
        try_scope!({
            let x = self.through(early..last, lift!(x), seat, &positions);
            self.begun.assign_at(0, seat, x.select(0, positions.len() - 1));
            // Only its cache is kept, so the rest of this layer is never run.
            let _ = self.through(last..last + 1, x, seat, &positions);
        })
    }

    #[scoped(try)]
    fn fetch(&self, seat: usize, positions: &Range<usize>) -> Result<Vec<Tensor>> {
        let rows = self.rows(lift!(self.drawn).scope(), seat, positions, self.limits.chunk());
        Ok(escape!(
            self.buffers()
                .map(|buffer| lift!(buffer).index_select_or_zero(0, rows))
                .collect::<Vec<_>>()
        ))
    }

    #[scoped(try)]
    fn store(&self, seat: usize, positions: &Range<usize>, fetched: &[Tensor]) -> Result<()> {
        let rows = self.rows(lift!(self.drawn).scope(), seat, positions, self.limits.chunk());
        self.buffers().zip(fetched).for_each(|(buffer, own)| write_rows(buffer, rows, lift!(own)));
        Ok(())
    }

    /// `steps` has each seat's [`Step::words`].
    #[profiled]
    #[scoped]
    fn decode(&self, #[shape(seats, Step::WORDS)] steps: &Tensor, pass: Pass) -> Tensor {
        let (network, context) = (&self.model.network, self.limits.context);
        let (given, positions) = (steps.select(1, 0), steps.select(1, 1));
        let tokens = given.ge(0).where_cond(given, &self.drawn);
        let rows = positions.ge(0).where_cond(torch::arange(seats) * context + positions, -1);
        let (x, layers) = match network.config.layers {
            all if pass == Pass::Begun => (lift!(self.begun), all - 1..all),
            all => {
                write_rows(&self.history, rows, tokens);
                (network.embedded(tokens), 0..all)
            }
        };
        let slots = self.slots(rows);
        let seen = if pass == Pass::Near { context.min(NEAR) } else { context };
        // One row gains nothing from halves, and several can go to matrix units.
        let blocks = if seats == 1 { DType::F32 } else { DType::F16 };
        let arithmetic = Arithmetic { in_f32: self.in_f32, blocks };
        let hidden = network.trunk(x, layers, positions, arithmetic, |layer, heads| {
            let [keys, values] =
                self.remember(layer, slots, heads).map(|all| all.narrow(2, 0, seen));
            heads
                .queries()
                .unsqueeze(2)
                .scaled_dot_product_attention(keys, values, Attention::causal_from(positions))
                .squeeze(2)
        });
        let history = lift!(self.history).reshape([seats, context]);
        let logits = network.suppress(network.logits(hidden, arithmetic));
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
        let cache = || {
            zeros(&[rows, 2 * network.config.kv_heads, network.head], in_f32.heads())
                .map(Param::buffer)
        };
        let state = State {
            model: model.0.clone(),
            limits,
            in_f32,
            sampler: Sampler::new()?,
            caches: (0..network.config.layers).map(|_| cache()).collect::<Result<_>>()?,
            history: Param::buffer(zeros(&[rows], DType::I32)?),
            drawn: Param::buffer(zeros(&[seats], DType::I32)?),
            begun: Param::buffer(zeros(&[seats, network.width], DType::F32)?),
        };

        let steps = zeros(&[seats, Step::WORDS], DType::I32)?;
        let capture =
            |pass| torch::capture(&[("steps", &steps)], |it| [state.decode(&it[0], pass)]);
        let captures = [capture(Pass::Near)?, capture(Pass::Far)?, capture(Pass::Begun)?];
        let mut working = captures.iter().map(Capture::arena_bytes).max().unwrap_or(0);
        for count in state.chunks() {
            let prefill = torch::dry_run(|| state.prefill(0, 0, &vec![0; count]));
            prefill.compile()?;
            working = working.max(prefill.arena_bytes() + (4 * count * network.width) as u64);
        }
        state.store(0, &(0..0), &state.fetch(0, &(0..0))?)?;

        let kept: usize = state.buffers().map(|it| it.shape().numel() * it.dtype().size()).sum();
        let bytes =
            (kept + kept / rows * limits.chunk() + 4 * seats * network.width) as u64 + working;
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

    /// As [`Self::run`], but any work gives a tensor, whose read says that it has run.
    pub(crate) fn run_with_receipt(&mut self, work: &Work) -> Result<Tensor> {
        self.run(work)?.map_or_else(|| self.state.receipt(), Ok)
    }

    /// Sends the work to the queue, or to the job around this call. A step of decoding gives its tokens.
    pub(crate) fn run(&mut self, work: &Work) -> Result<Option<Tensor>> {
        let (steps, pass) = match work {
            Work::Prefill { seat, start, tokens, .. } => {
                return self.state.prefill(*seat, *start, tokens).map(|()| None);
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
            Work::Decode { steps, begun: true } => (steps, Pass::Begun),
            Work::Decode { steps, .. } => {
                let is_near = steps.iter().flatten().all(|step| step.position < NEAR);
                (steps, if is_near { Pass::Near } else { Pass::Far })
            }
        };
        let words = steps.iter().flat_map(|step| Step::words(step.as_ref()));
        let bytes: Vec<_> = words.flat_map(u32::to_le_bytes).collect();
        let steps = Tensor::from_le_bytes::<i32>(&bytes, [steps.len(), Step::WORDS])?;
        Ok(self.captures[pass as usize].replay(&[&steps])?.first().cloned())
    }
}
