//! How much is alive does not depend on the order that a program is written in.

use torch_plan::{Passes, Target};
use torch_shaders::MapOp::{Add, Exp};
use torch_shaders::ReduceOp::Sum;

use crate::graph::Graph;

const MIB: u64 = 1 << 20;

/// The arena in MiB when eight values of 1 MiB are all made before the first is used: by a sum, or else by a value
/// twice as large and then a sum.
fn arena(reorder: bool, grows_first: bool) -> u64 {
    let mut graph = Graph::new(Target {
        passes: Passes { reorder, ..Passes::all(true) },
        ..Target::portable()
    });
    let mut all = [0; 8].map(|_| {
        let [x, weight] = [[512, 16], [16, 512]].map(|shape| graph.input(shape));
        graph.matmul(x, weight)
    });
    if grows_first {
        all = all.map(|it| {
            let weight = graph.input([16, 1024]);
            graph.matmul(it.view(|it| it.narrow(1, 0, 16)), weight)
        });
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
    assert!(arena(false, true) >= 16);
    assert_eq!(arena(true, true), 3);
}

#[test]
fn what_a_result_overwrites_lies_in_its_memory() {
    let mut graph = Graph::new(Target::portable());
    let x = graph.input([512, 512]);
    let skip = graph.map(Exp, &[x]);
    let narrow = x.view(|it| it.narrow(1, 0, 16));
    let product = graph.matmul(narrow, narrow.t());
    let sums = graph.reduce(Sum, skip, 0);
    let shifted = graph.map(Add, &[product, sums]);
    let result = graph.map(Add, &[shifted, skip]);
    graph.output(result);
    assert!(graph.plan().1.arena.bytes() < MIB);
}
