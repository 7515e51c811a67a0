//! Lets an op see how its operand was made, and so start from an earlier value that is cheaper to read.
//! What it passes over is never computed, unless something else needs it.

use smallvec::SmallVec;
use torch_plan::Prim;
use torch_shaders::DType;

use super::recording::{Recorded, View};
use super::stack::{Handle, Stack, is_open};
use super::tape::Flow;

/// How many of the latest nodes [`Stack::push_or_reuse`] looks through.
const RECENT: usize = 64;

impl Stack {
    /// Whether a node has yet to run, and its operands are sure to be kept until it has.
    fn is_waiting(&self, node: &Recorded) -> bool {
        node.stored.is_none() && !node.ran && is_open(&self.scopes, node.holder)
    }

    /// If `of` is a waiting node's result as it was made: its primitive, and its operands with no gradient.
    pub(crate) fn maker(&mut self, of: Handle) -> Option<(Prim, SmallVec<[Handle; 4]>)> {
        let recording = &self.recordings[self.position(of.scope)];
        let node = recording.node(recording.view(of.view).node);
        let is_as_made = recording.view(of.view).layout == recording.view(node.view).layout;
        if !is_as_made || !self.is_waiting(node) {
            return None;
        }
        let (prim, operands) = (node.prim, node.operands.clone());
        let recording = self.recording(of.scope);
        let handles = operands.iter().map(|&view| {
            let view = View { flow: Flow::None, holder: of.scope, ..*recording.view(view) };
            Handle { scope: of.scope, view: recording.push_view(view) }
        });
        Some((prim, handles.collect()))
    }

    /// The primitive of the node that `of` is any view of.
    pub(crate) fn primitive(&self, of: Handle) -> Prim {
        let recording = &self.recordings[self.position(of.scope)];
        recording.node(recording.view(of.view).node).prim
    }

    /// Records an elementwise primitive on operands with no gradient, unless their scope has just done so.
    /// The planner cannot merge the two, since they may read at offsets that it must not assume are equal.
    pub(crate) fn push_or_reuse(
        &mut self,
        prim: Prim,
        dtype: DType,
        operands: &[Handle],
    ) -> Handle {
        let scope = operands[0].scope;
        let recording = &self.recordings[self.position(scope)];
        let shown = |view| (recording.view(view).node, recording.view(view).layout);
        let is_equal = |node: &&Recorded| {
            (node.prim, node.dtype, node.holder) == (prim, dtype, scope)
                && self.is_waiting(node)
                && recording.view(node.view).flow == Flow::None
                && node
                    .operands
                    .iter()
                    .map(|&it| shown(it))
                    .eq(operands.iter().map(|it| shown(it.view)))
        };
        if let Some(node) = recording.lists.nodes.iter().rev().take(RECENT).find(is_equal) {
            return Handle { scope, view: node.view };
        }
        let views: SmallVec<[_; 4]> = operands.iter().map(|it| it.view).collect();
        self.push(scope, prim, dtype, self.view(operands[0]).layout.shape, &views)
    }
}
