//! If, Loop, Scan and SequenceMap. Each is asked what to do next after every round of its graph.

use std::sync::Arc;

use torch::__private::shapes::position;

use super::{Call, Lowered, MANY, Op, Stop, op};
use crate::Axis;
use crate::ElementType::{Bool, F32, I64};
use crate::error::ensure;
use crate::file::Graph;
use crate::lowering::MAX_ROUNDS;
use crate::values::{Id, Value};

const SCAN: &str = "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions";

pub(super) const OPS: &[Op] = &[
    op("If", 1..=1, "then_branch else_branch", never).reading(&[0]),
    op("Loop", 0..=MANY, "body", never).reading(&[0, 1]).on_containers(),
    op("Scan", 0..=MANY, SCAN, never),
    op("SequenceMap", 1..=MANY, "body", never).on_containers(),
];

fn never<'b>(_: &Call<'b>) -> Lowered<'b> {
    unreachable!("`lower` takes these ops itself")
}

/// What the graph inside a node has given so far.
#[derive(Clone, Default)]
pub(crate) struct Rounds {
    /// How many of its outputs pass from one round to the next. The others are collected.
    pub(crate) carried: usize,
    pub(crate) latest: Vec<Id>,
    collected: Vec<Vec<Id>>,
    /// How many rounds [`Self::newly_collected`] has given.
    reported: usize,
}

impl Rounds {
    pub(crate) fn add(&mut self, mut outputs: Vec<Id>) {
        self.collected.push(outputs.split_off(self.carried));
        self.latest = outputs;
    }

    /// What has been collected since this was last called.
    pub(crate) fn newly_collected(&mut self) -> impl Iterator<Item = Id> {
        let first = std::mem::replace(&mut self.reported, self.collected.len());
        self.collected[first..].iter().flatten().copied()
    }

    /// What the last round passed on, or `first` before there was one.
    fn latest<'b>(&self, call: &Call<'b>, first: Vec<Value<'b>>) -> Vec<Value<'b>> {
        if self.collected.is_empty() {
            first
        } else {
            self.latest.iter().map(|&id| call.builder.value(id)).collect()
        }
    }

    /// Each output of `body` after the first `carried`, with the rounds along a new first dimension.
    fn stacked<'b>(&self, call: &Call<'b>, body: &Graph, carried: usize) -> Vec<Value<'b>> {
        let stack = |(at, (_, port)): (usize, &(_, crate::Port))| match self.collected.is_empty() {
            false => Value::stack(
                &self
                    .collected
                    .iter()
                    .map(|round| call.builder.value(round[at]))
                    .collect::<Vec<_>>(),
                0,
            ),
            true => {
                let size = |axis: &Axis| if let Axis::Fixed(size) = *axis { size } else { 0 };
                let sizes: Vec<_> =
                    [0].into_iter().chain(port.axes.iter().flatten().map(size)).collect();
                call.builder.full(port.element.unwrap_or(F32), &sizes, 0)
            }
        };
        body.outputs.iter().skip(carried).enumerate().map(stack).collect()
    }
}

pub(crate) enum Next<'b> {
    Done(Vec<Value<'b>>),
    /// Lower this graph, and ask again.
    Enter {
        graph: Arc<Graph>,
        inputs: Vec<Value<'b>>,
        carried: usize,
    },
}

/// Lowers a node of any op that is built in.
pub(crate) fn lower<'b>(call: &Call<'b>, rounds: &Rounds) -> Result<Next<'b>, Stop> {
    let op = super::find(&call.node)?;
    call.prepare(op)?;
    match op.name {
        "If" => branch(call, rounds),
        "Loop" => repeat(call, rounds),
        "Scan" => scan(call, rounds),
        "SequenceMap" => map(call, rounds),
        _ => (op.lower)(call).map(Next::Done),
    }
}

fn graph(call: &Call, name: &str) -> Result<Arc<Graph>, Stop> {
    Ok(call.node.graph(name).ok_or_else(|| format!("it has no {name}"))?.clone())
}

fn branch<'b>(call: &Call<'b>, rounds: &Rounds) -> Result<Next<'b>, Stop> {
    if !rounds.collected.is_empty() {
        return Ok(Next::Done(rounds.latest(call, Vec::new())));
    }
    let graph =
        graph(call, if call.scalar(0)? == Some(0) { "else_branch" } else { "then_branch" })?;
    Ok(Next::Enter { carried: graph.outputs.len(), graph, inputs: Vec::new() })
}

fn repeat<'b>(call: &Call<'b>, rounds: &Rounds) -> Result<Next<'b>, Stop> {
    let (graph, round, most) = (graph(call, "body")?, rounds.collected.len(), call.scalar(0)?);
    let first = call.optional(1).unwrap_or(call.builder.full(Bool, &[], 1));
    let first = [first].into_iter().chain((2..call.node.inputs.len()).map(|at| call.input(at)));
    let mut state = rounds.latest(call, first.collect());

    // With no condition, or one that the body only passes on, the count alone ends it.
    let passes_on = graph
        .inputs
        .get(1)
        .zip(graph.outputs.first())
        .is_some_and(|(taken, given)| taken.0 == given.0);
    let is_counted = call.optional(1).is_none() || (passes_on && call.scalar(1)? != Some(0));
    ensure!(
        !is_counted || most.is_some_and(|most| most <= MAX_ROUNDS as i64),
        "it is past the limit of {MAX_ROUNDS} rounds"
    );
    let has_rounds_left = most.is_none_or(|most| (round as i64) < most);
    if has_rounds_left && !is_counted && !state[0].is_on_host() {
        ensure!(state[0].numel() == 1, "its condition has the shape {}", state[0].shape());
        return Err(Stop::Read(vec![state[0].id]));
    }
    let carried = state.len();
    if has_rounds_left && (is_counted || state[0].host().is_some_and(|truth| truth.ints() == [1])) {
        state.insert(0, call.builder.full(I64, &[], round));
        return Ok(Next::Enter { graph, inputs: state, carried });
    }
    Ok(Next::Done([&state[1..], &rounds.stacked(call, &graph, carried)].concat()))
}

fn scan<'b>(call: &Call<'b>, rounds: &Rounds) -> Result<Next<'b>, Stop> {
    ensure!(call.node.opset >= 9, "its form in opset 8 is not supported");
    let (graph, inputs, round) = (graph(call, "body")?, call.inputs(), rounds.collected.len());
    let carried =
        inputs.len().checked_sub(call.count("num_scan_inputs")?).ok_or("it has too few inputs")?;
    let nth =
        |name, at: usize| call.node.ints(name).and_then(|all| all.get(at).copied()).unwrap_or(0);
    let mut state = rounds.latest(call, inputs[..carried].to_vec());
    let length = inputs[carried].size(inputs[carried].axis(nth("scan_input_axes", 0))?);
    ensure!(length <= MAX_ROUNDS, "it is past the limit of {MAX_ROUNDS} rounds");

    if round < length {
        for (at, sequence) in inputs[carried..].iter().enumerate() {
            let axis = sequence.axis(nth("scan_input_axes", at))?;
            ensure!(sequence.size(axis) == length, "its sequences differ in length");
            state.push(sequence.select(
                axis,
                if nth("scan_input_directions", at) == 0 { round } else { length - 1 - round },
            ));
        }
        return Ok(Next::Enter { graph, inputs: state, carried });
    }
    for (at, all) in rounds.stacked(call, &graph, carried).into_iter().enumerate() {
        let axis = position(nth("scan_output_axes", at), all.rank())
            .ok_or("an axis of its outputs is out of range")?;
        state.push(
            if nth("scan_output_directions", at) == 0 { all } else { all.flip(0) }
                .move_axis(0, axis),
        );
    }
    Ok(Next::Done(state))
}

/// Its graph gets an item of each sequence, and all of each tensor.
fn map<'b>(call: &Call<'b>, rounds: &Rounds) -> Result<Next<'b>, Stop> {
    let (graph, round, length) =
        (graph(call, "body")?, rounds.collected.len(), call.input(0).sequence()?.len());
    if round == length {
        let collect =
            |at| call.builder.sequence(rounds.collected.iter().map(|round| round[at]).collect());
        return Ok(Next::Done((0..graph.outputs.len()).map(collect).collect()));
    }
    let mut inputs = call.inputs();
    for input in &mut inputs {
        if let Ok(sequence) = input.sequence() {
            ensure!(sequence.len() == length, "its sequences differ in length");
            *input = call.builder.value(sequence.item(round));
        }
    }
    Ok(Next::Enter { graph, inputs, carried: 0 })
}
