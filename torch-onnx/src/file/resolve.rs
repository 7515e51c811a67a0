//! Turns protocol buffers into a [`File`]: each value gets a number, and each local function is inlined.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;
use torch::Shape;

use super::external::ExternalFiles;
use super::{Attribute, DataSource, File, Graph, Name, Node, Port, Raw, order, proto};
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
    /// Why each of these weights cannot be read. That matters only if an output needs it.
    unreadable: Vec<(Name, String)>,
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
            unreadable: Vec::new(),
            nodes: 0,
            depth: 0,
        };
        let context =
            Context { opsets: &model.opset_import, arguments: Vec::new(), prefix: String::new() };
        let mut visible = Visible::new();
        let mut graph = resolver.body(main, &mut visible, &context)?;
        for input in &main.input {
            let (name, tensor) = (&input.name, input.tensor_type());
            if graph.inputs.iter().any(|(_, port)| port.name == *name && port.element.is_none()) {
                let tensor = tensor.ok_or_else(|| {
                    format!(
                        "the input {name:?} is no tensor or sequence of tensors, and other inputs are not supported"
                    )
                })?;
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
                // Unity's ML-Agents has written such files. The output stays, so that the others keep their places.
                _ => {
                    let name = resolver.define(&mut visible, "");
                    graph.outputs.push((name, Port { is_unmade: true, ..port }));
                }
            }
        }
        ensure!(
            graph.outputs.iter().any(|(_, port)| !port.is_unmade),
            "it has no output that anything produces"
        );

        // Before IR version 4, every weight had to be listed as an input.
        let listed = main.input.iter().filter(|_| model.ir_version >= 4).map(Port::of);
        let optional_inputs = listed
            .filter_map(|port| Some((find(&visible, &port.name).ok()??, port)))
            .filter(|(name, port)| {
                resolver.weights.contains_key(name) && port.element.is_some() && !port.is_sequence
            })
            .collect();

        let Resolver { names, weights, unreadable, .. } = resolver;
        let metadata = model.metadata_props.iter().map(|it| (it.key.clone(), it.value.clone()));
        let opset = version(&model.opset_import, "").unwrap_or(0);
        let mut file =
            Self { graph, names, weights, optional_inputs, opset, metadata: metadata.collect() };
        file.prune();
        let mut is_read = vec![false; file.names.len()];
        file.graph.for_each_read(0, &mut |name| is_read[name] = true);
        match unreadable.into_iter().find(|&(name, _)| is_read[name]) {
            Some((name, reason)) => Err(format!("the weight {:?}: {reason}", file.names[name])),
            None => Ok(file),
        }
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
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => {
            "it is in ONNX Runtime's own `.ort` format; use the `.onnx` file that it was made from"
                .to_owned()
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

/// Of several imports of one domain, the highest counts.
fn version(opsets: &[proto::Opset], domain: &str) -> Option<i64> {
    opsets
        .iter()
        .filter(|opset| own_domain(&opset.domain) == domain)
        .map(|opset| opset.version)
        .max()
}

fn find(visible: &Visible, name: &str) -> Result<Option<Name>, String> {
    let found = visible.iter().rev().find_map(|names| names.get(name).copied());
    found
        .or(name.is_empty().then_some(None))
        .ok_or_else(|| format!("nothing produces {name:?}, or only a cycle of nodes does"))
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

    fn add_weight(&mut self, visible: &mut Visible<'p>, text: &'p str, raw: Result<Raw, String>) {
        let name = self.define(visible, text);
        match raw {
            Ok(raw) => _ = self.weights.insert(name, raw),
            Err(reason) => self.unreadable.push((name, reason)),
        }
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
            let raw = Raw::new(tensor, &mut self.files);
            self.add_weight(visible, &tensor.name, raw);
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
        for node in order::sorted(nodes, |name| find(visible, name).is_ok()) {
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

        let (given, domain): (Vec<_>, _) = (given.collect(), own_domain(&node.domain));
        if let ("", "Constant", [], [output], &[(_, value)]) =
            (domain, &*node.op_type, &inputs[..], &node.output[..], &given[..])
            && value.g.is_none()
        {
            let raw = self.attribute(value, visible, context).and_then(|value| constant(&value));
            self.add_weight(visible, output, raw);
            return Ok(());
        }
        let mut attributes = Vec::new();
        for (name, attribute) in given {
            attributes.push((name.to_owned(), self.attribute(attribute, visible, context)?));
        }
        match (domain, &*node.op_type, &inputs[..], &node.output[..], &attributes[..]) {
            ("", "Identity", &[input], [output], []) => bind(visible, output, input),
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
