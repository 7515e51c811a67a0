//! What the GPU keeps for all the seats, and the work on that.
//!
//! Each seat has `context` rows of every cache. Positions are tensors, and -1 marks a row that is idle, so the
//! work has the same shapes whoever is talking.

use std::ops::Range;
use std::sync::Arc;

use torch::prelude::*;
use torch::{Capture, Result};

use crate::model::Loaded;
use crate::sampler::{Draw, sample};
use crate::{Limits, Model};

pub(crate) enum Work {
    /// Fills a seat's cache from `start` on.
    Prefill { seat: usize, start: usize, tokens: Vec<u32> },
    /// Copies a part of one seat's cache aside, for another seat. Work that read and wrote the same cache
    /// could not do so in place.
    Fetch { from: usize, to: usize, positions: Range<usize> },
    /// Writes what was last fetched.
    Store { to: usize, positions: Range<usize> },
    /// One token for each seat that has a step.
    Decode(Vec<Option<Step>>),
}

pub(crate) struct Step {
    /// `None` for the token that the seat's last step drew, which the host may not have yet.
    pub(crate) token: Option<u32>,
    pub(crate) position: usize,
    pub(crate) draw: Draw,
}

pub(crate) struct Batch {
    state: State,
    /// The step of decoding: with the likeliest tokens, and with the sampler.
    captures: [Capture; 2],
    fetched: Vec<Tensor>,
    bytes: u64,
}

struct State {
    model: Arc<Loaded>,
    limits: Limits,
    /// The keys and the values of each layer, as `[seats * context, heads, size]`.
    caches: Vec<[Param; 2]>,
    /// The token of each of those rows.
    history: Param,
    /// The token that each seat drew last.
    drawn: Param,
}

fn write_rows<'s>(to: &Param, rows: Temp<'s>, values: Temp<'s>) {
    to.assign(rows.scope().lift(to).index_copy(0, rows, values));
}

impl State {
    fn buffers(&self) -> impl Iterator<Item = &Param> {
        self.caches.iter().flatten().chain([&self.history])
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

    /// Writes a layer's keys and values, and gives its caches as `[seats, heads, context, size]`.
    fn remember<'s>(&self, layer: usize, rows: Temp<'s>, new: [Temp<'s>; 2]) -> [Temp<'s>; 2] {
        [0, 1].map(|which| {
            let cache = &self.caches[layer][which];
            write_rows(cache, rows, new[which]);
            rows.scope()
                .lift(cache)
                .unflatten(0, [self.limits.seats, self.limits.context])
                .transpose(1, 2)
        })
    }

    #[profiled]
    #[scoped(try)]
    fn prefill(&self, seat: usize, start: usize, tokens: &[u32]) -> Result<()> {
        let (network, end) = (&self.model.network, start + tokens.len());
        let count = self.chunks().find(|&it| it >= tokens.len()).expect("it is at most a chunk");
        let padded: Vec<_> =
            tokens.iter().map(|&it| it as i32).chain(std::iter::repeat(0)).take(count).collect();
        let tokens = torch::tensor(&padded, [count]);
        let rows = self.rows(tokens.scope(), seat, &(start..end), count);
        write_rows(&self.history, rows, tokens);
        // Only the caches are kept, so whatever follows the last layer's is never run.
        let _ = network.trunk(
            tokens,
            torch::arange(count) + start,
            network.dtype,
            |layer, [query, key, value]| {
                let [keys, values] = self
                    .remember(layer, rows, [key, value])
                    .map(|all| all.select(0, seat).narrow(1, 0, end));
                query
                    .transpose(0, 1)
                    .scaled_dot_product_attention(keys, values, Attention::causal_from(start))
                    .transpose(0, 1)
            },
        );
        Ok(())
    }

    #[scoped(try)]
    fn fetch(&self, seat: usize, positions: &Range<usize>) -> Result<Vec<Tensor>> {
        let rows = self.rows(lift!(self.drawn).scope(), seat, positions, self.limits.chunk());
        Ok(escape!(
            self.buffers().map(|buffer| lift!(buffer).index_select(0, rows)).collect::<Vec<_>>()
        ))
    }

    #[scoped(try)]
    fn store(&self, seat: usize, positions: &Range<usize>, fetched: &[Tensor]) -> Result<()> {
        let rows = self.rows(lift!(self.drawn).scope(), seat, positions, self.limits.chunk());
        self.buffers().zip(fetched).for_each(|(buffer, own)| write_rows(buffer, rows, lift!(own)));
        Ok(())
    }

    /// `steps` has each seat's token and position.
    #[profiled]
    #[scoped]
    fn decode(&self, #[shape(seats, 2)] steps: &Tensor, draws: Option<&Tensor>) -> Tensor {
        let (network, context) = (&self.model.network, self.limits.context);
        let (given, positions) = (steps.select(1, 0), steps.select(1, 1));
        let tokens = given.ge(0).where_cond(given, &self.drawn);
        let rows = positions.ge(0).where_cond(torch::arange(seats) * context + positions, -1);
        write_rows(&self.history, rows, tokens);
        let hidden = network.trunk(tokens, positions, DType::F32, |layer, [query, key, value]| {
            let [keys, values] = self.remember(layer, rows, [key, value]);
            query
                .unsqueeze(2)
                .scaled_dot_product_attention(keys, values, Attention::causal_at(positions))
                .squeeze(2)
        });
        let logits = network.logits(hidden);
        let next = match draws {
            Some(draws) => sample(
                logits,
                lift!(self.history).reshape([seats, context]),
                positions,
                lift!(draws),
            ),
            None => logits.argmax(1, false),
        };
        self.drawn.assign(positions.ge(0).where_cond(next, &self.drawn));
        escape!(next)
    }
}

impl Batch {
    /// Allocates on the default device, and compiles every kernel.
    pub(crate) fn new(model: &Model, limits: Limits) -> Result<Self> {
        let (network, seats, rows) =
            (&model.0.network, limits.seats, limits.seats * limits.context);
        let zeros = |shape: &[usize], dtype| {
            try_scope!({ escape!(torch::scalar(0).to_dtype(dtype).expand(shape)) })
        };
        let cache = || {
            zeros(&[rows, network.config.kv_heads, network.head], network.dtype).map(Param::buffer)
        };
        let state = State {
            model: model.0.clone(),
            limits,
            caches: (0..network.config.layers)
                .map(|_| Ok([cache()?, cache()?]))
                .collect::<Result<_>>()?,
            history: Param::buffer(zeros(&[rows], DType::I32)?),
            drawn: Param::buffer(zeros(&[seats], DType::I32)?),
        };

        let (steps, draws) =
            (zeros(&[seats, 2], DType::I32)?, zeros(&[seats, Draw::WIDTH], DType::F32)?);
        let captures = [
            torch::capture(&[("steps", &steps)], |it| [state.decode(&it[0], None)])?,
            torch::capture(&[("steps", &steps), ("draws", &draws)], |it| {
                [state.decode(&it[0], Some(&it[1]))]
            })?,
        ];
        let mut working = captures.iter().map(Capture::arena_bytes).max().unwrap_or(0);
        for count in state.chunks() {
            let prefill = torch::dry_run(|| state.prefill(0, 0, &vec![0; count]));
            prefill.compile()?;
            working = working.max(prefill.arena_bytes());
        }
        state.store(0, &(0..0), &state.fetch(0, &(0..0))?)?;

        let kept: usize = state.buffers().map(|it| it.shape().numel() * it.dtype().size()).sum();
        let bytes = (kept + kept / rows * limits.chunk()) as u64 + working;
        Ok(Self { state, captures, fetched: Vec::new(), bytes })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Sends the work to the queue, or to the job around this call. A step of decoding gives its tokens.
    pub(crate) fn run(&mut self, work: &Work) -> Result<Option<Tensor>> {
        let steps = match work {
            Work::Prefill { seat, start, tokens } => {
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
            Work::Decode(steps) => steps,
        };
        let pair = |step: &Option<Step>| {
            step.as_ref()
                .map_or([0, -1], |it| [it.token.map_or(-1, |id| id as i32), it.position as i32])
        };
        let pairs: Vec<_> = steps.iter().flat_map(pair).flat_map(i32::to_le_bytes).collect();
        let pairs = Tensor::from_le_bytes::<i32>(&pairs, [steps.len(), 2])?;
        if steps.iter().flatten().all(|step| step.draw.is_greedy()) {
            return Ok(self.captures[0].replay(&[&pairs])?.first().cloned());
        }
        let idle = Draw::GREEDY;
        let rows = steps.iter().flat_map(|step| step.as_ref().map_or(&idle, |it| &it.draw).row());
        let rows: Vec<_> = rows.flat_map(f32::to_le_bytes).collect();
        let draws = Tensor::from_le_bytes::<f32>(&rows, [steps.len(), Draw::WIDTH])?;
        Ok(self.captures[1].replay(&[&pairs, &draws])?.first().cloned())
    }
}
