//! Layers that are alike are lowered once. In a debug build, each repeated step is also compared with its own lowering.

use torch_plan::Target;
use torch_shaders::MapOp::{Add, Exp};

use crate::graph::Graph;

/// The original of each step, for a layer of each of these widths.
fn originals(widths: &[usize]) -> Vec<Option<usize>> {
    let mut graph = Graph::new(Target::portable());
    let (mut x, mut width) = (graph.input([512, 64]), 64);
    for &next in widths {
        let [weight, bias] = [graph.input([width, next]), graph.input([next])];
        let product = graph.matmul(x, weight);
        let sum = graph.map(Add, &[product, bias]);
        (x, width) = (graph.map(Exp, &[sum]), next);
    }
    graph.output(x);
    graph.plan().1.originals
}

#[test]
fn a_step_repeats_an_earlier_one_with_its_structure_and_sizes() {
    // The first layer reads an input, and the others a layer.
    assert_eq!(originals(&[64; 5]), [None, None, Some(1), Some(1), Some(1)]);
    assert_eq!(originals(&[64, 96, 64, 96, 64, 32]), [None, None, None, Some(1), Some(2), None]);
}
