//! A trace that the planner has rewritten, kept for later calls that record the same.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use torch_plan::{Geometry, Rewritten, Trace};

use super::CompiledPlan;
use crate::util::lock;

pub(crate) struct Rewrite {
    /// That of the recorded trace.
    pub(super) geometry: Geometry,
    pub(crate) rewritten: Rewritten,
    pub(super) plan: Arc<CompiledPlan>,
    /// The memory that it was to fit in.
    limit: u64,
    /// A copy of the new trace for the next call to put its own numbers in, unless a call has it now.
    spare: Mutex<Option<Trace>>,
}

/// The new trace with one call's numbers and offsets.
pub(crate) struct Following<'a> {
    of: &'a Rewrite,
    /// `None` if they are those of the call that it was made for.
    trace: Option<Trace>,
}

impl Rewrite {
    pub(super) fn new(
        recorded: &Trace,
        rewritten: Rewritten,
        plan: Arc<CompiledPlan>,
        limit: u64,
    ) -> Self {
        Self {
            geometry: recorded.geometry.clone(),
            rewritten,
            plan,
            limit,
            spare: Mutex::default(),
        }
    }

    /// Whether a search within `limit` would find nothing better.
    pub(super) fn is_best_within(&self, limit: u64) -> bool {
        let had_room = self.rewritten.trace.fitting.is_none() || self.limit >= limit;
        self.limit == limit || (had_room && self.plan.plan.needed_bytes() <= limit)
    }

    pub(crate) fn following(&self, recorded: &Trace) -> Following<'_> {
        let trace = (!self.rewritten.has_values_of(recorded)).then(|| {
            let mut copy = lock(&self.spare).take().unwrap_or_else(|| self.rewritten.trace.clone());
            self.rewritten.follow(recorded, &mut copy);
            copy
        });
        Following { of: self, trace }
    }
}

impl Deref for Following<'_> {
    type Target = Trace;

    fn deref(&self) -> &Trace {
        self.trace.as_ref().unwrap_or(&self.of.rewritten.trace)
    }
}

impl Drop for Following<'_> {
    fn drop(&mut self) {
        if let Some(copy) = self.trace.take() {
            *lock(&self.of.spare) = Some(copy);
        }
    }
}
