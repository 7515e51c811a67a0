//! Each validator notices its fault.

use std::sync::Arc;

use torch_plan::{Plan, Spot, Target};
use torch_shaders::MapOp;

use crate::graph::Graph;

/// The fault in the plan of three products in a row, once `spoil` has changed it.
fn fault(spoil: impl FnOnce(&mut Plan, &mut Target)) -> String {
    let mut graph = Graph::new(Target::portable());
    let x = graph.input([64, 64]);
    let last = (0..3).fold(x, |so_far, _| graph.matmul(so_far, x));
    graph.output(last);
    let (trace, mut plan) = graph.plan();
    assert_eq!(plan.validate(&trace, &graph.target), Ok(()));
    spoil(&mut plan, &mut graph.target);
    plan.validate(&trace, &graph.target).unwrap_err()
}

#[test]
fn a_read_before_its_write() {
    let fault = fault(|plan, _| Arc::get_mut(&mut plan.schedule).unwrap().groups.swap(0, 1));
    assert_eq!(fault, "step 0 reads %1, which is not in memory then");
}

#[test]
fn live_slots_that_overlap() {
    let fault = fault(|plan, _| Arc::get_mut(&mut plan.arena).unwrap().spots.fill(Spot::default()));
    assert!(fault.ends_with("are not free in step 1"), "{fault}");
}

#[test]
fn too_many_bindings() {
    assert_eq!(
        fault(|_, target| target.max_bindings = 2),
        "a kernel of step 1 is past the device's limits"
    );
}

#[test]
#[cfg(debug_assertions)]
#[should_panic = "reaches Some(1..=8) of 8 elements"]
fn a_view_outside_its_node() {
    let mut graph = Graph::new(Target::portable());
    let shifted = graph.input([8]).view(|it| it.narrow(0, 1, 8));
    let result = graph.map(MapOp::Exp, &[shifted]);
    graph.output(result);
    graph.trace();
}
