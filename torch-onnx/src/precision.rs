//! Chooses where a stage uses halves, if its file has `float16` or the model was loaded with `half`.
//!
//! Halves save time in products, and memory in what those read. Every other step is done in `F32`, in registers,
//! so a square or a sum that passes 65,504 on the way does no harm. A product is guarded by what its operands'
//! [`Magnitude`]s say:
//!
//! | Its result | Then |
//! |---|---|
//! | fits, as after a norm | it is made in halves |
//! | may be up to 64 times too large | its input is scaled down by a constant, and its result up again in `F32` |
//! | has no bound, and is a matrix product's | each row of its input is scaled by its own largest element |
//! | has no bound, and is a convolution's, or in a `float16` file has no fixed weight | it is made in halves and checked, or in `F32` once it has [overflowed](crate::widening) |
//!
//! A product that halves would not speed up, or whose weight does not fit in them, is made in `F32`.

use std::collections::HashSet;
use std::sync::Arc;

use torch::{DType, Temp};

use crate::ElementType;
use crate::values::{Constant, HOST_ELEMENTS, Kind, Magnitude, Operand, Record, Slot, Source};
use crate::widening::{OVERFLOW, Widened};

/// The largest half, less a margin for rounding.
const LARGEST: f64 = 60_000.0;
/// If nothing in a tensor reaches this, much of it would be subnormal in halves.
const SMALLEST: f64 = 1.0 / 1024.0;
/// The least that an input is scaled by, or a row's largest element is scaled to.
const LEAST_SCALE: f64 = 1.0 / 64.0;
/// Up to this many multiplications, a product takes no longer than its dispatch does.
const SMALL_WORK: usize = 1 << 24;

/// Whether a weight keeps its digits as halves.
pub(crate) fn fits_halves(weight: Magnitude) -> bool {
    (SMALLEST..=LARGEST).contains(&weight.largest) || weight.largest == 0.0
}

/// A value of a stage. Operands come before their users.
pub(crate) struct Entry<'a> {
    pub(crate) slot: &'a Slot,
    /// Positions among the entries.
    pub(crate) operands: Vec<usize>,
}

/// How one value is computed and kept.
#[derive(Clone, Copy)]
pub(crate) struct Precision {
    pub(crate) dtype: DType,
    guard: Option<Guard>,
    /// Whether it is a product that a survey measures.
    pub(crate) is_surveyed: bool,
}

/// How a step is made in halves.
#[derive(Clone, Copy, PartialEq)]
enum Guard {
    /// It needs nothing.
    Plain,
    /// Attention's mask keeps its range.
    Unmasked,
    /// An overflow raises a fault.
    Checked,
    /// Its input is multiplied by this.
    Scaled(f64),
    /// The largest element of each row of its input is brought to this.
    RowsTo(f64),
}

/// What the users of a value want of it.
#[derive(Clone, Copy, Default)]
struct Wants {
    /// One of them rounds all of it to halves, so the others lose nothing if it is kept that way.
    all_in_halves: bool,
    some_in_halves: bool,
    f32: bool,
}

struct Chooser<'a> {
    entries: &'a [Entry<'a>],
    half: bool,
    magnitudes: Vec<Magnitude>,
    /// Whether each value is halves before anything is rounded, as a weight or a view of it is.
    is_stored: Vec<bool>,
}

/// One for each entry. `results` are the entries that the stage gives.
pub(crate) fn choose(
    entries: &[Entry],
    results: &[usize],
    half: bool,
    widened: &Widened,
) -> Vec<Precision> {
    let plain = |entry: &Entry| Precision {
        dtype: entry.slot.ty.computed_as(),
        guard: None,
        is_surveyed: false,
    };
    let mut chosen: Vec<_> = entries.iter().map(plain).collect();
    if !half && entries.iter().all(|entry| entry.slot.ty != ElementType::F16) {
        return chosen;
    }
    let mut chooser = Chooser { entries, half, magnitudes: Vec::new(), is_stored: Vec::new() };
    for entry in entries {
        chooser.magnitudes.push(Magnitude::after(entry.slot, &chooser.operands(entry)));
        chooser.is_stored.push(chooser.is_stored(entry));
    }

    let mut wants = vec![Wants::default(); entries.len()];
    for &at in results {
        wants[at].all_in_halves |= entries[at].slot.ty == ElementType::F16;
        wants[at].f32 = true;
    }
    for (at, entry) in entries.iter().enumerate().rev() {
        let Wants { all_in_halves, some_in_halves, f32 } = wants[at];
        let is_wanted = chooser.may_be_halves(entry) && (all_in_halves || (some_in_halves && !f32));
        let is_halves = chooser.is_stored[at] || is_wanted;
        let (guard, is_surveyed) = match (chooser.guard(entry, is_halves), widened) {
            (Some(Guard::Checked), Widened::All) => (None, true),
            (Some(Guard::Checked), Widened::Nodes(labels)) if is_among(entry, labels) => {
                (None, false)
            }
            (guard, _) => (guard, false),
        };
        let dtype = if is_halves { DType::F16 } else { chosen[at].dtype };
        chosen[at] = Precision { dtype, guard, is_surveyed };
        for (position, &operand) in entry.operands.iter().enumerate() {
            match (kind(entry), guard.filter(|&guard| guard.rounds(position))) {
                (_, None) => wants[operand].f32 = true,
                (Kind::Pick, _) => wants[operand].some_in_halves = true,
                (kind, _) if kind.moves() && !all_in_halves => wants[operand].some_in_halves = true,
                _ => wants[operand].all_in_halves = true,
            }
        }
    }
    chosen
}

fn kind(entry: &Entry) -> Kind {
    if let Source::Step(step) = &entry.slot.source { step.kind } else { Kind::Other }
}

fn is_among(entry: &Entry, labels: &HashSet<Arc<str>>) -> bool {
    matches!(&entry.slot.source, Source::Step(step) if labels.contains(&step.label))
}

impl<'a> Chooser<'a> {
    fn operands(&self, entry: &Entry) -> Vec<(&'a Slot, Magnitude)> {
        entry.operands.iter().map(|&at| (self.entries[at].slot, self.magnitudes[at])).collect()
    }

    fn may_be_halves(&self, entry: &Entry) -> bool {
        entry.slot.ty == ElementType::F16 || (self.half && entry.slot.ty == ElementType::F32)
    }

    fn is_stored(&self, entry: &Entry) -> bool {
        match &entry.slot.source {
            Source::Constant(constant) => matches!(
                &**constant,
                Constant::Weight { operand: Operand::Tensor(weight), .. } if weight.dtype() == DType::F16
            ),
            Source::Step(step) if step.kind.moves() && entry.slot.ty.is_float() => {
                let is_float = |at: &&usize| self.entries[**at].slot.ty.is_float();
                entry.operands.iter().filter(is_float).all(|&at| self.is_stored[at])
            }
            Source::Step(step) => step.kind == Kind::Round,
            _ => entry.slot.ty == ElementType::F16,
        }
    }

    /// How the step of `entry` is made in halves, if it is. `is_halves` tells whether its result is kept so.
    fn guard(&self, entry: &Entry, is_halves: bool) -> Option<Guard> {
        let (kind, operands) = (kind(entry), self.operands(entry));
        let is_files_own = entry.slot.ty == ElementType::F16;
        match kind {
            _ if kind.moves() => return is_halves.then_some(Guard::Plain),
            _ if !self.may_be_halves(entry) => return None,
            Kind::Attention => {
                let fit = operands[..3].iter().all(|(_, it)| it.largest <= LARGEST);
                return (fit || is_files_own).then_some(Guard::Unmasked);
            }
            Kind::Matmul | Kind::Conv { .. } | Kind::Linear { .. } => {}
            _ => return None,
        }

        let ((weight, depth), input) = (Magnitude::second_factor(kind, &operands), operands[0].1);
        // To widen a large matrix would cost more than a product of few rows does.
        let is_large =
            |&at: &usize| self.is_stored[at] && self.entries[at].slot.shape.numel() > HOST_ELEMENTS;
        let is_stored = kind == Kind::Matmul && entry.operands.iter().any(is_large);
        let is_small = entry.slot.shape.numel().saturating_mul(depth) <= SMALL_WORK && !is_stored;
        if is_small || [input, weight].iter().any(|&it| it.is_fixed && !fits_halves(it)) {
            return None;
        }
        // The largest input whose products are sure to fit.
        let room = LARGEST / weight.gain(depth).max(1.0);
        let scale = (room / input.largest).log2().floor().exp2();
        match kind {
            _ if weight.largest <= LARGEST && scale >= 1.0 => Some(Guard::Plain),
            _ if !weight.is_fixed => is_files_own.then_some(Guard::Checked),
            _ if scale >= LEAST_SCALE => Some(Guard::Scaled(scale)),
            _ if room < LEAST_SCALE => None,
            Kind::Conv { .. } => Some(Guard::Checked),
            _ => Some(Guard::RowsTo(room)),
        }
    }
}

impl Guard {
    /// Whether the operand at this position is rounded to halves as it is.
    fn rounds(self, position: usize) -> bool {
        match self {
            Self::Plain | Self::Checked => true,
            Self::Unmasked => position < 3,
            Self::Scaled(_) | Self::RowsTo(_) => position > 0,
        }
    }
}

impl Precision {
    pub(crate) fn is_checked(self) -> bool {
        self.guard == Some(Guard::Checked)
    }

    /// `record`, with its operands and its result converted. `has_halves` tells whether any operand is halves.
    pub(crate) fn applied_to(self, record: Record, has_halves: bool) -> Record {
        let Self { dtype, guard, .. } = self;
        if guard.is_none() && !has_halves && dtype != DType::F16 {
            return record;
        }
        Arc::new(move |scope, given| {
            let scale = match guard {
                Some(Guard::Scaled(scale)) => Some(scope.full([], scale)),
                Some(Guard::RowsTo(room)) => {
                    let largest = given[0].detach().to_dtype(DType::F32).abs().max_dim(-1, true);
                    Some(largest.clamp_min(1e-30).reciprocal() * room)
                }
                _ => None,
            };
            let mut operands: Vec<Temp> = given.to_vec();
            for (position, operand) in operands.iter_mut().enumerate() {
                let is_rounded = guard.is_some_and(|guard| guard.rounds(position));
                if operand.dtype().is_floating_point() {
                    *operand = operand.to_dtype(if is_rounded { DType::F16 } else { DType::F32 });
                }
            }
            if let Some(scale) = scale {
                operands[0] = (operands[0] * scale).to_dtype(DType::F16);
            }
            let result = record(scope, &operands);
            match scale {
                Some(scale) => result.to_dtype(DType::F32) / scale,
                None if guard == Some(Guard::Checked) => {
                    result.fault_where(!result.isfinite(), result, OVERFLOW)
                }
                None => result,
            }
            .to_dtype(dtype)
        })
    }
}
