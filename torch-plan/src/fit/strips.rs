//! Writes passes out as a graph, with a copy of each node for each strip.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::ReduceOp;

use super::axis::{Cuts, is_memory};
use super::cut::{Cut, Part};
use super::passes::{Pass, Passes, Stage};
use super::views::narrowed;
use super::{Role, gcd};
use crate::graph::{Graph, Value};
use crate::ir::{Layout, NodeId};
use crate::prims::{Claim, Empty, Prim, Write};

impl Passes<'_> {
    /// The strips of each pass, if the one with the largest values has `most`.
    fn counts(&self, most: usize) -> impl Iterator<Item = usize> {
        let largest = self.passes().map(|pass| pass.largest).max().unwrap_or(0);
        self.passes().map(move |pass| {
            let targets = pass.nodes.iter().filter(|it| it.1);
            let steps =
                targets.filter_map(|it| self.cuts.of(it.0)).map(|cut| cut.len).max().unwrap_or(1);
            // A pass that stores nothing may still be too large for one kernel's bindings.
            let share = if largest == 0 {
                most as u64
            } else {
                (most as u64 * pass.largest).div_ceil(largest)
            };
            (share as usize).clamp(1, steps)
        })
    }

    /// The number of strips beyond which more make no difference, or too many nodes.
    pub(super) fn most_strips(&self, max_nodes: usize) -> usize {
        let nodes: usize = self.passes().map(|pass| pass.nodes.len()).sum();
        self.counts(1 << 16).max().unwrap_or(1).min(max_nodes / nodes.max(1))
    }

    pub(super) fn written_out<'a>(&self, whole: &Graph<'a>, most: usize) -> Graph<'a> {
        let (mut graph, mut order) = (whole.clone(), Vec::new());
        let (mut counts, mut is_placed) = (self.counts(most), vec![false; whole.len()]);
        for stage in &self.stages {
            let pass = match stage {
                Stage::Whole(id) => {
                    order.push(*id);
                    continue;
                }
                Stage::Pass(pass) => pass,
            };
            let count = counts.next().expect("each pass has a count");
            if count == 1 {
                let ids = pass.nodes.iter().map(|it| it.0);
                order.extend(
                    ids.filter(|&id| !std::mem::replace(&mut is_placed[id as usize], true)),
                );
                continue;
            }
            let first = graph.len() as NodeId;
            let mut writer = Writer {
                whole,
                graph: &mut graph,
                cuts: self.cuts,
                pass,
                so_far: FxHashMap::default(),
            };
            (0..count).for_each(|at| writer.strip(at, count));
            let so_far = writer.so_far;
            order.extend(first..graph.len() as NodeId);
            for &(id, _) in pass.nodes.iter().filter(|it| it.1) {
                graph.work_for(id, Role::Whole);
                let mut all = so_far[&id];
                if graph.dtype(all) != whole.node(id).dtype {
                    all = graph.cast(all, whole.node(id).dtype);
                }
                graph.take_over(id, all.node);
                order.push(id);
            }
        }
        graph.reorder(order);
        graph
    }
}

struct Writer<'w, 'a> {
    /// The graph before any cut, and the one that gets the strips.
    whole: &'w Graph<'a>,
    graph: &'w mut Graph<'a>,
    cuts: &'w Cuts,
    pass: &'w Pass,
    /// The memory of each target, after the strips so far.
    so_far: FxHashMap<NodeId, Value>,
}

/// A node's copy in a strip, and the elements that it has of each plane.
type Strip = FxHashMap<NodeId, (Value, Range<usize>)>;

impl<'w> Writer<'w, '_> {
    fn cut(&self, id: NodeId) -> &'w Cut {
        self.cuts.of(id).expect("a pass has only cut nodes")
    }

    /// The steps of a target that are the strip's own. Where it can, each strip ends at a step of every node.
    fn own_steps(&self, id: NodeId, at: usize, count: usize, common: usize) -> Range<usize> {
        let len = self.cut(id).len;
        let grid = if common >= count { common } else { len };
        at * grid / count * (len / grid)..(at + 1) * grid / count * (len / grid)
    }

    fn strip(&mut self, at: usize, count: usize) {
        let nodes = &self.pass.nodes;
        let common = nodes.iter().fold(0, |all, it| gcd(all, self.cut(it.0).len));
        let own = |id| self.own_steps(id, at, count, common);
        let mut wanted: FxHashMap<_, _> = nodes
            .iter()
            .map(|&(id, is_target)| (id, if is_target { own(id) } else { 0..0 }))
            .collect();
        let mut parts = Vec::with_capacity(nodes.len());
        for &(id, is_target) in nodes.iter().rev() {
            let steps = wanted[&id].clone();
            if !steps.is_empty() {
                let part = self.cut(id).part(self.whole, id, &steps);
                self.ask_for_operands(id, &steps, &part, &mut wanted);
                parts.push((
                    id,
                    steps,
                    part,
                    Some(own(id)).filter(|it| is_target && !it.is_empty()),
                ));
            }
        }
        let mut strip = Strip::default();
        for (id, steps, part, own) in parts.into_iter().rev() {
            self.graph.work_for(id, Role::Strip { at: at as u32, of: count as u32 });
            let (value, elements) = (self.compute(id, part, &strip), self.cut(id).elements(&steps));
            own.inspect(|own| self.collect(id, value, &elements, own));
            strip.insert(id, (value, elements));
        }
    }

    /// Adds the steps that `part` needs of the other nodes of the pass.
    fn ask_for_operands(
        &self,
        id: NodeId,
        own: &Range<usize>,
        part: &Part,
        wanted: &mut FxHashMap<NodeId, Range<usize>>,
    ) {
        for (position, (operand, elements)) in
            self.whole.operands(id).iter().zip(&part.operands).enumerate()
        {
            let is_needed = !elements.is_empty() && self.cuts.follows(self.whole, id, position);
            let Some(steps) = wanted.get_mut(&operand.node).filter(|_| is_needed) else { continue };
            let (source, reading) =
                (self.cut(operand.node), self.cut(id).readings[position].expect("it follows"));
            let plane = source.plane().expect("it is followed");
            let reach =
                reading.view.part(elements).reach(plane).expect("a part stays within its view");
            // A write gives all of its memory, though it fills only a region.
            let is_written = matches!(self.whole.prim(id), Prim::Write(_))
                && is_memory(self.whole, operand.node);
            let reach = if is_written { self.cut(id).elements(own) } else { reach };
            let more = reach.start / (plane / source.len)..reach.end.div_ceil(plane / source.len);
            *steps = if steps.start == steps.end {
                more
            } else {
                steps.start.min(more.start)..steps.end.max(more.end)
            };
        }
    }

    fn compute(
        &mut self,
        id: NodeId,
        Part { mut prim, shape, operands: ranges, wanted }: Part,
        strip: &Strip,
    ) -> Value {
        let (cut, mut operands) = (self.cut(id), SmallVec::<[Value; 4]>::new());
        for (position, (&operand, elements)) in
            self.whole.operands(id).iter().zip(&ranges).enumerate()
        {
            let Some(reading) = cut.readings[position].filter(|_| !elements.is_empty()) else {
                operands.extend((!elements.is_empty()).then_some(operand));
                continue;
            };
            let (mut view, mut source) = (reading.view.part(elements), operand);
            if let Some((own, has)) =
                strip.get(&operand.node).filter(|_| self.cuts.follows(self.whole, id, position))
            {
                self.graph.pin_offset(operand);
                (view, source) =
                    (view.in_strip(reading.source_plane.expect("it follows"), has), *own);
            }
            if let (Prim::Gather(gather), Some(picked)) = (&mut prim, view.picked()) {
                gather.axis = picked;
            }
            let shape = narrowed(operand.shape(), reading.plane, elements.len());
            let value = self.graph.reshape(source.view(|_| view.layout()), shape);
            let needs_copy = match prim {
                Prim::Sort(_) | Prim::Claim(_) => !self.graph.is_whole(value),
                Prim::Attention(_) | Prim::AttentionGradient(_) => {
                    operand.layout.has_rows_of_quads() && !value.layout.has_rows_of_quads()
                }
                _ => false,
            };
            operands.push(if needs_copy { self.graph.copy(value) } else { value });
        }
        if let (Prim::Draw(_), Some(&before)) = (prim, self.so_far.get(&id)) {
            operands[0] = before;
        }
        let dtype = self.whole.node(id).dtype;
        let dtype = if cut.plane().is_some() { dtype } else { dtype.accumulator() };
        let value = self.graph.push_like(id, prim, dtype, shape, &operands);
        wanted.map_or(value, |(axis, rows)| {
            self.graph.copy(value.narrow(axis, rows.start, rows.len()))
        })
    }

    /// Puts the strip's `own` steps of a target in their place, or adds its share. `value` has these `elements` of each plane.
    fn collect(
        &mut self,
        id: NodeId,
        mut value: Value,
        elements: &Range<usize>,
        own: &Range<usize>,
    ) {
        if let Prim::Draw(_) = self.whole.prim(id) {
            self.so_far.insert(id, value);
            return;
        }
        let (cut, shape, dtype) =
            (self.cut(id), self.whole.node(id).shape, self.graph.dtype(value));
        let (before, mut region) = (self.so_far.get(&id).copied(), Layout::contiguous(shape));
        if let Some(plane) = cut.plane() {
            let (own, planes) = (cut.elements(own), shape.numel() / plane);
            region = Layout::contiguous([planes, plane].into()).narrow(1, own.start, own.len());
            value = value.view(|_| {
                Layout::contiguous([planes, elements.len()].into()).narrow(
                    1,
                    own.start - elements.start,
                    own.len(),
                )
            });
        } else if let Some(before) = before {
            let op = if let Prim::Reduce(it) = self.whole.prim(id) { it.op } else { ReduceOp::Sum };
            value = self.graph.combine(op, &[before, value], dtype);
        }
        // A sum is written too, since fusion would otherwise keep every share until the last.
        let memory = match before {
            Some(before) => {
                self.graph.push(Claim { keep: cut.plane().is_some() }, dtype, shape, &[before])
            }
            None => self.graph.push(Empty, dtype, shape, &[]),
        };
        self.so_far.insert(
            id,
            self.graph.push(Write::REGION, dtype, shape, &[memory.view(|_| region), value]),
        );
    }
}
