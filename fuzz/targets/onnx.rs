//! A model is loaded or refused, and one that loads is planned or refused. The device goes on working.

#![no_main]

use torch_onnx::{Axis, Options, Port};

/// Zeros for an input, unless they would be many.
fn zeros(port: &Port) -> Option<(&str, torch::Tensor)> {
    let size = |axis: &Axis| if let Axis::Fixed(size) = *axis { size } else { 2 };
    let sizes: Vec<_> = port.axes.iter().flatten().map(size).collect();
    let count = sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)))?;
    let dtype = port.element?.dtype();
    (count <= 1 << 16 && sizes.len() <= torch::MAX_RANK)
        .then(|| (&*port.name, torch::zeros(sizes).to_dtype(dtype)))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Any edit may change the length, so each model is soon tried with each option.
    let options =
        Options::default().half(bytes.len() % 4 == 1).round_activations(bytes.len() % 4 == 2);
    if let Ok(model) = options.from_bytes("input", bytes, |_| Ok(vec![1; 16])) {
        torch::dry_run(|| {
            let inputs: Option<Vec<_>> = model.inputs().iter().map(zeros).collect();
            inputs.map(|inputs| model.run(inputs).map(drop))
        });
    }
    torch::Device::current().unwrap().check().unwrap();
});
