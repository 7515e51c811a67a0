//! The calls that work differently in a browser.

use std::time::Duration;

use torch::prelude::*;
use torch::safetensors::SafeTensors;
use torch::{Device, Error, Kernel};

use super::{Checks, Outcome};

const DOUBLE: &str = "
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) at: u32) { x[at] *= 2.0; }";

fn expect<T: PartialEq + std::fmt::Debug>(actual: T, expected: T) -> Outcome {
    (actual == expected).then_some(()).ok_or(format!("{actual:?} is not {expected:?}").into())
}

fn doubled(kernel: &Kernel) -> Tensor {
    scope!({
        let x = torch::arange(4.0);
        let [x] = kernel.on(x.scope()).update("x", x).run([4]);
        escape!(x)
    })
}

pub(super) async fn run(checks: &mut Checks) {
    let blocking = async {
        let x = torch::arange(3) + 1;
        expect(matches!(Device::new(), Err(Error::WouldBlock { .. })), true)?;
        expect(matches!(x.try_to_vec::<i32>(), Err(Error::WouldBlock { .. })), true)?;
        expect(torch::profiler::profile(|| &x + 1).1.kernels.len(), 1)?;
        expect(x.read::<i32>().await?, vec![1, 2, 3])
    };
    checks.run("what would block is an error", blocking).await;

    let job = async {
        let (device, w) = (Device::current()?, torch::eye(24) * 2);
        let mut job = torch::job(|| w.matmul(&w).matmul(&w).matmul(&w).sum())?;
        let sum = loop {
            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            let sum = device.record(&mut encoder, || job.advance(Duration::ZERO))?;
            device.wgpu_queue().submit([encoder.finish()]);
            if let Some(sum) = sum {
                break sum;
            }
        };
        expect(sum.read::<f32>().await?, vec![24.0 * 16.0])
    };
    checks.run("a job in the host's encoders", job).await;

    let weights = async {
        let header = br#"{"w":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}}"#;
        let bytes = [&(header.len() as u64).to_le_bytes()[..], header, &[1, 0, 0, 1]].concat();
        let w = SafeTensors::from_bytes("download", bytes)?.load("w")?;
        expect(w.read::<i32>().await?, vec![1, 256])
    };
    checks.run("weights from bytes", weights).await;

    let custom = async {
        let kernel = Kernel::new("double", DOUBLE)?;
        expect(matches!(kernel.reload("fn"), Err(Error::Kernel { .. })), true)?;
        expect(doubled(&kernel).read::<f32>().await?, vec![0.0, 2.0, 4.0, 6.0])
    };
    checks.run("a custom kernel", custom).await;

    let refused = async {
        let divergent =
            DOUBLE.replace("x[at] *=", "if at > 1 { return; } workgroupBarrier(); x[at] *=");
        let outcome = doubled(&Kernel::new("divergent", &divergent)?).read::<f32>().await;
        expect(outcome.is_err_and(|error| error.to_string().contains("uniform control flow")), true)
    };
    checks.run("a kernel that only the browser refuses is an error", refused).await;
}
