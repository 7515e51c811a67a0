//! What the user said, as nodes with shapes that [rules](crate::rewrite) and [`select`](crate::select) can change.
//!
//! A graph is made only when a recorded trace has a new structure or geometry. The rewritten trace is kept, and serves
//! every later trace with that structure and geometry. So nothing here may depend on a run-time value without leaving a
//! [condition](conditions).

mod between;
mod build;
mod conditions;
mod copies;
mod rewritten;
mod rows;
pub mod shapes;

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use torch_shaders::{DType, MapOp};

pub(crate) use self::between::{Between, Part};
use self::conditions::Condition;
pub use self::rewritten::Rewritten;
pub(crate) use self::rows::{LiveEnds, RowUse};
use crate::ir::{Class, Layout, Link, NodeId, Pairing, Trace};
use crate::prims::{Hidden, Input, Kinds, Map, Op, Prim, RowProgram};
use crate::{Choices, Decision, Role, Shape, Target, Trial};

/// What a recorded trace has left out of its nodes.
pub trait Shaped {
    /// The primitive of a node that is no input.
    fn prim(&self, id: NodeId) -> Prim;
    fn shape(&self, id: NodeId) -> Shape;
    fn layout(&self, id: NodeId, position: usize) -> Layout;
    /// Whether a node was recorded for a gradient.
    fn is_backward(&self, _id: NodeId) -> bool {
        false
    }
}

/// A view of a node's result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Value {
    pub(crate) node: NodeId,
    pub(crate) layout: Layout,
    /// The run-time value that the view's offset moves with.
    follows: Option<u32>,
    /// Set if the view's reader may take the elements from the registers of the product that computes them.
    pairing: Option<Pairing>,
    /// Set if the view was recorded as all of its node's result and has not changed, which saves finding that out again.
    is_known_whole: bool,
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        (self.node, self.layout, self.follows, self.pairing)
            == (other.node, other.layout, other.follows, other.pairing)
    }
}

impl Value {
    pub(crate) fn paired(self, pairing: Pairing) -> Self {
        Self { pairing: Some(pairing), ..self }
    }

    /// The same view of another node, which has the same result.
    pub(crate) fn of(self, node: NodeId) -> Self {
        Self { node, ..self }
    }

    pub(crate) fn shape(self) -> Shape {
        self.layout.shape
    }

    pub(crate) fn numel(self) -> usize {
        self.layout.shape.numel()
    }

    /// Another view of the same node. `change` may move the offset only by a fixed amount.
    pub(crate) fn view(self, change: impl FnOnce(Layout) -> Layout) -> Self {
        let layout = change(self.layout);
        Self {
            layout,
            pairing: self.pairing.filter(|&it| it == Pairing::Apart || layout == self.layout),
            is_known_whole: false,
            ..self
        }
    }

    pub(crate) fn narrow(self, axis: usize, start: usize, len: usize) -> Self {
        self.view(|it| it.narrow(axis, start, len))
    }

    pub(crate) fn transpose(self, a: usize, b: usize) -> Self {
        self.view(|it| it.transpose(a, b))
    }

    /// The view with size 1 along each axis that repeats its elements.
    pub(crate) fn unrepeated(self) -> Self {
        let repeated = (0..self.shape().len()).filter(|&axis| self.layout.strides[axis] == 0);
        repeated.fold(self, |it, axis| it.narrow(axis, 0, 1))
    }

    /// The view under another shape, or `None` if that would take a copy.
    pub(crate) fn reshape(self, shape: impl Into<Shape>) -> Option<Self> {
        self.layout.reshape(shape.into()).map(|layout| self.view(|_| layout))
    }

    pub(crate) fn expand(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        if shape == self.shape() {
            self
        } else {
            self.view(|it| it.expand(shape).expect("it broadcasts"))
        }
    }
}

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) prim: Prim,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) numel: u32,
    output: bool,
    /// The node's part of [`Graph::operands`].
    operands: Range<usize>,
    /// The recorded node that this node is, or does some of the work of.
    origin: NodeId,
    /// Where the node's own run-time values start among the recorded ones, unless they are fixed.
    values: Option<u32>,
    role: Role,
}

#[derive(Clone)]
pub(crate) struct Graph<'a> {
    pub(crate) target: &'a Target,
    choices: &'a Choices,
    recorded: &'a Trace,
    nodes: Vec<Node>,
    /// The primitives of the nodes, pruned ones included.
    kinds: Kinds,
    operands: Vec<Value>,
    /// The inputs and the nodes that an output needs, each after its operands.
    order: Vec<NodeId>,
    /// For each node as the pass began, the operands that view it, and one more if it is an output.
    uses: Vec<u32>,
    /// The node that the pass is at.
    current: NodeId,
    /// The role of new nodes, unless it is that of the current one.
    role: Option<Role>,
    /// Whether any node has another role than [`Role::Whole`].
    has_copies: bool,
    /// How many nodes the pass has changed.
    changes: u32,
    conditions: Vec<Condition>,
    /// The recorded nodes whose selection is being timed, in order.
    trials: Vec<(NodeId, Trial)>,
    /// The hidden layers of each [`FusedMlp`](crate::prims::FusedMlp) and [`PooledMlp`](crate::prims::PooledMlp).
    pub(crate) mlps: Vec<Arc<[Hidden]>>,
    /// The program of each [`FusedTraining`](crate::prims::FusedTraining).
    pub(crate) row_programs: Vec<Arc<RowProgram>>,
    pub(crate) live_ends: Vec<LiveEnds>,
}

impl<'a> Graph<'a> {
    pub(crate) fn new(
        recorded: &'a Trace,
        shaped: &impl Shaped,
        target: &'a Target,
        choices: &'a Choices,
    ) -> Self {
        let edges: usize = recorded.nodes.iter().map(|node| node.operands.len()).sum();
        let mut operands = Vec::with_capacity(edges * 3 / 2);
        let (mut uses, mut kinds) =
            (Vec::with_capacity(recorded.nodes.len() * 3 / 2), Kinds::default());
        let node = |(id, node): (NodeId, &crate::ir::Node)| {
            let (first, mut next) = (operands.len(), recorded.geometry.extent(id).first_value);
            for (position, edge) in node.operands.iter().enumerate() {
                let follows = (edge.parts > 0).then_some(next);
                next += u32::from(follows.is_some());
                uses[edge.node as usize] += 1;
                operands.push(Value {
                    node: edge.node,
                    layout: shaped.layout(id, position),
                    follows,
                    pairing: None,
                    is_known_whole: edge.link == Link::Same
                        && recorded.node(edge.node).op != Op::Constant(()),
                });
            }
            let prim = match node.class() {
                Class::Input { .. } => {
                    Input { is_weight: node.is_weight(), texels: node.texels() }.into()
                }
                _ => shaped.prim(id),
            };
            uses.push(u32::from(node.output));
            kinds = kinds.with(prim.kind());
            Node {
                prim,
                dtype: node.dtype,
                shape: shaped.shape(id),
                numel: recorded.geometry.extent(id).numel,
                output: node.output,
                operands: first..operands.len(),
                origin: id,
                values: Some(next),
                role: Role::Whole,
            }
        };
        // Rules and selection add some.
        let mut nodes = Vec::with_capacity(recorded.nodes.len() * 3 / 2);
        nodes.extend((0..).zip(&recorded.nodes).map(node));
        let order = (0..nodes.len() as NodeId).collect();
        let has_unused_nodes = uses.contains(&0);
        let (conditions, trials, mlps, row_programs, live_ends) = Default::default();
        let mut graph = Self {
            target,
            choices,
            kinds,
            trials,
            recorded,
            nodes,
            operands,
            order,
            uses,
            current: 0,
            role: None,
            has_copies: false,
            changes: 0,
            conditions,
            mlps,
            row_programs,
            live_ends,
        };
        if has_unused_nodes {
            graph.prune();
        }
        graph
    }

    pub(crate) fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub(crate) fn prim(&self, id: NodeId) -> Prim {
        self.node(id).prim
    }

    /// The operands of every node, and perhaps some that a rule has replaced.
    pub(crate) fn all_operands(&self) -> &[Value] {
        &self.operands
    }

    pub(crate) fn operands(&self, id: NodeId) -> &[Value] {
        &self.operands[self.node(id).operands.clone()]
    }

    /// A copy of a node's operands, to use while the graph changes.
    pub(crate) fn operands_of(&self, id: NodeId) -> SmallVec<[Value; 4]> {
        self.operands(id).into()
    }

    /// The nodes in order.
    pub(crate) fn order(&self) -> &[NodeId] {
        &self.order
    }

    pub(crate) fn has_any(&self, kinds: Kinds) -> bool {
        self.kinds.meets(kinds)
    }

    /// Picks a way to run the node that the pass is at: the one that tuning chose or is timing, or else the first.
    pub(crate) fn choose<T: Copy + std::fmt::Display>(
        &mut self,
        work: impl FnOnce() -> String,
        ranked: &[T],
    ) -> T {
        let (chosen, trial) = self.choices.decide(Decision::Selection, work, ranked);
        self.changes += u32::from(trial.is_some());
        self.trials.extend(trial.map(|trial| (self.node(self.current).origin, trial)));
        chosen
    }

    /// Whether any node is `wanted`.
    pub(crate) fn has(&self, wanted: impl Fn(&Node) -> bool) -> bool {
        self.nodes.iter().any(wanted)
    }

    /// The number of ids in use, pruned nodes included.
    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    /// How many operands viewed a node as this pass began. Being an output counts as one, and so does being new.
    pub(crate) fn uses(&self, id: NodeId) -> u32 {
        self.uses.get(id as usize).copied().unwrap_or(1)
    }

    pub(crate) fn is_output(&self, id: NodeId) -> bool {
        self.node(id).output
    }

    /// Whether this pass has added a node.
    pub(crate) fn is_new(&self, id: NodeId) -> bool {
        id as usize >= self.uses.len()
    }

    /// All of a node's result.
    pub(crate) fn whole(&self, node: NodeId) -> Value {
        Value {
            node,
            layout: Layout::contiguous(self.node(node).shape),
            follows: None,
            pairing: None,
            is_known_whole: false,
        }
    }

    /// Whether a value is all of its node's result, in order.
    pub(crate) fn is_whole(&self, value: Value) -> bool {
        let node = self.node(value.node);
        debug_assert!(!value.is_known_whole || value.layout.covers(node.numel));
        !node.prim.is_virtual() && (value.is_known_whole || value.layout.covers(node.numel))
    }

    /// The function of the elementwise node whose whole result `value` is, if there is such a node.
    pub(crate) fn map_behind(&self, value: Value) -> Option<MapOp> {
        match self.prim(value.node) {
            Prim::Map(Map(op)) if self.is_whole(value) => Some(op),
            _ => None,
        }
    }

    /// The kernel with an epilogue that a value could be computed in, such as the product before a bias.
    pub(crate) fn producer_of(&self, value: Value) -> Option<NodeId> {
        /// Epilogues are seldom longer.
        const STEPS: usize = 16;
        let mut values = SmallVec::<[_; STEPS]>::from_slice(&[value]);
        for at in 0..STEPS {
            let value = *values.get(at)?;
            match self.prim(value.node) {
                _ if !self.is_whole(value) => {}
                Prim::Map(_) => values.extend_from_slice(self.operands(value.node)),
                prim if prim.has_epilogue() => return Some(value.node),
                _ => {}
            }
        }
        None
    }

    /// The storage bindings that a kernel needs for these nodes.
    pub(crate) fn pages(&self, nodes: impl IntoIterator<Item = NodeId>) -> u64 {
        let mut nodes: SmallVec<[_; 8]> = nodes.into_iter().collect();
        nodes.sort_unstable();
        nodes.dedup();
        let in_memory = nodes.iter().map(|&id| self.node(id)).filter(|it| !it.prim.is_virtual());
        let pages = |node: &Node| match node.prim {
            Prim::Input(Input { texels: Some(_), .. }) => 1,
            _ => self.target.pages(node.numel as usize, node.dtype),
        };
        in_memory.map(pages).sum()
    }

    /// The bindings that are left in a kernel which reads `operands` and stores the result of `id`.
    pub(crate) fn spare_bindings(&self, id: NodeId, operands: &[Value]) -> i64 {
        let pages = self.pages(operands.iter().map(|it| it.node).chain([id]));
        i64::from(self.target.max_bindings) - pages as i64
    }

    /// Adds a node before the one that the pass is at, and gives all of its result.
    pub(crate) fn push(
        &mut self,
        prim: impl Into<Prim>,
        dtype: DType,
        shape: impl Into<Shape>,
        operands: &[Value],
    ) -> Value {
        let (prim, shape, first) = (prim.into(), shape.into(), self.operands.len());
        self.operands.extend_from_slice(operands);
        self.kinds = self.kinds.with(prim.kind());
        self.nodes.push(Node {
            prim,
            dtype,
            shape,
            numel: shape.numel() as u32,
            output: false,
            operands: first..self.operands.len(),
            origin: self.node(self.current).origin,
            values: None,
            role: self.role.unwrap_or(self.node(self.current).role),
        });
        self.whole(self.nodes.len() as NodeId - 1)
    }

    /// Gives a node another primitive, which has the same results and run-time values.
    pub(crate) fn set_prim(&mut self, id: NodeId, prim: impl Into<Prim>) {
        self.nodes[id as usize].prim = prim.into();
        self.changes += 1;
    }

    /// Has a node read another value, which has the same elements.
    pub(crate) fn set_operand(&mut self, id: NodeId, position: usize, value: Value) {
        let at = self.node(id).operands.start + position;
        self.changes += u32::from(std::mem::replace(&mut self.operands[at], value) != value);
    }

    /// Makes `value`, which has the same elements in the same order, the result of the node `id`.
    pub(crate) fn replace(&mut self, id: NodeId, mut value: Value) {
        let old = self.node(id).clone();
        debug_assert_eq!(value.numel(), old.numel as usize);
        let is_last = value.node as usize + 1 == self.len() && self.is_new(value.node);
        if !is_last || !self.is_whole(value) || self.node(value.node).dtype != old.dtype {
            value = self.cast(value, old.dtype);
        }
        let Node { prim, operands, values, .. } = self.node(value.node).clone();
        self.nodes[id as usize] = Node { prim, operands, values, ..old };
        self.changes += 1;
    }

    /// Says that an input is a weight, so that what is computed from it alone may be kept.
    pub(crate) fn mark_weight(&mut self, id: NodeId) {
        if let Prim::Input(input) = &mut self.nodes[id as usize].prim {
            input.is_weight = true;
        }
    }

    /// Runs a pass: gives each node that [is work](is_work) in turn to `visit`, which may change the node and add others before it.
    pub(crate) fn visit(&mut self, visit: impl FnMut(&mut Self, NodeId)) {
        self.visit_where(is_work, visit);
    }

    fn visit_where(
        &mut self,
        wanted: impl Fn(&Prim) -> bool,
        mut visit: impl FnMut(&mut Self, NodeId),
    ) {
        let (mut added, mut next) = (Vec::new(), 0);
        while let Some(skipped) =
            self.order[next..].iter().position(|&id| wanted(&self.node(id).prim))
        {
            let at = next + skipped;
            let (id, before) = (self.order[at], self.len());
            next = at + 1;
            (self.current, self.role) = (id, None);
            visit(self, id);
            for new in before..self.len() {
                added.push((at, new as NodeId));
            }
        }
        if !added.is_empty() {
            let mut order = Vec::with_capacity(self.order.len() + added.len());
            let mut added = added.into_iter().peekable();
            for (at, &id) in self.order.iter().enumerate() {
                while let Some((_, new)) = added.next_if(|it| it.0 == at) {
                    order.push(new);
                }
                order.push(id);
            }
            self.order = order;
        }
    }

    /// A pass that replaces each node for which `better` gives a value.
    pub(crate) fn replace_each(&mut self, better: impl FnMut(&mut Self, NodeId) -> Option<Value>) {
        self.replace_where(is_work, better);
    }

    /// Like [`Self::replace_each`], for the primitives that are `wanted`.
    pub(crate) fn replace_where(
        &mut self,
        wanted: impl Fn(&Prim) -> bool,
        mut better: impl FnMut(&mut Self, NodeId) -> Option<Value>,
    ) {
        self.visit_where(wanted, |graph, id| {
            if let Some(value) = graph.attempt(|graph| better(graph, id)) {
                graph.replace(id, value);
            }
        });
    }

    /// Runs `build`. If that gives nothing, the nodes and conditions that it added are dropped.
    #[inline]
    pub(crate) fn attempt(
        &mut self,
        build: impl FnOnce(&mut Self) -> Option<Value>,
    ) -> Option<Value> {
        let before = (self.len(), self.conditions.len());
        let built = build(self);
        if built.is_none() {
            self.nodes.truncate(before.0);
            self.conditions.truncate(before.1);
        }
        built
    }

    /// Ends a pass, and says how many nodes it changed.
    pub(crate) fn settle(&mut self) -> u32 {
        if self.changes > 0 || self.uses.len() < self.len() {
            self.prune();
        }
        std::mem::take(&mut self.changes)
    }

    /// Drops the nodes that no output needs, and counts the uses of the rest.
    fn prune(&mut self) {
        let Self { nodes, operands, order, uses, .. } = self;
        uses.clear();
        uses.extend(nodes.iter().map(|node| u32::from(node.output)));
        for &id in order.iter().rev() {
            if uses[id as usize] > 0 {
                let own = &operands[nodes[id as usize].operands.clone()];
                own.iter().for_each(|value| uses[value.node as usize] += 1);
            }
        }
        // The caller has memory for each input, in order.
        order.retain(|&id| {
            uses[id as usize] > 0 || matches!(nodes[id as usize].prim, Prim::Input(_))
        });
    }
}

/// Whether a node is neither an input nor a constant, as half of all nodes are.
fn is_work(prim: &Prim) -> bool {
    !matches!(prim, Prim::Input(_) | Prim::Constant(_))
}

/// The axis of `shape` that has `size` positions, each `inner` elements from the next.
pub(crate) fn axis_of(shape: Shape, size: usize, inner: usize) -> Option<usize> {
    (0..shape.len()).find(|&axis| (shape[axis], elements_after(shape, axis)) == (size, inner))
}

/// The product of the sizes after `axis`.
pub(crate) fn elements_after(shape: Shape, axis: usize) -> usize {
    shape[axis + 1..].iter().product()
}
