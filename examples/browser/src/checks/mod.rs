//! What only a browser can show: that its compiler takes every kind of kernel and gives the right
//! values, and that nothing waits.

// The suite's own cases and references, of which only some are used here.
#[path = "../../../../tests/suite/ops/cases.rs"]
mod cases;
#[allow(dead_code)]
#[path = "../../../../tests/suite/fixtures.rs"]
mod fixtures;
#[allow(dead_code)]
#[path = "../../../../tests/suite/reference.rs"]
pub(crate) mod reference;
#[allow(dead_code)]
#[path = "../../../../tests/suite/support.rs"]
pub(crate) mod support;
// The kernels of torch-llm's own.
#[path = "../../../../torch-llm/src/tests/draws.rs"]
mod draws;
#[path = "../../../../torch-llm/src/sampler.rs"]
pub(crate) mod sampler;

mod embedding;
mod faults;
mod kernels;
mod neural;
mod onnx;
mod warm_up;

use std::error::Error;

use torch::prelude::*;
use torch::{Device, DeviceOptions};
use wasm_bindgen::prelude::*;

use self::reference::Dense;

type Outcome = Result<(), Box<dyn Error>>;

/// Runs on a device where stale memory reads as NaN, and collects what fails.
struct Checks {
    only: String,
    lines: Vec<String>,
}

impl Checks {
    async fn run(&mut self, name: &str, check: impl Future<Output = Outcome>) {
        if !name.contains(&self.only) {
            return;
        }
        // A kernel that is refused fails its device.
        if Device::current().and_then(|device| device.try_synchronize()).is_err() {
            let device = Device::open(DeviceOptions::default().poison(true)).await;
            device.expect("a device opens").set_default();
        }
        self.lines.push(match check.await {
            Ok(()) => format!("ok {name}"),
            Err(error) => format!("FAILED {name}: {error}"),
        });
    }
}

/// A line for each check whose name contains `only`, which starts with `ok` if it passed.
#[wasm_bindgen]
pub async fn check(only: String) -> Vec<String> {
    console_error_panic_hook::set_once();
    let mut checks = Checks { only, lines: Vec::new() };
    faults::run(&mut checks).await;
    embedding::run(&mut checks).await;
    kernels::run(&mut checks).await;
    neural::run(&mut checks).await;
    checks.run("an ONNX model that reads back", onnx::gate()).await;
    checks.run("a warm-up", warm_up::from_a_range_and_then_from_its_bytes()).await;
    checks.lines
}

/// As the suite's `assert_close`, for a target where a panic cannot be caught.
async fn compare(actual: &Tensor, expected: &Dense, tolerance: f64) -> Outcome {
    let values: Vec<f64> = match actual.dtype().is_floating_point() {
        true => actual.read().await?,
        false => actual.read::<i64>().await?.into_iter().map(|int| int as f64).collect(),
    };
    if actual.shape() != expected.shape {
        return Err(format!("the shape is {}, not {:?}", actual.shape(), expected.shape).into());
    }
    let agree = |(a, b): &(f64, &f64)| {
        (b.is_finite() && (a - *b).abs() <= tolerance * b.abs().max(1.0))
            || a == *b
            || (a.is_nan() && b.is_nan())
    };
    match values.into_iter().zip(&expected.data).enumerate().find(|(_, pair)| !agree(pair)) {
        Some((at, (a, b))) => Err(format!("element {at} is {a}, not {b}").into()),
        None => Ok(()),
    }
}
