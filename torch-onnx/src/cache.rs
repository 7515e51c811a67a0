//! What a decoder passes from each step to the next. Keys and values lie in buffers with room to spare, so a
//! `Concat` of the past with the new positions only writes those.

use std::fmt;
use std::sync::Arc;

use torch::__private::has_failed;
use torch::{Shape, Tensor, escape, try_scope};

use crate::feed::Form;
use crate::file::{Node, checked_shape};
use crate::input::sealed;
use crate::outputs::Place;
use crate::{Axis, Error, Feed, Input, Model, Outputs, Port, Result};

/// The past keys and values of a decoder, for one text or one batch of them.
///
/// ```no_run
/// use torch_onnx::{Cache, Model};
///
/// let mut cache = Cache::new(&Model::open("decoder_model.onnx")?, 1, 448)?;
/// let mut tokens = torch::tensor(&[50257, 50362], [1, 2]);
/// for _ in 0..20 {
///     tokens = cache.run([("input_ids", &tokens)])?["logits"].select(1, -1).argmax(1, true);
/// }
/// assert_eq!(cache.len(), 21);
/// # Ok::<(), torch_onnx::Error>(())
/// ```
pub struct Cache {
    model: Model,
    entries: Vec<Entry>,
    buffers: Vec<Tensor>,
    /// The outputs that are not in the cache.
    ports: Arc<[Port]>,
    /// A result of the last run, which tells whether that was dropped.
    witness: Option<Tensor>,
}

/// One input, and the output that gives its next value.
struct Entry {
    input: usize,
    output: usize,
    /// The axis of its positions, if it has one.
    axis: Option<usize>,
    contents: Contents,
}

enum Contents {
    /// The first `length` positions of a buffer.
    Growing { growth: Growth, length: usize },
    /// What no `Concat` extends, such as the keys of cross-attention.
    Whole(Tensor),
}

/// Where an input lies that grows in place.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Growth {
    /// Its position among the cache's buffers.
    pub(crate) buffer: usize,
    pub(crate) axis: usize,
    pub(crate) capacity: usize,
    /// The position of the output that gives its next value.
    pub(crate) output: usize,
}

impl Cache {
    /// An empty cache for `batch` texts of up to `capacity` positions. It pairs each input whose name begins with
    /// `past_key_values` or `past` with the output that has `present` there.
    pub fn new(model: &Model, batch: usize, capacity: usize) -> Result<Self> {
        fn pair(port: &Port) -> Option<(&str, String)> {
            let name = &port.name;
            let rest = name.strip_prefix("past_key_values").or(name.strip_prefix("past"))?;
            Some((name, format!("present{rest}")))
        }
        let is_given = |(_, name): &(_, String)| model.outputs().iter().any(|it| it.name == *name);
        Self::with_pairs(
            model,
            model.inputs().iter().filter_map(pair).filter(is_given),
            batch,
            capacity,
        )
    }

    /// Like [`new`](Self::new), for these names of an input and of the output that gives its next value.
    ///
    /// An input's positions lie along the last axis that its file leaves open, unless that is its first. Any other
    /// open axis is the batch. An input with no positions is a state, and begins as zeros.
    pub fn with_pairs(
        model: &Model,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
        batch: usize,
        capacity: usize,
    ) -> Result<Self> {
        let (mut entries, mut buffers) = (Vec::new(), Vec::new());
        for (input, output) in pairs {
            let (name, output) = (input.as_ref(), output.as_ref());
            let refuse = |reason: String| Error::Input { name: name.to_owned(), reason };
            let find = |ports: &[Port], name| {
                ports.iter().position(|port| port.name == name && !port.is_sequence)
            };
            let Some((input, output)) =
                find(model.inputs(), name).zip(find(model.outputs(), output))
            else {
                return Err(refuse(format!(
                    "and the output {output:?} are not both tensors of the model"
                )));
            };
            let port = &model.inputs()[input];
            let Some((axes, ty)) = port.axes.as_ref().zip(port.element) else {
                return Err(refuse("has no declared shape, so a cache cannot start it".to_owned()));
            };
            let axis =
                axes.iter().rposition(|it| !matches!(it, Axis::Fixed(_))).filter(|&at| at > 0);
            let growth = axis.filter(|_| is_extended(model, input));
            let size = |(at, own): (usize, &Axis)| match *own {
                Axis::Fixed(size) => size,
                _ if Some(at) == growth => capacity,
                _ if Some(at) == axis => 0,
                _ => batch,
            };
            let shape = checked_shape(&Vec::from_iter(axes.iter().enumerate().map(size)))
                .map_err(|reason| refuse(format!("is too large: {reason}")))?;
            let zeros = try_scope!(device = &model.0.device, {
                escape!(torch::zeros(shape).to_dtype(ty.dtype()))
            })?;
            let contents = match growth {
                Some(axis) => {
                    let growth = Growth { buffer: buffers.len(), axis, capacity, output };
                    buffers.push(zeros);
                    Contents::Growing { growth, length: 0 }
                }
                None => Contents::Whole(zeros),
            };
            entries.push(Entry { input, output, axis, contents });
        }
        if entries.is_empty() {
            let reason = "a cache needs an input such as `past.0` with an output such as `present.0`; \
                          name any other pairs in `Cache::with_pairs`";
            return Err(Error::File { name: model.0.name.to_string(), reason: reason.to_owned() });
        }
        let is_free = |&(at, _): &(usize, &Port)| entries.iter().all(|entry| entry.output != at);
        let ports =
            model.outputs().iter().enumerate().filter(is_free).map(|it| it.1.clone()).collect();
        Ok(Self { model: model.clone(), entries, buffers, ports, witness: None })
    }

    /// How many positions it holds.
    pub fn len(&self) -> usize {
        let length = |entry: &Entry| match &entry.contents {
            Contents::Growing { length, .. } => Some(*length),
            Contents::Whole(tensor) => tensor.shape().get(entry.axis?).copied(),
        };
        self.entries.iter().filter_map(length).min().unwrap_or(0)
    }

    /// Whether it holds no position.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// As [`Model::run`], where the cache gives its own inputs and keeps their outputs. An output that is empty leaves
    /// its input as it was, as a merged decoder's cross-attention expects.
    ///
    /// # Errors
    /// A run past the capacity fails, and changes nothing. Once a run has been lost, as in a dropped encoder or a dry
    /// run, the cache lacks its positions, and every later run fails.
    pub fn run<I: Input + sealed::Input<Value = Tensor>>(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, I)>,
    ) -> Result<Outputs> {
        let ports = self.model.inputs();
        if self.witness.as_ref().is_some_and(has_failed) {
            let reason =
                "lacks the positions of a run that was dropped or has failed; start a new cache";
            let name = ports[self.entries[0].input].name.clone();
            return Err(Error::Input { name, reason: reason.to_owned() });
        }
        let own = |entry: &Entry| {
            let form = match &entry.contents {
                Contents::Whole(tensor) => Form::Tensor(tensor.clone()),
                &Contents::Growing { growth, length } => {
                    let buffer = &self.buffers[growth.buffer];
                    let mut shape: Shape = buffer.shape();
                    shape[growth.axis] = length;
                    Form::Cached(buffer.dtype(), shape, growth)
                }
            };
            (ports[entry.input].name.clone(), Feed(form))
        };
        let inputs =
            inputs.into_iter().map(|(name, it)| (name.as_ref().to_owned(), it.into_feed()));
        let inputs: Vec<_> = inputs.chain(self.entries.iter().map(own)).collect();
        let all = self.model.run_on(inputs, &mut self.buffers)?;

        for Entry { output, contents, .. } in &mut self.entries {
            match (contents, &all.places[*output]) {
                (Contents::Growing { length, .. }, &Place::Cached { length: new, .. }) => {
                    *length = new
                }
                (Contents::Whole(tensor), &Place::Tensor(at)) if all.values[at].numel() > 0 => {
                    *tensor = all.values[at].clone();
                }
                _ => {}
            }
        }
        let outputs = all.only(self.ports.clone());
        self.witness = outputs.values.iter().find(|it| it.numel() > 0).cloned();
        Ok(outputs)
    }
}

/// Whether a `Concat` adds to the input at this position.
fn is_extended(model: &Model, input: usize) -> bool {
    let (name, mut found) = (model.0.input_names[input], false);
    let extends = |node: &Node| node.op == "Concat" && node.input(0) == Some(name);
    model.0.graph.for_each_node(&mut |node| found |= extends(node));
    found
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("len", &self.len()).finish_non_exhaustive()
    }
}
