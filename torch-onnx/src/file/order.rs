//! Puts each node after the nodes that it reads from. ONNX asks files for that order, but converters and
//! quantisers append their nodes at the end, and ONNX Runtime runs the result.

use std::collections::HashMap;

use super::proto::{Graph, Node};

/// Nodes that are in order stay as they are. A cycle is left for the resolver to report, as a name that nothing
/// has produced. `is_given` tells which names have a value before the first node.
pub(super) fn sorted(nodes: &[Node], is_given: impl Fn(&str) -> bool) -> Vec<&Node> {
    let mut producers = HashMap::new();
    for (at, node) in nodes.iter().enumerate().rev() {
        producers.extend(node.output.iter().map(|name| (name.as_str(), at)));
    }
    let sources = |at: usize| {
        let mut names = Vec::new();
        add_reads(&nodes[at], &mut names);
        let needed = names.into_iter().rev().filter(|name| !is_given(name));
        needed.filter_map(|name| producers.get(name).copied()).collect::<Vec<_>>()
    };

    let (mut order, mut is_seen) = (Vec::new(), vec![false; nodes.len()]);
    // Each entry is a node, and the sources of it that are still to be visited.
    let mut path = vec![(None, (0..nodes.len()).rev().collect::<Vec<_>>())];
    while let Some((node, left)) = path.last_mut() {
        match left.pop() {
            Some(source) if std::mem::replace(&mut is_seen[source], true) => {}
            Some(source) => path.push((Some(source), sources(source))),
            None => {
                order.extend(node.map(|at| &nodes[at]));
                path.pop();
            }
        }
    }
    order
}

/// Adds the node's inputs, and the names that the graphs inside it take from outside.
fn add_reads<'p>(node: &'p Node, names: &mut Vec<&'p str>) {
    names.extend(node.input.iter().map(String::as_str));
    for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
        names.extend(captures(graph));
    }
}

fn captures(graph: &Graph) -> Vec<&str> {
    let mut names: Vec<_> = graph.output.iter().map(|port| port.name.as_str()).collect();
    graph.node.iter().for_each(|node| add_reads(node, &mut names));
    let own: std::collections::HashSet<&str> = (graph.node.iter().flat_map(|node| &node.output))
        .chain(graph.input.iter().map(|port| &port.name))
        .chain(graph.initializer.iter().map(|tensor| &tensor.name))
        .map(String::as_str)
        .collect();
    names.retain(|name| !own.contains(name));
    names
}
