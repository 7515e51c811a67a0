//! Bounds on how large values can be, which tell where halves are safe.

use super::{Constant, Kind, Slot, Source};
use crate::ElementType;

/// What is known of a value's elements before any run.
#[derive(Clone, Copy)]
pub(crate) struct Magnitude {
    /// No element is further from 0. It is infinite if nothing is known.
    pub(crate) largest: f64,
    /// Whether the value is a fixed weight or a view of one, so that some element is about that large.
    pub(crate) is_fixed: bool,
    /// For a weight's rows and for its columns: their length, and their largest sum of magnitudes.
    lines: [(usize, f64); 2],
}

impl Magnitude {
    pub(crate) const UNKNOWN: Self = Self::at_most(f64::INFINITY);

    const fn at_most(largest: f64) -> Self {
        // Zero times an unknown factor is no bound.
        let largest = if largest.is_nan() { f64::INFINITY } else { largest };
        Self { largest, is_fixed: false, lines: [(0, 0.0); 2] }
    }

    pub(crate) const fn fixed(largest: f64) -> Self {
        Self { is_fixed: true, ..Self::at_most(largest) }
    }

    /// Measures a weight, as a matrix whose rows are its first dimension.
    pub(crate) fn of(sizes: &[usize], elements: impl Iterator<Item = f64>) -> Self {
        if sizes.contains(&0) {
            return Self::fixed(0.0);
        }
        let (height, width) = (sizes.first().copied().unwrap_or(1), sizes.iter().skip(1).product());
        let (mut columns, mut elements) = (vec![0.0; width], elements.map(f64::abs));
        let (mut largest, mut of_rows) = (0.0_f64, 0.0_f64);
        for _ in 0..height {
            let mut row = 0.0;
            for (column, element) in columns.iter_mut().zip(&mut elements) {
                (*column, row) = (*column + element, row + element);
                if element > largest {
                    largest = element;
                }
            }
            of_rows = of_rows.max(row);
        }
        let lines = [(width, of_rows), (height, columns.into_iter().fold(0.0, f64::max))];
        Self { largest, is_fixed: true, lines }
    }

    /// The most that a product with this value multiplies the other factor by, in sums of `depth` terms.
    pub(crate) fn gain(self, depth: usize) -> f64 {
        let sums = self.lines.iter().filter(|&&(length, _)| length == depth).map(|&(_, sum)| sum);
        sums.reduce(f64::max).unwrap_or(self.largest * depth as f64)
    }

    /// That of `slot`, given those of its step's operands.
    pub(crate) fn after(slot: &Slot, operands: &[(&Slot, Self)]) -> Self {
        let step = match &slot.source {
            _ if !slot.ty.is_float() => {
                return Self::at_most(
                    slot.ty.range().iter().fold(0.0, |all, it| it.float().abs().max(all)),
                );
            }
            Source::Step(step) => step,
            Source::Constant(constant) => {
                return match &**constant {
                    Constant::Weight { magnitude, .. } => *magnitude,
                    Constant::Host(array, _) => Self::of(&array.shape, array.floats().into_iter()),
                    Constant::Packed { .. } => Self::UNKNOWN,
                };
            }
            _ if slot.ty == ElementType::F16 => return Self::at_most(torch::f16::MAX.into()),
            _ => return Self::UNKNOWN,
        };
        let largest = |at: usize| operands[at].1.largest;
        let of_floats = operands.iter().filter(|(slot, _)| slot.ty.is_float());
        Self::at_most(match step.kind {
            Kind::Transpose | Kind::Expand | Kind::Pick | Kind::Cast | Kind::Round => {
                return operands[0].1;
            }
            Kind::Move | Kind::Reshape if operands.len() == 1 => return operands[0].1,
            Kind::Move | Kind::Where => of_floats.fold(0.0, |all, (_, it)| it.largest.max(all)),
            Kind::Add | Kind::Sub => largest(0) + largest(1),
            Kind::Mul => largest(0) * largest(1),
            Kind::Div => {
                let divisor = operands[1].0.host().and_then(|array| array.only_number());
                largest(0) / divisor.map_or(0.0, |it| it.float().abs())
            }
            Kind::Gate | Kind::RowMean => largest(0),
            Kind::Erf | Kind::Tanh | Kind::Sigmoid | Kind::RowSoftmax => 1.0,
            Kind::Standardise { count } => (count as f64).sqrt(),
            Kind::Attention => largest(2),
            Kind::Matmul | Kind::Conv { .. } | Kind::Linear { .. } => {
                let (weight, depth) = Self::second_factor(step.kind, operands);
                largest(0) * weight.gain(depth)
            }
            _ => f64::INFINITY,
        })
    }

    /// That of a product's second factor, and how many terms each of its sums has.
    pub(crate) fn second_factor(kind: Kind, operands: &[(&Slot, Self)]) -> (Self, usize) {
        let width = operands[0].0.shape.last().copied().unwrap_or(1);
        match kind {
            Kind::Linear { largest } => (Self::fixed(largest), width),
            Kind::Conv { depth } => (operands[1].1, depth),
            _ => (operands[1].1, width),
        }
    }
}
