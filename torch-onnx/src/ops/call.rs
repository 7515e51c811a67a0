//! A node with its inputs, as an op sees it.

use std::cell::Cell;
use std::sync::Arc;

use torch::__private::shapes::position;

use super::{Lowered, Op, Reads};
use crate::ElementType;
use crate::error::ensure;
use crate::file::{Attribute, Node};
use crate::values::{Array, Builder, Id, Value};

/// The most elements of one value that are read back.
const MAX_READ: usize = 1 << 24;

/// Why a node was not lowered.
pub(crate) enum Stop {
    Fault(String),
    /// It needs these values on the host, and is to be tried again when they are there.
    Read(Vec<Id>),
    /// It cannot work on the dead rows of this [region](super::masked), so their count has to be read.
    Count(usize),
}

impl<T: Into<String>> From<T> for Stop {
    fn from(reason: T) -> Self {
        Self::Fault(reason.into())
    }
}

pub(crate) struct Call<'b> {
    pub(crate) node: Arc<Node>,
    pub(crate) builder: &'b Builder,
    inputs: Vec<Option<Value<'b>>>,
    /// What earlier tries have had read of the values that the op makes, and how many this one has taken.
    answers: Vec<Array>,
    taken: Cell<usize>,
}

impl<'b> Call<'b> {
    pub(crate) fn new(
        node: Arc<Node>,
        builder: &'b Builder,
        inputs: Vec<Option<Value<'b>>>,
        answers: Vec<Array>,
    ) -> Self {
        Self { node, builder, inputs, answers, taken: Cell::new(0) }
    }

    pub(crate) fn into_answers(self) -> Vec<Array> {
        self.answers
    }

    /// Checks that the inputs which `op` needs are there, and asks for all that it reads at once.
    pub(super) fn prepare(&self, op: &Op) -> Result<(), Stop> {
        if let Some(at) = (0..*op.inputs.start()).find(|&at| self.optional(at).is_none()) {
            return Err(format!("its input {at} is missing").into());
        }
        if !op.takes_containers {
            self.expect_tensors()?;
        }
        match op.reads {
            Reads::Inputs(positions) => self.fetch(positions),
            Reads::Data => Ok(()),
        }
    }

    pub(crate) fn expect_tensors(&self) -> Result<(), Stop> {
        match self.inputs.iter().position(|input| input.is_some_and(|it| !it.is_tensor())) {
            Some(at) => Err(format!("its input {at} is no tensor").into()),
            None => Ok(()),
        }
    }

    /// The same node, on other inputs.
    pub(super) fn with_inputs(&self, inputs: &[Option<Value<'b>>]) -> Self {
        Self::new(self.node.clone(), self.builder, inputs.into(), Vec::new())
    }

    /// Lowers one of ONNX's own ops on these inputs, with those of this node's attributes that it knows.
    pub(super) fn lower_as(&self, op: &str, inputs: &[Option<Value<'b>>]) -> Lowered<'b> {
        let known = super::find(&Node::new(self.node.label.clone(), op, Vec::new(), Vec::new()))?;
        let is_known =
            |(name, _): &&(String, Attribute)| known.attributes().any(|(it, _)| it == name);
        self.lower_with(op, inputs, self.node.attributes.iter().filter(is_known).cloned().collect())
    }

    /// Like [`Self::lower_as`], with other attributes. The op must not read from the GPU.
    pub(super) fn lower_with(
        &self,
        op: &str,
        inputs: &[Option<Value<'b>>],
        attributes: Vec<(String, Attribute)>,
    ) -> Lowered<'b> {
        let node = Node {
            attributes,
            ..Node::new(self.node.label.clone(), op, Vec::new(), self.node.outputs.clone())
        };
        (super::find(&node)?.lower)(&Self::new(
            node.into(),
            self.builder,
            inputs.into(),
            Vec::new(),
        ))
    }

    /// Brings the inputs at these positions to the host.
    pub(super) fn fetch(&self, positions: &[usize]) -> Result<(), Stop> {
        let values = positions.iter().filter_map(|&at| self.optional(at));
        let missing: Vec<_> = values.filter(|value| !value.is_on_host()).collect();
        if missing.is_empty() { Ok(()) } else { Err(wanting(&missing)) }
    }

    /// An input that the op's table says it needs.
    pub(super) fn input(&self, at: usize) -> Value<'b> {
        self.optional(at).unwrap_or_else(|| self.builder.fail(format!("its input {at} is missing")))
    }

    pub(super) fn optional(&self, at: usize) -> Option<Value<'b>> {
        self.inputs.get(at).copied().flatten()
    }

    /// Those that are not left out.
    pub(crate) fn inputs(&self) -> Vec<Value<'b>> {
        self.inputs.iter().flatten().copied().collect()
    }

    pub(super) fn wants_output(&self, at: usize) -> bool {
        self.node.outputs.get(at).is_some_and(Option::is_some)
    }

    /// The elements of a value that this op has made.
    pub(super) fn read(&self, value: Value) -> Result<Array, Stop> {
        let answer = || self.answers.get(self.taken.replace(self.taken.get() + 1)).cloned();
        value.host().or_else(answer).ok_or_else(|| wanting(&[value]))
    }

    /// The elements of an input, if it is there.
    pub(super) fn array(&self, at: usize) -> Result<Option<Array>, Stop> {
        self.fetch(&[at])?;
        Ok(self.optional(at).and_then(Value::host))
    }

    /// Integers that are an input in newer opsets, and the attribute `name` in older ones.
    pub(super) fn list(&self, at: usize, name: &str) -> Result<Option<Vec<i64>>, Stop> {
        Ok(self.array(at)?.map(|array| array.ints()).or(self.node.ints(name).map(<[_]>::to_vec)))
    }

    /// An input that is one integer.
    pub(super) fn scalar(&self, at: usize) -> Result<Option<i64>, Stop> {
        match self.list(at, "")?.as_deref() {
            None => Ok(None),
            Some(&[int]) => Ok(Some(int)),
            Some(ints) => {
                Err(format!("its input {at} must be one number, and has {}", ints.len()).into())
            }
        }
    }

    /// An input that is a shape.
    pub(super) fn shape_input(&self, at: usize) -> Result<Vec<usize>, Stop> {
        sizes(&self.list(at, "")?.unwrap_or_default())
    }

    pub(super) fn int(&self, name: &str, default: i64) -> i64 {
        self.node.int(name).unwrap_or(default)
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub(super) fn float(&self, name: &str, default: f64) -> f64 {
        self.node.float(name).unwrap_or(default)
    }

    /// An attribute that must be there, and be at least 1.
    pub(super) fn count(&self, name: &str) -> Result<usize, Stop> {
        let count = size(self.node.int(name).ok_or_else(|| format!("it has no {name}"))?)?;
        ensure!(count > 0, "its {name} is 0");
        Ok(count)
    }

    /// An attribute that is one of `choices`, of which the first is its default. Empty text is that too.
    pub(super) fn choice(
        &self,
        name: &str,
        choices: &[&'static str],
    ) -> Result<&'static str, Stop> {
        let given = self.node.text(name).filter(|text| !text.is_empty()).unwrap_or(choices[0]);
        let found = choices.iter().copied().find(|&choice| choice == given);
        Ok(found
            .ok_or_else(|| format!("its {name} {given:?} is not supported, only {choices:?}"))?)
    }

    /// An attribute that names a type.
    pub(super) fn element_type(
        &self,
        name: &str,
        default: ElementType,
    ) -> Result<ElementType, Stop> {
        Ok(self
            .node
            .int(name)
            .filter(|&code| code != 0)
            .map_or(Ok(default), ElementType::from_code)?)
    }
}

fn wanting(values: &[Value]) -> Stop {
    match values.iter().find(|value| value.numel() > MAX_READ) {
        Some(value) => format!(
            "the shape {} is past the limit of {MAX_READ} elements to read back",
            value.shape()
        )
        .into(),
        None => Stop::Read(values.iter().map(|value| value.id).collect()),
    }
}

/// A size is under 2³¹, so that sums and products of two do not overflow.
pub(super) fn size(int: i64) -> Result<usize, Stop> {
    ensure!((0..=i32::MAX.into()).contains(&int), "{int} is no size from 0 to 2³¹");
    Ok(int as usize)
}

pub(super) fn sizes(ints: &[i64]) -> Result<Vec<usize>, Stop> {
    ints.iter().map(|&int| size(int)).collect()
}

/// `axes` as positions among `rank` dimensions, each at most once.
pub(super) fn axes(axes: &[i64], rank: usize) -> Result<Vec<usize>, Stop> {
    let mut found = Vec::new();
    for &axis in axes {
        let at = position(axis, rank).filter(|at| !found.contains(at));
        found.push(at.ok_or_else(|| format!("{axes:?} are not distinct axes among {rank}"))?);
    }
    Ok(found)
}
