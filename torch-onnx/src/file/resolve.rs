//! Turns protocol buffers into a [`File`]: each value gets a number, and each local function is inlined.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;
use torch::Shape;

use super::external::ExternalFiles;
use super::{Attribute, DataSource, File, Graph, Name, Node, Port, Raw, proto};
use crate::ElementType;
use crate::error::ensure;

/// These count what inlining adds.
const MAX_NODES: usize = 200_000;
const MAX_DEPTH: usize = 24;

/// The names that a node can see, the innermost graph's last. `None` is a function's absent input.
type Visible<'p> = Vec<HashMap<&'p str, Option<Name>>>;

/// The function that a node is in, or the model.
struct Context<'p> {
    opsets: &'p [proto::Opset],
    /// The attributes of the call, and then the function's defaults.
    arguments: Vec<(&'p str, &'p proto::Attribute)>,
    /// The names of the calls that led here.
    prefix: String,
}

struct Resolver<'p, 'a> {
    model: &'p proto::Model,
    functions: HashMap<[&'p str; 3], &'p proto::Function>,
    files: ExternalFiles<'a>,
    names: Vec<String>,
    weights: HashMap<Name, Raw>,
    nodes: usize,
    depth: usize,
}

impl File {
    /// `outputs` names the values that it is to give, in place of those that it declares.
    pub(crate) fn parse(
        bytes: Bytes,
        source: DataSource,
        outputs: Option<&[String]>,
    ) -> Result<Self, String> {
        let model =
            proto::Model::decode(bytes.clone()).map_err(|error| not_a_model(&bytes, &error))?;
        let main = model.graph.as_ref().ok_or_else(|| not_a_model(&bytes, &"it has no graph"))?;
        let functions =
            model.functions.iter().map(|it| ([&*it.domain, &it.name, &it.overload], it));
        let mut resolver = Resolver {
            model: &model,
            functions: functions.collect(),
            files: ExternalFiles::new(source),
            names: Vec::new(),
            weights: HashMap::new(),
            nodes: 0,
            depth: 0,
        };
        let context =
            Context { opsets: &model.opset_import, arguments: Vec::new(), prefix: String::new() };
        let mut visible = Visible::new();
        let mut graph = resolver.body(main, &mut visible, &context)?;
        for input in &main.input {
            let (name, tensor) =
                (&input.name, input.ty.as_ref().and_then(|it| it.tensor_type.as_ref()));
            if graph.inputs.iter().any(|(_, port)| port.name == *name && port.element.is_none()) {
                let tensor = tensor.ok_or_else(|| format!("the input {name:?} is no tensor"))?;
                ElementType::from_code(tensor.elem_type.into())
                    .map_err(|reason| format!("the input {name:?}: {reason}"))?;
            }
        }

        let declared = main.output.iter().map(Port::of);
        let ports: Vec<_> = match outputs {
            Some(names) => names.iter().map(|name| Port::undeclared(name)).collect(),
            None => declared.collect(),
        };
        for port in ports {
            match find(&visible, &port.name) {
                Ok(Some(name)) => graph.outputs.push((name, port)),
                _ if outputs.is_some() => return Err(format!("it has no value {:?}", port.name)),
                // Unity's ML-Agents has written such files.
                _ => log::warn!(target: "torch", "nothing produces the output {:?}", port.name),
            }
        }
        ensure!(!graph.outputs.is_empty(), "it has no output that anything produces");

        let Resolver { names, weights, .. } = resolver;
        let metadata = model.metadata_props.iter().map(|it| (it.key.clone(), it.value.clone()));
        let opset = version(&model.opset_import, "").unwrap_or(0);
        let mut file = Self { graph, names, weights, opset, metadata: metadata.collect() };
        file.prune();
        Ok(file)
    }
}

impl Raw {
    /// From a file that holds one `TensorProto`.
    pub(crate) fn parse(bytes: Bytes) -> Result<Self, String> {
        let tensor = proto::Tensor::decode(bytes).map_err(|error| error.to_string())?;
        let mut source = |_: &str| Err(std::io::ErrorKind::Unsupported.into());
        Self::new(&tensor, &mut ExternalFiles::new(&mut source))
    }
}

fn not_a_model(bytes: &[u8], cause: &dyn std::fmt::Display) -> String {
    match bytes {
        [] => "it is empty".to_owned(),
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive, such as `torch.save` writes; use `torch.onnx.export`".to_owned()
        }
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull`".to_owned()
        }
        _ => format!("it is no ONNX model, or is truncated: {cause}"),
    }
}

fn own_domain(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

fn version(opsets: &[proto::Opset], domain: &str) -> Option<i64> {
    opsets.iter().find(|opset| own_domain(&opset.domain) == domain).map(|opset| opset.version)
}

fn find(visible: &Visible, name: &str) -> Result<Option<Name>, String> {
    let found = visible.iter().rev().find_map(|names| names.get(name).copied());
    found
        .or(name.is_empty().then_some(None))
        .ok_or_else(|| format!("nothing before it produces {name:?}"))
}

fn bind<'p>(visible: &mut Visible<'p>, text: &'p str, name: Option<Name>) {
    if let Some(innermost) = visible.last_mut().filter(|_| !text.is_empty()) {
        innermost.insert(text, name);
    }
}

impl<'p> Resolver<'p, '_> {
    fn define(&mut self, visible: &mut Visible<'p>, text: &'p str) -> Name {
        bind(visible, text, Some(self.names.len()));
        self.names.push(text.to_owned());
        self.names.len() - 1
    }

    /// A graph's inputs and nodes. Its names are left visible, for its outputs.
    fn body(
        &mut self,
        graph: &'p proto::Graph,
        visible: &mut Visible<'p>,
        context: &Context<'p>,
    ) -> Result<Graph, String> {
        ensure!(graph.sparse_initializer.is_empty(), "sparse weights are not supported");
        visible.push(HashMap::new());
        for tensor in &graph.initializer {
            let raw = Raw::new(tensor, &mut self.files)
                .map_err(|reason| format!("the weight {:?}: {reason}", tensor.name))?;
            let name = self.define(visible, &tensor.name);
            self.weights.insert(name, raw);
        }
        let mut resolved = Graph::default();
        for input in &graph.input {
            // Old files list their weights as inputs too.
            if !visible[visible.len() - 1].contains_key(&*input.name) {
                resolved.inputs.push((self.define(visible, &input.name), Port::of(input)));
            }
        }
        self.nodes(&graph.node, visible, context, &mut resolved.nodes)?;
        Ok(resolved)
    }

    fn nodes(
        &mut self,
        nodes: &'p [proto::Node],
        visible: &mut Visible<'p>,
        context: &Context<'p>,
        into: &mut Vec<Arc<Node>>,
    ) -> Result<(), String> {
        (self.depth, self.nodes) = (self.depth + 1, self.nodes + nodes.len());
        ensure!(self.depth <= MAX_DEPTH, "graphs and functions nest past the limit of {MAX_DEPTH}");
        ensure!(self.nodes <= MAX_NODES, "the model is past the limit of {MAX_NODES} nodes");
        for node in nodes {
            let own = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
            let label = format!("{}{}", context.prefix, own.unwrap_or(&node.op_type));
            self.node(node, &label, visible, context, into).map_err(|reason| {
                // The innermost node is the one to name.
                if reason.starts_with("the node") {
                    reason
                } else {
                    format!("the node {label:?}: {reason}")
                }
            })?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn node(
        &mut self,
        node: &'p proto::Node,
        label: &str,
        visible: &mut Visible<'p>,
        context: &Context<'p>,
        into: &mut Vec<Arc<Node>>,
    ) -> Result<(), String> {
        let inputs = node.input.iter().map(|name| find(visible, name));
        let inputs: Vec<_> = inputs.collect::<Result<_, _>>()?;
        let given = node.attribute.iter().filter_map(|attribute| {
            let argument = context.arguments.iter().find(|it| it.0 == attribute.ref_attr_name);
            let is_own = attribute.ref_attr_name.is_empty();
            Some((&*attribute.name, if is_own { attribute } else { argument?.1 }))
        });

        if let Some(&function) = self.functions.get(&[&*node.domain, &node.op_type, &node.overload])
        {
            let defaults = function.attribute_proto.iter().map(|it| (&*it.name, it));
            let inner = Context {
                opsets: &function.opset_import,
                arguments: given.chain(defaults).collect(),
                prefix: format!("{label}/"),
            };
            let actual = inputs.into_iter().chain(std::iter::repeat(None));
            let mut own = vec![function.input.iter().map(String::as_str).zip(actual).collect()];
            self.nodes(&function.node, &mut own, &inner, into)?;
            for (outer, inner) in node.output.iter().zip(&function.output) {
                bind(visible, outer, find(&own, inner)?);
            }
            return Ok(());
        }

        let mut attributes = Vec::new();
        for (name, attribute) in given {
            attributes.push((name.to_owned(), self.attribute(attribute, visible, context)?));
        }
        let domain = own_domain(&node.domain);
        match (domain, &*node.op_type, &inputs[..], &node.output[..], &attributes[..]) {
            ("", "Identity", &[input], [output], []) => bind(visible, output, input),
            ("", "Constant", [], [output], [(_, value)]) => {
                let name = self.define(visible, output);
                self.weights.insert(name, constant(value)?);
            }
            _ => {
                let opset =
                    version(context.opsets, domain).or(version(&self.model.opset_import, domain));
                let mut define =
                    |name: &'p String| (!name.is_empty()).then(|| self.define(visible, name));
                into.push(Arc::new(Node {
                    label: label.into(),
                    op: format!(
                        "{domain}{}{}",
                        if domain.is_empty() { "" } else { "." },
                        node.op_type
                    ),
                    opset: opset.unwrap_or(0),
                    inputs,
                    outputs: node.output.iter().map(&mut define).collect(),
                    attributes,
                }));
            }
        }
        Ok(())
    }

    fn attribute(
        &mut self,
        attribute: &'p proto::Attribute,
        visible: &mut Visible<'p>,
        context: &Context<'p>,
    ) -> Result<Attribute, String> {
        // The numbers are those of `AttributeProto.AttributeType`.
        Ok(match (attribute.kind, &attribute.t, &attribute.g) {
            (1, ..) => Attribute::Float(attribute.f.into()),
            (2, ..) => Attribute::Int(attribute.i),
            (3, ..) => Attribute::Text(String::from_utf8_lossy(&attribute.s).into_owned()),
            (4, Some(tensor), _) => Attribute::Tensor(Raw::new(tensor, &mut self.files)?),
            (5, _, Some(graph)) => {
                let mut body = self.body(graph, visible, context)?;
                for output in &graph.output {
                    let name =
                        find(visible, &output.name)?.ok_or("an output of its graph is absent")?;
                    body.outputs.push((name, Port::of(output)));
                }
                visible.pop();
                Attribute::Graph(Arc::new(body))
            }
            (6, ..) => Attribute::Floats(attribute.floats.iter().map(|&it| it.into()).collect()),
            (7, ..) => Attribute::Ints(attribute.ints.clone()),
            (8, ..) => Attribute::Texts(attribute.strings.clone()),
            _ => Attribute::Other,
        })
    }
}

fn constant(value: &Attribute) -> Result<Raw, String> {
    Ok(match value {
        Attribute::Tensor(raw) => raw.clone(),
        &Attribute::Int(int) => Raw::of_ints(Shape::default(), &[int]),
        &Attribute::Float(float) => Raw::of_floats(Shape::default(), [float].into_iter()),
        Attribute::Ints(ints) => Raw::of_ints([ints.len()].into(), ints),
        Attribute::Floats(floats) => Raw::of_floats([floats.len()].into(), floats.iter().copied()),
        _ => return Err("a Constant of text or of a sparse tensor is not supported".to_owned()),
    })
}
