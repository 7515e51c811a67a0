//! Narrow linear layers over many rows become one kernel, which keeps what passes between them out of memory. Any
//! elementwise work on a layer's result, on numbers and on vectors of its width may stand between two layers.
//!
//! ```text
//! relu(bias + x · w₁) · w₂      becomes      mlp(x, w₁, bias, w₂)
//! ```

use rustc_hash::FxHashMap;
use torch_shaders::MapOp;

use crate::graph::{Graph, Node, Value};
use crate::ir::NodeId;
use crate::prims::{FusedMlp, Hidden, Map, Matmul, Prim, Term};

pub(super) fn apply(graph: &mut Graph) {
    let is_tall = |node: &Node| matches!(node.prim, Prim::Matmul(_)) && node.numel as usize >= FusedMlp::MIN_ROWS;
    if !FusedMlp::suits(graph.target) || !graph.has(is_tall) {
        return;
    }
    graph.replace_each(|graph, id| {
        let [x, weight] = layer(graph, id)?;
        let mut between = Between { sizes: [x.shape()[0], x.shape()[1]], ..Between::default() };
        between.add(graph, x)?;
        let (first, dtype) = (between.first?, graph.node(id).dtype);
        // A value that anything else needs, such as a gradient, has to be stored.
        let is_enclosed = between.uses.iter().all(|(&node, &uses)| graph.uses(node) == uses);
        (is_enclosed && graph.node(first).dtype == dtype && graph.dtype(x) == dtype).then_some(())?;

        let (mut hidden, mut operands) = match graph.prim(first) {
            Prim::FusedMlp(mlp) => (graph.mlps[mlp.number as usize].to_vec(), graph.operands(first).to_vec()),
            _ => (Vec::new(), layer(graph, first)?.to_vec()),
        };
        let has_same_rows = operands[0].shape()[0] == x.shape()[0];
        let (own, own_operands) = between.finish(graph, dtype);
        hidden.push(own);
        operands.extend(own_operands.into_iter().chain([weight]));
        (has_same_rows && hidden.len() <= FusedMlp::MAX_HIDDEN && graph.spare_bindings(id, &operands) >= 0).then_some(())?;

        operands[1..].iter().for_each(|it| graph.mark_weight(it.node));
        graph.mlps.push(hidden.into());
        let mlp = FusedMlp { number: graph.mlps.len() as u32 - 1 };
        Some(graph.push(mlp, dtype, graph.node(id).shape, &operands))
    });
}

/// If a node is a narrow product of many rows: those rows, and its weight as `[in, out]`.
fn layer(graph: &Graph, id: NodeId) -> Option<[Value; 2]> {
    let (Prim::Matmul(Matmul::PLAIN), &[left, right]) = (graph.prim(id), graph.operands(id)) else {
        return None;
    };
    let [x, weight] = match left.shape()[..] {
        // A product with one column is recorded transposed.
        [1, _] => [right, left].map(|it| it.transpose(0, 1)),
        [_, _] => [left, right],
        _ => return None,
    };
    FusedMlp::takes([x.shape()[0], x.shape()[1], weight.shape()[1]]).then_some([x, weight])
}

/// The elementwise work between two layers.
#[derive(Default)]
struct Between {
    /// The number of rows, and the width of the values between the layers.
    sizes: [usize; 2],
    /// The earlier of the two layers.
    first: Option<NodeId>,
    terms: Vec<Term>,
    /// A number or a vector for each [`Term::Operand`], in order.
    operands: Vec<Value>,
    /// The term of each node, and how often it has been met.
    numbers: FxHashMap<NodeId, u8>,
    uses: FxHashMap<NodeId, u32>,
    depth: usize,
}

impl Between {
    /// Gives the position of the term for `value`.
    fn add(&mut self, graph: &Graph, value: Value) -> Option<u8> {
        (self.terms.len() + self.depth < Hidden::MAX_TERMS).then_some(())?;
        let (node, matrix) = (graph.node(value.node), value.reshape(self.sizes)?);
        let term = match node.prim {
            Prim::Iota(_) => return None,
            _ if matrix.layout.strides[0] == 0 => {
                self.operands.push(matrix.view(|it| it.only(1..2)));
                Term::Operand
            }
            _ if !graph.is_whole(value) => return None,
            prim => {
                *self.uses.entry(value.node).or_default() += 1;
                if let Some(&known) = self.numbers.get(&value.node) {
                    return Some(known);
                }
                let term = match prim {
                    Prim::Map(Map(op)) => {
                        let mut terms = [0; 3];
                        self.depth += 1;
                        for (term, &operand) in terms.iter_mut().zip(graph.operands(value.node)) {
                            *term = self.add(graph, operand)?;
                        }
                        self.depth -= 1;
                        Term::Apply { op, dtype: node.dtype, terms, count: graph.operands(value.node).len() as u8 }
                    }
                    Prim::Matmul(_) | Prim::FusedMlp(_) if self.first.replace(value.node).is_none() => Term::Product,
                    _ => return None,
                };
                self.numbers.insert(value.node, self.terms.len() as u8);
                term
            }
        };
        self.terms.push(term);
        Some(self.terms.len() as u8 - 1)
    }

    /// The hidden layer and its operands. A bias comes first among those, and is no longer a term.
    fn finish(mut self, graph: &Graph, dtype: torch_shaders::DType) -> (Hidden, Vec<Value>) {
        let bias = self.bias(graph, dtype);
        if let Some((sum, bias, operand)) = bias {
            (self.terms[sum], self.terms[bias]) = (Term::Product, Term::Product);
            self.operands[..=operand].rotate_right(1);
        }
        (Hidden { has_bias: bias.is_some(), terms: self.terms }, self.operands)
    }

    /// If the product is only added to a vector: the terms of the sum and of the vector, and which operand that is.
    fn bias(&self, graph: &Graph, own: torch_shaders::DType) -> Option<(usize, usize, usize)> {
        let product = self.numbers[&self.first.filter(|first| self.uses[first] == 1)?];
        self.terms.iter().enumerate().find_map(|(sum, term)| {
            let Term::Apply { op: MapOp::Add, dtype, terms: [a, b, _], .. } = *term else { return None };
            let bias = usize::from(if a == product { b } else { (b == product).then_some(a)? });
            let operand = self.terms[..bias].iter().filter(|&&it| it == Term::Operand).count();
            let vector = self.operands.get(operand).filter(|_| self.terms[bias] == Term::Operand)?;
            let is_alike = [dtype, graph.dtype(*vector)] == [own; 2];
            (is_alike && !graph.prim(vector.node).is_virtual()).then_some((sum, bias, operand))
        })
    }
}
