//! What a recording notes while a shader's function is traced in it, and its nodes as the planner then takes them.

use torch_plan::prims::Input;
use torch_plan::row;

use super::Call;
use super::recording::{Recording, ViewId};
use super::stack::{Handle, ScopeId, Stack};
use crate::diagnostics::Site;

#[derive(Default)]
pub(super) struct Notes {
    /// The op that took each view.
    views: Vec<(ViewId, Site)>,
    /// The nodes whose elements the host has.
    contents: Vec<(u32, Vec<u32>)>,
    /// Whether the recording has run since, which may sweep away what was noted.
    pub(super) has_run: bool,
}

impl Notes {
    #[cold]
    pub(super) fn add_view(&mut self, view: ViewId) {
        self.views.extend(Call::is_running().then(|| (view, Site::here(None))));
    }
}

impl Stack {
    pub(crate) fn start_notes(&mut self, scope: ScopeId) {
        self.recording(scope).notes = Some(Box::default());
    }

    pub(crate) fn takes_notes(&mut self, scope: ScopeId) -> bool {
        self.recording(scope).notes.is_some()
    }

    /// Notes that the node of `handle` always holds these `words`.
    pub(crate) fn note_contents(&mut self, handle: Handle, words: &[u32]) {
        let (node, recording) = (self.view(handle).node, self.recording(handle.scope));
        recording.notes.iter_mut().for_each(|notes| notes.contents.push((node, words.to_vec())));
    }

    /// Whether a run has computed the node of `handle`.
    pub(crate) fn has_run(&mut self, handle: Handle) -> bool {
        let node = self.view(handle).node;
        self.recording(handle.scope).node(node).ran
    }

    pub(crate) fn row_operand(&mut self, handle: Handle) -> row::Operand {
        self.recording(handle.scope).row_operand(handle.view)
    }

    /// Ends the notes, and gives every node of the recording.
    pub(crate) fn row_nodes(&mut self, scope: ScopeId) -> Vec<row::Node> {
        let recording = self.recording(scope);
        let notes = recording.notes.take().unwrap_or_default();
        let nodes = recording.lists.nodes.iter().map(|node| {
            let (prim, operands) = match node.stored {
                Some(_) => (Input::PLAIN.into(), &[][..]),
                None => (node.prim, node.reads()),
            };
            row::Node {
                prim,
                dtype: node.dtype,
                shape: recording.view(node.view).layout.shape,
                operands: operands.iter().map(|&view| recording.row_operand(view)).collect(),
                op: node.site.op,
                site: describe(&node.site),
                views: Vec::new(),
                contents: None,
            }
        });
        let mut nodes: Vec<_> = nodes.collect();
        if !notes.has_run {
            for (view, site) in &notes.views {
                let row::Operand { node, layout } = recording.row_operand(*view);
                nodes[node].views.push((layout, describe(site)));
            }
            for (node, words) in notes.contents {
                nodes[node as usize].contents = Some(words);
            }
        }
        nodes
    }
}

impl Recording {
    fn row_operand(&self, view: ViewId) -> row::Operand {
        row::Operand { node: self.view(view).node as usize, layout: self.view(view).layout }
    }
}

fn describe(Site { op, location, label, backward, .. }: &Site) -> String {
    let label = label.as_ref().map(|it| format!("`{it}`, ")).unwrap_or_default();
    let part = if *backward { "the gradient of " } else { "" };
    format!("{label}{part}{op} at {}:{}", location.file(), location.line())
}
