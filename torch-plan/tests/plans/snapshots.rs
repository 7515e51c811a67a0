//! The plans of whole models, so that a change to any pass shows in a diff.

use expect_test::{ExpectFile, expect_file};
use torch_plan::prims::{Attention, Sampling, Standardise};
use torch_plan::{Layout, ReduceShape, Target};
use torch_shaders::MapOp::{self, Add, Div, Exp, Gelu, Mul, Relu, Sub};
use torch_shaders::ReduceOp::{Max, Sum};

use crate::graph::{Graph, Value};

pub(crate) fn check(snapshot: ExpectFile, model: impl FnOnce(&mut Graph) -> Value) {
    let mut graph = Graph::new(Target::portable());
    let result = model(&mut graph);
    graph.output(result);
    let (trace, plan) = graph.plan();
    snapshot.assert_eq(&plan.display(&trace));
}

fn linear(graph: &mut Graph, x: Value, outputs: usize) -> Value {
    let (weight, bias) = (graph.input([outputs, x.shape()[1]]), graph.input([outputs]));
    let product = graph.matmul(x, weight.t());
    graph.map(Add, &[product, bias])
}

fn softmax(graph: &mut Graph, x: Value) -> Value {
    let most = graph.reduce(Max, x, 1);
    let below = graph.map(Sub, &[x, most]);
    let weights = graph.map(Exp, &[below]);
    let total = graph.reduce(Sum, weights, 1);
    graph.map(Div, &[weights, total])
}

#[test]
fn mlp() {
    check(expect_file!["snapshots/mlp.txt"], |graph| {
        let mut x = graph.input([256, 64]);
        for _ in 0..2 {
            let hidden = linear(graph, x, 256);
            x = graph.map(Relu, &[hidden]);
        }
        let logits = linear(graph, x, 16);
        softmax(graph, logits)
    });
}

#[test]
fn transformer_block() {
    let (tokens, heads, size, width) = (128, 4, 64, 256);
    let norm = |graph: &mut Graph, x: Value| {
        let rows = ReduceShape { outer: tokens as u32, cols: width as u32, inner: 1 };
        let prim = Standardise::new(rows, true, 1e-5);
        let (plain, weight) = (graph.push(prim, x.shape(), &[x]), graph.input([width]));
        graph.map(Mul, &[plain, weight])
    };
    check(expect_file!["snapshots/transformer_block.txt"], |graph| {
        let x = graph.input([tokens, width]);
        let normal = norm(graph, x);
        let all = linear(graph, normal, 3 * width);
        let operands = [0, 1, 2].map(|at| {
            let split =
                |it: Layout| it.narrow(1, at * width, width).reshape([tokens, heads, size].into());
            all.view(|it| split(it).unwrap().transpose(0, 1))
        });
        let prim = Attention::new(0.125, 0);
        let mixed = graph.push(prim, [tokens, width], &operands);
        let projected = linear(graph, mixed, width);
        let x = graph.map(Add, &[x, projected]);
        let normal = norm(graph, x);
        let wide = linear(graph, normal, 4 * width);
        let hidden = graph.map(Gelu, &[wide]);
        let narrow = linear(graph, hidden, width);
        graph.map(Add, &[x, narrow])
    });
}

#[test]
fn u_net() {
    let conv = |graph: &mut Graph, x: Value, outputs: usize, stride: usize| {
        let sums = graph.conv(x, outputs, stride, 1);
        graph.map(Relu, &[sums])
    };
    check(expect_file!["snapshots/u_net.txt"], |graph| {
        let image = graph.input([1, 3, 256, 256]);
        let skip = conv(graph, image, 16, 1);
        let half = conv(graph, skip, 32, 2);
        let low = conv(graph, half, 16, 1);
        let up = graph.upsample(low, Sampling::Linear);
        let joined = graph.cat(&[skip, up], 1);
        conv(graph, joined, 3, 1)
    });
}

#[test]
fn training_step() {
    check(expect_file!["snapshots/training_step.txt"], |graph| {
        let (x, y) = (graph.input([128, 64]), graph.input([128, 32]));
        let weights = [graph.state([64, 256]), graph.state([256, 32])];
        let before = graph.matmul(x, weights[0]);
        let hidden = graph.map(Relu, &[before]);
        let predicted = graph.matmul(hidden, weights[1]);
        let error = graph.map(Sub, &[predicted, y]);

        let (back, slope) =
            (graph.matmul(error, weights[1].t()), graph.map(MapOp::Sign, &[hidden]));
        let back = graph.map(Mul, &[back, slope]);
        let grads = [graph.matmul(x.t(), back), graph.matmul(hidden.t(), error)];
        for (weight, grad) in weights.into_iter().zip(grads) {
            let rate = graph.number(0.01);
            let change = graph.map(Mul, &[grad, rate]);
            let new = graph.map(Sub, &[weight, change]);
            graph.assign(weight, new);
        }
        let squares = graph.map(Mul, &[error, error]);
        graph.reduce(Sum, squares.view(|it| it.reshape([1, 4096].into()).unwrap()), 1)
    });
}
