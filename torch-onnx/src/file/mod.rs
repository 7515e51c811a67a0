//! A model as its file has it, with names resolved and functions inlined. Nothing here needs a GPU.

mod blocks;
mod external;
mod fold;
mod port;
pub(crate) mod proto;
mod raw;
mod resolve;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub(crate) use blocks::Blocks;
pub(crate) use external::{DataSource, beside, read_model};
pub use port::{Axis, Port};
pub(crate) use raw::{Raw, checked_shape};

/// A value's number, which is unique among all the graphs of a model.
pub(crate) type Name = usize;

pub(crate) struct File {
    pub(crate) graph: Graph,
    /// The text of each name.
    pub(crate) names: Vec<String>,
    /// Initializers and the values of `Constant` nodes.
    pub(crate) weights: HashMap<Name, Raw>,
    pub(crate) opset: i64,
    pub(crate) metadata: Vec<(String, String)>,
}

#[derive(Default)]
pub(crate) struct Graph {
    pub(crate) inputs: Vec<(Name, Port)>,
    pub(crate) outputs: Vec<(Name, Port)>,
    pub(crate) nodes: Vec<Arc<Node>>,
}

#[derive(Clone)]
pub(crate) struct Node {
    /// Its name, or that of its first output if it has none.
    pub(crate) label: Arc<str>,
    /// Its op's name, after the domain and a dot if that is not ONNX's own.
    pub(crate) op: String,
    /// The version of its op's domain.
    pub(crate) opset: i64,
    /// `None` for an optional one that is left out.
    pub(crate) inputs: Vec<Option<Name>>,
    pub(crate) outputs: Vec<Option<Name>>,
    pub(crate) attributes: Vec<(String, Attribute)>,
}

#[derive(Clone)]
pub(crate) enum Attribute {
    Int(i64),
    Float(f64),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
    Tensor(Raw),
    Graph(Arc<Graph>),
    /// Of a kind that no op of ours takes.
    Other,
}

macro_rules! attribute_getters {
    ($($name:ident: $variant:ident($value:ident) -> $type:ty = $result:expr;)*) => {
        /// Each gives `None` for an attribute that is absent, or of another kind.
        impl Node {$(
            pub(crate) fn $name(&self, name: &str) -> Option<$type> {
                match self.attribute(name)? {
                    Attribute::$variant($value) => Some($result),
                    _ => None,
                }
            }
        )*}
    };
}

attribute_getters! {
    int: Int(int) -> i64 = *int;
    float: Float(float) -> f64 = *float;
    text: Text(text) -> &str = text;
    ints: Ints(ints) -> &[i64] = ints;
    floats: Floats(floats) -> &[f64] = floats;
    texts: Texts(texts) -> &[String] = texts;
    tensor: Tensor(tensor) -> &Raw = tensor;
    graph: Graph(graph) -> &Arc<Graph> = graph;
}

impl Node {
    fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    pub(crate) fn input(&self, at: usize) -> Option<Name> {
        self.inputs.get(at).copied().flatten()
    }

    fn output(&self, at: usize) -> Option<Name> {
        self.outputs.get(at).copied().flatten()
    }

    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|(_, value)| match value {
            Attribute::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }

    /// Visits each name that it or a graph inside it reads.
    pub(crate) fn for_each_read(&self, visit: &mut impl FnMut(Name)) {
        self.inputs.iter().flatten().for_each(|&name| visit(name));
        self.subgraphs().for_each(|graph| graph.for_each_read(0, visit));
    }
}

impl Graph {
    /// Visits its outputs, and each name that the nodes from `first` on read.
    pub(crate) fn for_each_read(&self, first: usize, visit: &mut impl FnMut(Name)) {
        self.nodes[first..].iter().for_each(|node| node.for_each_read(visit));
        self.outputs.iter().for_each(|&(name, _)| visit(name));
    }

    /// Visits its nodes and those of the graphs inside them, in order.
    pub(crate) fn for_each_node<'a>(&'a self, visit: &mut impl FnMut(&'a Node)) {
        for node in &self.nodes {
            visit(node);
            node.subgraphs().for_each(|graph| graph.for_each_node(visit));
        }
    }
}

impl File {
    /// A name for a value that the file does not have.
    fn add_name(&mut self, text: String) -> Name {
        self.names.push(text);
        self.names.len() - 1
    }

    /// The values that are used as the right matrix of a product or as a lookup table. Each has whether it
    /// is the transpose of `[out, in]`.
    pub(crate) fn matrices(&self) -> HashMap<Name, bool> {
        let (mut found, mut transposes) = (HashMap::new(), HashMap::new());
        self.graph.for_each_node(&mut |node| {
            let (name, transposed) = match &*node.op {
                "MatMul" => (node.input(1), true),
                "Gemm" => (node.input(1), node.int("transB").unwrap_or(0) == 0),
                "Gather" if node.int("axis").unwrap_or(0) == 0 => (node.input(0), false),
                "Transpose" if node.ints("perm").is_none_or(|order| order == [1, 0]) => {
                    return transposes.extend(node.output(0).zip(node.input(0)));
                }
                _ => return,
            };
            let source =
                |name| transposes.get(&name).map_or((name, transposed), |&it| (it, !transposed));
            found.extend(name.map(source));
        });
        found
    }

    /// Drops the nodes and weights that no output needs.
    pub(crate) fn prune(&mut self) {
        let mut needed: HashSet<Name> = self.graph.outputs.iter().map(|&(name, _)| name).collect();
        self.graph.nodes.reverse();
        self.graph.nodes.retain(|node| {
            let is_needed = node.outputs.iter().flatten().any(|name| needed.contains(name));
            if is_needed {
                node.for_each_read(&mut |name| _ = needed.insert(name));
            }
            is_needed
        });
        self.graph.nodes.reverse();
        self.weights.retain(|name, _| needed.contains(name));
    }
}
