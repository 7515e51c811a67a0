//! Runs a recording: at its scope's exit, or earlier when a value is read.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use torch_plan::Prim;

use super::ScopeId;
use super::extract::Recordings;
use super::finite::FiniteChecks;
use super::recording::{Before, Lists, Recording};
use super::value::Value;
use crate::error::{Error, Result};
use crate::gpu::{expect_callbacks, is_capturing};
use crate::memory::Block;
use crate::replay::Sink;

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
        match &result {
            Ok(()) => {
                let hold = self.sink.hold(&self.device);
                self.resolve(hold.is_some());
                self.commit_undos(hold);
            }
            Err(error) => {
                self.undo_from(0);
                self.abort_from(self.first_ticket, Some(error));
                self.fail(error.clone());
            }
        }
        drop(live);
        for (value, delivery) in self.lists.deliveries.drain(..) {
            if let Some(Ok(block)) = value.outcome() {
                let _callbacks = expect_callbacks();
                self.sink.deliver(&self.device, block, delivery);
            }
        }
        self.lists.earlier.clear();
        self.lists.effects.clear();
        self.lists.overwritten = None;
        self.first_ticket += self.lists.escapes.len() as u64;
        self.lists.escapes.clear();
        self.sweep(is_open);
        if !self.lists.textures.is_empty() {
            self.sweep_textures();
        }
        result
    }

    /// Gives each live escape its result. If the run `may_be_dropped`, a write can still go back.
    /// A dry run's write to a tensor from outside does so at once.
    fn resolve(&self, may_be_dropped: bool) {
        for (at, escape) in self.lists.escapes.iter().enumerate() {
            let Some(value) = escape.value.upgrade() else { continue };
            let block = self.node(escape.source.node).stored.clone().expect("an output is stored");
            let may_go_back = may_be_dropped || self.sink.is_dry_run();
            match may_go_back.then(|| self.before(at, self.first_ticket)).flatten() {
                Some(Before::Stored(input)) if self.sink.is_dry_run() => match self.versions(input)
                {
                    old if old.iter().any(|it| it.is_stand_in()) => value.resolve(Ok(block)),
                    old => value.resolve_over(old),
                },
                Some(Before::Stored(input)) => {
                    let mut blocks = self.versions(input);
                    blocks.push(block);
                    value.resolve_over(blocks);
                }
                _ => value.resolve(Ok(block)),
            }
        }
    }

    /// The blocks that the run must not write in place if it may be dropped. Each would hold a result
    /// that is no write over it, and that would then show the old contents as its own.
    fn blocks_to_keep(&self) -> FxHashSet<*const Block> {
        let block = |node: u32| self.node(node).stored.as_ref().map(Arc::as_ptr);
        let escapes = self.lists.escapes.iter().enumerate();
        let foreign = escapes.filter(|(_, it)| it.value.strong_count() > 0).filter_map(|(at, escape)| {
            let mut node = escape.source.node;
            while block(node).is_none()
                && matches!(self.node(node).prim, Prim::Write(_) | Prim::ResultOf(_) | Prim::Claim(_))
            {
                node = self.view(self.node(node).operands[0]).node;
            }
            let home = block(node)?;
            let is_own = matches!(self.before(at, self.first_ticket), Some(Before::Stored(input)) if block(input) == Some(home));
            (!is_own).then_some(home)
        });
        foreign.collect()
    }

    fn run(
        &mut self,
        is_open: &dyn Fn(ScopeId) -> bool,
        live: &[(Arc<Value>, u32)],
        wanted: Option<u32>,
    ) -> Result<()> {
        let is_beside_a_capture = is_capturing() && matches!(self.sink, Sink::Queue | Sink::Job(_));
        let _callbacks = expect_callbacks();
        let checks = self.extract(is_open, live.iter().map(|&(_, node)| node).chain(wanted));
        if self.lists.extraction.builder.trace().nodes.is_empty() {
            return Ok(());
        }

        live.iter().for_each(|(value, _)| value.mark_running());
        let outcome = match is_beside_a_capture {
            true => {
                Err(Error::capture("it takes only scopes on its own device that begin inside it"))
            }
            false => self.send(live),
        };
        let memory = &mut self.lists.extraction.memory;
        memory.inputs.clear();
        memory.outputs.clear();
        checks.into_iter().for_each(|checks| self.remove_finite_checks(checks));
        outcome
    }

    /// Builds the trace that computes the nodes `wanted` and the recording's effects. It gives the checks that it has added.
    fn extract(
        &mut self,
        is_open: &dyn Fn(ScopeId) -> bool,
        wanted: impl Iterator<Item = u32> + Clone,
    ) -> Option<FiniteChecks> {
        // A capture may be replayed into an encoder or a job.
        let is_captured = matches!(self.sink, Sink::Capture(_));
        let may_be_dropped = is_captured || self.sink.hold(&self.device).is_some();
        let kept = if may_be_dropped { self.blocks_to_keep() } else { FxHashSet::default() };
        let (swept, target) = (self.swept, &self.device.executor().target());
        self.device.executor().settle();

        let Lists { nodes, views, invocations, borrowed, effects, extraction, .. } =
            &mut *self.lists;
        // What computed a borrowed node is about to be swept, so its result must be kept.
        let borrowed = borrowed.drain(..).filter(|&at| is_open(nodes[at as usize].holder));
        let roots = wanted.clone().chain(borrowed).chain(effects.iter().copied());
        let roots = roots.filter(|&at| {
            nodes[at as usize].stored.is_none() && !nodes[at as usize].prim.is_virtual()
        });
        extraction.find(Recordings { nodes, views, invocations, swept, target, is_open }, roots);
        let checks = self.device.debugging().checks_finite.then(|| {
            let (found, wanted): (_, Vec<_>) =
                (self.lists.extraction.found().to_vec(), wanted.collect());
            self.add_finite_checks(&found, &wanted)
        });

        let Lists { nodes, views, invocations, overwritten, stretches, extraction, .. } =
            &mut *self.lists;
        let (executor, from) = (
            self.device.executor(),
            Recordings { nodes, views, invocations, swept, target, is_open },
        );
        extraction.build(from, checks.as_ref());
        extraction.mark_stretches(stretches, checks.as_ref());
        let is_at_risk =
            may_be_dropped && executor.is_at_risk(extraction.memory.inputs.iter().map(|it| &**it));
        extraction.donate(from, |block| {
            !kept.contains(&Arc::as_ptr(block))
                && (block.is_stand_in()
                    || (!is_captured
                        && block.may_be_overwritten()
                        && block.may_be_staked(is_at_risk)))
                && !self.sink.rehearses_a_copy()
        });
        overwritten.iter().for_each(|block| extraction.donate_to_one_write(block));
        checks
    }

    /// Lets go of what finished scopes recorded. Nothing can reach it once their escapes have run.
    fn sweep(&mut self, is_open: &dyn Fn(ScopeId) -> bool) {
        self.notes.iter_mut().for_each(|notes| notes.has_run = true);
        let kept = self.lists.junctions.iter().rposition(|junction| is_open(junction.holder));
        self.lists.drop_junctions_from(kept.map_or(0, |at| at + 1));
        let Lists { nodes, views, invocations, borrowed, stretches, .. } = &mut *self.lists;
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
        stretches.retain(|stretch| stretch.start < kept as u32);
        views.truncate(views.iter().rposition(|view| is_open(view.holder)).map_or(0, |at| at + 1));
        (self.swept, self.backlog, self.finished) = (nodes.len(), 0, 0);
    }
}
