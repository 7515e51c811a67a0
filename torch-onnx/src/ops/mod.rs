//! ONNX's ops, by family. Each file has a table of those that it lowers.

mod attention;
pub(crate) mod attributes;
mod call;
pub(crate) mod control;
mod conv;
mod index;
mod loss;
pub(crate) mod masked;
mod math;
mod microsoft;
mod norm;
mod pool;
mod product;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
pub(crate) mod rounding;
mod sample;
mod select;
mod sequence;
mod shape;
mod signal;
mod window;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

pub(crate) use call::{Call, Stop};

use crate::file::Node;
use crate::values::Value;

/// The versions of ONNX's own ops whose meanings are known.
const OPSETS: RangeInclusive<i64> = 7..=29;
/// For an op that takes any number of inputs.
const MANY: usize = usize::MAX;

/// A node's outputs, in order.
pub(crate) type Lowered<'b> = Result<Vec<Value<'b>>, Stop>;

pub(crate) struct Op {
    pub(crate) name: &'static str,
    /// How many inputs it needs, and how many it may have.
    pub(crate) inputs: RangeInclusive<usize>,
    /// The attributes that it knows, with spaces between. A node with any other is refused, and so is one that has
    /// another value for an attribute written as `name=value`.
    attributes: &'static str,
    /// The optional inputs that are not supported.
    without: &'static [usize],
    /// Whether its inputs may be sequences and optional values.
    takes_containers: bool,
    pub(crate) reads: Reads,
    lower: for<'b> fn(&Call<'b>) -> Lowered<'b>,
}

/// What an op needs on the host.
#[derive(Clone, Copy)]
pub(crate) enum Reads {
    /// The inputs at these positions, which are usually constants or come from shapes.
    Inputs(&'static [usize]),
    /// Its data, which decides its results' shapes.
    Data,
}

const fn op(
    name: &'static str,
    inputs: RangeInclusive<usize>,
    attributes: &'static str,
    lower: for<'b> fn(&Call<'b>) -> Lowered<'b>,
) -> Op {
    Op {
        name,
        inputs,
        attributes,
        without: &[],
        takes_containers: false,
        reads: Reads::Inputs(&[]),
        lower,
    }
}

impl Op {
    /// The name of each attribute that it knows, and its value if only one is supported.
    pub(crate) fn attributes(&self) -> impl Iterator<Item = (&'static str, Option<&'static str>)> {
        let split = |word: &'static str| {
            word.split_once('=').map_or((word, None), |(name, only)| (name, Some(only)))
        };
        self.attributes.split_whitespace().map(split)
    }

    const fn without(self, without: &'static [usize]) -> Self {
        Self { without, ..self }
    }

    const fn on_containers(self) -> Self {
        Self { takes_containers: true, ..self }
    }

    const fn reading(self, positions: &'static [usize]) -> Self {
        Self { reads: Reads::Inputs(positions), ..self }
    }

    const fn reading_data(self) -> Self {
        Self { reads: Reads::Data, ..self }
    }
}

fn one(output: Value<'_>) -> Lowered<'_> {
    Ok(vec![output])
}

pub(crate) const FAMILIES: &[(&str, &[Op])] = &[
    ("Arithmetic and logic", math::ARITHMETIC),
    ("Activations", math::ACTIVATIONS),
    ("Shapes", shape::OPS),
    ("Indexing", index::OPS),
    ("Reductions", reduce::OPS),
    ("Products", product::OPS),
    ("Convolutions", conv::OPS),
    ("Pooling", pool::OPS),
    ("Resizing", resize::OPS),
    ("Sampling", sample::OPS),
    ("Norms", norm::OPS),
    ("Attention", attention::OPS),
    ("Recurrent", recurrent::OPS),
    ("Quantisation", quantize::OPS),
    ("Signals", signal::OPS),
    ("Losses", loss::OPS),
    ("Random numbers", random::OPS),
    ("Shapes from data", select::OPS),
    ("Sequences", sequence::OPS),
    ("Control flow", control::OPS),
    ("ONNX Runtime's attention", microsoft::ATTENTION),
    ("ONNX Runtime's norms", microsoft::NORMS),
    ("ONNX Runtime's fusions", microsoft::FUSED),
    ("ONNX Runtime's quantisation", microsoft::QUANTIZED),
];

/// The family and the name of each op that is built in.
pub fn supported_ops() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().flat_map(|&(family, ops)| ops.iter().map(move |op| (family, op.name)))
}

/// Whether two nodes of this op can give different results for the same inputs.
pub(crate) fn is_random(op: &str) -> bool {
    op == "Dropout" || random::OPS.iter().any(|it| it.name == op)
}

/// The op that lowers `node`, or else what is unsupported.
pub(crate) fn find(node: &Node) -> Result<&'static Op, String> {
    static BY_NAME: LazyLock<HashMap<&str, &Op>> = LazyLock::new(|| {
        FAMILIES
            .iter()
            .flat_map(|(_, ops)| *ops)
            .chain(rounding::OPS)
            .map(|op| (op.name, op))
            .collect()
    });
    let (name, opset) = (&node.op, node.opset);
    let op = *BY_NAME.get(name.as_str()).ok_or_else(|| name.clone())?;
    // An op that has not changed since before opset 7 may be saved under the version that last changed it.
    let had_other_defaults = matches!(
        (op.name, opset),
        ("Concat", ..4) | ("Selu", ..6) | ("BatchNormalization" | "Dropout", _)
    );
    let is_ancient =
        opset < *OPSETS.start() && (opset < 1 || !node.attributes.is_empty() || had_other_defaults);
    if name.contains('.') && opset > 1 {
        return Err(format!("{name} of version {opset}"));
    } else if !name.contains('.') && (is_ancient || opset > *OPSETS.end()) {
        return Err(format!(
            "{name} of opset {opset}, outside {} to {}",
            OPSETS.start(),
            OPSETS.end()
        ));
    }
    attributes::check(op, node).map_err(|form| format!("{name} {form}"))?;
    match op.without.iter().find(|&&at| node.input(at).is_some()) {
        Some(at) => Err(format!("{name} with its input {at}")),
        None if node.inputs.len() > *op.inputs.end() => {
            Err(format!("{name} with {} inputs", node.inputs.len()))
        }
        None => Ok(op),
    }
}
