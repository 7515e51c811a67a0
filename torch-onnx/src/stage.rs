//! The steps between two reads from the GPU, ready to record. Most models are one stage.

use std::collections::HashMap;
use std::sync::Arc;

use torch::{DType, Scope, Temp, Tensor};

use crate::model::Loaded;
use crate::precision::{self, Entry, Precision};
use crate::values::{Id, Kind, Operand, Record, Slot, Source, Step, UploadError, patterns};
use crate::widening::{Pass, Widened, peak, witness};
use crate::{Error, Result};

pub(crate) struct Stage {
    /// The values from outside that it reads, in the order that [`Self::record`] takes them.
    pub(crate) takes: Vec<Id>,
    pub(crate) gives: Vec<Id>,
    instructions: Vec<(Instruction, DType)>,
    /// The instruction that makes each of `gives`, and the dtype that its type has.
    results: Vec<(usize, DType)>,
    /// The positions among the results of those that stay in a cache. An empty tensor is given for each.
    pub(crate) cached: Vec<usize>,
    /// The positions among the results of those that an overflow of halves would spoil.
    at_risk: Vec<usize>,
    /// The labels of the products that it measures, if it is part of a survey.
    pub(crate) surveyed: Vec<Arc<str>>,
}

enum Instruction {
    Take(usize),
    Lift(Operand),
    /// Writes `new` into a cache's buffer from `start` on, and takes a `view` of that.
    Cached {
        buffer: usize,
        axis: usize,
        start: usize,
        new: Option<usize>,
        view: Record,
    },
    Record {
        record: Record,
        operands: Vec<usize>,
        label: Arc<str>,
        is_surveyed: bool,
    },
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
    pub(crate) fn new(
        slots: &mut [Slot],
        gives: Vec<Id>,
        model: &Loaded,
        widened: &Widened,
    ) -> Result<Self> {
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
        let precisions = precision::choose(&entries, &results, model.half, widened);

        let (mut takes, mut instructions) = (Vec::new(), Vec::new());
        let (mut is_at_risk, mut surveyed) = (Vec::new(), Vec::new());
        for ((&id, Entry { operands, .. }), precision) in
            needed.iter().zip(entries).zip(&precisions)
        {
            let Precision { dtype, is_surveyed, .. } = *precision;
            is_at_risk.push(precision.is_checked() || operands.iter().any(|&at| is_at_risk[at]));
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
                            &model.name,
                            &user.map_or("an output".to_owned(), |node| {
                                format!("the node {node:?}")
                            }),
                        )
                    })?)
                }
                &Source::Step(Step {
                    kind: Kind::Cached { buffer, axis, start },
                    ref record,
                    ..
                }) => {
                    let (new, view) = (operands.first().copied(), record.clone());
                    Instruction::Cached { buffer, axis, start, new, view }
                }
                Source::Step(Step { record, label, .. }) => {
                    let has_halves = operands.iter().any(|&at| precisions[at].dtype == DType::F16);
                    let record = precision.applied_to(record.clone(), has_halves);
                    surveyed.extend(is_surveyed.then(|| label.clone()));
                    Instruction::Record { record, operands, label: label.clone(), is_surveyed }
                }
                Source::Sequence(_) | Source::Absent => {
                    let reason = "an empty optional value is not supported as an output, nor that or \
                                  a sequence where a tensor is needed";
                    return Err(Error::File {
                        name: model.name.to_string(),
                        reason: reason.to_owned(),
                    });
                }
            };
            instructions.push((instruction, dtype));
        }
        let at_risk = (0..results.len()).filter(|&at| is_at_risk[results[at]]).collect();
        let results =
            results.into_iter().zip(gives.iter().map(|&id| slots[id].ty.dtype())).collect();
        Ok(Self { takes, results, gives, instructions, cached: Vec::new(), at_risk, surveyed })
    }

    /// Whether a watched run has more to do in it than another.
    pub(crate) fn may_overflow(&self) -> bool {
        !self.at_risk.is_empty()
    }

    /// A value for each of `gives`. A report follows them if the pass has anything to report: a watched run's
    /// [`witness`], or a survey's [`peak`] for each of `surveyed`.
    pub(crate) fn record<'s>(
        &self,
        scope: Scope<'s>,
        taken: &[Temp<'s>],
        buffers: &mut [Tensor],
        pass: Pass,
    ) -> Vec<Temp<'s>> {
        let mut values: Vec<Temp> = Vec::with_capacity(self.instructions.len());
        let (mut arguments, mut peaks) = (Vec::new(), Vec::new());
        for (instruction, dtype) in &self.instructions {
            values.push(match instruction {
                Instruction::Take(at) => taken[*at].to_dtype(*dtype),
                Instruction::Lift(operand) => operand.lift(scope, *dtype),
                &Instruction::Cached { buffer, axis, start, new, ref view } => {
                    new.into_iter()
                        .for_each(|at| buffers[buffer].assign_at(axis, start, values[at]));
                    view(scope, &[scope.lift(&buffers[buffer])]).to_dtype(*dtype)
                }
                Instruction::Record { record, operands, label, is_surveyed } => {
                    arguments.clear();
                    arguments.extend(operands.iter().map(|&at| values[at]));
                    let result = torch::labelled(label, || record(scope, &arguments));
                    peaks.extend(is_surveyed.then(|| peak(&arguments, result)));
                    result
                }
            });
            debug_assert_eq!(values[values.len() - 1].dtype(), *dtype);
        }
        let mut results: Vec<_> =
            self.results.iter().map(|&(at, dtype)| values[at].to_dtype(dtype)).collect();
        let report = match pass {
            Pass::Unwatched => None,
            Pass::Watched => witness(self.at_risk.iter().map(|&at| results[at])),
            Pass::Survey => (!peaks.is_empty()).then(|| torch::stack(&peaks, 0)),
        };
        self.cached.iter().for_each(|&at| results[at] = scope.zeros([0]));
        results.extend(report);
        results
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
