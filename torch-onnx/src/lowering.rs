//! Walks a model's graphs for one set of input shapes, and cuts what it finds into stages.
//!
//! Branches are taken and loops unrolled here. Where a node needs values that only the GPU has, the walk
//! ends a stage and pauses. It goes on from that node once they have been read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::file::{Graph, Name, Node};
use crate::model::{Given, Loaded};
use crate::ops::control::{self, Next, Rounds};
use crate::ops::{Call, Stop};
use crate::outputs::Place;
use crate::stage::Stage;
use crate::values::{Array, Builder, Constant, Id, MAX_VALUES, Slot, Source};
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
}

#[derive(Clone)]
struct Frame {
    graph: Arc<Graph>,
    next: usize,
    /// What the graph inside the next node has given so far.
    rounds: Rounds,
}

/// A stage, and what follows it.
pub(crate) struct Lowered {
    pub(crate) stage: Stage,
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
    /// The first stage. The tensor `inputs[n]` is the value `n + 1`.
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
        };
        let mut items = vec![Vec::new(); model.inputs.len()];
        for &Given { port, ty, shape } in inputs {
            items[port].push(lowering.slots.len());
            let empty = || {
                Source::Constant(Constant::host(Array { ty, shape, numbers: Vec::new() }).into())
            };
            let source = if shape.numel() == 0 { empty() } else { Source::Given };
            lowering.slots.push(Slot { ty, shape, source });
        }
        let builder = Builder::new(std::mem::take(&mut lowering.slots), model.name.clone());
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
            let outcome = builder.check().map_err(Stop::Fault).and(outcome);
            self.slots = builder.into_slots();
            match (outcome, node) {
                (Ok(None), _) => self.answers.clear(),
                (Ok(Some(outputs)), _) => return self.finish(model, &outputs),
                (Err(Stop::Read(wanted)), Some(node)) => return self.pause(model, node, &wanted),
                (Err(Stop::Fault(reason)), Some(node)) => {
                    return Err(Error::Node {
                        node: node.label.to_string(),
                        op: node.op.clone(),
                        reason,
                    });
                }
                (Err(Stop::Fault(reason)), None) => {
                    return Err(Error::File { name: model.name.to_string(), reason });
                }
                (Err(Stop::Read(_)), None) => unreachable!("only nodes read"),
            }
        }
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
        let next = match model.custom_ops.get(&node.op) {
            Some(op) => crate::custom::lower(op, &call, model.half).map(Next::Done),
            None => control::lower(&call, &self.frames[depth].rounds),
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
        let outputs: Vec<_> = outputs.collect::<Result<_, _>>()?;
        self.frames.pop();
        let Some(outer) = self.frames.last_mut() else { return Ok(Some(outputs)) };
        outer.rounds.add(outputs);
        Ok(None)
    }

    /// The last stage, which gives each tensor among `outputs` and each item of the sequences.
    fn finish(mut self, model: &Loaded, outputs: &[Id]) -> Result<Lowered> {
        let (mut gives, mut places) = (Vec::new(), Vec::new());
        for &id in outputs {
            let first = gives.len();
            if let Source::Sequence(sequence) = &self.slots[id].source {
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
        let stage = Stage::new(&mut self.slots, gives, model, &self.widened)?;
        Ok(Lowered { stage, end: End::Outputs(places.into()) })
    }

    fn pause(mut self, model: &Loaded, node: Arc<Node>, wanted: &[Id]) -> Result<Lowered> {
        let mut live: HashSet<Id> = wanted.iter().copied().collect();
        let mut held = Vec::new();
        for frame in &mut self.frames {
            frame.graph.for_each_read(frame.next, &mut |name| live.extend(self.values[name]));
            live.extend(&frame.rounds.latest);
            held.extend(frame.rounds.newly_collected());
        }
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
            stage,
            end: End::Pause(Pause { node, wanted, live, held, rest: self }.into()),
        })
    }
}
