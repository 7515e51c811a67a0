//! Runs a recording: at its scope's exit, or earlier when a value is read.

use std::sync::Arc;

use super::ScopeId;
use super::dry_run::stand_in;
use super::extract::Recordings;
use super::reads::take_expected;
use super::recording::{Lists, Prim, Recording};
use super::value::Value;
use crate::error::{Error, Result};
use crate::execute::{Outcome, Timed};
use crate::journal::{RunMap, kernels};
use crate::util::{Instant, lock};

impl Recording {
    /// Computes every live escape, and the node `wanted`. A failure fails the whole recording.
    pub(super) fn flush(
        &mut self,
        is_open: &dyn Fn(ScopeId) -> bool,
        wanted: Option<u32>,
    ) -> Result<()> {
        let escapes = self.lists.escapes.iter();
        let live: Vec<_> = escapes
            .filter_map(|escape| Some((escape.value.upgrade()?, escape.source.node)))
            .collect();
        let result = match self.failure.clone() {
            Some(error) => Err(error),
            None => self.run(is_open, &live, wanted),
        };
        match &result {
            Ok(()) if self.rehearsal.is_some() => {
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
        let from =
            Recordings { nodes, views, invocations, swept: self.swept, target: &target, is_open };
        executor.settle();
        extraction.extract(from, roots);
        let trace = &extraction.trace;
        if trace.nodes.is_empty() {
            return Ok(());
        }

        live.iter().for_each(|(value, _)| value.mark_running());
        let inputs = std::mem::take(&mut extraction.inputs);
        let mut replay = executor.plan(trace)?;
        let recorded = |id: u32| &nodes[extraction.recorded[id as usize] as usize];
        let origin = |id| (&recorded(id).site, views[recorded(id).view as usize].layout.shape);
        if self.rehearsal.is_none() {
            let largest = || RunMap::new(self.root, &replay, trace, origin).largest();
            self.budget
                .admit(replay.plan.needed_bytes())
                .map_err(|error| error.blaming(largest))?;
            replay = executor.compile(replay, trace)?;
        }
        let described = || RunMap::new(self.root, &replay, trace, origin);

        // A portable twin may need more than the kernel that it replaced.
        let needed = replay.plan.needed_bytes();
        let outputs = if let Some(rehearsal) = &self.rehearsal {
            rehearsal.borrow_mut().push((self.device.clone(), described(), trace.clone()));
            trace
                .nodes
                .iter()
                .filter(|node| node.output)
                .map(|_| stand_in(&self.device))
                .collect::<Result<_>>()?
        } else if let Some(agenda) = &self.agenda {
            let site = |id| &recorded(id).site;
            let stretches = kernels::describe(&replay.plan, trace, kernels::Detail::Kernels, site);
            let run = self
                .budget
                .admit(needed)
                .and_then(|()| executor.defer(&replay, trace, &inputs, &agenda.hold))
                .map_err(|error| error.blaming(|| described().largest()))?;
            let outputs = run.outputs();
            agenda.add(run, stretches);
            self.budget.charge(&outputs, &inputs);
            outputs
        } else {
            let detail = self.device.sessions().detail();
            let launched = detail.map(|detail| {
                kernels::describe(&replay.plan, trace, detail, |id| &recorded(id).site)
            });
            let planned = detail.map(|_| Instant::now());
            let stretches: Vec<usize> =
                launched.iter().flatten().map(|stretch| stretch.steps).collect();
            let timed =
                Timed { stretches: &stretches, may_wait: detail == Some(kernels::Detail::Spans) };
            let expected = take_expected(&self.device, live, &extraction.recorded);
            let to_read = expected.iter().map(|&(_, node)| node);
            let outcome = self
                .budget
                .admit(needed)
                .and_then(|()| executor.run(&replay, trace, &inputs, to_read, timed));
            let Outcome { outputs, memory, timings, copies } =
                outcome.map_err(|error| error.blaming(|| described().largest()))?;
            for ((value, _), copy) in expected.iter().zip(copies) {
                *lock(&value.copy) = copy;
            }
            if let Some((launched, planned)) = launched.zip(planned) {
                self.device.sessions().add_run(
                    launched,
                    timings,
                    planned,
                    (memory, executor.memory.stats()),
                    needed,
                );
            }
            self.device.arena_log().record(self.root, &replay, described);
            self.budget.charge(&outputs, &inputs);
            outputs
        };
        extraction.inputs = inputs;
        extraction.inputs.clear();

        let mut outputs = outputs.into_iter();
        for (node, &at) in trace.nodes.iter().zip(&extraction.recorded) {
            let recorded = &mut nodes[at as usize];
            recorded.ran = true;
            if node.output {
                recorded.stored = outputs.next();
            }
        }
        Ok(())
    }

    /// Lets go of what finished scopes recorded. Nothing can reach it once their escapes have run.
    fn sweep(&mut self, is_open: &dyn Fn(ScopeId) -> bool) {
        let Lists { nodes, views, joints, invocations, borrowed, .. } = &mut self.lists;
        borrowed.clear();
        joints.truncate(
            joints.iter().rposition(|joint| is_open(joint.holder)).map_or(0, |at| at + 1),
        );
        nodes[self.swept..]
            .iter_mut()
            .filter(|node| !is_open(node.holder))
            .for_each(|node| node.stored = None);
        let kept = nodes.iter().rposition(|node| is_open(node.holder)).map_or(0, |at| at + 1);
        for node in &nodes[kept..] {
            if let Prim::Custom(call) = node.prim {
                invocations.truncate(call);
            }
        }
        nodes.truncate(kept);
        views.truncate(views.iter().rposition(|view| is_open(view.holder)).map_or(0, |at| at + 1));
        (self.swept, self.backlog, self.finished) = (nodes.len(), 0, 0);
    }
}
