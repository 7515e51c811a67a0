//! Runs a recording: at its scope's exit, or earlier when a value is read.

use std::sync::Arc;

use smallvec::SmallVec;
use torch_plan::Prim;
use torch_plan::prims::Supply;

use super::ScopeId;
use super::extract::Recordings;
use super::reads::take_expected;
use super::recording::{Lists, Recording};
use super::value::Value;
use crate::error::{Error, Result};
use crate::gpu::{expect_callbacks, is_capturing};
use crate::replay::{Origin, Run, Sink};
use crate::util::lock;

impl Recording {
    /// Computes every live escape, and the node `wanted`. A failure fails the whole recording.
    pub(super) fn flush(
        &mut self,
        is_open: &dyn Fn(ScopeId) -> bool,
        wanted: Option<u32>,
    ) -> Result<()> {
        self.want_undone_values(0, false);
        let escapes = self.lists.escapes.iter();
        let live: Vec<_> = escapes
            .filter_map(|escape| Some((escape.value.upgrade()?, escape.source.node)))
            .collect();
        let result = match self.failure.clone() {
            Some(error) => Err(error),
            None => self.run(is_open, &live, wanted),
        };
        if result.is_err() || self.sink.is_dry_run() {
            self.undo_from(0);
        }
        self.lists.undos.clear();
        match &result {
            Ok(()) if self.sink.is_dry_run() => {
                self.abort_from(self.first_ticket, Some(&Error::DryRun))
            }
            Ok(()) => {
                for (value, node) in live {
                    value.resolve(Ok(self.node(node).stored.clone().expect("an output is stored")));
                }
            }
            Err(error) => {
                self.abort_from(self.first_ticket, Some(error));
                self.fail(error.clone());
            }
        }
        self.first_ticket += self.lists.escapes.len() as u64;
        self.lists.escapes.clear();
        self.sweep(is_open);
        result
    }

    fn run(
        &mut self,
        is_open: &dyn Fn(ScopeId) -> bool,
        live: &[(Arc<Value>, u32)],
        wanted: Option<u32>,
    ) -> Result<()> {
        let Lists { nodes, views, invocations, borrowed, extraction, .. } = &mut self.lists;
        let executor = self.device.executor();
        let target = executor.target();
        // What computed a borrowed node is about to be swept, so its result must be kept.
        let borrowed = borrowed.drain(..).filter(|&at| is_open(nodes[at as usize].holder));
        let roots = live.iter().map(|&(_, node)| node).chain(wanted).chain(borrowed);
        let roots = roots.filter(|&at| {
            nodes[at as usize].stored.is_none() && !nodes[at as usize].prim.is_virtual()
        });
        let is_captured = matches!(self.sink, Sink::Capture(_));
        let is_beside_a_capture = is_capturing() && matches!(self.sink, Sink::Queue | Sink::Job(_));
        let _callbacks = expect_callbacks();
        let (swept, target) = (self.swept, &target);
        executor.settle();
        extraction.extract(
            Recordings { nodes, views, invocations, swept, target, is_captured, is_open },
            roots,
        );
        let (trace, memory) = (extraction.builder.trace(), &mut extraction.memory);
        if trace.nodes.is_empty() {
            return Ok(());
        }

        live.iter().for_each(|(value, _)| value.mark_running());
        let origin = |id: u32| {
            let node = &nodes[extraction.recorded[id as usize] as usize];
            let supply = if let Prim::Constant(it) = node.prim { it.supply } else { Supply::Fixed };
            Origin { site: &node.site, shape: &views[node.view as usize].layout.shape, supply }
        };
        let run = Run {
            device: &self.device,
            root: self.root,
            label: &self.label,
            trace,
            origin: &origin,
        };
        let mut send = || {
            if is_beside_a_capture {
                return Err(Error::capture(
                    "it takes only scopes on its own device that begin inside it",
                ));
            }
            let prepared = run.prepare(None, &self.sink, &mut self.budget)?;
            let expected = match self.sink {
                Sink::Queue => take_expected(&self.device, live, &extraction.recorded),
                _ => SmallVec::new(),
            };
            let to_read: SmallVec<[_; 1]> = expected.iter().map(|&(_, node)| node).collect();
            let copies = prepared.send(&self.sink, memory, &mut self.budget, &to_read)?;
            expected.iter().zip(copies).for_each(|((value, _), copy)| *lock(&value.copy) = copy);
            Ok(())
        };
        let outcome = send();
        memory.inputs.clear();
        let mut outputs = memory.outputs.drain(..);
        outcome?;

        extraction.merged.iter().for_each(|&at| nodes[at as usize].ran = true);
        for (node, &at) in trace.nodes.iter().zip(&extraction.recorded) {
            let recorded = &mut nodes[at as usize];
            recorded.ran = true;
            if node.output {
                recorded.stored = outputs.next().flatten();
            }
        }
        Ok(())
    }

    /// Lets go of what finished scopes recorded. Nothing can reach it once their escapes have run.
    fn sweep(&mut self, is_open: &dyn Fn(ScopeId) -> bool) {
        let kept = self.lists.junctions.iter().rposition(|junction| is_open(junction.holder));
        self.lists.drop_junctions_from(kept.map_or(0, |at| at + 1));
        let Lists { nodes, views, invocations, borrowed, .. } = &mut self.lists;
        borrowed.clear();
        nodes[self.swept..]
            .iter_mut()
            .filter(|node| !is_open(node.holder))
            .for_each(|node| node.stored = None);
        let kept = nodes.iter().rposition(|node| is_open(node.holder)).map_or(0, |at| at + 1);
        for node in &nodes[kept..] {
            if let Prim::Custom(custom) = node.prim {
                invocations.truncate(custom.call);
            }
        }
        nodes.truncate(kept);
        views.truncate(views.iter().rposition(|view| is_open(view.holder)).map_or(0, |at| at + 1));
        (self.swept, self.backlog, self.finished) = (nodes.len(), 0, 0);
    }
}
