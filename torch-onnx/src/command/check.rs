//! Runs folders in the layout of ONNX's tests: `model.onnx`, and `test_data_set_N/{input,output}_K.pb`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use prost::Message;
use torch::Tensor;
use torch_onnx::Port;

use crate::{Arguments, Result, named_tensors};

/// An element passes if it is within `absolute + relative * |expected|`, or for an integer, `absolute`.
pub(crate) struct Tolerance {
    pub(crate) relative: f64,
    pub(crate) absolute: f64,
}

impl Default for Tolerance {
    /// That of ONNX's own tests.
    fn default() -> Self {
        Self { relative: 1e-3, absolute: 1e-7 }
    }
}

pub(crate) fn check_all(arguments: &Arguments, folders: &[OsString]) -> bool {
    let passes = |folder: &&OsString| {
        let outcome = check(arguments, Path::new(folder));
        match &outcome {
            Ok(()) => println!("PASS {}", folder.display()),
            Err(why) => {
                println!("FAIL {}: {}", folder.display(), why.to_string().replace("\n ", ""))
            }
        }
        outcome.is_ok()
    };
    folders.iter().filter(passes).count() == folders.len()
}

/// The one field of a `TensorProto` that `tensor_from_bytes` does not give.
#[derive(Message)]
struct Named {
    #[prost(string, tag = "8")]
    name: String,
}

/// A `SequenceProto`, with each of its tensors as bytes.
#[derive(Message)]
struct Sequence {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes = "vec", repeated, tag = "3")]
    tensor_values: Vec<Vec<u8>>,
}

/// What each of `KIND_0.pb`, `KIND_1.pb` and so on holds: a name, and one tensor or the items of a sequence.
fn values(set: &Path, kind: &str, ports: &[Port]) -> Result<Vec<(String, Vec<Tensor>)>> {
    let paths =
        (0..).map(|at| set.join(format!("{kind}_{at}.pb"))).take_while(|path| path.exists());
    let value = |(at, path): (usize, PathBuf)| {
        let bytes = std::fs::read(&path)?;
        let Sequence { name, tensor_values } = match ports.get(at).is_some_and(|it| it.is_sequence)
        {
            true => Sequence::decode(&bytes[..])?,
            false => Sequence { name: Named::decode(&bytes[..])?.name, tensor_values: vec![bytes] },
        };
        let upload = |bytes| torch_onnx::tensor_from_bytes(&path.display().to_string(), bytes);
        Ok((name, tensor_values.into_iter().map(upload).collect::<torch_onnx::Result<_>>()?))
    };
    paths.enumerate().map(value).collect()
}

fn check(arguments: &Arguments, folder: &Path) -> Result<()> {
    let model = arguments.options.open(folder.join("model.onnx"))?;
    let sets: Vec<_> = (0..)
        .map(|at| folder.join(format!("test_data_set_{at}")))
        .take_while(|set| set.is_dir())
        .collect();
    if sets.is_empty() {
        return Err("it has no folder test_data_set_0".into());
    }
    for set in sets {
        let inputs = values(&set, "input", model.inputs())?;
        let expected = values(&set, "output", model.outputs())?;
        let counts = [model.inputs().len(), model.outputs().len()];
        let ports: Vec<_> =
            model.inputs().iter().chain(model.optional_inputs()).map(|it| &it.name).collect();
        if !(counts[0]..=ports.len()).contains(&inputs.len()) || expected.len() != counts[1] {
            return Err(format!(
                "{} must have {} inputs and {} outputs",
                set.display(),
                counts[0],
                counts[1]
            )
            .into());
        }
        // Only names can tell which optional inputs are given.
        let goes_by_name =
            inputs.len() > counts[0] && inputs.iter().all(|(name, _)| ports.contains(&name));
        let inputs = inputs.iter().zip(ports).flat_map(|((own, tensors), port)| {
            tensors.iter().map(move |tensor| (if goes_by_name { own } else { port }, tensor))
        });
        let outputs = model.run(inputs)?;
        for (port, (_, expected)) in
            model.outputs().iter().zip(&expected).filter(|it| !it.0.is_unmade)
        {
            let actual = named_tensors(port, &outputs);
            if actual.len() != expected.len() {
                let (name, count, wanted) = (&port.name, actual.len(), expected.len());
                return Err(
                    format!("wrong output {name:?}: it has {count} tensors, not {wanted}").into()
                );
            }
            for ((name, actual), expected) in actual.into_iter().zip(expected) {
                compare(actual, expected, &arguments.tolerance)
                    .map_err(|why| format!("wrong output {name:?}: {why}"))?;
            }
        }
    }
    Ok(())
}

fn compare(actual: &Tensor, expected: &Tensor, tolerance: &Tolerance) -> Result<()> {
    let describe = |tensor: &Tensor| format!("{}{}", tensor.dtype(), tensor.shape());
    if describe(actual) != describe(expected) {
        return Err(format!("it is {}, not {}", describe(actual), describe(expected)).into());
    }
    let is_float = actual.dtype().is_floating_point();
    let numbers = |tensor: &Tensor| match is_float {
        true => tensor.try_to_vec::<f64>(),
        false => Ok(tensor.try_to_vec::<i64>()?.into_iter().map(|int| int as f64).collect()),
    };
    let differs = |&(_, (actual, expected)): &(usize, (f64, f64))| {
        let allowed =
            tolerance.absolute + f64::from(is_float) * tolerance.relative * expected.abs();
        let is_near = expected.is_finite() && (actual - expected).abs() <= allowed;
        !(is_near || actual == expected || (actual.is_nan() && expected.is_nan()))
    };
    let faults = numbers(actual)?.into_iter().zip(numbers(expected)?).enumerate().filter(differs);
    match faults.max_by(|(_, a), (_, b)| (a.0 - a.1).abs().total_cmp(&(b.0 - b.1).abs())) {
        Some((at, (actual, expected))) => {
            Err(format!("element {at} is {actual:?}, not {expected:?}").into())
        }
        None => Ok(()),
    }
}
