//! Has the nodes that read equal values back from the GPU all read the first of them, so that it is read once.
//!
//! Two values are equal if they are small weights with the same bytes, or come from the same op on equal values. Nothing
//! else is merged here, since a pattern needs its steps to have no other user.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Attribute, File, Graph, Name, Node, Raw};
use crate::ops::{self, Reads};

/// A larger weight is equal only to itself.
const MAX_COMPARED_BYTES: usize = 256;

/// The op, its version, its attributes and the first value that is equal to each input.
type Key = (String, i64, String, Vec<Option<Name>>);

struct Numbering<'a> {
    /// For each name, the first value that is equal to it.
    first: Vec<Name>,
    /// The outputs of the nodes of each graph that has been entered.
    seen: Vec<HashMap<Key, Vec<Option<Name>>>>,
    is_custom: &'a dyn Fn(&str) -> bool,
}

impl File {
    /// A weight that `may_change`, and the result of an op that `is_custom`, is equal only to itself.
    pub(crate) fn share_equal_reads(
        &mut self,
        may_change: &dyn Fn(&str) -> bool,
        is_custom: &dyn Fn(&str) -> bool,
    ) {
        let (mut first, mut weights) = (Vec::from_iter(0..self.names.len()), HashMap::new());
        for (name, own) in first.iter_mut().enumerate() {
            let fixed = self.weights.get(&name).filter(|_| !may_change(&self.names[name]));
            if let Some(text) = fixed.and_then(spelt) {
                *own = *weights.entry(text).or_insert(name);
            }
        }
        Numbering { first, seen: Vec::new(), is_custom }.visit(&mut self.graph);
        self.prune();
    }
}

impl Numbering<'_> {
    fn visit(&mut self, graph: &mut Graph) {
        self.seen.push(HashMap::new());
        for node in graph.nodes.iter_mut().map(Arc::make_mut) {
            node.subgraphs_mut().for_each(|graph| self.visit(graph));
            let Some(op) = ops::find(node).ok().filter(|_| !(self.is_custom)(&node.op)) else {
                continue;
            };
            let equals: Vec<_> =
                node.inputs.iter().map(|it| it.map(|name| self.first[name])).collect();
            for (at, input) in node.inputs.iter_mut().enumerate() {
                if !matches!(op.reads, Reads::Inputs(positions) if !positions.contains(&at)) {
                    *input = equals[at];
                }
            }
            let Some(key) = key(node, equals) else { continue };
            match self.seen.iter().find_map(|seen| seen.get(&key)) {
                // How many outputs a node has can change their meaning.
                Some(earlier) if earlier.len() == node.outputs.len() => {
                    for (own, earlier) in
                        node.outputs.iter().zip(earlier).filter_map(|(a, b)| a.zip(*b))
                    {
                        self.first[own] = earlier;
                    }
                }
                _ => _ = self.seen.last_mut().map(|seen| seen.insert(key, node.outputs.clone())),
            }
        }
        self.seen.pop();
    }
}

/// `None` for a node that is equal to no other.
fn key(node: &Node, inputs: Vec<Option<Name>>) -> Option<Key> {
    let spell = |(name, value): &(String, Attribute)| {
        Some(match value {
            Attribute::Int(int) => format!("{name:?} {int}"),
            Attribute::Float(float) => format!("{name:?} {float:?}"),
            Attribute::Text(text) => format!("{name:?} {text:?}"),
            Attribute::Ints(ints) => format!("{name:?} {ints:?}"),
            Attribute::Floats(floats) => format!("{name:?} {floats:?}"),
            Attribute::Texts(texts) => format!("{name:?} {texts:?}"),
            Attribute::Tensor(raw) => format!("{name:?} {}", spelt(raw)?),
            Attribute::Graph(_) | Attribute::Other => return None,
        })
    };
    let attributes = node.attributes.iter().map(spell).collect::<Option<_>>()?;
    (!ops::is_random(&node.op)).then(|| (node.op.clone(), node.opset, attributes, inputs))
}

fn spelt(Raw { ty, shape, bytes }: &Raw) -> Option<String> {
    (bytes.len() <= MAX_COMPARED_BYTES).then(|| format!("{ty}{shape} {bytes:?}"))
}
