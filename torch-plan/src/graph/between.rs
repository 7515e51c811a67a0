//! Finds the elementwise work between two layers, for the rules that give layers one kernel.

use rustc_hash::FxHashMap;
use torch_shaders::{DType, MapOp};

use super::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::{Hidden, Map, Prim, Term};

/// Elementwise work on the result of one node, on numbers, and on vectors as long as that result's rows.
pub(crate) struct Between {
    /// The node whose result it works on.
    pub(crate) source: NodeId,
    /// The view of that node, if it is [stored](Part::Stored).
    pub(crate) stored: Option<Value>,
    terms: Vec<Term>,
    /// A number or a vector for each [`Term::Operand`], in order.
    operands: Vec<Value>,
    /// The term of each node, and how often it has been met.
    numbers: FxHashMap<NodeId, u8>,
    uses: FxHashMap<NodeId, u32>,
}

/// What a value is to the work that is being looked for.
pub(crate) enum Part {
    /// An elementwise node of it.
    Work,
    /// What it works on, which nothing else may need.
    Source,
    /// What it works on, as it will be read from memory.
    Stored(Value),
    /// A number or a vector, as it will be read.
    Operand(Value),
}

impl Between {
    const NO_SOURCE: NodeId = NodeId::MAX;

    /// The work that gives `value`, a matrix of these `sizes`. `None` if anything else needs a value of it, as a gradient
    /// does, since that would have to be stored.
    pub(crate) fn find(
        graph: &Graph,
        value: Value,
        sizes: [usize; 2],
        is_source: fn(Prim) -> bool,
    ) -> Option<Self> {
        Self::find_by(graph, value, &|value| {
            let matrix = value.reshape(sizes)?;
            match graph.prim(value.node) {
                Prim::Iota(_) => None,
                // A single row is as much a vector as a result, so these come first.
                Prim::Map(_) if graph.is_whole(value) => Some(Part::Work),
                prim if is_source(prim) && graph.is_whole(value) => Some(Part::Source),
                _ => (matrix.layout.strides[0] == 0)
                    .then(|| Part::Operand(matrix.view(|it| it.only(1..2)))),
            }
        })
    }

    /// Like [`Self::find`], where `classify` says what each value is, or that it can have no part in the work.
    pub(crate) fn find_by(
        graph: &Graph,
        value: Value,
        classify: &dyn Fn(Value) -> Option<Part>,
    ) -> Option<Self> {
        let (stored, terms, operands, numbers, uses) = Default::default();
        let mut found = Self { source: Self::NO_SOURCE, stored, terms, operands, numbers, uses };
        found.add(graph, classify, value, 0)?;
        let is_enclosed = found.uses.iter().all(|(&node, &uses)| graph.uses(node) == uses);
        (is_enclosed && found.source != Self::NO_SOURCE).then_some(found)
    }

    /// Gives the position of the term for `value`.
    fn add(
        &mut self,
        graph: &Graph,
        classify: &dyn Fn(Value) -> Option<Part>,
        value: Value,
        depth: usize,
    ) -> Option<u8> {
        (self.terms.len() + depth < Hidden::MAX_TERMS).then_some(())?;
        let (node, part) = (graph.node(value.node), classify(value)?);
        match part {
            Part::Operand(vector) => {
                self.operands.push(vector);
                self.terms.push(Term::Operand);
                return Some(self.terms.len() as u8 - 1);
            }
            Part::Stored(view) => {
                // Two views of a part may move apart in a later call.
                let known = *self.stored.get_or_insert(view);
                (known == view || (graph.is_whole(known) && graph.is_whole(view))).then_some(())?;
            }
            Part::Work | Part::Source => *self.uses.entry(value.node).or_default() += 1,
        }
        if let Some(&known) = self.numbers.get(&value.node) {
            return Some(known);
        }
        let term = match (part, node.prim) {
            (Part::Work, Prim::Map(Map(op))) => {
                let (mut terms, operands) = ([0; 3], graph.operands(value.node));
                for (term, &operand) in terms.iter_mut().zip(operands) {
                    *term = self.add(graph, classify, operand, depth + 1)?;
                }
                Term::Apply { op, dtype: node.dtype, terms, count: operands.len() as u8 }
            }
            _ if self.source != Self::NO_SOURCE => return None,
            _ => {
                self.source = value.node;
                Term::Product
            }
        };
        self.numbers.insert(value.node, self.terms.len() as u8);
        self.terms.push(term);
        Some(self.terms.len() as u8 - 1)
    }

    /// The work as a layer's activation, and its operands.
    pub(crate) fn activation(self, graph: &Graph) -> (Hidden, Vec<Value>) {
        let dtype = graph.node(self.source).dtype;
        (Hidden { has_bias: false, dtype, terms: self.terms }, self.operands)
    }

    /// Like [`Self::activation`], but a bias comes first among the operands, and is no longer a term.
    pub(crate) fn bias_and_activation(mut self, graph: &Graph) -> (Hidden, Vec<Value>) {
        let bias = self.bias(graph, graph.node(self.source).dtype);
        if let Some((sum, bias, operand)) = bias {
            (self.terms[sum], self.terms[bias]) = (Term::Product, Term::Product);
            self.operands[..=operand].rotate_right(1);
        }
        let (hidden, operands) = self.activation(graph);
        (Hidden { has_bias: bias.is_some(), ..hidden }, operands)
    }

    /// If the product is only added to a vector: the terms of the sum and of the vector, and which operand that is.
    fn bias(&self, graph: &Graph, own: DType) -> Option<(usize, usize, usize)> {
        let product = (self.uses[&self.source] == 1).then(|| self.numbers[&self.source])?;
        self.terms.iter().enumerate().find_map(|(sum, term)| {
            let Term::Apply { op: MapOp::Add, dtype, terms: [a, b, _], .. } = *term else {
                return None;
            };
            let bias = usize::from(if a == product { b } else { (b == product).then_some(a)? });
            let operand = self.terms[..bias].iter().filter(|&&it| it == Term::Operand).count();
            let vector =
                self.operands.get(operand).filter(|_| self.terms[bias] == Term::Operand)?;
            let is_alike = [dtype, graph.dtype(*vector)] == [own; 2];
            (is_alike && !graph.prim(vector.node).is_virtual()).then_some((sum, bias, operand))
        })
    }
}
