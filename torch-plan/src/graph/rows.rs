//! Which nodes keep the rows of a batch apart, so that some rows of a result need only those rows of its operands.

use smallvec::{SmallVec, smallvec};

use super::{Graph, Value};
use crate::Shape;
use crate::ir::NodeId;
use crate::prims::{Cat, Gather, Matmul, Prim, Reduce, Scan, Standardise, Write, Writing};

/// How the rows of a node's result use one of its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowUse {
    /// Any row may read any of it, as with a weight.
    Shared,
    /// Each row reads its own, and they lie along the operand's leading axes.
    Own,
    /// The same, where the operand is a matrix with a column for each row.
    Transposed,
    /// Each row picks from its own row of a table.
    Picked(Gather),
}

impl RowUse {
    /// All that the node can read of `operand`, with the rows first.
    pub(crate) fn view(self, operand: Value) -> Option<Value> {
        match self {
            Self::Shared => None,
            Self::Own => Some(operand),
            Self::Transposed => Some(operand.transpose(0, 1)),
            Self::Picked(it) => Some(operand.view(|table| table.restore(it.dim.into(), it.axis))),
        }
    }
}

impl Value {
    /// The same elements under a shape whose first size is `rows`, if strides can express that.
    pub(crate) fn by_rows(self, rows: usize) -> Option<Self> {
        let mut sizes: SmallVec<[_; 9]> =
            self.layout.merged().axes().map(|it| it.0 as usize).collect();
        (sizes[0].is_multiple_of(rows) && sizes.len() < 8).then_some(())?;
        sizes[0] /= rows;
        sizes.insert(0, rows);
        self.reshape(Shape::from(&sizes[..]))
    }
}

/// Scatters that write only for the first rows of a batch, up to a count on the GPU.
#[derive(Clone)]
pub(crate) struct LiveEnds {
    pub(crate) rows: usize,
    /// The node whose last element is the count.
    pub(crate) count: NodeId,
    pub(crate) scatters: Vec<NodeId>,
}

impl Graph<'_> {
    /// How a node uses each operand, if its result has `rows` rows that do not depend on each other.
    pub(crate) fn row_uses(&self, id: NodeId, rows: usize) -> Option<SmallVec<[RowUse; 4]>> {
        let (node, operands) = (self.node(id), self.operands(id));
        let has_rows = |size: usize| size.is_multiple_of(rows);
        let all_own = || smallvec![RowUse::Own; operands.len()];
        let only = |position: usize, its_use: RowUse| {
            (0..operands.len())
                .map(|at| if at == position { its_use } else { RowUse::Shared })
                .collect()
        };
        let uses: SmallVec<[RowUse; 4]> = match node.prim {
            _ if !has_rows(node.numel as usize) => return None,
            Prim::Map(_)
            | Prim::Check(_)
            | Prim::WhereRows(_)
            | Prim::Claim(_)
            | Prim::Empty(_) => all_own(),
            Prim::Reduce(Reduce { shape, .. })
            | Prim::Scan(Scan(shape))
            | Prim::Standardise(Standardise { shape, .. })
                if has_rows(shape.outer as usize) =>
            {
                all_own()
            }
            Prim::Cat(Cat { axis }) if has_rows(node.shape[..axis.into()].iter().product()) => {
                all_own()
            }
            Prim::Stack(_) | Prim::Write(Write { writing: Writing::Region, .. }) => {
                let mut regions = operands[..operands.len() / 2].iter();
                regions.all(|&region| self.keeps_rows(region, rows)).then(all_own)?
            }
            Prim::Gather(gather) => match operands[0].by_rows(rows)?.layout.strides[0] {
                0 => only(1, RowUse::Own),
                _ if has_rows(operands[0].shape()[..gather.dim.into()].iter().product()) => {
                    smallvec![RowUse::Picked(gather), RowUse::Own]
                }
                _ => return None,
            },
            Prim::FusedMlp(_) if has_rows(operands[0].shape()[0]) => only(0, RowUse::Own),
            Prim::Matmul(matmul @ Matmul { ranks: [1, 1, 1, 1], .. }) => {
                let is_plain = matmul.blocks.is_none() && matmul.prologue.is_none();
                match matmul.left_sizes(operands[0].shape()) {
                    [1, height, _] if has_rows(height) => only(0, RowUse::Own),
                    // A product with one column is recorded transposed.
                    [1, 1, _] if is_plain && operands[1].shape().len() == 2 => {
                        only(1, RowUse::Transposed)
                    }
                    [batch, ..] if is_plain && has_rows(batch) => all_own(),
                    _ => return None,
                }
            }
            _ => return None,
        };
        let mut views = uses.iter().zip(operands).filter_map(|(it, &operand)| it.view(operand));
        views.all(|view| view.by_rows(rows).is_some()).then_some(uses)
    }

    /// Whether each row of `view` lies within the same row of its node. No view leaves its node, so the stride tells.
    pub(crate) fn keeps_rows(&self, view: Value, rows: usize) -> bool {
        let numel = self.node(view.node).numel as usize;
        view.by_rows(rows)
            .is_some_and(|it| (it.layout.strides[0] as usize).saturating_mul(rows) == numel)
    }

    /// The nodes, in order, whose rows are needed only by the same rows of `ends`. Each end is a node and a range of its
    /// operands.
    pub(crate) fn needed_by_rows(
        &self,
        ends: &[NodeId],
        operands: std::ops::Range<usize>,
        rows: usize,
    ) -> Vec<NodeId> {
        let (mut uses, mut found) = (vec![0; self.len()], Vec::new());
        for &id in self.order().iter().rev() {
            let all = self.operands(id);
            let views: SmallVec<[_; 4]> = if ends.contains(&id) {
                all[operands.clone()].into()
            } else if uses[id as usize] == self.uses(id)
                && let Some(own) = self.row_uses(id, rows)
            {
                found.push(id);
                own.iter().zip(all).filter_map(|(it, &operand)| it.view(operand)).collect()
            } else {
                continue;
            };
            let kept = views.into_iter().filter(|&view| self.keeps_rows(view, rows));
            kept.for_each(|view| uses[view.node as usize] += 1);
        }
        found.reverse();
        found
    }
}
