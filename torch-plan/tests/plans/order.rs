//! How much is alive does not depend on the order that a program is written in.

use torch_plan::{Passes, Target};
use torch_shaders::MapOp::{Add, Exp};
use torch_shaders::ReduceOp::Sum;

use crate::graph::Graph;

const MIB: u64 = 1 << 20;

/// The arena when eight products of 1 MiB are all made before the first is used, by a sum or by a product and then a sum.
fn arena(reorder: bool, is_used_twice: bool) -> u64 {
    let mut graph = Graph::new(Target {
        passes: Passes { reorder, ..Passes::all(true) },
        ..Target::portable()
    });
    let x = graph.input([512, 512]);
    let layer = |graph: &mut Graph, x, outputs| {
        let weight = graph.input([512, outputs]);
        graph.matmul(x, weight)
    };
    let mut all = [0; 8].map(|_| layer(&mut graph, x, 512));
    if is_used_twice {
        all = all.map(|it| layer(&mut graph, it, 1024));
    }
    for product in all {
        let sums = graph.reduce(Sum, product, 1);
        graph.output(sums);
    }
    graph.plan().1.arena.bytes() / MIB
}

#[test]
fn a_value_is_used_up_before_the_next_is_made() {
    assert_eq!([arena(false, false), arena(true, false)], [8, 1]);
    assert_eq!([arena(false, true) >= 16, arena(true, true) == 3], [true; 2]);
}

#[test]
fn what_a_result_overwrites_lies_in_its_memory() {
    let mut graph = Graph::new(Target::portable());
    let x = graph.input([512, 512]);
    let skip = graph.map(Exp, &[x]);
    let product = graph.matmul(x, x.t());
    let sums = graph.reduce(Sum, skip, 0);
    let shifted = graph.map(Add, &[product, sums]);
    let result = graph.map(Add, &[shifted, skip]);
    graph.output(result);
    assert!(graph.plan().1.arena.bytes() < MIB);
}
