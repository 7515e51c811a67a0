//! Walks a model's graphs for one set of input shapes, and cuts what it finds into stages.
//!
//! Branches are taken and loops unrolled here. Where a node needs values that only the GPU has, the walk
//! ends a stage and pauses. It goes on from that node once they have been read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::cache::Growth;
use crate::feed::{Given, Origin};
use crate::file::{Graph, Name, Node};
use crate::model::Loaded;
use crate::ops::control::{self, Next, Rounds};
use crate::ops::masked::{Masking, Position};
use crate::ops::{Call, Stop};
use crate::outputs::Place;
use crate::stage::Stage;
use crate::values::{Array, Builder, Constant, Id, MAX_VALUES, Slot, Source, Value};
use crate::widening::Widened;
use crate::{ElementType, Error, Result};

/// The most times that one run may enter a graph inside another.
pub(crate) const MAX_ROUNDS: usize = 100_000;

#[derive(Clone)]
pub(crate) struct Lowering {
    slots: Vec<Slot>,
    /// The value that each name has now.
    values: Vec<Option<Id>>,
    /// The graphs that have been entered, the innermost last.
    frames: Vec<Frame>,
    /// What has been read for the current node of values that it makes itself, in order.
    answers: Vec<Array>,
    /// The first of those values.
    first_of_node: Id,
    rounds: usize,
    /// How many items earlier pauses have had held, of the sequences that have each origin.
    held_items: HashMap<Id, usize>,
    widened: Widened,
    masking: Masking,
    pasts: Vec<Past>,
}

/// An input that lies in a cache's buffer.
#[derive(Clone, Copy)]
struct Past {
    id: Id,
    growth: Growth,
    /// The `Concat` that has added to it in place. Only one can.
    extended: Option<Id>,
}

#[derive(Clone)]
struct Frame {
    graph: Arc<Graph>,
    next: usize,
    /// What the graph inside the next node has given so far.
    rounds: Rounds,
}

/// A stage, and what follows it.
#[derive(Clone)]
pub(crate) struct Lowered {
    pub(crate) stage: Arc<Stage>,
    pub(crate) end: End,
}

#[derive(Clone)]
pub(crate) enum End {
    Pause(Box<Pause>),
    /// The stage gives the model's outputs, which have these places among its results.
    Outputs(Arc<[Place]>),
}

#[derive(Clone)]
pub(crate) struct Pause {
    /// The node that waits, and the values that it waits for.
    pub(crate) node: Arc<Node>,
    pub(crate) wanted: Vec<(Id, ElementType)>,
    /// The values that later stages may take.
    pub(crate) live: HashSet<Id>,
    /// The values to keep until the run ends: what loops have collected and sequences have gained since the last
    /// pause. Each is named once, so that a pause does not cost more with every round.
    pub(crate) held: Vec<Id>,
    rest: Lowering,
}

impl Pause {
    /// Goes on, with an array for each value that was wanted.
    pub(crate) fn resume(mut self, model: &Loaded, arrays: Vec<Array>) -> Result<Lowered> {
        for (&(id, _), array) in self.wanted.iter().zip(arrays) {
            match id >= self.rest.first_of_node {
                true => self.rest.answers.push(array),
                false => {
                    self.rest.slots[id].source = Source::Constant(Constant::host(array).into())
                }
            }
        }
        self.rest.next_stage(model)
    }
}

impl Lowering {
    /// The first stage. The input `inputs[n]` is the value `n + 1`.
    pub(crate) fn start(model: &Loaded, inputs: &[Given], widened: Widened) -> Result<Lowered> {
        let mut lowering = Self {
            slots: vec![Slot::stand_in()],
            values: vec![None; model.constants.len()],
            frames: vec![Frame { graph: model.graph.clone(), next: 0, rounds: Rounds::default() }],
            answers: Vec::new(),
            first_of_node: 0,
            rounds: 0,
            held_items: HashMap::new(),
            widened,
            masking: Masking::default(),
            pasts: Vec::new(),
        };
        let builder = Builder::new(std::mem::take(&mut lowering.slots), model.name.clone());
        let mut items = vec![Vec::new(); model.inputs.len()];
        for &Given { port, ty, shape, ref origin } in inputs {
            items[port].push(match *origin {
                Origin::Tensor => builder.given(ty, &shape).id,
                Origin::Host(ref numbers) => builder.array(ty, &shape, numbers.iter().copied()).id,
                Origin::Cached(growth) => {
                    let id = builder.cached(growth, (ty, shape), None).id;
                    lowering.pasts.push(Past { id, growth, extended: None });
                    id
                }
            });
        }
        for ((&name, port), items) in model.input_names.iter().zip(&model.inputs).zip(items) {
            lowering.values[name] = match port.is_sequence {
                true => Some(builder.sequence(items).id),
                false => items.first().copied(),
            };
        }
        builder.check().map_err(|reason| Error::File { name: model.name.to_string(), reason })?;
        lowering.slots = builder.into_slots();
        lowering.next_stage(model)
    }

    fn next_stage(mut self, model: &Loaded) -> Result<Lowered> {
        loop {
            let Frame { graph, next, .. } = &self.frames[self.frames.len() - 1];
            let (graph, node) = (graph.clone(), graph.nodes.get(*next).cloned());
            let label = node.as_ref().map_or(&model.name, |node| &node.label);
            self.first_of_node = self.slots.len();
            let builder = Builder::new(std::mem::take(&mut self.slots), label.clone());
            let outcome = match &node {
                Some(node) => self.lower(model, node, &builder).map(|()| None),
                None => self.leave(model, &graph, &builder),
            };
            // What has failed on dead rows is lowered again without them.
            let is_undone = matches!(outcome, Err(Stop::Count(_)));
            let outcome = builder
                .check()
                .or_else(|it| if is_undone { Ok(()) } else { Err(it.into()) })
                .and(outcome);
            self.slots = builder.into_slots();
            match (outcome, node) {
                (Ok(None), _) => self.answers.clear(),
                (Ok(Some(outputs)), _) => return self.finish(model, &outputs),
                (Err(Stop::Count(region)), _) => self.give_up(region),
                (Err(Stop::Read(wanted)), Some(node)) => {
                    let live = self.live(&wanted);
                    // Lowering cannot go back past a read.
                    match self.masking.first_region(live.iter().copied()) {
                        Some(region) => self.give_up(region),
                        None => return self.pause(model, node, &wanted, live),
                    }
                }
                (Err(Stop::Fault(reason)), Some(node)) => return Err(node.error(reason)),
                (Err(Stop::Fault(reason)), None) => {
                    return Err(Error::File { name: model.name.to_string(), reason });
                }
                (Err(Stop::Read(_)), None) => unreachable!("only nodes read"),
            }
        }
    }

    /// Goes back to where a region with dead rows began, to read its count there.
    fn give_up(&mut self, region: usize) {
        let Position { depth, node } = self.masking.give_up(region);
        self.frames.truncate(depth + 1);
        let graph = self.frames[depth].graph.clone();
        let done = self.frames[depth].next.min(graph.nodes.len() - 1);
        self.forget(&graph.nodes[node..=done]);
        (self.frames[depth].next, self.frames[depth].rounds) = (node, Rounds::default());
        self.answers.clear();
    }

    /// Drops what these nodes have given, so that a pause does not keep it for those that will read their next results.
    fn forget(&mut self, nodes: &[Arc<Node>]) {
        for node in nodes {
            node.outputs.iter().flatten().for_each(|&name| self.values[name] = None);
            for graph in node.subgraphs() {
                graph.inputs.iter().for_each(|&(name, _)| self.values[name] = None);
                self.forget(&graph.nodes);
            }
        }
    }

    /// A `Concat` of an input in a cache's buffer with new positions, which writes only those.
    fn extend_cache<'b>(&mut self, call: &Call<'b>) -> Option<Vec<Value<'b>>> {
        if self.pasts.is_empty() || call.node.op != "Concat" {
            return None;
        }
        let [old, new] = call.inputs()[..] else { return None };
        let axis =
            old.axis(call.node.int("axis")?).ok().filter(|_| new.is_tensor() && new.numel() > 0)?;
        let is_extended =
            |it: &&mut Past| (it.id, it.growth.axis, it.extended) == (old.id, axis, None);
        let past = self.pasts.iter_mut().find(is_extended)?;
        let all = old.grown(past.growth, old.size(axis), new);
        past.extended = Some(all.id);
        Some(vec![all])
    }

    fn find(&mut self, model: &Loaded, name: Name, builder: &Builder) -> Result<Id, Stop> {
        if let (None, Some(constant)) = (self.values[name], &model.constants[name]) {
            self.values[name] = Some(builder.constant(constant.clone()).id);
        }
        Ok(self.values[name].ok_or("one of its inputs has no value")?)
    }

    fn lower(&mut self, model: &Loaded, node: &Arc<Node>, builder: &Builder) -> Result<(), Stop> {
        let mut inputs = Vec::new();
        for name in &node.inputs {
            let id = name.map(|name| self.find(model, name, builder)).transpose()?;
            inputs.push(id.map(|id| builder.value(id)));
        }
        let call = Call::new(node.clone(), builder, inputs, std::mem::take(&mut self.answers));
        let depth = self.frames.len() - 1;
        let (custom, position) =
            (model.custom_ops.get(&node.op), Position { depth, node: self.frames[depth].next });
        let next = match (self.masking.lower(&call, position, custom.is_some())?, custom) {
            (Some(outputs), _) => Ok(Next::Done(outputs)),
            (None, Some(op)) => crate::custom::lower(op, &call, model.half).map(Next::Done),
            (None, None) => match self.extend_cache(&call) {
                Some(outputs) => Ok(Next::Done(outputs)),
                None => control::lower(&call, &self.frames[depth].rounds),
            },
        };
        self.answers = call.into_answers();

        match next? {
            Next::Done(outputs) => {
                for (at, name) in node.outputs.iter().enumerate() {
                    let Some(name) = *name else { continue };
                    let output = outputs
                        .get(at)
                        .ok_or_else(|| format!("its output {at} is not supported"))?;
                    self.values[name] = Some(output.id);
                }
                self.frames[depth].next += 1;
                self.frames[depth].rounds = Rounds::default();
            }
            Next::Enter { graph, inputs, carried } => {
                self.rounds += 1;
                crate::error::ensure!(
                    self.rounds <= MAX_ROUNDS,
                    "the model is past the limit of {MAX_ROUNDS} rounds of loops"
                );
                crate::error::ensure!(
                    graph.inputs.len() == inputs.len() && graph.outputs.len() >= carried,
                    "its graph must take {} inputs and give at least {carried} outputs",
                    inputs.len()
                );
                graph
                    .inputs
                    .iter()
                    .zip(inputs)
                    .for_each(|(&(name, _), input)| self.values[name] = Some(input.id));
                self.frames[depth].rounds.carried = carried;
                self.frames.push(Frame { graph, next: 0, rounds: Rounds::default() });
            }
        }
        Ok(())
    }

    /// Ends the innermost graph. If that is the model's own, it gives the outputs.
    fn leave(
        &mut self,
        model: &Loaded,
        graph: &Graph,
        builder: &Builder,
    ) -> Result<Option<Vec<Id>>, Stop> {
        let outputs = graph.outputs.iter().map(|&(name, _)| self.find(model, name, builder));
        let mut outputs: Vec<_> = outputs.collect::<Result<_, _>>()?;
        if let Some(region) = self.masking.first_region(outputs.iter().copied()) {
            return Err(Stop::Count(region));
        }
        self.frames.pop();
        self.masking.end_from(self.frames.len());
        let Some(outer) = self.frames.last_mut() else {
            // An output that is not the input with more positions takes the place of all of it.
            for &Past { id, growth, extended } in &self.pasts {
                let (old, new) = (builder.value(id), builder.value(outputs[growth.output]));
                outputs[growth.output] = match new.numel() {
                    0 => id,
                    _ if [Some(id), extended].contains(&Some(new.id)) => new.id,
                    _ => old.grown(growth, 0, new).id,
                };
            }
            return Ok(Some(outputs));
        };
        outer.rounds.add(outputs);
        self.forget(&graph.nodes);
        Ok(None)
    }

    /// The last stage, which gives each tensor among `outputs` and each item of the sequences.
    fn finish(mut self, model: &Loaded, outputs: &[Id]) -> Result<Lowered> {
        let (mut gives, mut places, mut cached) = (Vec::new(), Vec::new(), Vec::new());
        for (output, &id) in outputs.iter().enumerate() {
            let first = gives.len();
            if let Some(past) = self.pasts.iter().find(|past| past.growth.output == output) {
                gives.push(id);
                cached.push(first);
                places.push(Place::Cached {
                    at: first,
                    length: self.slots[id].shape[past.growth.axis],
                });
            } else if let Source::Sequence(sequence) = &self.slots[id].source {
                gives.extend(sequence.items_from(0));
                places.push(Place::Sequence(first..gives.len()));
            } else {
                gives.push(id);
                places.push(Place::Tensor(first));
            }
            if gives.len() > MAX_VALUES {
                let reason = format!("its outputs are past the limit of {MAX_VALUES} values");
                return Err(Error::File { name: model.name.to_string(), reason });
            }
        }
        let mut stage = Stage::new(&mut self.slots, gives, model, &self.widened)?;
        stage.cached = cached;
        Ok(Lowered { stage: stage.into(), end: End::Outputs(places.into()) })
    }

    /// `wanted`, and the values that the nodes from the current one on may read.
    fn live(&self, wanted: &[Id]) -> HashSet<Id> {
        let mut live: HashSet<Id> = wanted.iter().copied().collect();
        for frame in &self.frames {
            frame.graph.for_each_read(frame.next, &mut |name| live.extend(self.values[name]));
            live.extend(&frame.rounds.latest);
        }
        live
    }

    fn pause(
        mut self,
        model: &Loaded,
        node: Arc<Node>,
        wanted: &[Id],
        live: HashSet<Id>,
    ) -> Result<Lowered> {
        self.masking.end_from(0);
        let collected = self.frames.iter_mut().flat_map(|frame| frame.rounds.newly_collected());
        let mut held: Vec<_> = collected.collect();
        for &id in &live {
            if let Source::Sequence(sequence) = &self.slots[id].source {
                let count = self.held_items.entry(sequence.origin).or_default();
                held.extend(sequence.items_from(*count));
                *count = sequence.len().max(*count);
            }
        }
        // A packed weight is unpacked again by the stage that uses it.
        let is_kept = |id: &Id| self.slots[*id].is_computed() || wanted.contains(id);
        let mut gives: Vec<Id> = live.iter().chain(&held).copied().filter(is_kept).collect();
        gives.sort_unstable();
        gives.dedup();

        let stage = Stage::new(&mut self.slots, gives, model, &self.widened)?;
        stage.gives.iter().for_each(|&id| self.slots[id].source = Source::Given);
        let wanted = wanted.iter().map(|&id| (id, self.slots[id].ty)).collect();
        Ok(Lowered {
            stage: stage.into(),
            end: End::Pause(Pause { node, wanted, live, held, rest: self }.into()),
        })
    }
}
