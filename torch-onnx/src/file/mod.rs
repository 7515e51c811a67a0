//! A model as its file has it, with names resolved and functions inlined. Nothing here needs a GPU.

mod blocks;
mod dynamic;
mod equal;
mod external;
mod fold;
mod order;
mod port;
pub(crate) mod proto;
mod raw;
mod repack;
mod resolve;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub(crate) use blocks::BlockUse;
pub(crate) use external::{DataSource, beside, read_model};
pub use port::{Axis, Port};
pub(crate) use raw::{Raw, checked_shape};
pub(crate) use repack::Blocks;

/// A value's number, which is unique among all the graphs of a model.
pub(crate) type Name = usize;

pub(crate) struct File {
    pub(crate) graph: Graph,
    /// The text of each name.
    pub(crate) names: Vec<String>,
    /// Initializers and the values of `Constant` nodes.
    pub(crate) weights: HashMap<Name, Raw>,
    /// The inputs that have an initializer, which a run may replace.
    pub(crate) optional_inputs: Vec<(Name, Port)>,
    pub(crate) opset: i64,
    pub(crate) metadata: Vec<(String, String)>,
}

#[derive(Clone, Default)]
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
    /// A node that no file has, of an op in its present meaning.
    pub(crate) fn new(
        label: Arc<str>,
        op: &str,
        inputs: Vec<Option<Name>>,
        outputs: Vec<Option<Name>>,
    ) -> Self {
        let opset = if op.contains('.') { 1 } else { 23 };
        Self { label, op: op.to_owned(), opset, inputs, outputs, attributes: Vec::new() }
    }

    /// A node that does part of this one's work.
    fn part(&self, op: &str, inputs: &[Option<Name>], outputs: &[Option<Name>]) -> Self {
        Self::new(self.label.clone(), op, inputs.into(), outputs.into())
    }

    /// What is wrong with this node.
    pub(crate) fn error(&self, reason: String) -> crate::Error {
        crate::Error::Node { node: self.label.to_string(), op: self.op.clone(), reason }
    }

    fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    pub(crate) fn input(&self, at: usize) -> Option<Name> {
        self.inputs.get(at).copied().flatten()
    }

    fn output(&self, at: usize) -> Option<Name> {
        self.outputs.get(at).copied().flatten()
    }

    /// Whether this `Transpose` is that of a matrix, if its input is one.
    fn swaps_two_axes(&self) -> bool {
        self.ints("perm").is_none_or(|order| order == [1, 0])
    }

    fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes.iter_mut().filter_map(|(_, value)| match value {
            Attribute::Graph(graph) => Some(Arc::make_mut(graph)),
            _ => None,
        })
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
    pub(crate) fn for_each_node<'a>(&'a self, visit: &mut impl FnMut(&'a Arc<Node>)) {
        for node in &self.nodes {
            visit(node);
            node.subgraphs().for_each(|graph| graph.for_each_node(visit));
        }
    }

    /// Drops the nodes that its outputs do not need, and adds what the others read to `needed`.
    fn prune(&mut self, needed: &mut HashSet<Name>) {
        needed.extend(self.outputs.iter().map(|&(name, _)| name));
        self.nodes.reverse();
        self.nodes.retain_mut(|node| {
            let is_needed = node.outputs.iter().flatten().any(|name| needed.contains(name));
            if is_needed {
                needed.extend(node.inputs.iter().flatten());
                Arc::make_mut(node).subgraphs_mut().for_each(|graph| graph.prune(needed));
            }
            is_needed
        });
        self.nodes.reverse();
    }

    fn rewrite_nodes(&mut self, file: &mut File, rewrite: &mut Rewriter) {
        for mut node in std::mem::take(&mut self.nodes) {
            match rewrite(file, &node) {
                Some(nodes) => self.nodes.extend(nodes.into_iter().map(Arc::new)),
                None => {
                    let inner = Arc::make_mut(&mut node).subgraphs_mut();
                    inner.for_each(|graph| graph.rewrite_nodes(file, rewrite));
                    self.nodes.push(node);
                }
            }
        }
    }
}

/// Gives the nodes that take a node's place, or `None` to keep it.
type Rewriter<'a> = dyn FnMut(&mut File, &Arc<Node>) -> Option<Vec<Node>> + 'a;

impl File {
    /// The ops that rewrites take out of a graph or put into it.
    pub(crate) const QUANTISED_OPS: &str = "Add Attention Cast Conv ConvInteger DequantizeLinear Div Floor \
        DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul Gather GatherBlockQuantized MatMul \
        MatMulInteger MatMulIntegerToFloat MatMulNBits Mul QAttention QGemm QLinearMatMul Reshape Transpose";

    /// Rewrites the nodes of every graph, and drops what is then unused.
    fn rewrite_nodes(&mut self, rewrite: &mut Rewriter) {
        let mut graph = std::mem::take(&mut self.graph);
        graph.rewrite_nodes(self, rewrite);
        self.graph = graph;
        self.prune();
    }

    /// The node that gives each value.
    fn producers(&self) -> HashMap<Name, Arc<Node>> {
        let mut found = HashMap::new();
        self.graph.for_each_node(&mut |node| {
            found.extend(node.outputs.iter().flatten().map(|&name| (name, node.clone())));
        });
        found
    }

    /// `product`, and a node that adds `bias` to its result.
    fn with_bias(&mut self, mut product: Node, bias: Option<Name>) -> Vec<Node> {
        if bias.is_none() {
            return vec![product];
        }
        let sums = Some(self.add_name(format!("the product of {}", product.label)));
        let add = product.part("Add", &[sums, bias], &product.outputs);
        product.outputs = vec![sums];
        vec![product, add]
    }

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
                "MatMul" | "com.microsoft.Attention" | "com.microsoft.GemmFastGelu" => {
                    (node.input(1), true)
                }
                "Gemm" | "com.microsoft.FusedGemm" | "com.microsoft.FusedMatMul" => {
                    (node.input(1), node.int("transB").unwrap_or(0) == 0)
                }
                "com.microsoft.EmbedLayerNormalization" => (node.input(2), false),
                "Gather" if node.int("axis").unwrap_or(0) == 0 => (node.input(0), false),
                "Transpose" if node.swaps_two_axes() => {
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
        let mut needed = HashSet::new();
        self.graph.prune(&mut needed);
        self.weights.retain(|name, _| needed.contains(name));
    }
}
