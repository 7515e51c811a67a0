//! Every op and gradient at edge values and in each dtype, from `scripts/fixtures/edges.py`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::Value;
use torch::DeviceOptions;
use torch::prelude::*;

use super::cases::{CASES, Op};
use super::differences::{DIFFERENCES, Element};
use crate::fixtures::{lines, numbers, tensor, values};
use crate::support::open;

/// A binary op, with a number in place of one operand.
type WithNumber = for<'s> fn(Temp<'s>, f64) -> Temp<'s>;

macro_rules! with_numbers {
    ($($name:ident)*; $($operator_name:ident $operator:tt)*) => {
        /// Each with the position of the number.
        const WITH_NUMBERS: &[(&str, usize, WithNumber)] = &[
            $((stringify!($name), 1, |x, number| match x.dtype().is_floating_point() {
                true => x.$name(number),
                false => x.$name(number as i64),
            }),)*
            $((stringify!($operator_name), 0, |x, number| match x.dtype().is_floating_point() {
                true => number as f32 $operator x,
                false => number as i32 $operator x,
            }),)*
        ];
    };
}

with_numbers! {
    add sub mul div atan2 pow maximum minimum eq ne lt le gt ge remainder fmod floor_divide
    logical_and logical_or logical_xor;
    add + sub - mul * div / remainder %
}

/// The result, and each input's gradient. Those of the result's elements are in `weights`.
fn run(
    inputs: &[Tensor],
    weights: &Tensor,
    op: impl for<'s> Fn(&[Temp<'s>]) -> Temp<'s>,
) -> Vec<Option<Tensor>> {
    let param = |input: &Tensor| match input.dtype().is_floating_point() {
        true => Param::new(input.clone()),
        false => Param::buffer(input.clone()),
    };
    let params: Vec<_> = inputs.iter().map(param).collect();
    let output = scope!({
        let output = op(&params.iter().map(|param| lift!(param)).collect::<Vec<_>>());
        if output.requires_grad() {
            output.backward_with(lift!(weights).reshape(output.shape()));
        }
        escape!(output.detach())
    });
    std::iter::once(Some(output)).chain(params.iter().map(Param::grad)).collect()
}

/// The fixture has the low 32 bits of these results on integers. The plain ops raise a fault where that
/// is not all of them, which `faults::ops` checks.
const WRAPPING: &[(&str, Op)] = &[
    ("sum_dim", |x| x[0].wrapping_sum_dim([0, -1], false)),
    ("prod_dim", |x| x[0].wrapping_prod_dim(1, false)),
    ("cumsum", |x| x[0].wrapping_cumsum(1)),
];

/// One line of the fixture, and what has been found wrong with it.
struct Line<'a> {
    fixture: &'a Value,
    name: &'a str,
    label: &'a str,
    dtype: &'a str,
    inputs: Vec<Vec<f64>>,
    faults: Vec<String>,
}

impl Line<'_> {
    fn check(&mut self) {
        let inputs: Vec<_> =
            self.fixture["inputs"].as_array().unwrap().iter().map(tensor).collect();
        let results = self.fixture["results"].as_array().unwrap();
        let shape = |at: usize| serde_json::from_value::<Vec<usize>>(results[at]["shape"].clone());
        let weights = |at: &[usize]| {
            torch::tensor(
                &at.iter().map(|at| (at % 5) as f32 - 1.5).collect::<Vec<_>>(),
                [at.len()],
            )
        };
        let all = |count: usize| (0..count).collect::<Vec<_>>();

        let wrapping = WRAPPING.iter().filter(|_| ["i32", "u32"].contains(&self.dtype));
        let (_, op) = wrapping.chain(CASES).find(|(name, _)| *name == self.name).unwrap();
        let actual = run(&inputs, &weights(&all(shape(0).unwrap().iter().product())), op);
        if self.dtype == "f16" && !["to_half", "promotion", "linspace"].contains(&self.name) {
            assert_ne!(actual[0].as_ref().unwrap().dtype(), DType::F32);
        }
        for at in (0..results.len()).filter(|&at| !results[at].is_null()) {
            let actual = actual[at].as_ref().unwrap_or_else(|| panic!("no gradient {}", at - 1));
            assert_eq!(actual.shape(), shape(at).unwrap());
            self.compare("", at, actual, &all(actual.numel()));
        }

        // The first operand is the same along each row of the grid, and the second down each column.
        let forms = WITH_NUMBERS.iter().filter(|it| (it.0, "edges") == (self.name, self.label));
        for &(_, position, op) in forms.collect::<Vec<_>>() {
            let side = inputs[0].size(0);
            let other = inputs[1 - position].select(position, 0);
            for line in 0..side {
                let place = |at| if position == 0 { line * side + at } else { at * side + line };
                let places: Vec<_> = (0..side).map(place).collect();
                let number = self.inputs[position][places[0]];
                if position == 0 && self.dtype == "u32" && number > i32::MAX.into() {
                    continue;
                }
                let actual =
                    run(std::slice::from_ref(&other), &weights(&places), |x| op(x[0], number));
                self.compare(" with a number", 0, actual[0].as_ref().unwrap(), &places);
                if results.len() > 1 {
                    self.compare(
                        " with a number",
                        2 - position,
                        actual[1].as_ref().unwrap(),
                        &places,
                    );
                }
            }
        }
    }

    /// Compares `actual` with these `places` of the result or gradient `which`.
    fn compare(&mut self, form: &str, which: usize, actual: &Tensor, places: &[usize]) {
        let references = self.fixture["results"][which]["any of"].as_array().unwrap();
        let references: Vec<_> = references.iter().map(numbers).collect();
        let (relative, noise, least) = match actual.dtype() {
            DType::F32 if self.dtype != "f16" => (2e-5, 2e-6, f32::MIN_POSITIVE.into()),
            // One step, and a second for the gradient of a rounded result.
            DType::F32 | DType::F16 => (if which == 0 { 1e-3 } else { 2e-3 }, 2e-6, 2f64.powi(-24)),
            _ => (0.0, 0.0, 0.0),
        };
        let is_elementwise = self.inputs.iter().all(|it| it.len() == references[0].len());
        let is_elementwise = is_elementwise && self.label == "edges";
        let finite = references.iter().flatten().filter(|it| it.is_finite());
        let largest = finite.fold(1.0, |most: f64, it| most.max(it.abs()));

        for (actual, &at) in values(actual).into_iter().zip(places) {
            let operands: Vec<_> =
                self.inputs.iter().filter(|_| is_elementwise).map(|it| it[at]).collect();
            // Where terms cancel, the error follows their size and not that of the result.
            let terms = match (is_elementwise, which) {
                (true, 0) => operands.iter().fold(1.0, |least: f64, it| least.min(it.abs())),
                (true, _) => 1.0,
                (false, _) => 4.0 * largest,
            };
            let expected: Vec<_> = references.iter().map(|it| it[at]).collect();
            let agrees = |&expected: &f64| match expected.is_finite() {
                true => {
                    (actual - expected).abs() <= relative * expected.abs() + noise * terms + least
                }
                false => actual == expected || (actual.is_nan() && expected.is_nan()),
            };
            let Self { name, label, dtype, .. } = *self;
            let element =
                Element { name, label, dtype, is_gradient: which > 0, operands, actual, expected };
            if !element.expected.iter().any(agrees)
                && !DIFFERENCES.iter().any(|(_, covers)| covers(&element))
            {
                let Element { operands, expected, .. } = element;
                self.faults.push(format!(
                    "result {which}{form} at {at} {operands:?} is {actual:?}, not {expected:?}"
                ));
            }
        }
    }
}

fn sweep(dtypes: &[&str]) {
    let packed = flate2::read::GzDecoder::new(&include_bytes!("../../fixtures/edges.jsonl.gz")[..]);
    let fixtures = lines(&std::io::read_to_string(packed).unwrap());
    assert!(CASES.iter().all(|(name, _)| fixtures.iter().any(|it| it["name"] == *name)));
    let mut failed = 0;
    open(DeviceOptions::default()).with(|| {
        for fixture in &fixtures {
            let [name, label, dtype] =
                ["name", "label", "dtype"].map(|key| fixture[key].as_str().unwrap());
            if !dtypes.contains(&dtype) {
                continue;
            }
            let inputs =
                fixture["inputs"].as_array().unwrap().iter().map(|it| numbers(&it["data"]));
            let mut line =
                Line { fixture, name, label, dtype, inputs: inputs.collect(), faults: Vec::new() };
            if catch_unwind(AssertUnwindSafe(|| line.check())).is_err() {
                line.faults.push("it panicked".to_owned());
            }
            line.faults.iter().for_each(|fault| println!("{name} | {dtype} | {label} | {fault}"));
            failed += usize::from(!line.faults.is_empty());
        }
    });
    assert_eq!(failed, 0, "this many lines of the fixture failed");
}

#[test]
fn in_f32() {
    sweep(&["f32"]);
}

#[test]
fn in_f16() {
    sweep(&["f16"]);
}

#[test]
fn in_integers() {
    sweep(&["i32", "u32"]);
}

#[test]
fn the_manual_lists_each_difference() {
    let manual = include_str!("../../../docs/ops.md");
    DIFFERENCES.iter().for_each(|(title, _)| assert!(manual.contains(title), "{title}"));
}
