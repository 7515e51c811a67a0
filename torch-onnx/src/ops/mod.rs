//! ONNX's ops, by family. Each file has a table of those that it lowers.

mod attention;
mod call;
pub(crate) mod control;
mod conv;
mod index;
mod loss;
mod math;
mod norm;
mod pool;
mod product;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod select;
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
    /// The attributes that it knows, with spaces between. A node with any other is refused.
    pub(crate) attributes: &'static str,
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
    Op { name, inputs, attributes, reads: Reads::Inputs(&[]), lower }
}

impl Op {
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
    ("Resampling", resize::OPS),
    ("Norms", norm::OPS),
    ("Attention", attention::OPS),
    ("Recurrent", recurrent::OPS),
    ("Quantisation", quantize::OPS),
    ("Signals", signal::OPS),
    ("Losses", loss::OPS),
    ("Random numbers", random::OPS),
    ("Shapes from data", select::OPS),
    ("Control flow", control::OPS),
];

/// The family and the name of each op that is built in.
pub fn supported_ops() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().flat_map(|&(family, ops)| ops.iter().map(move |op| (family, op.name)))
}

/// The op that lowers `node`, or else what is unsupported.
pub(crate) fn find(node: &Node) -> Result<&'static Op, String> {
    static BY_NAME: LazyLock<HashMap<&str, &Op>> = LazyLock::new(|| {
        FAMILIES.iter().flat_map(|(_, ops)| *ops).map(|op| (op.name, op)).collect()
    });
    let (name, opset) = (&node.op, node.opset);
    let op = *BY_NAME.get(name.as_str()).ok_or_else(|| name.clone())?;
    let is_known = |attribute: &String| op.attributes.split(' ').any(|known| known == attribute);
    // An op that has not changed since before opset 7 may be saved under the version that last changed it.
    let is_ancient = opset < *OPSETS.start() && (opset < 1 || !node.attributes.is_empty());
    match node.attributes.iter().find(|(attribute, _)| !is_known(attribute)) {
        _ if !name.contains('.') && (is_ancient || opset > *OPSETS.end()) => {
            Err(format!("{name} of opset {opset}, outside {} to {}", OPSETS.start(), OPSETS.end()))
        }
        Some((attribute, _)) => Err(format!("{name} with the attribute {attribute}")),
        None if node.inputs.len() > *op.inputs.end() => {
            Err(format!("{name} with {} inputs", node.inputs.len()))
        }
        None => Ok(op),
    }
}
