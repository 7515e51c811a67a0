//! A vector of up to four components stays in registers, as the points and colours of a game do.
//!
//! A `cat` along so short an axis moves down past the elementwise work that reads it, and what then picks a
//! component takes it from before the `cat`. Only a vector that is needed whole is ever stored.
//!
//! ```text
//! v = stack(x, y) * 2              x₂ = x * 2,  y₂ = y * 2
//! v[0] - v[1]          becomes     x₂ - y₂
//! ```

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::graph::{Graph, Value, axis_of};
use crate::ir::{Layout, NodeId};
use crate::prims::{Cat, Map, Prim, Reduce};

const SHORT: std::ops::RangeInclusive<usize> = 2..=4;
/// After this many ops, a vector is stored as soon as it is the only one that later nodes need. Fusion would otherwise
/// cut a long chain wherever its kernel is full, with many scalars to pass on.
const OPS_IN_A_KERNEL: usize = 112;

type Components = SmallVec<[Value; 4]>;

pub(super) fn apply(graph: &mut Graph) {
    if !graph.order().iter().any(|&id| short_axis(graph, id).is_some()) {
        return;
    }
    let (mut last_user, mut feeds_a_vector) = (vec![None; graph.len()], vec![false; graph.len()]);
    for &id in graph.order().iter().rev() {
        let passes_on = feeds_a_vector[id as usize] || short_axis(graph, id).is_some();
        for &operand in graph.operands(id) {
            last_user[operand.node as usize].get_or_insert(id);
            feeds_a_vector[operand.node as usize] |= passes_on && graph.map_behind(operand).is_some();
        }
    }
    let mut pass = Pass::default();
    graph.visit(|graph, id| {
        let (first_new, operands) = (graph.len(), graph.operands_of(id));
        pass.open.retain(|&vector| last_user[vector as usize] != Some(id));
        let goes_on = operands.iter().any(|it| pass.stretch.contains(&it.node));
        if matches!(graph.prim(id), Prim::Map(_) | Prim::Reduce(_) | Prim::Cat(_)) {
            pass.rewrite(graph, id, feeds_a_vector[id as usize]);
        }
        let is_vector = short_axis(graph, id).is_some();
        if is_vector && !goes_on && pass.open.is_empty() {
            pass.stretch.clear();
        }
        if is_vector || (matches!(graph.prim(id), Prim::Map(_)) && (goes_on || !pass.open.is_empty())) {
            pass.stretch.extend((first_new as NodeId..graph.len() as NodeId).chain([id]));
        }
        if is_vector && pass.open.is_empty() && pass.stretch.len() >= OPS_IN_A_KERNEL {
            pass.stored.insert(id);
            pass.stretch.clear();
            pass.loads.clear();
        } else if is_vector && last_user[id as usize].is_some() {
            pass.open.push(id);
        }
    });
}

/// The axis of a node that is a vector: a short `cat`.
fn short_axis(graph: &Graph, id: NodeId) -> Option<usize> {
    let Prim::Cat(Cat { axis }) = graph.prim(id) else { return None };
    let sizes = graph.operands(id).iter().take(SHORT.end() + 1).map(|part| part.shape()[usize::from(axis)]);
    SHORT.contains(&sizes.sum()).then_some(axis.into())
}

#[derive(Default)]
struct Pass {
    /// The vectors in registers that a later node needs.
    open: Vec<NodeId>,
    /// The nodes that are to share a kernel with the `open` vectors.
    stretch: FxHashSet<NodeId>,
    /// The vectors that are read from memory.
    stored: FxHashSet<NodeId>,
    /// The views of memory that the stretch has read, each with the register that has it.
    loads: Vec<[Value; 2]>,
}

impl Pass {
    fn rewrite(&mut self, graph: &mut Graph, id: NodeId, feeds_a_vector: bool) {
        for (position, operand) in graph.operands_of(id).into_iter().enumerate() {
            if let Some(component) = self.component(graph, operand) {
                graph.set_operand(id, position, component);
            }
        }
        let (dtype, operands) = (graph.node(id).dtype, graph.operands_of(id));
        match graph.prim(id) {
            // The epilogue of a product or a convolution is better left whole.
            Prim::Map(_) if operands.iter().any(|&it| graph.producer_of(it).is_some()) => {}
            Prim::Map(Map(op)) => match operands.iter().find_map(|&it| self.axis_of_vector(graph, it)) {
                Some(axis) => {
                    let each: SmallVec<[_; 3]> = operands.iter().map(|&it| self.components(graph, it, axis)).collect();
                    let component = |at: usize| {
                        let operands: SmallVec<[_; 3]> = each.iter().map(|all| all[at]).collect();
                        graph.map_to(op, dtype, &operands)
                    };
                    let components: Components = (0..operands[0].shape()[axis]).map(component).collect();
                    let vector = graph.cat(&components, axis, dtype);
                    graph.replace(id, vector);
                }
                None if feeds_a_vector => {
                    for (position, operand) in operands.into_iter().enumerate() {
                        let register = self.loaded(graph, operand);
                        graph.set_operand(id, position, register);
                    }
                }
                None => {}
            },
            Prim::Reduce(Reduce { op, shape }) => {
                let axis = axis_of(operands[0].shape(), shape.cols as usize, shape.inner as usize);
                if let Some(axis) = axis.filter(|_| axis == self.axis_of_vector(graph, operands[0])) {
                    let components = self.components(graph, operands[0], axis);
                    let combined = graph.combine(op, &components, dtype);
                    graph.replace(id, combined);
                }
            }
            _ => {}
        }
    }

    /// If a value shows components of a vector in registers, with none repeated: the axis that goes through them.
    fn axis_of_vector(&self, graph: &Graph, value: Value) -> Option<usize> {
        let shape = value.shape();
        let picks = |&axis: &usize| {
            SHORT.contains(&shape[axis])
                && (0..shape[axis]).all(|at| self.which(graph, value.narrow(axis, at, 1)).is_some())
        };
        let is_unrepeated = value.layout.distinct() == value.numel();
        (0..shape.len()).find(picks).filter(|_| is_unrepeated)
    }

    fn components(&mut self, graph: &mut Graph, value: Value, axis: usize) -> Components {
        let component = |at| {
            let line = value.narrow(axis, at, 1);
            let line = self.component(graph, line).unwrap_or(line);
            self.loaded(graph, line)
        };
        (0..value.shape()[axis]).map(component).collect()
    }

    /// If a value is all of one component of a vector in registers: that component, spread over the vector's shape.
    fn which(&self, graph: &Graph, value: Value) -> Option<Value> {
        let axis = short_axis(graph, value.node).filter(|_| !self.stored.contains(&value.node))?;
        let parts = graph.operands(value.node);
        let shape = Cat::shape(parts.iter().map(|part| part.shape()), axis);
        let mut numbers = Layout::repeated(shape);
        numbers.strides[axis] = 1;
        let picked = value.layout.through(&numbers)?;
        (picked.distinct() == 1 && value.layout.distinct() * shape[axis] == shape.numel()).then_some(())?;
        let lines = |&part: &Value| (0..part.shape()[axis]).map(move |at| part.narrow(axis, at, 1));
        let line = parts.iter().flat_map(lines).nth(picked.offset as usize)?;
        // A part that the `cat` has yet to round is not its component.
        (graph.dtype(line) == graph.dtype(value)).then(|| line.expand(shape))
    }

    fn component(&self, graph: &mut Graph, value: Value) -> Option<Value> {
        let spread = self.which(graph, value)?;
        value.layout.through(&spread.layout)?;
        let value = graph.pin_offset(value);
        graph.through(value, spread)
    }

    /// A strided view of memory as a register, so that the stretch loads it once.
    fn loaded(&mut self, graph: &mut Graph, value: Value) -> Value {
        /// How many of the latest loads are looked through.
        const RECENT: usize = 32;
        let is_in_memory = matches!(graph.prim(value.node), Prim::Input(_)) || self.stored.contains(&value.node);
        if !is_in_memory || graph.is_whole(value) || value.layout.distinct() < value.numel() {
            return value;
        }
        let known = self.loads.iter().rev().take(RECENT).find(|[view, _]| graph.are_same(*view, value));
        let register = known.map(|&[_, register]| register).unwrap_or_else(|| {
            let register = graph.copy(value);
            self.loads.push([value, register]);
            register
        });
        graph.reshape(register, value.shape())
    }
}
