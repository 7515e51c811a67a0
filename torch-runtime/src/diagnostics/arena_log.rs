//! Keeps each scope's latest run, to describe its arena on request.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use torch_shaders::DType;

use super::{Arena, ArenaSlot, Arenas, Fit, Residence, ScopeInfo, Site};
use crate::error::Culprit;
use crate::execute::CompiledPlan;
use crate::shape::Shape;
use crate::util::lock;
use torch_plan::{Fitting, Home, Place, Role};
use torch_plan::{NodeId, Trace};

/// Where the values of a run lay, kept as cheaply as possible until somebody asks about it.
pub(crate) struct RunMap {
    root: Option<&'static ScopeInfo>,
    label: Option<Arc<str>>,
    pub(crate) compiled: Arc<CompiledPlan>,
    values: Vec<(NodeId, Site, Shape, DType)>,
    fitting: Option<Arc<Fitting>>,
    roles: Option<Arc<[Role]>>,
}

/// A scope's address, and the label that it ran under.
type Key = (usize, Option<Arc<str>>);

/// The latest run of each scope.
#[derive(Default)]
pub(crate) struct ArenaLog(Mutex<BTreeMap<Key, (&'static ScopeInfo, Arc<RunMap>)>>);

fn address(info: &'static ScopeInfo) -> usize {
    std::ptr::from_ref(info) as usize
}

impl ArenaLog {
    pub(crate) fn record(
        &self,
        root: Option<&'static ScopeInfo>,
        label: &Option<Arc<str>>,
        compiled: &Arc<CompiledPlan>,
        run: impl FnOnce() -> RunMap,
    ) {
        let Some(info) = root else { return };
        let mut log = lock(&self.0);
        let key = |info| (address(info), label.clone());
        if log.get(&key(info)).is_some_and(|(_, run)| Arc::ptr_eq(&run.compiled, compiled)) {
            return;
        }
        let run = Arc::new(run());
        let mut scopes: Vec<_> =
            run.values.iter().filter_map(|(_, site, ..)| site.scope).chain(root).collect();
        scopes.dedup_by_key(|info| address(info));
        log.extend(scopes.into_iter().map(|info| (key(info), (info, run.clone()))));
    }

    pub(crate) fn arenas(&self) -> Arenas {
        let runs: Vec<_> = lock(&self.0).values().cloned().collect();
        let mut arenas: Vec<_> = runs.iter().map(|(info, run)| run.describe(info)).collect();
        arenas.sort_by_key(|arena| (arena.file, arena.line));
        Arenas(arenas)
    }
}

impl RunMap {
    pub(crate) fn new<'a>(
        root: Option<&'static ScopeInfo>,
        label: &Option<Arc<str>>,
        compiled: &Arc<CompiledPlan>,
        trace: &Trace,
        origin: impl Fn(NodeId) -> (&'a Site, Shape),
    ) -> Self {
        let computed = (0..).zip(&trace.nodes).filter(|(_, node)| node.class().is_computed());
        // A scope whose sizes grow comes here on each call, and the list would be moved several times as it filled.
        let mut values = Vec::with_capacity(trace.nodes.len());
        values.extend(computed.map(|(id, node)| {
            let (site, shape) = origin(id);
            (id, Site { span: None, ..site.clone() }, shape, node.dtype)
        }));
        Self {
            root,
            label: label.clone(),
            compiled: compiled.clone(),
            values,
            fitting: trace.fitting.clone(),
            roles: trace.roles.clone(),
        }
    }

    pub(crate) fn outermost(&self) -> Option<Arena> {
        self.root.map(|root| self.describe(root))
    }

    /// The few largest values that need new memory.
    pub(crate) fn largest(&self) -> Vec<Culprit> {
        const LISTED: usize = 5;
        let schedule = &self.compiled.plan.schedule;
        let mut seen = std::collections::HashSet::new();
        let stored = self.values.iter().filter(|(id, ..)| {
            schedule.slot_of[*id as usize].is_some_and(|slot| {
                !matches!(schedule.slots[slot as usize].home, Home::Input(_)) && seen.insert(slot)
            })
        });
        let culprit = |(_, site, shape, dtype): &(NodeId, Site, Shape, DType)| Culprit {
            variable: site.scope.and_then(|scope| scope.variable_at(site.location)),
            label: site.label.clone(),
            op: site.op,
            location: site.location,
            bytes: (shape.numel() * dtype.size()) as u64,
        };
        let mut culprits: Vec<_> = stored.map(culprit).collect();
        culprits.sort_by_key(|culprit| std::cmp::Reverse(culprit.bytes));
        culprits.truncate(LISTED);
        culprits
    }

    fn describe(&self, info: &'static ScopeInfo) -> Arena {
        let plan = &self.compiled.plan;
        let joined = self.root.map(address) != Some(address(info));
        let mut slots = Vec::new();
        for (at, (id, site, shape, dtype)) in self.values.iter().enumerate() {
            let slot = plan.schedule.slot_of[*id as usize];
            // Of a composed op's inner steps, only those that take memory are worth a row.
            let inner = self.values.get(at + 1).is_some_and(|(_, next, ..)| next.call == site.call);
            let not_in_place = plan.schedule.why_not_in_place(*id);
            let role = self.roles.as_ref().map_or(Role::Whole, |roles| roles[*id as usize]);
            if (inner && slot.is_none())
                || matches!(role, Role::Strip { at: 1.., .. })
                || (joined && site.scope.map(address) != Some(address(info)))
            {
                continue;
            }
            let residence = match slot.map(|slot| (slot, plan.schedule.slots[slot as usize])) {
                None => Residence::Fused,
                Some((id, slot)) if slot.home == Home::Arena => {
                    let (spot, _) = plan.spot(0, Place::Slot(id));
                    let before: u64 = plan.arena.buffer_bytes[..spot.buffer as usize].iter().sum();
                    Residence::Arena { offset: before + spot.offset, live: slot.first..=slot.last }
                }
                Some((_, slot)) if slot.home == Home::Output && *id < slot.node => {
                    Residence::InResult
                }
                Some(_) => Residence::Escaped,
            };
            slots.push(ArenaSlot {
                variable: site.scope.and_then(|scope| scope.variable_at(site.location)),
                variable_shape: site.scope.and_then(|scope| scope.shape_at(site.location)),
                label: site.label.clone(),
                op: site.op,
                location: site.location,
                shape: *shape,
                dtype: *dtype,
                bytes: (shape.numel() * dtype.size()) as u64,
                residence,
                strips: if let Role::Strip { of, .. } = role { of as usize } else { 1 },
                is_recomputed: role == Role::Again,
                not_in_place,
            });
        }
        let intermediates = slots.iter().filter(|slot| slot.residence != Residence::Escaped);
        let intermediate_bytes = intermediates.map(|slot| slot.bytes).sum();
        Arena {
            name: info.name,
            label: self.label.clone(),
            file: info.file,
            line: info.line,
            joined,
            bytes: plan.arena.bytes(),
            intermediate_bytes,
            slots,
            fit: self.fitting.as_deref().map(
                |&Fitting { whole_bytes, added_work, added_dispatches, .. }| Fit {
                    whole_bytes,
                    added_work,
                    added_dispatches,
                },
            ),
        }
    }
}
