//! Tests on small models that are written here. `scripts/onnx-tests` compares values with ONNX's own
//! tests and with ONNX Runtime.

mod cache;
mod faults;
mod files;
mod frames;
mod halves;
mod masked;
mod options;
mod patterns;
mod quantized;
mod random_nodes;
mod scopes;
mod shaders;
mod values;
mod widening;

use prost::Message;
use torch::{Device, DeviceOptions};

use crate::file::proto::{self, Attribute, Graph, Node, ValueInfo};
use crate::{Model, Options, Result};

/// Runs a test on a device of its own, where stale memory reads as NaN.
fn alone(test: impl FnOnce()) {
    Device::with_options(DeviceOptions::default().poison(true).fusion(true)).unwrap().with(test);
}

/// From text such as `y = Add a b`. An op may have a domain, as in `com.example.Blur`.
fn node(text: &str) -> Node {
    let (outputs, rest) = text.split_once('=').unwrap();
    let words =
        |text: &str| text.split_whitespace().map(|it| it.replace('-', "")).collect::<Vec<_>>();
    let (op, inputs) = rest.trim().split_once(' ').unwrap_or((rest.trim(), ""));
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    Node {
        output: words(outputs),
        input: words(inputs),
        op_type: op.into(),
        domain: domain.into(),
        ..Node::default()
    }
}

impl Node {
    fn with(mut self, name: &str, attribute: Attribute) -> Self {
        self.attribute.push(Attribute { name: name.into(), ..attribute });
        self
    }

    fn int(self, name: &str, i: i64) -> Self {
        self.with(name, Attribute { kind: 2, i, ..Attribute::default() })
    }

    fn text(self, name: &str, text: &'static str) -> Self {
        self.with(name, Attribute { kind: 3, s: text.into(), ..Attribute::default() })
    }

    fn ints(self, name: &str, ints: &[i64]) -> Self {
        self.with(name, Attribute { kind: 7, ints: ints.into(), ..Attribute::default() })
    }

    fn graph(self, name: &str, graph: Graph) -> Self {
        self.with(name, Attribute { kind: 5, g: Some(graph.into()), ..Attribute::default() })
    }
}

fn floats(name: &str, dims: &[i64], floats: impl IntoIterator<Item = f32>) -> proto::Tensor {
    let float_data = floats.into_iter().take(dims.iter().product::<i64>() as usize).collect();
    proto::Tensor {
        name: name.into(),
        dims: dims.into(),
        data_type: 1,
        float_data,
        ..Default::default()
    }
}

fn ints(name: &str, dims: &[i64], ints: &[i64]) -> proto::Tensor {
    proto::Tensor {
        name: name.into(),
        dims: dims.into(),
        data_type: 7,
        int64_data: ints.into(),
        ..Default::default()
    }
}

/// Unsigned bytes that look random.
fn bytes(name: &str, dims: &[i64]) -> proto::Tensor {
    let raw_data = (0..dims.iter().product()).map(|at: i64| (at * 37 % 251) as u8).collect();
    proto::Tensor { data_type: 2, raw_data, ..floats(name, dims, []) }
}

fn truth(name: &str) -> proto::Tensor {
    proto::Tensor { name: name.into(), data_type: 9, int32_data: vec![1], ..Default::default() }
}

/// Nodes with semicolons between.
fn nodes(text: &str) -> Vec<Node> {
    text.split(';').map(node).collect()
}

/// Numbers from -1 to 1 that look random.
fn noise(seed: u32) -> impl Iterator<Item = f32> {
    (seed * 7919..).map(|at| (at.wrapping_mul(2_654_435_761) >> 16) as f32 / 32768.0 - 1.0)
}

/// Of any shape. `elem_type` is ONNX's number for it.
fn port(name: &str, elem_type: i32) -> ValueInfo {
    let tensor_type = Some(proto::TensorType { elem_type, shape: None });
    ValueInfo { name: name.into(), ty: Some(proto::Type { tensor_type, sequence_type: None }) }
}

/// Of these sizes, where -1 is any.
fn shaped(name: &str, elem_type: i32, sizes: &[i64]) -> ValueInfo {
    let dim = sizes.iter().map(|&size| proto::Dimension { dim_value: Some(size), dim_param: None });
    let tensor_type =
        Some(proto::TensorType { elem_type, shape: Some(proto::Shape { dim: dim.collect() }) });
    ValueInfo { name: name.into(), ty: Some(proto::Type { tensor_type, sequence_type: None }) }
}

/// `ports` is text such as `a b -> y`, and all are floats.
fn graph(
    ports: &str,
    node: impl Into<Vec<Node>>,
    initializer: impl Into<Vec<proto::Tensor>>,
) -> Graph {
    let (inputs, outputs) = ports.split_once("->").unwrap();
    let [input, output] =
        [inputs, outputs].map(|names| names.split_whitespace().map(|it| port(it, 1)).collect());
    Graph { input, output, node: node.into(), initializer: initializer.into(), ..Graph::default() }
}

fn file(graph: Graph) -> proto::Model {
    let opset_import = vec![proto::Opset { domain: String::new(), version: 17 }];
    proto::Model { graph: Some(graph), opset_import, ..Default::default() }
}

fn load_with(options: &Options, file: &proto::Model) -> Result<Model> {
    options
        .from_bytes("test.onnx", file.encode_to_vec(), |_| Err(std::io::ErrorKind::NotFound.into()))
}

fn load(graph: Graph) -> Model {
    load_with(&Options::default(), &file(graph)).unwrap()
}

/// `relu(x · w + b)`, from 128 to 64 wide. Its nodes are named after their outputs.
fn layer() -> Graph {
    let nodes = ["product = MatMul x w", "sum = Add product b", "y = Relu sum"].map(node);
    graph("x -> y", nodes, [floats("w", &[128, 64], noise(1)), floats("b", &[64], noise(2))])
}

/// What [`layer`] gives for these rows, worked out in `f64`.
fn layer_of(x: &[f32]) -> Vec<f64> {
    let (w, b): (Vec<_>, Vec<_>) = (noise(1).take(128 * 64).collect(), noise(2).take(64).collect());
    let cell = |row: &[f32], at: usize| {
        (0..128).map(|k| f64::from(row[k]) * f64::from(w[k * 64 + at])).sum::<f64>()
            + f64::from(b[at])
    };
    x.chunks(128).flat_map(|row| (0..64).map(move |at| cell(row, at).max(0.0))).collect()
}

fn noisy(seed: u32, shape: &[usize]) -> torch::Tensor {
    torch::tensor(&noise(seed).take(shape.iter().product()).collect::<Vec<_>>(), shape)
}

fn active_bytes() -> u64 {
    torch::memory_stats().active_bytes
}

/// How many dispatches `work` takes.
fn dispatches<T>(work: impl FnOnce() -> T) -> u64 {
    let before = torch::counters().dispatches;
    work();
    torch::counters().dispatches - before
}

/// What `work` gives, and how often it blocks in a read.
fn reads<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let count = || torch::__private::blocking_reads(&Device::current().unwrap());
    let before = count();
    (work(), count() - before)
}

#[track_caller]
fn assert_near(actual: &torch::Tensor, expected: &[f64], error: f64) {
    let actual = actual.to_vec::<f64>();
    assert_eq!(actual.len(), expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= error, "element {at} is {actual}, not {expected}");
    }
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, parts: &[&str]) {
    let message = outcome.err().expect("an error").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

#[test]
fn the_manual_has_every_op() {
    let row = |(family, ops): &(&str, &[crate::ops::Op])| {
        format!("| {family} | {} |\n", ops.iter().map(|op| op.name).collect::<Vec<_>>().join(", "))
    };
    let table: String = crate::ops::FAMILIES.iter().map(row).collect();
    let manual = include_str!("../../../docs/onnx.md").replace('\r', "");
    assert!(
        manual.contains(&format!("|---|---|\n{table}\n")),
        "docs/onnx.md should have:\n{table}"
    );
}
