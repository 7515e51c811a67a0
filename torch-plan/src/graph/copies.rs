//! What [`fit`](crate::fit()) needs to put copies of nodes in a graph, and in another order.

use torch_shaders::DType;

use super::{Graph, Node, Value};
use crate::ir::NodeId;
use crate::prims::Prim;
use crate::{Role, Shape};

impl Graph<'_> {
    /// The memory that a node's result would take. Inputs, textures and numbers take none.
    pub(crate) fn bytes(&self, id: NodeId) -> u64 {
        let Node { prim, dtype, numel, .. } = self.node(id);
        let is_free = prim.is_virtual() || matches!(prim, Prim::Input(_) | Prim::Draw(_));
        if is_free { 0 } else { u64::from(*numel) * dtype.size() as u64 }
    }

    /// New nodes do some of the work of `id` from now on, in this role.
    pub(crate) fn work_for(&mut self, id: NodeId, role: Role) {
        (self.current, self.role, self.has_copies) = (id, Some(role), true);
    }

    /// New nodes do some of the work of `id` from now on, in its own role.
    pub(crate) fn go_to(&mut self, id: NodeId) {
        (self.current, self.role) = (id, None);
    }

    /// Like [`Self::push`], for a node whose own run-time values follow those of `id`.
    pub(crate) fn push_like(
        &mut self,
        id: NodeId,
        prim: Prim,
        dtype: DType,
        shape: Shape,
        operands: &[Value],
    ) -> Value {
        let value = self.push(prim, dtype, shape, operands);
        self.nodes[value.node as usize].values = self.node(id).values;
        value
    }

    /// Has `id` do the work of `other`, which has the same result and is then not needed.
    pub(crate) fn take_over(&mut self, id: NodeId, other: NodeId) {
        let Node { prim, operands, values, role, .. } = self.node(other).clone();
        self.nodes[id as usize] = Node { prim, operands, values, role, ..self.node(id).clone() };
    }

    pub(crate) fn set_shape(&mut self, id: NodeId, shape: Shape) {
        let node = &mut self.nodes[id as usize];
        (node.shape, node.numel) = (shape, shape.numel() as u32);
    }

    /// Gives new nodes their places in the order. Each comes just before its first user, and brings forward what it needs.
    pub(crate) fn place_new_nodes(&mut self) {
        let is_input = |&id: &NodeId| matches!(self.prim(id), Prim::Input(_));
        let mut order: Vec<_> = self.order.iter().copied().filter(is_input).collect();
        let mut is_placed = vec![false; self.len()];
        order.iter().for_each(|&id| is_placed[id as usize] = true);
        let mut next: Vec<_> = self.order.iter().rev().copied().collect();
        while let Some(&id) = next.last() {
            match self.operands(id).iter().find(|it| !is_placed[it.node as usize]) {
                Some(operand) => next.push(operand.node),
                None => {
                    next.pop();
                    order.extend(
                        (!std::mem::replace(&mut is_placed[id as usize], true)).then_some(id),
                    );
                }
            }
        }
        self.reorder(order);
    }

    /// `order` has each input, and every node that an output needs.
    pub(crate) fn reorder(&mut self, order: Vec<NodeId>) {
        self.order = order;
        self.prune();
    }
}
