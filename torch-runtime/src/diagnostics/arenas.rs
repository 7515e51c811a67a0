//! The public description of each scope's arena, from its latest run.

use std::fmt;
use std::ops::{Deref, RangeInclusive};
use std::panic::Location;
use std::sync::Arc;

use torch_plan::NotInPlace;
use torch_shaders::DType;

use crate::error::Bytes;
use crate::shape::Shape;
use crate::util::table;

/// The arenas of all scopes that have run, in source order. It prints as one table for each.
#[derive(Clone, Debug)]
pub struct Arenas(pub(super) Vec<Arena>);

/// One scope's memory in its latest run. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Arena {
    /// The function's name, or `scope!` for a block.
    pub name: &'static str,
    /// The [label](crate::labelled) that the outermost scope was opened under.
    pub label: Option<Arc<str>>,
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
    /// Set if the scope was cut into strips, or computed values again, in order to fit.
    pub fit: Option<Fit>,
}

/// What it cost to make a scope fit. Its [slots](Arena::slots) say which values were cut or computed again.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Fit {
    /// What it would have needed otherwise, results included. `None` if that was past the device's limits.
    pub whole_bytes: Option<u64>,
    /// The arithmetic that was added, as a share: 0.1 is a tenth more.
    pub added_work: f64,
    /// The dispatches that were added.
    pub added_dispatches: usize,
}

/// One value of a scope.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ArenaSlot {
    /// The `let` that it was computed for, if the op is written in a scope's own body.
    pub variable: Option<&'static str>,
    /// That variable's shape in the names of its function's contracts, such as `[agents, 64]`.
    pub variable_shape: Option<&'static str>,
    /// The [label](crate::labelled) that it was recorded under.
    pub label: Option<Arc<str>>,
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
    /// How many strips it was computed in. With several, the slot describes the first.
    pub strips: usize,
    /// Whether this is a value that was computed again.
    pub is_recomputed: bool,
    /// If it is a write that took new memory, why it could not take the old value's.
    pub not_in_place: Option<NotInPlace>,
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
    /// In the memory of a result, until that took its place.
    InResult,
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
        let Self { file, line, .. } = self;
        let name = self.label.as_deref().unwrap_or(self.name).replace(char::is_control, " ");
        let arena = if self.joined { "an outer scope's arena" } else { "an arena" };
        writeln!(
            f,
            "{name} ({file}:{line}): {arena} of {} for {} of intermediates",
            Bytes(self.bytes),
            Bytes(self.intermediate_bytes)
        )?;
        if let Some(Fit { whole_bytes, added_work, added_dispatches }) = self.fit {
            let whole = whole_bytes
                .map_or("more than the device allows".to_owned(), |it| Bytes(it).to_string());
            let percent = 100.0 * added_work;
            writeln!(
                f,
                "Whole, it needs {whole}. Fitting it adds {percent:.0}% of arithmetic and {added_dispatches} dispatches."
            )?;
        }
        let row = |slot: &ArenaSlot| {
            let (offset, live) = match &slot.residence {
                Residence::Fused => ("fused".to_owned(), String::new()),
                Residence::Escaped => ("escaped".to_owned(), String::new()),
                Residence::InResult => ("in a result".to_owned(), String::new()),
                Residence::Arena { offset, live } => (offset.to_string(), format!("{live:?}")),
            };
            let place = match slot.location.file() {
                own if own == *file => slot.location.line().to_string(),
                other => format!("{other}:{}", slot.location.line()),
            };
            let shape = format!("{}{}", slot.dtype, slot.shape);
            let name = match (&slot.label, slot.variable, slot.variable_shape) {
                (None, Some(variable), Some(shape)) => format!("{variable}: {shape}"),
                (label, variable, _) => label.as_deref().or(variable).unwrap_or("").to_owned(),
            };
            vec![
                name,
                match slot.strips {
                    1 if slot.is_recomputed => format!("{}, again", slot.op),
                    1 => slot.op.to_owned(),
                    strips => format!("{}, in {strips} strips", slot.op),
                },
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
        ))?;
        let mut refused = self.slots.iter().filter_map(|slot| Some((slot, slot.not_in_place?)));
        refused.try_for_each(|(ArenaSlot { op, location, .. }, why)| {
            write!(f, "\n`{op}` at {location} was not in place: {why}")
        })
    }
}
