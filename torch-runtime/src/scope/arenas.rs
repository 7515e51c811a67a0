//! The public description of each scope's arena, from its latest run.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, RangeInclusive};
use std::panic::Location;
use std::sync::{Arc, Mutex};

use torch_shaders::DType;

use super::ScopeInfo;
use super::call::Site;
use crate::device::{Device, current};
use crate::error::{Bytes, Culprit};
use crate::execute::Replay;
use crate::graph::{NodeId, Op, Trace};
use crate::plan::{Home, Place};
use crate::shape::Shape;
use crate::util::{lock, table};

/// The arenas of all scopes that have run, in source order. It prints as one table for each.
#[derive(Clone, Debug)]
pub struct Arenas(Vec<Arena>);

/// One scope's memory in its latest run. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Arena {
    /// The function's name, or `scope!` for a block.
    pub name: &'static str,
    /// The file that the scope is in.
    pub file: &'static str,
    /// The line that it starts on.
    pub line: u32,
    /// Whether it joined an outer scope, whose arena it then shared.
    pub joined: bool,
    /// The size of the arena.
    pub bytes: u64,
    /// The size of its intermediates added up: what it would take to keep them all until its end.
    pub intermediate_bytes: u64,
    /// Its values, in program order. An outermost scope's include those of the scopes that joined it.
    pub slots: Vec<ArenaSlot>,
}

/// One value of a scope.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ArenaSlot {
    /// The `let` that it was computed for, if the op is written in a scope's own body.
    pub variable: Option<&'static str>,
    /// The op that made it.
    pub op: &'static str,
    /// Where that was called.
    pub location: &'static Location<'static>,
    /// Its shape.
    pub shape: Shape,
    /// Its dtype.
    pub dtype: DType,
    /// Its exact size.
    pub bytes: u64,
    /// Where it lay.
    pub residence: Residence,
}

/// Where a value of a scope lay.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residence {
    /// Only in registers, inside a fused kernel.
    Fused,
    /// In the arena.
    #[non_exhaustive]
    Arena {
        /// From the arena's start, in bytes.
        offset: u64,
        /// The kernels, counted from 0, during which those bytes were taken.
        live: RangeInclusive<u32>,
    },
    /// In a tensor that outlived the run.
    Escaped,
}

/// A run, kept as cheaply as possible until somebody asks about it.
pub(super) struct Run {
    root: Option<&'static ScopeInfo>,
    pub(super) replay: Arc<Replay>,
    values: Vec<(NodeId, Site, Shape, DType)>,
}

/// The latest run of each scope.
#[derive(Default)]
pub(crate) struct ArenaLog(Mutex<BTreeMap<usize, (&'static ScopeInfo, Arc<Run>)>>);

fn address(info: &'static ScopeInfo) -> usize {
    std::ptr::from_ref(info) as usize
}

impl ArenaLog {
    pub(super) fn record(
        &self,
        root: Option<&'static ScopeInfo>,
        replay: &Arc<Replay>,
        run: impl FnOnce() -> Run,
    ) {
        let Some(info) = root else { return };
        let mut log = lock(&self.0);
        if log.get(&address(info)).is_some_and(|(_, run)| Arc::ptr_eq(&run.replay, replay)) {
            return;
        }
        let run = Arc::new(run());
        let mut scopes: Vec<_> =
            run.values.iter().filter_map(|(_, site, ..)| site.scope).chain(root).collect();
        scopes.dedup_by_key(|info| address(info));
        log.extend(scopes.into_iter().map(|info| (address(info), (info, run.clone()))));
    }
}

impl Run {
    pub(super) fn new<'a>(
        root: Option<&'static ScopeInfo>,
        replay: &Arc<Replay>,
        trace: &Trace,
        origin: impl Fn(NodeId) -> (&'a Site, Shape),
    ) -> Self {
        let computed = (0..).zip(&trace.nodes).filter(|(_, node)| {
            !matches!(
                node.op,
                Op::Input { .. } | Op::Const | Op::Iota | Op::Empty | Op::Claim { .. }
            )
        });
        let values = computed.map(|(id, node)| {
            let (site, shape) = origin(id);
            (id, Site { span: None, ..site.clone() }, shape, node.dtype)
        });
        Self { root, replay: replay.clone(), values: values.collect() }
    }

    pub(super) fn outermost(&self) -> Option<Arena> {
        self.root.map(|root| self.describe(root))
    }

    /// The few largest values that need new memory.
    pub(super) fn largest(&self) -> Vec<Culprit> {
        const LISTED: usize = 5;
        let schedule = &self.replay.plan.schedule;
        let mut seen = std::collections::HashSet::new();
        let stored = self.values.iter().filter(|(id, ..)| {
            schedule.slot_of[*id as usize].is_some_and(|slot| {
                !matches!(schedule.slots[slot as usize].home, Home::Input(_)) && seen.insert(slot)
            })
        });
        let culprit = |(_, site, shape, dtype): &(NodeId, Site, Shape, DType)| Culprit {
            variable: site.scope.and_then(|scope| scope.variable_at(site.location)),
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
        let plan = &self.replay.plan;
        let joined = self.root.map(address) != Some(address(info));
        let mut slots = Vec::new();
        for (at, (id, site, shape, dtype)) in self.values.iter().enumerate() {
            let slot = plan.schedule.slot_of[*id as usize];
            // Of a composed op's inner steps, only those that take memory are worth a row.
            let inner = self.values.get(at + 1).is_some_and(|(_, next, ..)| next.call == site.call);
            if (inner && slot.is_none())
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
                Some(_) => Residence::Escaped,
            };
            slots.push(ArenaSlot {
                variable: site.scope.and_then(|scope| scope.variable_at(site.location)),
                op: site.op,
                location: site.location,
                shape: *shape,
                dtype: *dtype,
                bytes: (shape.numel() * dtype.size()) as u64,
                residence,
            });
        }
        let intermediates = slots.iter().filter(|slot| slot.residence != Residence::Escaped);
        let intermediate_bytes = intermediates.map(|slot| slot.bytes).sum();
        Arena {
            name: info.name,
            file: info.file,
            line: info.line,
            joined,
            bytes: plan.arena.bytes(),
            intermediate_bytes,
            slots,
        }
    }
}

impl Device {
    /// See [`arenas`].
    pub fn arenas(&self) -> Arenas {
        let runs: Vec<_> = lock(&self.arena_log().0).values().cloned().collect();
        let mut arenas: Vec<_> = runs.iter().map(|(info, run)| run.describe(info)).collect();
        arenas.sort_by_key(|arena| (arena.file, arena.line));
        Arenas(arenas)
    }
}

/// Describes each scope that has run on the default device: where each of its values lay, and how
/// large its arena was. A scope that reads midway runs in parts, and its last part is described.
#[track_caller]
pub fn arenas() -> Arenas {
    current().arenas()
}

impl Deref for Arenas {
    type Target = [Arena];

    fn deref(&self) -> &[Arena] {
        &self.0
    }
}

impl IntoIterator for Arenas {
    type Item = Arena;
    type IntoIter = std::vec::IntoIter<Arena>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl fmt::Display for Arenas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(Arena::to_string).collect::<Vec<_>>().join("\n\n"))
    }
}

impl fmt::Display for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, file, line, .. } = self;
        let arena = if self.joined { "an outer scope's arena" } else { "an arena" };
        writeln!(
            f,
            "{name} ({file}:{line}): {arena} of {} for {} of intermediates",
            Bytes(self.bytes),
            Bytes(self.intermediate_bytes)
        )?;
        let row = |slot: &ArenaSlot| {
            let (offset, live) = match &slot.residence {
                Residence::Fused => ("fused".to_owned(), String::new()),
                Residence::Escaped => ("escaped".to_owned(), String::new()),
                Residence::Arena { offset, live } => (offset.to_string(), format!("{live:?}")),
            };
            let place = match slot.location.file() {
                own if own == *file => slot.location.line().to_string(),
                other => format!("{other}:{}", slot.location.line()),
            };
            let shape = format!("{}{}", slot.dtype, slot.shape);
            vec![
                slot.variable.unwrap_or("").to_owned(),
                slot.op.to_owned(),
                place,
                shape,
                Bytes(slot.bytes).to_string(),
                offset,
                live,
            ]
        };
        let rows: Vec<_> = self.slots.iter().map(row).collect();
        f.write_str(&table(
            &["Variable", "Op", "Line", "Shape", "Bytes", "Offset", "Live"],
            &rows,
            4,
        ))
    }
}
