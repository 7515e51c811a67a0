//! A model from bytes, whose reads are awaited.

use super::reference::Dense;
use super::{Outcome, compare};

pub(super) async fn gate() -> Outcome {
    let file = include_bytes!("../../../../tests/fixtures/files/gate.onnx");
    let data = include_bytes!("../../../../tests/fixtures/files/gate.onnx.data");
    let model = torch_onnx::Options::default().from_bytes("gate", file, |_| Ok(data.to_vec()))?;
    let x = torch::tensor(&[1.0f32, 1.0, -1.0, 0.0], [2, 2]);
    let outputs = model.start([("x", &x)]).await?;
    let matrix = |data: [f64; 4]| Dense { shape: vec![2, 2], data: data.into() };
    compare(&outputs["y"], &matrix([4.0, 0.0, 0.0, 2.0]), 0.0).await?;
    compare(&outputs["open"], &matrix([0.0, 1.0, 0.0, 1.0]), 0.0).await
}
