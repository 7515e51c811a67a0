//! The steps between two reads from the GPU, ready to record. Most models are one stage.

use std::collections::HashMap;
use std::sync::Arc;

use torch::{DType, Scope, Temp};

use crate::precision::{self, Entry};
use crate::values::{Id, Operand, Record, Slot, Source, Step, UploadError, patterns};
use crate::{Error, Result};

pub(crate) struct Stage {
    /// The values from outside that it reads, in the order that [`Self::record`] takes them.
    pub(crate) takes: Vec<Id>,
    pub(crate) gives: Vec<Id>,
    instructions: Vec<(Instruction, DType)>,
    /// The instruction that makes each of `gives`, and the dtype that its type has.
    results: Vec<(usize, DType)>,
}

enum Instruction {
    Take(usize),
    Lift(Operand),
    Record { record: Record, operands: Vec<usize>, label: Arc<str> },
}

/// The values that `gives` need, each with how many uses it has.
fn count_uses(slots: &[Slot], gives: &[Id]) -> HashMap<Id, usize> {
    let (mut uses, mut left) = (HashMap::new(), gives.to_vec());
    while let Some(id) = left.pop() {
        let count = uses.entry(id).or_insert(0);
        *count += 1;
        if let (1, Source::Step(step)) = (*count, &slots[id].source) {
            left.extend(&step.operands);
        }
    }
    uses
}

fn in_order(uses: &HashMap<Id, usize>) -> Vec<Id> {
    let mut ids: Vec<_> = uses.keys().copied().collect();
    ids.sort_unstable();
    ids
}

impl Stage {
    /// Matches patterns, and uploads the constants that it needs to the default device.
    pub(crate) fn new(slots: &mut [Slot], gives: Vec<Id>, model: &str, half: bool) -> Result<Self> {
        let uses = count_uses(slots, &gives);
        // From the end, so that a pattern still finds its earlier steps as they were.
        for id in in_order(&uses).into_iter().rev() {
            let found = patterns::replacement(slots, &|id| uses.get(&id).copied().unwrap_or(0), id);
            if let (Some(found), Source::Step(step)) = (found, &mut slots[id].source) {
                (step.kind, step.operands, step.record) = found;
            }
        }

        let needed = in_order(&count_uses(slots, &gives));
        let position = |id: &Id| needed.partition_point(|other| other < id);
        let entry = |&id: &Id| match &slots[id].source {
            Source::Step(step) => {
                Entry { slot: &slots[id], operands: step.operands.iter().map(position).collect() }
            }
            _ => Entry { slot: &slots[id], operands: Vec::new() },
        };
        let (entries, results): (Vec<_>, Vec<_>) =
            (needed.iter().map(entry).collect(), gives.iter().map(position).collect());
        let precisions = precision::choose(&entries, &results, half);

        let (mut takes, mut instructions) = (Vec::new(), Vec::new());
        for ((&id, Entry { operands, .. }), precision) in
            needed.iter().zip(entries).zip(&precisions)
        {
            let dtype = precision.dtype;
            let instruction = match &slots[id].source {
                Source::Given => {
                    takes.push(id);
                    Instruction::Take(takes.len() - 1)
                }
                Source::Constant(constant) => {
                    Instruction::Lift(constant.operand(dtype).map_err(|error| {
                        let user = needed.iter().find_map(|&other| match &slots[other].source {
                            Source::Step(step) if step.operands.contains(&id) => Some(&step.label),
                            _ => None,
                        });
                        error.about(
                            model,
                            &user.map_or("an output".to_owned(), |node| {
                                format!("the node {node:?}")
                            }),
                        )
                    })?)
                }
                Source::Step(Step { record, label, .. }) => {
                    let has_halves = operands.iter().any(|&at| precisions[at].dtype == DType::F16);
                    let record = precision.applied_to(record.clone(), has_halves);
                    Instruction::Record { record, operands, label: label.clone() }
                }
                Source::Sequence(_) | Source::Absent => {
                    let reason = "a sequence or an empty optional value is not supported as an output, \
                                  or where a tensor is needed";
                    return Err(Error::File { name: model.to_owned(), reason: reason.to_owned() });
                }
            };
            instructions.push((instruction, dtype));
        }
        let results =
            results.into_iter().zip(gives.iter().map(|&id| slots[id].ty.dtype())).collect();
        Ok(Self { takes, results, gives, instructions })
    }

    pub(crate) fn record<'s>(&self, scope: Scope<'s>, taken: &[Temp<'s>]) -> Vec<Temp<'s>> {
        let mut values: Vec<Temp> = Vec::with_capacity(self.instructions.len());
        let mut arguments = Vec::new();
        for (instruction, dtype) in &self.instructions {
            values.push(match instruction {
                Instruction::Take(at) => taken[*at].to_dtype(*dtype),
                Instruction::Lift(operand) => operand.lift(scope, *dtype),
                Instruction::Record { record, operands, label } => {
                    arguments.clear();
                    arguments.extend(operands.iter().map(|&at| values[at]));
                    torch::labelled(label, || record(scope, &arguments))
                }
            });
            debug_assert_eq!(values[values.len() - 1].dtype(), *dtype);
        }
        self.results.iter().map(|&(at, dtype)| values[at].to_dtype(dtype)).collect()
    }
}

impl UploadError {
    /// `part` says where in the file `name` the constant is.
    pub(crate) fn about(self, name: &str, part: &str) -> Error {
        match self {
            Self::Range(reason) => {
                Error::File { name: name.to_owned(), reason: format!("{part}: {reason}") }
            }
            Self::Torch(error) => error.into(),
        }
    }
}
