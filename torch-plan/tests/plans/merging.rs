//! Which nodes are computed once, and which writes are made in place.

use torch_plan::{NotInPlace, Passes, Target};
use torch_shaders::MapOp::{Add, Exp, Mul};

use crate::graph::{Graph, Value};

/// The products that it takes to add up two of them, of what `left` gives for 0 and for 1.
fn products(target: Target, left: impl Fn(&mut Graph, Value, usize) -> Value) -> usize {
    let mut graph = Graph::new(target);
    let (x, weight) = (graph.input([64, 32]), graph.input([32, 32]));
    let both = [0, 1].map(|at| {
        let left = left(&mut graph, x, at);
        graph.matmul(left, weight)
    });
    let sum = graph.map(Add, &both);
    graph.output(sum);
    let (trace, plan) = graph.plan();
    plan.display(&trace).matches("= Matmul").count()
}

#[test]
fn equal_products_are_one_even_behind_equal_functions() {
    let target = Target::portable();
    assert_eq!(products(target, |_, x, _| x), 1);
    assert_eq!(products(target, |graph, x, _| graph.map(Exp, &[x])), 1);
    let passes = Passes { merge: false, ..target.passes };
    assert_eq!(products(Target { passes, ..target }, |_, x, _| x), 2);
}

#[test]
fn numbers_and_offsets_keep_nodes_apart_even_where_they_agree_for_now() {
    let scaled = |graph: &mut Graph, x, _| {
        let factor = graph.number(2.0);
        graph.map(Mul, &[x, factor])
    };
    assert_eq!(products(Target::portable(), scaled), 2);
    for starts in [[0, 4], [4, 0], [4, 4]] {
        assert_eq!(
            products(Target::portable(), |_, x, at| x.view(|it| it.narrow(0, starts[at], 32))),
            2
        );
    }
    let rows = |_: &mut Graph, x: Value, at| x.view(|it| it.step(0, at + 1).narrow(0, 0, 32));
    assert_eq!(products(Target::portable(), rows), 2);
}

#[test]
fn each_write_that_is_not_in_place_has_its_reason() {
    let reasons = |work: fn(&mut Graph, Value)| {
        let mut graph = Graph::new(Target::portable());
        let x = graph.state([8, 8]);
        work(&mut graph, x);
        graph.plan().1.schedule.not_in_place.iter().map(|&(_, why)| why).collect::<Vec<_>>()
    };
    fn exponentiate(graph: &mut Graph, x: Value) -> Value {
        let values = graph.map(Exp, &[x]);
        let new = graph.write(Some(x), x.shape(), x.layout, values);
        graph.output(new);
        new
    }
    assert_eq!(reasons(|graph, x| _ = exponentiate(graph, x)), []);
    let of_an_input = reasons(|graph, _| {
        let shared = graph.input([8, 8]);
        exponentiate(graph, shared);
    });
    assert_eq!(of_an_input, [NotInPlace::Shared]);
    let of_an_output = reasons(|graph, x| {
        let escaped = exponentiate(graph, x);
        exponentiate(graph, escaped);
    });
    assert_eq!(of_an_output, [NotInPlace::Escaped]);
    assert_eq!(
        reasons(|graph, x| (0..2).for_each(|_| _ = exponentiate(graph, x))),
        [NotInPlace::WrittenTwice]
    );
    assert_eq!(reasons(|graph, x| graph.assign(x, x.t())), [NotInPlace::ReadsItself]);
    let with_both = reasons(|graph, x| {
        let new = exponentiate(graph, x);
        let sum = graph.map(Add, &[x, new]);
        graph.output(sum);
    });
    assert_eq!(with_both, [NotInPlace::ReadLater]);
}
