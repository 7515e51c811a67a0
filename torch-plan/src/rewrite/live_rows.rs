//! The work that only the chosen rows of a `where_rows` need is done for those rows alone. They are gathered at the
//! front of the batch, whose shapes stay as they are, and their results are scattered back.
//!
//! ```text
//! where_rows(alive, f(x), y)      becomes      p = positions(alive);  y[p[..count]] = f(x[p])
//! ```
//!
//! Past the count, every value holds whatever was in its memory. No row of this work sees another, its checks ignore
//! those rows, and the scatter skips them. So a kernel may compute any number of them, and [one that can
//! stop](crate::lower::live) at the count does.

use torch_shaders::{DType, MapOp};

use crate::graph::{Graph, LiveEnds, RowUse, Value};
use crate::ir::{NodeId, ReduceShape};
use crate::prims::{Claim, Empty, Gather, Iota, Map, Prim, Scan, Write, Writing};

/// With fewer rows, finding the live ones takes longer than any work on the rest.
const MIN_ROWS: usize = 4096;

pub(super) fn apply(graph: &mut Graph) {
    let is_end = |&id: &NodeId| matches!(graph.prim(id), Prim::WhereRows(_));
    let mut waiting: Vec<_> = graph.order().iter().copied().filter(is_end).collect();
    // The last goes first, so that one within another's work is a part of that work.
    while let Some(last) = waiting.pop() {
        let Some(mask) = mask_of(graph, last) else { continue };
        let shares_mask =
            |id: &mut NodeId| mask_of(graph, *id).is_some_and(|own| graph.are_same(own, mask));
        let mut ends: Vec<_> = waiting.extract_if(.., shares_mask).collect();
        ends.push(last);
        let rows = mask.numel();
        ends.retain(|&id| graph.operands(id)[1].by_rows(rows).is_some());
        let work = graph.needed_by_rows(&ends, 1..2, rows);
        if work.is_empty() {
            continue;
        }
        graph.go_to(last);
        let mut live = Compaction::of(graph, mask);
        work.iter().for_each(|&id| live.take_over(graph, id, &work));
        let scatters = ends.iter().map(|&id| live.scatter(graph, id, &work)).collect();
        graph.live_ends.push(LiveEnds { rows, count: live.count.node, scatters });
        graph.place_new_nodes();
    }
}

/// The mask of a `where_rows` as a vector, if it is long and lies in memory.
fn mask_of(graph: &Graph, id: NodeId) -> Option<Value> {
    let Prim::WhereRows(_) = graph.prim(id) else { return None };
    let mask = graph.operands(id)[0];
    let (rows, 1..) = mask.layout.merged().axes().next()? else { return None };
    let (rows, column) = (rows as usize, mask.by_rows(rows as usize)?.unrepeated());
    (rows >= MIN_ROWS && column.numel() == rows && !graph.prim(mask.node).is_virtual())
        .then(|| column.view(|it| it.only(0..1)))
}

struct Compaction {
    rows: usize,
    /// The position of each live row in the batch, and their count, which has no axes.
    positions: Value,
    count: Value,
    /// Each value that has been gathered, and its copy.
    gathered: Vec<[Value; 2]>,
}

impl Compaction {
    fn of(graph: &mut Graph, mask: Value) -> Self {
        let rows = mask.numel();
        let line = ReduceShape { outer: 1, cols: rows as u32, inner: 1 };
        let so_far = graph.push(Scan(line), DType::U32, [rows], &[mask]);
        let (before, nowhere) =
            (graph.map_with(MapOp::Sub, so_far, 1), graph.constant(u32::MAX, DType::U32));
        let places = graph.map(MapOp::Where, &[mask, before, nowhere]);
        let (memory, own) = (
            graph.push(Empty, DType::U32, [rows], &[]),
            graph.positions(mask.shape(), 0, DType::U32),
        );
        let positions = scattered(graph, memory, places, own);
        let count = so_far.narrow(0, rows - 1, 1).view(|it| it.remove(0));
        Self { rows, positions, count, gathered: Vec::new() }
    }

    /// The position in the batch of each element's row, in the shape of `like`, which has the rows first.
    fn positions_for(&self, like: Value) -> Value {
        let column = (1..like.shape().len())
            .fold(self.positions, |it, axis| it.view(|it| it.insert(axis, 1)));
        column.expand(like.shape())
    }

    /// `value` in the live rows, and `otherwise` past them. It is all elementwise work, and so joins its user.
    fn masked(&self, graph: &mut Graph, value: Value, otherwise: u32) -> Value {
        let rows = value.by_rows(self.rows).expect("it has the rows");
        let (dtype, row) = (graph.dtype(value), graph.positions(rows.shape(), 0, DType::U32));
        let (is_live, otherwise) =
            (graph.map(MapOp::Lt, &[row, self.count]), graph.constant(otherwise, dtype));
        let masked = graph.map_to(MapOp::Where, dtype, &[is_live, rows, otherwise]);
        graph.reshape(masked, value.shape())
    }

    /// `view`, which has the rows first, with the live rows at the front. Views of the `work` are so already.
    fn compacted(&mut self, graph: &mut Graph, view: Value, work: &[NodeId]) -> Value {
        let rows = view.by_rows(self.rows).expect("it has the rows");
        if rows.layout.strides[0] == 0 || work.contains(&view.node) {
            return view;
        }
        let compacted = if let Prim::Iota(_) = graph.prim(view.node) {
            // Each row keeps its own numbers, and so its own random draws.
            let integers = graph.push(Iota, DType::U32, graph.node(view.node).shape, &[]);
            let starts =
                graph.map_with(MapOp::Mul, self.positions_for(rows), rows.layout.strides[0]);
            let sums = graph.map(MapOp::Add, &[starts, rows.of(integers.node).narrow(0, 0, 1)]);
            graph.cast(sums, graph.dtype(view))
        } else {
            self.gather(graph, rows.unrepeated()).expand(rows.shape())
        };
        graph.reshape(compacted, view.shape())
    }

    fn gather(&mut self, graph: &mut Graph, table: Value) -> Value {
        let mut known = self.gathered.iter().filter(|[it, _]| it.shape() == table.shape());
        if let Some(&[_, copy]) = known.find(|[it, _]| graph.are_same(*it, table)) {
            return copy;
        }
        let (region, axis) = table.layout.indexed(0, table.shape());
        let operands = [table.view(|_| region), self.positions_for(table)];
        let gather = Gather { dim: 0, axis, is_checked: false };
        let copy = graph.push(gather, graph.dtype(table), table.shape(), &operands);
        self.gathered.push([table, copy]);
        copy
    }

    /// Has a node of the `work` take the live rows first.
    fn take_over(&mut self, graph: &mut Graph, id: NodeId, work: &[NodeId]) {
        graph.go_to(id);
        let uses = graph.row_uses(id, self.rows).expect("it keeps rows apart");
        for (position, (its_use, operand)) in
            uses.into_iter().zip(graph.operands_of(id)).enumerate()
        {
            let Some(view) = its_use.view(operand) else { continue };
            let view = self.compacted(graph, view, work);
            let value = match its_use {
                RowUse::Transposed => view.transpose(0, 1),
                RowUse::Picked(gather) => {
                    let (region, axis) = view.layout.indexed(gather.dim.into(), operand.shape());
                    graph.set_prim(id, Gather { axis, ..gather });
                    view.view(|_| region)
                }
                RowUse::Own | RowUse::Shared => view,
            };
            graph.set_operand(id, position, value);
        }
        match graph.prim(id) {
            // Past the count, a condition is false and an index is 0.
            Prim::Check(_) | Prim::Gather(Gather { is_checked: true, .. }) => {
                let masked = self.masked(graph, graph.operands(id)[1], 0);
                graph.set_operand(id, 1, masked);
            }
            Prim::WhereRows(_) => graph.set_prim(id, Map(MapOp::Where)),
            _ => {}
        }
    }

    /// Replaces the `where_rows` at `id`, and gives the node that then scatters.
    fn scatter(&mut self, graph: &mut Graph, id: NodeId, work: &[NodeId]) -> NodeId {
        graph.go_to(id);
        let ([_, values, others], dtype) =
            (graph.operands(id).try_into().expect("it has three operands"), graph.node(id).dtype);
        let shape = [self.rows, values.numel() / self.rows];
        let values = self.compacted(graph, values, work);
        let values = graph.reshape(values, shape);
        let places = self.masked(graph, self.positions_for(values), u32::MAX);

        let assignment = assignment_of(graph, id, others);
        let old = if assignment.is_some() { others } else { graph.cast(others, dtype) };
        let memory = graph.push(Claim { keep: true }, dtype, shape, &[old]);
        let result = scattered(graph, memory, places, values);
        let end = assignment.unwrap_or(id);
        graph.replace(end, result);
        end
    }
}

/// `memory` with each row of `values` at its place. A place that is out of range writes nothing.
fn scattered(graph: &mut Graph, memory: Value, places: Value, values: Value) -> Value {
    let (region, axis) = memory.layout.indexed(0, values.shape());
    let write =
        Write { writing: Writing::Scatter, picks: Gather { dim: 0, axis, is_checked: false } };
    graph.push(
        write,
        graph.dtype(memory),
        memory.shape(),
        &[memory.view(|_| region), values, places],
    )
}

/// The write, if there is one, that is the only user of `id` and puts all of it over `old`. A scatter in its place
/// leaves the other rows where they are.
fn assignment_of(graph: &Graph, id: NodeId, old: Value) -> Option<NodeId> {
    graph.order().iter().copied().filter(|_| graph.uses(id) == 1).find(|&user| {
        let (Prim::Write(Write::REGION), &[region, values]) =
            (graph.prim(user), graph.operands(user))
        else {
            return false;
        };
        values.node == id
            && [region, values, old].iter().all(|&it| graph.is_whole(it))
            && matches!(graph.prim(region.node), Prim::Claim(_))
            && graph.operands(region.node)[0].node == old.node
    })
}
