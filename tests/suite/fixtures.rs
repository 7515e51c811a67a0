//! Reads what the scripts in `scripts/fixtures` got from PyTorch.

use serde_json::Value;
use torch::{DType, Tensor, f16};

use crate::reference::Dense;
use crate::support::assert_close;

pub(crate) fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub(crate) fn numbers(text: &Value) -> Vec<f64> {
    text.as_str().unwrap().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

pub(crate) fn dense(encoded: &Value) -> (Dense, DType) {
    let data = numbers(&encoded["data"]);
    let dtype = [DType::F32, DType::F16, DType::I32, DType::U32, DType::Bool]
        .into_iter()
        .find(|dtype| encoded["dtype"] == dtype.to_string());
    (
        Dense { shape: serde_json::from_value(encoded["shape"].clone()).unwrap(), data },
        dtype.unwrap(),
    )
}

pub(crate) fn tensor(encoded: &Value) -> Tensor {
    let (Dense { shape, data }, dtype) = dense(encoded);
    match dtype {
        DType::I32 => torch::tensor(&data.iter().map(|&x| x as i32).collect::<Vec<_>>(), shape),
        DType::U32 => torch::tensor(&data.iter().map(|&x| x as u32).collect::<Vec<_>>(), shape),
        DType::F16 => {
            torch::tensor(&data.into_iter().map(f16::from_f64).collect::<Vec<_>>(), shape)
        }
        DType::Bool => torch::tensor(&data.iter().map(|&x| x != 0.0).collect::<Vec<_>>(), shape),
        _ => torch::tensor(&data, shape),
    }
}

pub(crate) fn values(tensor: &Tensor) -> Vec<f64> {
    match tensor.dtype().is_floating_point() {
        true => tensor.to_vec(),
        false => tensor.to_vec::<i64>().into_iter().map(|int| int as f64).collect(),
    }
}

/// The shape, the values and the kind of dtype are PyTorch's.
#[track_caller]
pub(crate) fn assert_matches(what: &str, actual: &Tensor, encoded: &Value, tolerance: f64) {
    let (expected, dtype) = dense(encoded);
    let own = if actual.dtype() == DType::F16 { DType::F32 } else { actual.dtype() };
    assert_eq!((&actual.shape()[..], own), (&expected.shape[..], dtype), "{what}");
    assert_close(what, &values(actual), &expected.data, tolerance);
}
