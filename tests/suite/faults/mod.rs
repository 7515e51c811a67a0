//! What only a kernel can see is an error at the read, and never a plausible value.

mod non_finite;
mod ops;
mod spread;

use torch::prelude::*;
use torch::{Error, Fault};

use crate::support::assert_says;

/// The fault that a read of `tensor` gives, however it is read.
#[track_caller]
fn fault_of(tensor: &Tensor) -> Fault {
    let floats = tensor.to_dtype(DType::F32);
    let later = pollster::block_on(floats.read::<f32>());
    match (floats.try_to_vec::<f32>(), later) {
        (Err(Error::Fault(fault)), Err(Error::Fault(_))) => *fault,
        other => panic!("expected a fault, not {other:?}"),
    }
}

/// Checks that `tensor` has a fault of `op` over `value`, on the caller's line.
#[track_caller]
fn assert_fault(tensor: Tensor, op: &str, value: f64, says: &str) {
    let (fault, line) = (fault_of(&tensor), std::panic::Location::caller());
    assert_eq!((fault.op, fault.location.line()), (op, line.line()), "{fault}");
    assert_eq!(fault.value.to_string(), value.to_string(), "{fault}");
    assert_says(&fault.to_string(), &[op, &format!("{}:{}", line.file(), line.line()), says]);
}

fn ints(values: &[i32]) -> Tensor {
    torch::tensor(values, [values.len()])
}

fn floats(values: &[f32]) -> Tensor {
    torch::tensor(values, [values.len()])
}
