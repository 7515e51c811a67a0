//! Work on a permuted result joins the kernel that computes that result.
//!
//! ```text
//! (x · w + b)ᵀ + skip             becomes      wᵀ · xᵀ + bᵀ + skip
//! copy(permute(y))                becomes      y, stored straight into its permuted places
//! ```

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::MapOp;

use crate::MAX_RANK;
use crate::graph::{Graph, Value};
use crate::ir::{Layout, NodeId};
use crate::prims::{Empty, Map, Matmul, Prim, Write};

/// The most nodes between a product and its permuted reader.
const MAX_NODES: usize = 24;
/// With fewer rows or columns, a product has kernels of its own, which read their operands in one order only.
const LEAST_SIDE: usize = 32;
/// Stores of runs this long fill whole cache sectors.
const LEAST_RUN: u32 = 16;

pub(super) fn apply(graph: &mut Graph) {
    graph.visit(|graph, id| {
        let Prim::Map(Map(op)) = graph.prim(id) else { return };
        for position in 0..graph.operands(id).len() {
            let operand = graph.operands(id)[position];
            if graph.uses(operand.node) != 1 || !is_permutation(graph, operand) {
                continue;
            }
            if let Some(turned) = graph.attempt(|graph| transposed_product(graph, operand)) {
                graph.set_operand(id, position, turned);
            } else if op == MapOp::Cast && has_kernel_to_join(graph, operand) {
                let stored = stored_in_place(graph, id, operand);
                graph.replace(id, stored);
            }
        }
    });
}

/// The axes of a view, from the one with the longest stride.
fn memory_order(layout: &Layout) -> SmallVec<[usize; MAX_RANK]> {
    let mut order: SmallVec<[_; MAX_RANK]> = (0..layout.shape.len()).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(layout.strides[axis]));
    order
}

/// Whether a value shows each element of a computed result once, in another order.
fn is_permutation(graph: &Graph, value: Value) -> bool {
    let node = graph.node(value.node);
    (node.prim.has_epilogue() || matches!(node.prim, Prim::Map(_) | Prim::Standardise(_)))
        && value.numel() == node.numel as usize
        && !graph.is_whole(value)
        && value.layout.permute(&memory_order(&value.layout)).covers(node.numel)
}

fn has_kernel_to_join(graph: &Graph, value: Value) -> bool {
    let run = value.layout.merged().axes().next_back();
    run.is_some_and(|(size, stride)| stride == 1 && size >= LEAST_RUN && size.is_multiple_of(4))
        && graph.dtype(value).is_floating_point()
}

/// The result of the copy `id`, as a write of its operand in that operand's own order.
fn stored_in_place(graph: &mut Graph, id: NodeId, permuted: Value) -> Value {
    let (order, dtype) = (memory_order(&permuted.layout), graph.node(id).dtype);
    let in_order = graph.pin_offset(permuted).view(|it| it.permute(&order));
    let values = graph.cast(in_order, dtype);
    let memory = graph.push(Empty, dtype, permuted.shape(), &[]);
    graph.push(Write::REGION, dtype, permuted.shape(), &[memory.view(|it| it.permute(&order)), values])
}

/// The elements of `view`, from the transposed product, if it shows a product's matrices transposed and nothing else needs
/// them as they are.
fn transposed_product(graph: &mut Graph, view: Value) -> Option<Value> {
    let product = graph.producer_of(graph.whole(view.node))?;
    let (Prim::Matmul(Matmul::PLAIN), &[left, right]) = (graph.prim(product), graph.operands(product)) else {
        return None;
    };
    let (&[all_rows, k], &[_, cols]) = (&left.shape()[..], &right.shape()[..]) else { return None };
    let rows = view.layout.merged().axes().next_back()?.0 as usize;
    (rows.min(cols) >= LEAST_SIDE && all_rows.is_multiple_of(rows)).then_some(())?;
    let batch = all_rows / rows;
    let turned = Layout::contiguous([batch, rows, cols].into()).transpose(1, 2);
    (turned.merged() == view.layout.merged()).then_some(())?;

    let operands = [right.expand([batch, k, cols]), left.reshape([batch, rows, k])?];
    let (dtype, operands) = (graph.node(product).dtype, operands.map(|it| it.transpose(1, 2)));
    let result = graph.push(Matmul::PLAIN, dtype, turned.shape, &operands);
    let mut moved = Moved::from_iter([(product, (result, 0))]);
    let in_three_axes = graph.pin_offset(view).view(|_| turned);
    let result = in_new_order(graph, in_three_axes, product, &mut moved)?;
    moved.iter().all(|(&id, &(_, uses))| graph.uses(id) == uses).then_some(())?;
    result.reshape(view.shape())
}

/// The nodes that have been computed again in the new order, each with how many of its uses that serves.
type Moved = FxHashMap<NodeId, (Value, u32)>;

/// The elements of `view`, with the elementwise work since `product` done in that view's order.
fn in_new_order(graph: &mut Graph, view: Value, product: NodeId, moved: &mut Moved) -> Option<Value> {
    if !moved.contains_key(&view.node) {
        (moved.len() < MAX_NODES && graph.map_behind(graph.whole(view.node)).is_some()).then_some(())?;
        let mut operands = graph.operands_of(view.node);
        for operand in &mut operands {
            let (is_from_product, seen) = (graph.producer_of(*operand) == Some(product), graph.through(view, *operand)?);
            *operand = if is_from_product { in_new_order(graph, seen, product, moved)? } else { seen };
        }
        let again = graph.push(graph.prim(view.node), graph.dtype(view), view.shape(), &operands);
        moved.insert(view.node, (again, 0));
    }
    let (again, uses) = moved.get_mut(&view.node)?;
    *uses += 1;
    Some(*again)
}
